#pragma once

#include <optional>

#include "core/config/recipe.h"
#include "core/models/sam/quantized_modules.h"
#include "core/pipeline/sam/attention_solver.h"
#include "core/pipeline/sam/calibration.h"
#include "core/quantization/quant_params.h"
#include "core/solvers/hessian.h"

namespace espalier::sam {

/// All matrices are in the basis of the transformed input.
struct SolvedLayer {
  Layer layer;
  LayerParams params;
  at::Tensor original_weights;                    ///< Before quantization.
  std::optional<WeightQuantParams> quant_params;  ///< Unset if the weights are not quantized.
  at::Tensor codes;
  at::Tensor hessian;
  CholeskyFactor cholesky_factor;
  at::Tensor input_sample;

  void set_codes(at::Tensor new_codes);
};

/// Fits the input transform and quantizer, and quantizes the weights. `affine` includes any attention transform.
SolvedLayer solve_layer(const Backend& backend, const Recipe& recipe, const Sublayer& sublayer, const Layer& layer,
                        const Affine& affine, const LayerStatistics& statistics);

struct SolvedSublayer {
  std::vector<SolvedLayer> layers;
  std::optional<SolvedAttention> attention;

  void store(StateDict& tensors, const Sublayer& sublayer) const {
    for (const SolvedLayer& layer : layers) layer.params.store(tensors, layer.layer.module);
    if (attention) attention->params.store(tensors, sublayer);
  }
};

}  // namespace espalier::sam
