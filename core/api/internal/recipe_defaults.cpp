#include "core/api/internal/recipe_defaults.h"

#include <algorithm>

#include "core/export/runtime_export.h"
#include "core/models/llm/generation.h"
#include "core/pipeline/llm/layer_plan.h"

namespace espalier {

Recipe resolve_recipe(Recipe recipe, const Model& model, std::optional<std::int64_t> gpu_capacity) {
  recipe = apply_default_compression(recipe);
  validate_settings(recipe, ModelKind::language);
  const ModelConfig& config = model.get_config();
  // transformers reads only symmetric quantization of experts.
  if (recipe.quantization && recipe.runtime && config.get_expert_count() > 0) recipe.quantization->symmetric = true;
  if (recipe.quantization && !recipe.has_fixed_groups())
    recipe.quantization = get_base_scheme(recipe, list_layers(model));
  if (recipe.file_size_limit) recipe = resolve_size_limit(recipe, model);
  validate_for_runtime(recipe, model);

  CalibrationSpec& calibration = recipe.calibration;
  if (!calibration.sample_count) calibration.sample_count = gpu_capacity ? 128 : 32;
  calibration.sequence_length = resolve_sequence_length(calibration.sequence_length, gpu_capacity ? 2048 : 512, config);
  if (calibration.source.empty() && !can_generate(model, gpu_capacity, *calibration.sequence_length))
    calibration.source = "c4";
  recipe.evaluation.sequence_length =
      resolve_sequence_length(recipe.evaluation.sequence_length, *calibration.sequence_length, config);
  return recipe;
}

int resolve_sequence_length(std::optional<int> requested, int default_length, const ModelConfig& config) {
  if (requested > config.context_length) {
    throw InputError("sequence length {} exceeds the model's context length of {}{}{}", *requested,
                     config.context_length, config.context_limit_reason.empty() ? "" : ": ",
                     config.context_limit_reason);
  }
  return requested.value_or(std::min(default_length, config.context_length));
}

}  // namespace espalier
