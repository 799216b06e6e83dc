#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/config/compression_plan.h"
#include "core/models/llm/model.h"
#include "core/project/run_analysis.h"

/// Selects a weight format per tensor, for the lowest predicted KL within a recipe's file size limit.
namespace espalier {

/// Returns the KL that each of `schemes` would cause in `layer`.
using LossPredictor =
    std::function<std::vector<double>(const PlannedLayer& layer, std::span<const QuantScheme> schemes)>;

/// Sets the formats of the layers of `plan` that `recipe` leaves to allocation, and returns the predicted KL of other
/// sizes too. Throws InputError if the smallest formats exceed the limit.
std::vector<SizeCurvePoint> allocate_formats(const Model& model, const Recipe& recipe,
                                             const LossPredictor& predict_losses, CompressionPlan& plan);

/// A plan of about the final size, before there are statistics: all weights count as equally sensitive.
CompressionPlan plan_with_prior_losses(const Model& model, const Recipe& recipe);

}  // namespace espalier
