#include "core/backend/matmul.h"

#include <ATen/ATen.h>

#include <map>
#include <mutex>

#include "core/backend/cpu_matmul.h"
#include "core/backend/torch_private.h"
#include "core/common/job.h"

namespace espalier {
namespace {

void accumulate_matmul_on_gpu(const at::Tensor& left, const at::Tensor& right, at::Tensor accumulator) {
  if (left.scalar_type() == at::kFloat) {
    accumulator.addmm_(left, right);
  } else {
    at::addmm_out(accumulator, accumulator, left, right, at::kFloat);
  }
}

/// cuBLAS has no SYRK for 16-bit operands. Tiles of fewer than `kTileRows` rows would not saturate the GPU.
void accumulate_upper_gram_on_gpu(const at::Tensor& inputs, const at::Tensor& accumulator) {
  constexpr std::int64_t kTileRows = 1024;
  for (std::int64_t first_row = 0; first_row < inputs.size(1); first_row += kTileRows) {
    accumulate_matmul_on_gpu(inputs.slice(1, first_row, first_row + kTileRows).t(), inputs.slice(1, first_row),
                             accumulator.slice(0, first_row, first_row + kTileRows).slice(1, first_row));
  }
}

/// Peak multiply-accumulates per second, cached per device and dtype.
double measure_matmul_throughput(const Backend& backend) {
  static std::mutex mutex;
  static std::map<std::pair<std::string, at::ScalarType>, double> throughput_cache;
  const std::scoped_lock lock(mutex);
  double& throughput = throughput_cache[{backend.device.str(), backend.compute_dtype}];
  if (throughput > 0) return throughput;
  const std::int64_t size = backend.is_gpu() ? 4096 : 768;
  const at::Tensor matrix = at::ones({size, size}, backend.get_float_options().dtype(backend.compute_dtype));
  const PackedMatrix operand(backend, matrix);
  for (int attempt = 0; attempt < 16; ++attempt) {
    const Stopwatch stopwatch;
    operand.matmul(matrix)[0][0].item<float>();
    throughput = std::max(throughput, static_cast<double>(size * size * size) / stopwatch.get_elapsed_seconds());
  }
  return throughput;
}

/// The faster the matmuls, the larger the fraction of the run time that other operations take.
double estimate_run_throughput(const Backend& backend) {
  const bool is_cpu_fp32 = !backend.is_gpu() && backend.compute_dtype == at::kFloat;
  return measure_matmul_throughput(backend) * (is_cpu_fp32 ? 0.85 : 0.6);
}

}  // namespace

PackedMatrix::PackedMatrix(Backend backend, const at::Tensor& matrix)
    : backend_(std::move(backend)), column_count_(matrix.size(1)) {
  // The CPU multiplies bfloat16 values in pairs.
  if (!backend_.is_gpu() && matrix.size(0) % 2 != 0) backend_.compute_dtype = at::kFloat;
  const at::Tensor operand = matrix.to(backend_.compute_dtype);
  packed_ = backend_.is_gpu() ? operand : cpu::pack_matrix(operand);
}

void PackedMatrix::compress_semi_structured() {
  packed_ = compress_two_of_four_weights(packed_.t().contiguous());
  is_compressed_ = true;
}

at::Tensor PackedMatrix::matmul(const at::Tensor& left, OutputPrecision precision) const {
  const at::Tensor operand = left.to(backend_.compute_dtype);
  if (is_compressed_) {
    const at::Tensor result = sparse_matmul(operand, packed_);
    return precision == OutputPrecision::full ? result.to(at::kFloat) : result;
  }
  if (backend_.is_gpu()) {
    const bool needs_upcast = precision == OutputPrecision::full && backend_.compute_dtype != at::kFloat;
    return needs_upcast ? at::mm(operand, packed_, at::kFloat) : at::mm(operand, packed_);
  }
  at::Tensor output = at::empty({left.size(0), column_count_}, at::kFloat);
  cpu::matmul(backend_, operand, packed_, output, /*accumulate=*/false);
  return output;
}

at::Tensor PackedMatrix::matmul_lower_triangular(const at::Tensor& lower) const {
  if (backend_.is_gpu()) return matmul(lower);
  at::Tensor output = at::empty({lower.size(0), column_count_}, at::kFloat);
  cpu::matmul_lower_triangular(backend_, lower.to(backend_.compute_dtype), packed_, output);
  return output;
}

void PackedMatrix::accumulate_matmul(const at::Tensor& left, at::Tensor accumulator) const {
  const at::Tensor operand = left.to(backend_.compute_dtype);
  if (is_compressed_) {
    accumulator.add_(matmul(operand, OutputPrecision::fastest));
  } else if (backend_.is_gpu()) {
    accumulate_matmul_on_gpu(operand, packed_, std::move(accumulator));
  } else {
    cpu::matmul(backend_, operand, packed_, accumulator, /*accumulate=*/true);
  }
}

void accumulate_upper_gram(const Backend& backend, const at::Tensor& inputs, const at::Tensor& accumulator) {
  const at::Tensor operand = inputs.to(backend.compute_dtype);
  if (backend.is_gpu()) {
    accumulate_upper_gram_on_gpu(operand, accumulator);
  } else {
    cpu::accumulate_upper_gram(backend, operand, accumulator);
  }
}

at::Tensor symmetrize_upper(const at::Tensor& upper) {
  at::Tensor symmetric = transpose_copy(upper.triu_()).add_(upper);
  symmetric.diagonal().div_(2);
  return symmetric;
}

void accumulate_transposed_matmul(const Backend& backend, const at::Tensor& left, const at::Tensor& right,
                                  const at::Tensor& accumulator) {
  if (backend.is_gpu()) {
    accumulate_matmul_on_gpu(left.to(backend.compute_dtype).t(), right.to(backend.compute_dtype), accumulator);
  } else {
    cpu::accumulate_transposed_matmul(backend, left.to(backend.compute_dtype), right.to(backend.compute_dtype),
                                      accumulator);
  }
}

at::Tensor transpose_copy(const at::Tensor& matrix) {
  if (matrix.is_cpu() && matrix.stride(1) == 1) return cpu::transpose_copy(matrix.to(at::kFloat));
  return matrix.t().to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

double estimate_matmul_seconds(const Backend& backend, double compute_dtype_macs, double fp32_macs) {
  return compute_dtype_macs / estimate_run_throughput(backend) +
         fp32_macs / estimate_run_throughput(backend.with_compute_dtype(at::kFloat));
}

}  // namespace espalier
