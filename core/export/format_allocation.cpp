#include "core/export/format_allocation.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "core/common/numbers.h"
#include "core/export/runtime_export.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/solvers/knapsack.h"

namespace espalier {
namespace {

constexpr std::size_t kCurvePointCount = 96;

/// Layers that must have the same format.
struct Item {
  std::vector<PlannedLayer*> layers;  ///< Those that allocation may change.
  std::vector<QuantScheme> schemes;   ///< The candidates.
  std::vector<KnapsackOption> options;
};

class FormatAllocator {
 public:
  FormatAllocator(const Model& model, const Recipe& recipe, CompressionPlan& plan)
      : model_(model),
        recipe_(recipe),
        plan_(plan),
        export_format_(select_export_format(recipe, model, plan)),
        tables_(list_embedding_layers(model, plan)) {
    const QuantScheme base_scheme = get_base_scheme(recipe, plan.layers);
    for (const WeightFormat& format : get_weight_formats()) {
      const bool is_candidate = export_format_ == ExportFormat::gguf ? format.gguf.has_value() : format.is_integer();
      if (is_candidate && (!recipe.runtime || supports_format(*recipe.runtime, format)))
        schemes_.push_back(make_format_scheme(format, base_scheme));
    }
    add_block_items();
    add_embedding_items();
  }

  std::vector<SizeCurvePoint> allocate(const LossPredictor& predict_losses) {
    for (const auto& [layer, item] : allocated_layers_) {
      const std::vector<double> losses = predict_losses(*layer, item->schemes);
      item->options.resize(losses.size());
      for (const auto& [option, scheme, loss] : std::views::zip(item->options, item->schemes, losses)) {
        if (!std::isfinite(loss)) throw std::runtime_error(layer->module + " has no finite sensitivity");
        option.bytes += estimate_bytes(*layer, scheme);
        option.loss += loss;
      }
    }

    const KnapsackFrontier frontier(
        {std::from_range, items_ | std::views::values | std::views::transform(&Item::options)});
    const std::span<const KnapsackOption> totals = frontier.get_totals();

    // Headers, padding and unquantized tensors are measured on the planned export, and depend a little on the formats.
    const std::int64_t limit = recipe_.file_size_limit.value();
    const std::int64_t min_bytes = apply_choices(frontier.get_choices(0));
    if (min_bytes > limit) {
      throw InputError("file size {} is infeasible: the {} export takes {} with the smallest formats{}",
                       format_byte_size(limit), get_format_info(export_format_).name, format_byte_size(min_bytes),
                       recipe_.runtime ? ", and pruning does not shrink it" : "");
    }
    std::int64_t overhead = min_bytes - totals.front().bytes;
    std::size_t index = totals.size();
    do {
      const auto end = std::ranges::upper_bound(totals.first(index), limit - overhead, {}, &KnapsackOption::bytes);
      index = std::max<std::ptrdiff_t>(1, end - totals.begin()) - 1;
      overhead = apply_choices(frontier.get_choices(index)) - totals[index].bytes;
    } while (totals[index].bytes + overhead > limit);

    std::vector<SizeCurvePoint> curve;
    const std::int64_t step = (totals.back().bytes - totals.front().bytes) / std::int64_t{kCurvePointCount};
    for (const KnapsackOption& total : totals) {
      const std::int64_t bytes = std::max(min_bytes, total.bytes + overhead);
      if (curve.empty() || bytes > curve.back().bytes + step || &total == &totals[index] || &total == &totals.back())
        curve.push_back({bytes, total.loss});
    }
    return curve;
  }

 private:
  const LinearGroupSpec& get_group(const PlannedLayer& layer) const {
    const BlockSpec& block = model_.get_config().blocks[layer.block];
    return block.get_group(block.find_projection(layer.label).value().group_index);
  }

  /// Equal for layers that the runtime stores in one tensor, fuses, or reads with one scheme.
  std::string get_item_key(const PlannedLayer& layer) const {
    const bool is_expert = layer.expert_index != kNoExpert;
    if (is_expert && export_format_ == ExportFormat::compressed_tensors) return "experts";
    const bool is_fused = recipe_.runtime == Runtime::vllm;
    return fmt::format("{} {} {}", layer.block, is_fused ? get_group(layer).projections.front().label : layer.label,
                       is_expert);
  }

