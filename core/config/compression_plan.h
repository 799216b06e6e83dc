#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/config/recipe.h"

namespace espalier {

inline constexpr int kNoExpert = -1;
/// The `PlannedLayer::block` and labels of the embedding and lm_head. The labels also name their run artifacts.
inline constexpr int kNoBlock = -1;
inline constexpr const char* kEmbeddingLabel = "embedding";
inline constexpr const char* kLmHeadLabel = "lm_head";

/// How one weight matrix is compressed.
struct LayerConfig {
  std::optional<Sparsity> sparsity;
  std::optional<QuantScheme> quant_scheme;  ///< Its group size is set.
  std::optional<int> activation_bits;       ///< Of the layer's input. Unset: not quantized.
  std::optional<int> mask_block_size;       ///< Set if the mask is selected in blocks of this many columns.

  bool is_removed = false;  ///< The layer's expert is removed. The other members are then unset.

  /// Whether the layer has no compressed weights.
  bool is_skipped() const { return !sparsity && !quant_scheme; }
  std::optional<int> get_bits() const {
    return quant_scheme.transform([](const auto& scheme) { return scheme.bits; });
  }
  bool operator==(const LayerConfig&) const = default;
};

struct PlannedLayer {
  std::string module;  ///< Such as "model.layers.3.mlp.down_proj".
  std::string label;   ///< Its role in the block, such as "down_proj".
  int block = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  LayerConfig config;
  int expert_index = kNoExpert;

  bool operator==(const PlannedLayer&) const = default;
};

/// What a run does to each weight matrix. It is stored with the run, so that exports, sizes and views need not
/// interpret the recipe.
struct CompressionPlan {
  std::vector<PlannedLayer> layers;  ///< The linear layers of the blocks, in solve order.
  LayerConfig embedding;
  LayerConfig lm_head;
  /// False until the steps that need calibration statistics, such as sparsity allocation, have been applied.
  bool is_final = false;

  /// Returns the empty config for a module that the plan does not list.
  LayerConfig get_config(const std::string& module) const;
  std::span<const PlannedLayer> get_block_layers(int block) const;
  /// In ascending order.
  std::vector<int> list_removed_experts(int block) const;
  bool operator==(const CompressionPlan&) const = default;
};

/// The outcome of a recipe and its layer rules for one module.
struct RuleResult {
  LayerConfig config;
  bool has_rule = false;
  bool has_sparsity_override = false;  ///< A rule skips the module or sets its sparsity.
  bool is_allocated = false;           ///< Allocation selects the module's format. Until then, it has 8 bits.
};

/// The only interpreter of layer rules. A rule's bits take the group size and symmetry of `base_scheme`.
RuleResult apply_layer_rules(const Recipe& recipe, const std::string& module, const QuantScheme& base_scheme = {});

/// The config of a layer with this `sparsity` and these `bits` under the method and runtime of `recipe`. A sparsity of
/// 0, and 16 bits, mean none.
LayerConfig make_layer_config(const Recipe& recipe, std::optional<Sparsity> sparsity, std::optional<int> bits,
                              const QuantScheme& base_scheme);

/// The recipe's scheme, or the default one. An unset group size becomes the largest of 128, 64 and 32 that divides the
/// columns of all `layers`, or else one group per row.
QuantScheme get_base_scheme(const Recipe& recipe, std::span<const PlannedLayer> layers);

/// The scheme of `format`. An integer format takes the group size and symmetry of `base_scheme`.
QuantScheme make_format_scheme(const WeightFormat& format, QuantScheme base_scheme);
/// Substitutes the format's fallback if its blocks do not divide `column_count`.
void apply_fallback_format(LayerConfig& config, std::int64_t column_count);
/// Including the scales and zero points.
double compute_bits_per_weight(const QuantScheme& scheme, std::int64_t column_count);

/// Sets the config of each of `layers`, and of the embedding and lm_head, from `recipe`. Validates nothing.
CompressionPlan make_plan(const Recipe& recipe, std::vector<PlannedLayer> layers);

/// Throws InputError, listing the valid sizes, if `layer.config` does not fit the layer's shape or cannot represent
/// its pruned weights. The valid sizes are those that fit all `layers`.
void validate_layer_config(const PlannedLayer& layer, std::span<const PlannedLayer> layers);

/// Such as "q4_k 62%, q6_k 38%; embedding q5_k", with each format's share of the linear layers' weights.
std::string describe_formats(const CompressionPlan& plan);
/// The name of the weight format, or "unquantized".
std::string_view get_format_name(const LayerConfig& config);

/// One flat object per layer, then those of the embedding and lm_head, whose block is -1. Omits `is_final`.
nlohmann::json to_plan_rows(const CompressionPlan& plan);
/// Throws InputError for a config that is out of range.
CompressionPlan parse_plan_rows(const nlohmann::json& rows);

}  // namespace espalier
