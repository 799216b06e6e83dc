#include "core/backend/backend.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "core/common/numbers.h"
#include "core/config/host_memory.h"
#include "core/kernels/cuda/cuda_kernels.h"

namespace espalier {
namespace {

/// Whether the backend most recently selected on this thread is a GPU.
thread_local bool uses_gpu = false;

/// Checks the driver's device file, because CUDA reports no GPU when the driver is too old.
bool has_visible_gpu() {
  const char* visible_devices = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible_devices != nullptr &&
      (*visible_devices == '\0' || *visible_devices == '-' || visible_devices == std::string_view("NoDevFiles")))
    return false;
  // Slurm sets this variable in a job that was allocated a GPU. Any other job sees the node's device files, but no GPU.
  if (visible_devices == nullptr && std::getenv("SLURM_JOB_ID") != nullptr) return at::hasCUDA();
  return std::filesystem::exists("/dev/nvidiactl") || at::hasCUDA();
}

at::Device parse_device(const std::string& device_name) {
  if (device_name == "cpu" || (device_name.empty() && !has_visible_gpu())) return at::kCPU;
  if (device_name.empty() || device_name == "cuda") return {at::kCUDA, 0};

  constexpr std::string_view kPrefix = "cuda:";
  at::DeviceIndex index = 0;
  if (device_name.starts_with(kPrefix) && try_parse_number(device_name.substr(kPrefix.size()), index) && index >= 0)
    return {at::kCUDA, index};
  throw InputError("unknown device \"{}\"; use cpu, cuda or cuda:N", device_name);
}

void validate_gpu(at::Device gpu) {
  std::optional<std::string> unsupported_reason = kernels::cuda::get_unsupported_reason(gpu.index());
  if (!unsupported_reason && !at::hasCUDA())
    unsupported_reason = "this PyTorch was built without CUDA, or for another driver";
  if (!unsupported_reason) return;
  if (!has_visible_gpu()) unsupported_reason = "no NVIDIA GPU is visible on this machine";
  throw InputError("cannot use {}: {}. To run without a GPU, set the device to cpu", gpu.str(), *unsupported_reason);
}

bool has_cpu_bfloat16_matmul() {
  return at::get_cpu_capability() == "AVX512" && __builtin_cpu_supports("avx512bf16");
}

}  // namespace

Backend select_backend(const std::string& device_name, std::stop_token stop_token) {
  const at::Device device = parse_device(device_name);
  uses_gpu = device.is_cuda();
  if (device.is_cpu()) return {device, has_cpu_bfloat16_matmul() ? at::kBFloat16 : at::kFloat, std::move(stop_token)};

  validate_gpu(device);
  at::globalContext().lazyInitDevice(at::kCUDA);
  at::globalContext().setAllowTF32CuBLAS(true);
  // cuDNN recompiles its attention kernel for every shape, which takes longer than the time that it saves.
  at::globalContext().setSDPUseCuDNN(false);
  return {device, at::kBFloat16, std::move(stop_token)};
}

std::string get_backend_key(const Backend& backend) {
  const char* dtype = c10::toString(backend.compute_dtype);
  if (backend.is_gpu()) return fmt::format("cuda/{}/{}", kernels::cuda::get_device_name(backend.device.index()), dtype);
  return fmt::format("cpu/{}/{}", at::get_num_threads(), dtype);
}

std::string describe_backend(const Backend& backend) {
  if (backend.is_gpu()) return kernels::cuda::get_device_name(backend.device.index());
  const int thread_count = at::get_num_threads();
  return fmt::format("CPU, {} thread{}, {}", thread_count, thread_count == 1 ? "" : "s",
                     backend.compute_dtype == at::kBFloat16 ? "bf16" : "fp32");
}

std::int64_t get_free_memory(at::Device device) {
  const std::int64_t memory_limit = get_memory_limit().value_or(INT64_MAX);
  // In a GPU job the memory limit applies to VRAM only, and the excess is offloaded to host memory.
  if (device.is_cpu()) return std::min(get_available_host_memory(), uses_gpu ? INT64_MAX : memory_limit);
  const auto stats = at::accelerator::getDeviceStats(device.index());
  const std::int64_t allocated_bytes = stats.allocated_bytes[0].current;
  const auto unreserved_bytes = static_cast<std::int64_t>(at::accelerator::getMemoryInfo(device.index()).first);
  return std::clamp<std::int64_t>(memory_limit - allocated_bytes, 0,
                                  unreserved_bytes + stats.reserved_bytes[0].current - allocated_bytes);
}

std::int64_t get_gpu_capacity(at::Device gpu) {
  const auto total_bytes = static_cast<std::int64_t>(at::accelerator::getMemoryInfo(gpu.index()).second);
  return std::min(total_bytes, get_memory_limit().value_or(total_bytes));
}

std::int64_t get_sequences_per_chunk(const Backend& backend, std::int64_t sequence_length) {
  const std::int64_t chunk_token_count = backend.is_gpu() ? 16384 : 1024;
  return std::max<std::int64_t>(1, chunk_token_count / sequence_length);
}

std::int64_t get_logits_chunk_size(const Backend& backend, std::int64_t vocab_size) {
  constexpr std::int64_t kAlignment = 16;
  const std::int64_t max_logit_count = backend.is_gpu() ? 1 << 27 : 7 << 20;
  return std::max(kAlignment, max_logit_count / vocab_size / kAlignment * kAlignment);
}

}  // namespace espalier
