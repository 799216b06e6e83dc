#pragma once

#include "core/quantization/quant_params.h"

/// Without VNNI, onnxruntime's u8s8 matmul sums the products of two adjacent weights in int16. The sum saturates, which
/// corrupts the masks, unless the combined magnitude of the two codes is at most 128.
namespace espalier::sam {

/// Per-row 8-bit parameters with the smallest scale that satisfies the bound. The column count must be even.
WeightQuantParams fit_pair_bounded_params(const at::Tensor& weights);

/// Shrinks the pairs of `codes` that exceed the bound after rounding.
at::Tensor clamp_pairs(const at::Tensor& codes);

/// Whether the unsigned `codes` satisfy the bound after the zero point is subtracted.
bool has_bounded_pairs(const at::Tensor& codes, int bits);

}  // namespace espalier::sam
