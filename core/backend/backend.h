#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>

#include "core/common/errors.h"

namespace espalier {

/// The device and compute dtype of a job.
struct Backend {
  at::Device device = at::kCPU;
  /// The dtype of matmul operands. Accumulators and hidden states are always fp32.
  at::ScalarType compute_dtype = at::kFloat;
  /// One CPU matmul can take seconds, so the kernels poll this for cancellation.
  std::stop_token stop_token;

  bool is_gpu() const { return device.is_cuda(); }
  at::TensorOptions get_float_options() const { return at::TensorOptions(at::kFloat).device(device); }
  Backend with_compute_dtype(at::ScalarType dtype) const { return {device, dtype, stop_token}; }
  void throw_if_stopped() const {
    if (stop_token.stop_requested()) throw Cancelled();
  }
};

/// `device_name` is "cpu", "cuda", "cuda:N", or empty for the GPU if there is one. `compute_dtype` is bfloat16 where
/// the hardware accelerates it: it is precise enough for calibration and, unlike float16, does not overflow.
Backend select_backend(const std::string& device_name, std::stop_token stop_token = {});

std::string describe_backend(const Backend& backend);
/// Equal for backends that give bit-identical results, so it can key a cache. Starts with "cpu" or "cuda".
std::string get_backend_key(const Backend& backend);

/// The bytes that could still be allocated on the device.
std::int64_t get_free_memory(at::Device device);
/// The result of `get_free_memory` on an idle GPU.
std::int64_t get_gpu_capacity(at::Device gpu);

/// The batch size of a block's forward pass: small enough for the CPU cache, or large enough to saturate a GPU.
std::int64_t get_sequences_per_chunk(const Backend& backend, std::int64_t sequence_length);

/// The number of tokens whose logits are computed at once, which bounds the [tokens, vocab_size] buffer.
std::int64_t get_logits_chunk_size(const Backend& backend, std::int64_t vocab_size);

/// `get_gpu_capacity` of the backend's GPU, or nullopt for the CPU.
inline std::optional<std::int64_t> find_gpu_capacity(const Backend& backend) {
  return backend.is_gpu() ? std::optional(get_gpu_capacity(backend.device)) : std::nullopt;
}

}  // namespace espalier
