#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/ScalarType.h>

#include <cstdint>

#include "core/backend/backend.h"
#include "core/kernels/cpu/cpu_kernels.h"

/// Single-threaded matmul primitives over oneDNN's micro-kernel. LibTorch's matmul cannot accumulate bfloat16 operands
/// in fp32, compute one triangle of a Gram matrix or reuse a packed operand, and runs at half speed on AMD processors.
namespace espalier::panels {

using kernels::Word;

/// The columns per panel of a right operand. A panel's layout is [inner dimension in words][kPanelWidth].
constexpr std::int64_t kPanelWidth = 64;

/// An fp32 or bfloat16 matrix in which one of the strides is 1. Strides are in elements.
struct MatrixView {
  at::ScalarType dtype;
  const void* data;
  std::int64_t row_count;
  std::int64_t column_count;
  std::int64_t row_stride;
  std::int64_t column_stride;

  MatrixView slice(std::int64_t first_row, std::int64_t max_row_count, std::int64_t first_column,
                   std::int64_t max_column_count) const;
  MatrixView transpose() const { return {dtype, data, column_count, row_count, column_stride, row_stride}; }
};

constexpr std::int64_t get_elements_per_word(at::ScalarType dtype) {
  return dtype == at::kFloat ? 1 : 2;
}

/// Packs one panel of `right`. A bfloat16 matrix with an odd `row_count` must be row-major and is zero-padded by a row.
void pack_panel(const MatrixView& right, std::int64_t panel_index, Word* panel);

/// Computes `left` x the first `column_count` columns of `panel`. `left` is row-major, with whole words per row.
void matmul_panel(const MatrixView& left, const Word* panel, std::int64_t column_count, float* output,
                  std::int64_t output_stride, bool accumulate);

}  // namespace espalier::panels

/// Multithreaded CPU matmuls with fp32 or bfloat16 operands and fp32 results.
namespace espalier::cpu {

/// `right` is [inner dimension, columns]. For bfloat16 the inner dimension must be even.
at::Tensor pack_matrix(const at::Tensor& right);

/// `left` has the dtype of the matrix that was packed into `packed`.
void matmul(const Backend& backend, const at::Tensor& left, const at::Tensor& packed, const at::Tensor& output,
            bool accumulate);

void matmul_lower_triangular(const Backend& backend, const at::Tensor& lower, const at::Tensor& packed,
                             const at::Tensor& output);

void accumulate_upper_gram(const Backend& backend, const at::Tensor& inputs, const at::Tensor& accumulator);

void accumulate_transposed_matmul(const Backend& backend, const at::Tensor& left, const at::Tensor& right,
                                  const at::Tensor& accumulator);

/// A row-major copy of the transpose of a row-major fp32 matrix.
at::Tensor transpose_copy(const at::Tensor& matrix);

}  // namespace espalier::cpu
