#pragma once

#include "core/quantization/quant_params.h"

namespace espalier {

struct ScaleSearchSettings {
  QuantScheme quant_scheme;
  at::ScalarType model_dtype = at::kFloat;
  at::Tensor column_weights;  ///< fp32 [columns]: the weight of each column's squared error.
  /// A scalar: the largest magnitude in the layers that share a tensor-wide scale. Undefined: in the weights.
  at::Tensor max_magnitude;
};

/// Searches the scales that the scheme's format can store for those with the lowest error. `weights` is fp32.
WeightQuantParams search_quant_params(const Backend& backend, const at::Tensor& weights,
                                      const ScaleSearchSettings& settings);

}  // namespace espalier
