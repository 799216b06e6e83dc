#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

/// A bitmask is u8 [rows, ceil(columns / 8)], least significant bit first, with 1 for an unpruned element.
namespace espalier {

/// `keep_mask` is fp32, 1 or 0.
at::Tensor pack_bits(const at::Tensor& keep_mask);

/// The elements of `matrix` whose bit is set, in row-major order. Elements have at most 32 bits.
at::Tensor gather_masked(const at::Tensor& matrix, const at::Tensor& bitmask);
/// The i64 offset of each row in the result of `gather_masked`. CPU only.
at::Tensor compute_row_offsets(const at::Tensor& bitmask);
/// The inverse of `gather_masked`. Elements whose bit is clear are zero.
at::Tensor scatter_masked(const at::Tensor& values, const at::Tensor& bitmask, std::int64_t column_count);

}  // namespace espalier
