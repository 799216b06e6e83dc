#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "core/config/compression_plan.h"
#include "core/config/recipe.h"
#include "core/quantization/scale_search.h"

namespace espalier {

/// The Fisher matrix G of a layer's outputs: the covariance of the loss gradients with respect to them.
struct OutputFisher {
  at::Tensor row_weights;  ///< G's diagonal.
  /// (G + I)^-1 per diagonal block, with G scaled to a unit diagonal. Empty if rows are treated as independent.
  std::vector<at::Tensor> inverse_fisher_blocks;
};

struct SolverLayer {
  std::int64_t row_count = 0;
  LayerConfig config;
  OutputFisher output_fisher;  ///< For `refined`.
};

/// Stacked layers with a common input, and the calibration statistics of that input.
struct SolverProblem {
  at::Tensor weights;  ///< [rows, columns], in the model dtype.
  std::vector<SolverLayer> layers;
  at::Tensor hessian;
  std::int64_t token_count = 0;
  double distinct_fraction = 1;  ///< `token_count` times this is the effective sample count.
  /// For `refined`: E[(y_reference - y) x^T], [rows, columns], where y_reference is the reference model's output.
  at::Tensor error_input_covariance;
  at::Tensor max_magnitude;  ///< Set if `weights` are only some rows of the tensor: the largest magnitude in all of it.

  /// `ScaleSearchSettings` for a layer with `quant_scheme`. The layers of a problem share a tensor-wide scale.
  ScaleSearchSettings make_search_settings(const QuantScheme& quant_scheme, const at::Tensor& column_weights) const {
    ScaleSearchSettings settings{quant_scheme, weights.scalar_type(), column_weights, max_magnitude};
    if (quant_scheme.get_format().scale_fit == ScaleFit::e4m3 && !max_magnitude.defined())
      settings.max_magnitude = weights.abs().max().to(at::kFloat);
    return settings;
  }
};

/// One layer's result. Matrices are [rows, columns], and only `weights` is defined for a skipped layer.
struct LayerSolution {
  at::Tensor weights;    ///< In the model dtype.
  at::Tensor keep_mask;  ///< fp32, 1 or 0.
  std::optional<WeightQuantParams> quant_params;
  at::Tensor codes;      ///< fp32, defined only with `quant_params`.
  at::Tensor error_map;  ///< Each weight's contribution to the damped output error.
  double damping = 0;
  at::Tensor inverse_diagonal;  ///< The diagonal of the damped H^-1, [columns]. Optional.
};

}  // namespace espalier
