#include "core/export/runtime_export.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "core/common/files.h"
#include "core/export/expert_layout.h"
#include "core/export/format_allocation.h"
#include "core/export/llm_formats.h"
#include "core/export/model_card.h"
#include "core/models/llm/model.h"
#include "core/pipeline/llm/embeddings.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/project/stored_layer.h"

namespace espalier {
namespace {

/// Computes the kept-weight count of a `CompressedLayer`: unset if the layer is stored without a bitmask.
std::optional<std::int64_t> count_kept_weights(const Model& model, const PlannedLayer& layer, double sparsity) {
  if (!is_bitmask_smaller(layer, sparsity, 8 * static_cast<double>(get_element_size(model.get_dtype()))))
    return std::nullopt;
  return std::llround((1 - sparsity) * static_cast<double>(layer.rows * layer.columns));
}

void validate_fused_layers(const Model& model, const CompressedLayers& layers) {
  const auto get_scheme = [](const ExportedLayer& layer) {
    return layer.compressed ? layer.compressed->quant_scheme : std::nullopt;
  };
  for (int block = 0; block < model.get_config().get_block_count(); ++block) {
    for (const LinearGroupSpec& group : model.get_config().blocks[block].get_groups()) {
      const std::vector<ExportedLayer> fused = list_exported_layers(model, layers, block, group);
      for (const ExportedLayer& other : fused) {
        if (get_scheme(other) == get_scheme(fused.front())) continue;
        throw InputError("vLLM fuses {} with {}, so a layer rule must give both the same bits",
                         fused.front().source_module,
                         group.expert_count > 0 ? other.source_module : other.projection->label);
      }
    }
  }
}

std::int64_t compute_export_bytes(const Model& model, const CompressedLayers& layers, const RunRecord& run,
                                  ExportFormat format) {
  const std::string card = make_placeholder_card(run, format);
  return static_cast<std::int64_t>(
      plan_export(model, layers, {format, get_public_name(run.model.name), card, false, run.recipe.runtime})
          .get_byte_count());
}

Recipe find_min_sparsity(Recipe recipe, const Model& model) {
  constexpr int kSteps = 10000;
  constexpr int kMaxStep = 9900;
  const auto compute_size_at = [&](int step) {
    recipe.sparsity = Sparsity{.fraction = static_cast<double>(step) / kSteps};
    return compute_size_bound(model, recipe, plan_compression(model, recipe));
  };
  // At the first step no bitmask pays off, so the size is that without pruning.
  if (const std::int64_t unpruned_bytes = compute_size_at(1); unpruned_bytes <= *recipe.file_size_limit) {
    recipe.sparsity.reset();
    if (recipe.quantization || recipe.expert_sparsity) return recipe;
    throw InputError("the model packs into {} with no pruning; omit the file size, or request a smaller one",
                     format_byte_size(unpruned_bytes));
  }
  if (const std::int64_t min_bytes = compute_size_at(kMaxStep); min_bytes > *recipe.file_size_limit) {
    throw InputError(
        "file size {} is infeasible: 99% sparsity still needs {}, as embeddings and bitmasks do not shrink",
        format_byte_size(*recipe.file_size_limit), format_byte_size(min_bytes));
  }
  const auto steps = std::views::iota(1, kMaxStep + 1);
  const int step = *std::ranges::partition_point(
      steps, [&](int candidate) { return compute_size_at(candidate) > *recipe.file_size_limit; });
  recipe.sparsity = Sparsity{.fraction = static_cast<double>(step) / kSteps};
  return recipe;
}

}  // namespace

ExportFormat select_export_format(const Recipe& recipe, const Model& model, const CompressionPlan& plan) {
  if (!recipe.runtime) return ExportFormat::packed;
  if (recipe.runtime == Runtime::llama_cpp) return ExportFormat::gguf;
  const bool is_quantized =
      std::ranges::any_of(plan.layers, [](const PlannedLayer& layer) { return layer.config.quant_scheme.has_value(); });
  const bool loads_quantized = !model.get_config().family.has_transposed_weights;
  return is_quantized && loads_quantized ? ExportFormat::compressed_tensors : ExportFormat::dense;
}

std::int64_t compute_size_bound(const Model& model, const Recipe& recipe, const CompressionPlan& plan) {
  constexpr std::int64_t kCardMarginBytes = 1000;
  return compute_export_bytes(model, get_compressed_layers(model, plan), {.recipe = recipe, .plan = plan},
                              select_export_format(recipe, model, plan)) +
         kCardMarginBytes;
}

CompressedLayers get_compressed_layers(const Model& model, const CompressionPlan& plan) {
  CompressedLayers layers;
  for (const PlannedLayer& planned : plan.layers) {
    if (planned.config.is_removed) layers[planned.module] = {.module = planned.module, .is_removed = true};
    if (planned.config.is_skipped()) continue;
    layers[planned.module] = {
        .module = planned.module,
        .weight = model.get_tensor_layout(planned.module + ".weight"),
        .is_transposed = model.get_config().family.has_transposed_weights,
        .quant_scheme = planned.config.quant_scheme,
        .kept_count = count_kept_weights(model, planned, planned.config.sparsity.value_or(Sparsity{}).fraction),
        .quantizes_input = planned.config.activation_bits.has_value()};
  }
  for (const PlannedLayer& table : list_embedding_layers(model, plan)) {
    if (!table.config.quant_scheme) continue;
    validate_layer_config(table, {&table, 1});
    layers[table.module] = {.module = table.module,
                            .weight = model.get_tensor_layout(table.module + ".weight"),
                            .quant_scheme = table.config.quant_scheme};
  }
  return layers;
}

CompressedLayers get_compressed_layers(const Model& model, const Project& project, const RunRecord& run) {
  if (!std::ranges::equal(run.plan.layers, run.layers, {}, &PlannedLayer::module, &LayerRecord::name)) {
    throw InputError("run {} is corrupt: its plan does not match its layers", run.id);
  }
  CompressedLayers layers = get_compressed_layers(model, run.plan);
  for (const auto& [planned, record] : std::views::zip(run.plan.layers, run.layers)) {
    if (planned.config.is_skipped()) continue;
    CompressedLayer& layer = layers.at(planned.module);
    layer.kept_count = count_kept_weights(model, planned, record.sparsity);
    layer.load = [project, id = run.id, record] {
      return project.read_layer_tensors(id, record, stored::list_weight_tensors());
    };
  }
  for (const char* label : {kEmbeddingLabel, kLmHeadLabel}) {
    if (const auto table = load_embedding_layer(model, project, run, label)) layers[table->module] = *table;
  }
  return layers;
}

ExportSizes compute_export_sizes(const Model& model, const CompressedLayers& layers, const RunRecord& run) {
  const std::int64_t packed_bytes = compute_export_bytes(model, layers, run, ExportFormat::packed);
  if (!run.recipe.runtime) return {packed_bytes, packed_bytes};
  return {packed_bytes, compute_export_bytes(model, layers, run, select_export_format(run.recipe, model, run.plan))};
}

Recipe resolve_size_limit(Recipe recipe, const Model& model) {
  if (recipe.prunes_to_size()) return find_min_sparsity(std::move(recipe), model);
  recipe.sparsity.reset();
  if (recipe.allocates_formats()) return recipe;
  const std::string runtime = to_string(recipe.runtime.value());
  if (!recipe.quantization) {
    throw InputError("{} only prunes, and pruning does not shrink the export for {}. Use a method that quantizes",
                     get_method_info(recipe.method).name, runtime);
  }
  validate_for_runtime(recipe, model);
  if (const std::int64_t bytes = compute_size_bound(model, recipe, plan_compression(model, recipe));
      bytes > recipe.file_size_limit) {
    throw InputError(
        "file size {} is infeasible: the export for {} takes {} at {} bits, and pruning does not shrink it",
        format_byte_size(*recipe.file_size_limit), runtime, format_byte_size(bytes), recipe.quantization->bits);
  }
  return recipe;
}

void validate_for_runtime(const Recipe& recipe, const Model& model) {
  const CompressionPlan plan =
      recipe.allocates_formats() ? plan_with_prior_losses(model, recipe) : plan_compression(model, recipe);
  const CompressedLayers layers = get_compressed_layers(model, plan);
  if (!recipe.runtime) return;

  const ExportFormat format = select_export_format(recipe, model, plan);
  try {
    if (recipe.runtime == Runtime::vllm) validate_fused_layers(model, layers);
    plan_export(model, layers, {.format = format, .runtime = recipe.runtime});
  } catch (const InputError& error) {
    throw InputError("the runtime {} could not load this run as {}: {}", to_string(*recipe.runtime),
                     get_format_info(format).name, error.what());
  }
}

}  // namespace espalier
