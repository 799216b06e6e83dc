#pragma once

#include <optional>

#include "core/backend/backend.h"
#include "core/config/recipe.h"
#include "core/models/llm/model.h"

namespace espalier {

/// Fills the unset fields of `recipe` with defaults. Throws InputError if it is invalid for `model`.
/// `gpu_capacity` is the GPU's memory in bytes, or unset for the CPU.
Recipe resolve_recipe(Recipe recipe, const Model& model, std::optional<std::int64_t> gpu_capacity);

/// Returns `requested`, or else min(`default_length`, context length). Throws InputError if `requested` exceeds the
/// context length.
int resolve_sequence_length(std::optional<int> requested, int default_length, const ModelConfig& config);

}  // namespace espalier
