#pragma once

#include <ATen/core/Tensor.h>

#include "core/backend/backend.h"
#include "core/config/recipe.h"
#include "core/kernels/level_fitting.h"

namespace espalier {

/// A weight dequantizes as `WeightFormat` defines, and is then rounded to the model dtype.
struct WeightQuantParams {
  at::Tensor scales;       ///< fp32 [rows, groups], exact in fp16 and, without `super_scales`, in the model dtype.
  at::Tensor zero_points;  ///< fp32 [rows, groups], with integer values.
  int bits = 0;
  const WeightFormat* level_format = nullptr;  ///< Set for a format with `levels`.
  at::Tensor super_scales;                     ///< fp32 [rows, super-blocks]. Optional.
  at::Tensor super_offsets;

  float get_max_code() const { return static_cast<float>((1 << bits) - 1); }
  /// The nearest code to each of the fp32 weights, as fp32.
  at::Tensor quantize(const at::Tensor& weights) const;
  /// Returns fp32 weights, not yet rounded to the model dtype.
  at::Tensor dequantize(const at::Tensor& codes) const;

  // A weight is level x scale + offset, with these [rows, groups] tensors.
  kernels::LevelSet get_level_set() const;
  at::Tensor compute_scales() const;
  at::Tensor compute_offsets() const;
  /// The code of the level nearest to each of the fp32 `values`, as fp32. Requires `level_format`.
  at::Tensor encode_levels(const at::Tensor& values) const;

  WeightQuantParams narrow_rows(std::int64_t first_row, std::int64_t row_count) const;
};

/// Fits each group by the `scale_fit` of the scheme's format, which has no `levels`. `quant_scheme.group_size` must be
/// set.
WeightQuantParams fit_quant_params(const at::Tensor& weights, const QuantScheme& quant_scheme,
                                   at::ScalarType model_dtype);

/// Searches clipping ratios per group for the lowest squared error, weighted by `column_weights`. The format has no
/// `levels`.
WeightQuantParams search_clipped_params(const Backend& backend, const at::Tensor& weights,
                                        const at::Tensor& column_weights, const QuantScheme& quant_scheme,
                                        at::ScalarType model_dtype);

kernels::LevelSet make_level_set(const WeightFormat& format);

/// Rounds fp32 `weights` to `model_dtype`, saturating instead of overflowing.
at::Tensor round_to_dtype(at::ScalarType model_dtype, const at::Tensor& weights);

/// Simulates compressed-tensors' dynamic symmetric quantization of the last axis, to int8 or fp8.
at::Tensor round_per_token(const at::Tensor& activations, const WeightFormat& format);

}  // namespace espalier
