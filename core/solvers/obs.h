#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "core/config/recipe.h"
#include "core/quantization/quant_params.h"
#include "core/solvers/hessian.h"

namespace espalier {

struct ObsConfig {
  std::optional<Sparsity> sparsity;            ///< The pruning that the OBS update performs.
  int mask_block_size = 128;                   ///< The number of columns whose unstructured mask is selected together.
  std::vector<std::int64_t> layer_row_counts;  ///< Per stacked layer. Each layer reaches `sparsity` separately.
  std::optional<WeightQuantParams> quant_params;
  at::ScalarType model_dtype = at::kFloat;
};

/// All fp32 [rows, columns].
struct ObsResult {
  at::Tensor weights;
  at::Tensor keep_mask;
  at::Tensor codes;   ///< Undefined without `quant_params`.
  at::Tensor errors;  ///< (W - W') U^-1, whose sum of squares is the damped output error.
};

/// The OBS update of SparseGPT, GPTQ and their combination: prunes or quantizes one column at a time, and updates the
/// later columns to compensate for the error. Weights that `keep_mask` prunes stay pruned.
ObsResult run_obs_update(const Backend& backend, const at::Tensor& weights, const at::Tensor& keep_mask,
                         const CholeskyFactor& factor, const ObsConfig& config);

/// Computes ObsResult::errors for any `delta` = W - W'.
at::Tensor compute_obs_errors(const Backend& backend, const at::Tensor& delta, const CholeskyFactor& factor);

}  // namespace espalier