  void add_layer(Item& item, PlannedLayer& layer) {
    if (item.layers.empty()) item.schemes = schemes_;
    const bool is_pruned = layer.config.sparsity.value_or(Sparsity{}).fraction > 0;
    std::erase_if(item.schemes,
                  [&, span = get_gguf_column_span(model_.get_config(), layer)](const QuantScheme& scheme) {
                    const WeightFormat& format = scheme.get_format();
                    return span % format.block_size != 0 || (is_pruned && !format.represents_zero);
                  });
    if (item.schemes.empty())
      throw InputError("no weight format fits the {} input features of {}", layer.columns, layer.module);
    item.layers.push_back(&layer);
    allocated_layers_.emplace_back(&layer, &item);
  }

  void add_block_items() {
    std::map<std::string, std::optional<QuantScheme>> fixed_schemes;
    std::vector<PlannedLayer*> free_layers;
    for (PlannedLayer& layer : plan_.layers) {
      if (layer.config.is_removed) continue;
      if (apply_layer_rules(recipe_, layer.module).is_allocated) {
        free_layers.push_back(&layer);
      } else if (recipe_.runtime) {
        fixed_schemes[get_item_key(layer)] = layer.config.quant_scheme;
      }
    }
    for (PlannedLayer* layer : free_layers) {
      const std::string key = get_item_key(*layer);
      if (fixed_schemes.contains(key)) {
        layer->config.quant_scheme = fixed_schemes.at(key);
      } else {
        add_layer(items_[key], *layer);
      }
    }
  }

  void add_embedding_items() {
    const bool is_directory = export_format_ == ExportFormat::compressed_tensors;
    if (recipe_.embedding_format != nullptr || export_format_ == ExportFormat::dense ||
        (is_directory && !can_quantize_tables(model_)))
      return;
    if (const int group_size = schemes_.front().group_size.value();
        group_size > 0 && tables_[0].columns % group_size != 0)
      return;
    if (!is_directory) add_layer(items_[kEmbeddingLabel], tables_[0]);
    if (recipe_.runtime == Runtime::transformers)
      tables_[0].config.quant_scheme = {QuantScheme::kMaxBits, schemes_.front().group_size, /*symmetric=*/true};
    if (!model_.has_tied_lm_head()) add_layer(items_[kLmHeadLabel], tables_[1]);
  }

  std::int64_t estimate_bytes(PlannedLayer layer, const QuantScheme& scheme) const {
    int copy_count = export_format_ == ExportFormat::dense ? 0 : 1;
    if (layer.block != kNoBlock) {
      if (export_format_ == ExportFormat::compressed_tensors && get_group(layer).stacked_experts.is_required)
        copy_count = 0;
    } else if (model_.has_tied_lm_head() && export_format_ == ExportFormat::gguf &&
               model_.get_config().gguf.requires_lm_head) {
      copy_count = 2;
    }
    layer.config.quant_scheme = scheme;
    const double sparsity = recipe_.runtime ? 0 : layer.config.sparsity.value_or(Sparsity{}).fraction;
    return copy_count *
           std::llround(compute_packed_bits(layer, sparsity, 0) * static_cast<double>(layer.rows * layer.columns) / 8);
  }

  /// Returns the size of the resulting export.
  std::int64_t apply_choices(const std::vector<std::size_t>& choices) {
    for (const auto& [item, choice] : std::views::zip(items_ | std::views::values, choices)) {
      for (PlannedLayer* layer : item.layers) layer->config.quant_scheme = item.schemes[choice];
    }
    plan_.embedding = tables_[0].config;
    plan_.lm_head = tables_[model_.has_tied_lm_head() ? 0 : 1].config;
    return compute_size_bound(model_, recipe_, plan_);
  }

  const Model& model_;
  const Recipe& recipe_;
  CompressionPlan& plan_;
  ExportFormat export_format_;
  std::array<PlannedLayer, 2> tables_;
  std::vector<QuantScheme> schemes_;
  std::map<std::string, Item> items_;
  std::vector<std::pair<PlannedLayer*, Item*>> allocated_layers_;  ///< In plan order.
};

}  // namespace

std::vector<SizeCurvePoint> allocate_formats(const Model& model, const Recipe& recipe,
                                             const LossPredictor& predict_losses, CompressionPlan& plan) {
  return FormatAllocator(model, recipe, plan).allocate(predict_losses);
}

CompressionPlan plan_with_prior_losses(const Model& model, const Recipe& recipe) {
  const auto predict_losses = [](const PlannedLayer& layer, std::span<const QuantScheme> schemes) {
    std::vector<double> losses;
    for (const QuantScheme& scheme : schemes)
      losses.push_back(static_cast<double>(layer.rows * layer.columns) *
                       std::pow(4, -compute_bits_per_weight(scheme, layer.columns)));
    return losses;
  };
  CompressionPlan plan = plan_compression(model, recipe);
  allocate_formats(model, recipe, predict_losses, plan);
  return plan;
}

}  // namespace espalier
