#pragma once

#include <ATen/core/Tensor.h>

#include "core/backend/backend.h"

namespace espalier {

/// The dtype of a matmul result.
enum class OutputPrecision {
  full,     ///< fp32.
  fastest,  ///< `compute_dtype` on a GPU; fp32 on the CPU, where a downcast would need another pass.
};

/// The right operand of repeated matmuls, packed once in the backend's `compute_dtype`.
class PackedMatrix {
 public:
  /// `matrix` is [inner dimension, columns].
  PackedMatrix(Backend backend, const at::Tensor& matrix);

  /// Compresses for a GPU's sparse tensor cores. Every column must be 2:4 sparse.
  void compress_semi_structured();

  at::Tensor matmul(const at::Tensor& left, OutputPrecision precision = OutputPrecision::full) const;
  /// Returns `lower` x this for a square lower triangular `lower`. The CPU skips the zeros above the diagonal.
  at::Tensor matmul_lower_triangular(const at::Tensor& lower) const;
  /// `accumulator` += `left` x this. `accumulator` is fp32 with contiguous rows.
  void accumulate_matmul(const at::Tensor& left, at::Tensor accumulator) const;

 private:
  Backend backend_;
  std::int64_t column_count_;
  at::Tensor packed_;
  bool is_compressed_ = false;
};

/// Adds inputs^T inputs to the upper triangle of the fp32 `accumulator`. Elements below the diagonal are undefined.
void accumulate_upper_gram(const Backend& backend, const at::Tensor& inputs, const at::Tensor& accumulator);

/// Returns the symmetric matrix with the upper triangle of `upper`. Overwrites `upper`.
at::Tensor symmetrize_upper(const at::Tensor& upper);

/// Adds left^T right to the fp32 `accumulator`.
void accumulate_transposed_matmul(const Backend& backend, const at::Tensor& left, const at::Tensor& right,
                                  const at::Tensor& accumulator);

/// A row-major fp32 copy of the transpose.
at::Tensor transpose_copy(const at::Tensor& matrix);

/// Estimates the run time of the given multiply-accumulate counts, in `backend.compute_dtype` and in fp32.
/// The first call for a device benchmarks a matmul on it.
double estimate_matmul_seconds(const Backend& backend, double compute_dtype_macs, double fp32_macs);

}  // namespace espalier
