#pragma once

#include "core/config/recipe.h"
#include "core/models/sam/quantized_modules.h"
#include "core/pipeline/sam/calibration.h"
#include "core/quantization/quant_params.h"

/// Clipping range selection for each method. Searches minimize mean(|error|^2.4).
namespace espalier::sam {

/// Takes the channel extrema from `sample`, for activations of which only a sample is available.
ActivationStatistics compute_activation_statistics(const at::Tensor& sample);

ActivationQuantizer fit_static_quantizer(const ActivationStatistics& activations, int bits, Method method);
/// `sample` is [..., channels]; each row of `channels` values gets its own range.
ActivationQuantizer fit_per_token_quantizer(const at::Tensor& sample, int bits);

/// One scale and zero point per row.
WeightQuantParams fit_weight_params(const Backend& backend, const at::Tensor& weights, const QuantScheme& scheme,
                                    Method method);

}  // namespace espalier::sam
