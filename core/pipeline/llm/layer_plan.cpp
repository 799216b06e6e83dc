#include "core/pipeline/llm/layer_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

namespace espalier {
namespace {

bool has_sparsity_override(const Recipe& recipe, const PlannedLayer& layer) {
  return apply_layer_rules(recipe, layer.module).has_sparsity_override;
}

void absorb_rules(CompressionPlan& plan, const Recipe& recipe) {
  const double overall_sparsity = recipe.sparsity.value().fraction;
  double prune_count = 0;
  double unconstrained_count = 0;
  for (const PlannedLayer& layer : plan.layers) {
    if (layer.config.is_removed) continue;
    const auto weight_count = static_cast<double>(layer.rows * layer.columns);
    const bool is_fixed = has_sparsity_override(recipe, layer);
    prune_count +=
        weight_count * (overall_sparsity - (is_fixed ? layer.config.sparsity.value_or(Sparsity{}).fraction : 0));
    if (!is_fixed) unconstrained_count += weight_count;
  }
  if (prune_count <= 0 || prune_count >= unconstrained_count) {
    throw InputError("--absorb: {:.4g}% sparsity is infeasible with these layer rules; the other layers would need {}",
                     100 * overall_sparsity, prune_count <= 0 ? "a sparsity <= 0" : "a sparsity >= 100%");
  }
  for (PlannedLayer& layer : plan.layers) {
    if (!layer.config.is_removed && !has_sparsity_override(recipe, layer))
      layer.config.sparsity = {.fraction = prune_count / unconstrained_count};
  }
}

/// Loaders require the same number of experts in every block.
int count_removed_experts(const ModelConfig& config, double expert_sparsity) {
  const int expert_count = config.get_expert_count();
  if (expert_count == 0)
    throw InputError("this {} model has no experts to remove. Omit the expert sparsity", config.family.name);
  const std::int64_t selected_count = std::ranges::find(config.blocks, expert_count, &BlockSpec::get_expert_count)
                                          ->find_operation<MoeSpec>()
                                          ->selected_count;
  const auto removed_count = static_cast<int>(std::lround(expert_sparsity * expert_count));
  if (removed_count < 1 || removed_count > expert_count - selected_count) {
    throw InputError(
        "an expert sparsity of {} removes {} of {} experts. It must remove at least 1, and leave the {} that each "
        "token selects",
        expert_sparsity, removed_count, expert_count, selected_count);
  }
  return removed_count;
}

void remove_experts(CompressionPlan& plan, const ModelConfig& config, const Recipe& recipe,
                    std::span<const std::vector<ExpertUsage>> expert_usage) {
  const int removed_count = count_removed_experts(config, recipe.expert_sparsity.value());
  std::vector<std::set<int>> removed_experts;
  for (int block = 0; block < config.get_block_count(); ++block) {
    std::vector<int> ranking(std::from_range, std::views::iota(0, config.blocks[block].get_expert_count()));
    if (!expert_usage.empty())
      std::ranges::stable_sort(ranking, {}, [&](int index) { return expert_usage[block].at(index).saliency; });
    removed_experts.emplace_back(std::from_range, ranking | std::views::take(removed_count));
  }
  for (PlannedLayer& layer : plan.layers) {
    if (layer.expert_index == kNoExpert) continue;
    const bool is_output = config.blocks[layer.block].find_projection(layer.label).value().group_index % 2 == 1;
    if (removed_experts[layer.block].contains(layer.expert_index)) {
      layer.config = {.is_removed = true};
    } else if (recipe.method == Method::refined && is_output && layer.config.is_skipped() &&
               !apply_layer_rules(recipe, layer.module).has_rule) {
      // The regression of `refined` lets the remaining experts offset the removal, even if nothing else is compressed.
      layer.config.sparsity = Sparsity{};
    }
  }
}

constexpr double kRowOffsetBits = 64;

double get_value_bits(const PlannedLayer& layer, double unquantized_bits) {
  return layer.config.quant_scheme ? layer.config.quant_scheme->bits : unquantized_bits;
}

double get_mask_bits(const PlannedLayer& layer) {
  return 1 + kRowOffsetBits / static_cast<double>(layer.columns);
}

double get_dtype_bits(const Model& model) {
  return 8 * static_cast<double>(get_element_size(model.get_dtype()));
}

}  // namespace

std::vector<PlannedLayer> list_layers(const Model& model) {
  std::vector<PlannedLayer> layers;
  for (int block = 0; block < model.get_config().get_block_count(); ++block) {
    for (const LinearGroupSpec& group : model.get_config().blocks[block].get_groups()) {
      for (const GroupLayer& layer : group.list_layers()) {
        layers.push_back({model.get_module_name(block, layer.get_module_name()),
                          layer.projection->label,
                          block,
                          layer.projection->out_features,
                          group.in_features,
                          {},
                          layer.expert_index.value_or(kNoExpert)});
      }
    }
  }
  return layers;
}

CompressionPlan plan_compression(const Model& model, const Recipe& recipe,
                                 std::span<const std::vector<ExpertUsage>> expert_usage) {
  CompressionPlan plan = make_plan(recipe, list_layers(model));
  for (const LayerRule& rule : recipe.layer_rules) {
    if (std::ranges::any_of(plan.layers, [&](const PlannedLayer& layer) { return rule.matches_module(layer.module); }))
      continue;
    throw InputError("the pattern \"{}\" matches no layer; layer names range from {} to {}", rule.pattern,
                     plan.layers.front().module, plan.layers.back().module);
  }
  if (recipe.expert_sparsity) remove_experts(plan, model.get_config(), recipe, expert_usage);
  if (recipe.compensate_layer_rules && !recipe.file_size_limit) absorb_rules(plan, recipe);
  if (!recipe.expert_sparsity && std::ranges::all_of(plan.layers, &LayerConfig::is_skipped, &PlannedLayer::config)) {
    throw InputError("the layer rules leave no layer to compress");
  }
  for (PlannedLayer& layer : plan.layers) {
    apply_fallback_format(layer.config, get_gguf_column_span(model.get_config(), layer));
    validate_layer_config(layer, plan.layers);
  }
  validate_input_formats(plan, model.get_config());

  apply_fallback_format(plan.embedding, model.get_config().embedding_dim);
  plan.lm_head = plan.embedding;
  if (recipe.embedding_format == nullptr) return plan;
  validate_layer_config(list_embedding_layers(model, plan).front(), plan.layers);
  if (!recipe.runtime || recipe.runtime == Runtime::llama_cpp) return plan;
  if (!can_quantize_tables(model)) {
    throw InputError(
        "the runtime {} loads no quantized embedding or lm_head if they are tied, or in a multimodal model. Omit the "
        "embedding format",
        to_string(*recipe.runtime));
  }
  plan.embedding.quant_scheme->symmetric = true;
  if (recipe.runtime == Runtime::vllm || !is_loadable_embedding(*plan.embedding.quant_scheme)) plan.embedding = {};
  return plan;
}

std::span<const PlannedLayer> get_group_layers(const CompressionPlan& plan, const ModelConfig& config, int block,
                                               std::size_t group_index) {
  std::span<const PlannedLayer> layers = plan.get_block_layers(block);
  for (std::size_t index = 0;; ++index) {
    const std::vector<GroupLayer> expected = config.blocks[block].get_group(index).list_layers();
    const auto has_same_rows = [](const PlannedLayer& planned, const GroupLayer& layer) {
      return planned.rows == layer.projection->out_features;
    };
    if (!std::ranges::equal(layers | std::views::take(expected.size()), expected, has_same_rows)) {
      throw InputError("the run is corrupt: its plan of block {} does not match the model", block);
    }
    if (index == group_index) return layers.first(expected.size());
    layers = layers.subspan(expected.size());
  }
}

std::array<PlannedLayer, 2> list_embedding_layers(const Model& model, const CompressionPlan& plan) {
  const auto make_layer = [&](const std::string& module, const char* label, const LayerConfig& config) {
    const std::vector<std::int64_t>& shape = model.get_tensor_layout(module + ".weight").shape;
    return PlannedLayer{module, label, kNoBlock, shape.at(0), shape.at(1), config};
  };
  return {make_layer(model.get_embedding_name(), kEmbeddingLabel, plan.embedding),
          make_layer(model.get_lm_head_name(), kLmHeadLabel, plan.lm_head)};
}

bool can_quantize_tables(const Model& model) {
  return !model.has_tied_lm_head() && !model.get_config().is_multimodal;
}

std::int64_t get_gguf_column_span(const ModelConfig& config, const PlannedLayer& layer) {
  if (layer.block == kNoBlock) return layer.columns;
  const BlockSpec& block = config.blocks[layer.block];
  const BlockSpec::ProjectionLocation location = block.find_projection(layer.label).value();
  const Projection& projection = block.get_group(location.group_index).projections[location.index_in_group];
  return layer.columns / std::max<std::int64_t>(1, std::ssize(projection.gguf_column_order));
}

void apply_block_plan(const CompressionPlan& plan, const ModelConfig& config, int block_index, DecoderBlock& block) {
  block.remove_experts(plan.list_removed_experts(block_index));
  for (const PlannedLayer& layer : plan.get_block_layers(block_index)) {
    if (!layer.config.activation_bits) continue;
    block.linear_groups[config.blocks[block_index].find_projection(layer.label).value().group_index].input_format =
        &layer.config.quant_scheme.value().get_format();
  }
}

void validate_input_formats(const CompressionPlan& plan, const ModelConfig& config) {
  if (std::ranges::none_of(plan.layers,
                           [](const PlannedLayer& layer) { return layer.config.activation_bits.has_value(); }))
    return;
  for (int block = 0; block < config.get_block_count(); ++block) {
    for (std::size_t group_index = 0; group_index < config.blocks[block].get_group_count(); ++group_index) {
      const std::span<const PlannedLayer> layers = get_group_layers(plan, config, block, group_index);
      for (const PlannedLayer& layer : layers) {
        if (layer.config.activation_bits == layers.front().config.activation_bits) continue;
        throw InputError("{} and {} share their input, so either both or neither must be W8A8", layers.front().module,
                         layer.label);
      }
    }
  }
}

bool is_bitmask_smaller(const PlannedLayer& layer, double sparsity, double unquantized_bits) {
  if (layer.config.quant_scheme && layer.config.quant_scheme->get_format().has_levels()) return false;
  return get_value_bits(layer, unquantized_bits) * sparsity > get_mask_bits(layer);
}

double compute_packed_bits(const PlannedLayer& layer, double sparsity, double unquantized_bits) {
  const std::optional<QuantScheme>& scheme = layer.config.quant_scheme;
  const double value_bits = get_value_bits(layer, unquantized_bits);
  const double weight_bits = is_bitmask_smaller(layer, sparsity, unquantized_bits)
                                 ? value_bits * (1 - sparsity) + get_mask_bits(layer)
                                 : value_bits;
  return scheme ? weight_bits + (compute_bits_per_weight(*scheme, layer.columns) - value_bits) : weight_bits;
}

std::int64_t get_checkpoint_bytes(const Model& model) {
  std::int64_t bytes = 0;
  for (const auto& [name, layout] : model.get_checkpoint().get_layouts())
    bytes += static_cast<std::int64_t>(layout.get_byte_count());
  return bytes;
}

void clear_ineffective_sparsity(CompressionPlan& plan, const Recipe& recipe, const Model& model) {
  for (PlannedLayer& layer : plan.layers) {
    std::optional<Sparsity>& sparsity = layer.config.sparsity;
    if (sparsity && !has_sparsity_override(recipe, layer) &&
        !is_bitmask_smaller(layer, sparsity->fraction, get_dtype_bits(model)))
      sparsity = Sparsity{};
  }
}

}  // namespace espalier
