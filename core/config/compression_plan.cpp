#include "core/config/compression_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <tuple>

#include "core/common/errors.h"
#include "core/common/json.h"

namespace espalier {
namespace {

using Json = nlohmann::json;

/// A group size is valid for every layer only if it divides this.
std::int64_t compute_column_gcd(std::span<const PlannedLayer> layers) {
  std::int64_t divisor = 0;
  for (const PlannedLayer& layer : layers) divisor = std::gcd(divisor, layer.columns);
  return divisor;
}

void validate_divisibility(std::string_view option_name, int size, std::int64_t min_suggested_size,
                           const PlannedLayer& layer, std::span<const PlannedLayer> layers) {
  if (size == 0 || layer.columns % size == 0) return;
  const std::int64_t column_gcd = compute_column_gcd(layers);
  std::vector<std::int64_t> valid_sizes;
  for (std::int64_t candidate = std::min(min_suggested_size, column_gcd); candidate <= Sparsity::kMaxGroupSize;
       ++candidate) {
    if (column_gcd % candidate == 0) valid_sizes.push_back(candidate);
  }
  throw InputError("{} {} does not divide {}'s {} input features; use {}", option_name, size, layer.label,
                   layer.columns, fmt::join(valid_sizes, ", "));
}

/// Returns `scheme` with `bits`, in the format that `runtime` stores natively.
QuantScheme make_scheme(QuantScheme scheme, int bits, std::optional<Runtime> runtime) {
  const WeightFormat* gguf_format =
      runtime == Runtime::llama_cpp && scheme.symmetric ? find_gguf_format(bits) : nullptr;
  if (runtime == Runtime::llama_cpp && (bits == 2 || bits == 3 || bits == 6))
    return make_format_scheme(get_weight_format(fmt::format("q{}_k", bits)), scheme);
  scheme.bits = bits;
  scheme.format = gguf_format != nullptr && gguf_format->code_bits == bits ? gguf_format : nullptr;
  return scheme;
}

Json to_row(const PlannedLayer& layer) {
  const LayerConfig& config = layer.config;
  const Sparsity sparsity = config.sparsity.value_or(Sparsity{});
  const QuantScheme scheme = config.quant_scheme.value_or(QuantScheme{});
  return {{"name", layer.module},
          {"projection", layer.label},
          {"block", layer.block},
          {"rows", layer.rows},
          {"columns", layer.columns},
          {"expert", layer.expert_index},
          {"removed", config.is_removed},
          {"sparsity", config.sparsity ? Json(sparsity.fraction) : Json()},
          {"sparsity_n", sparsity.pruned_count},
          {"sparsity_m", sparsity.group_size},
          {"mask_block", config.mask_block_size.value_or(0)},
          {"weight_format", config.quant_scheme ? scheme.get_format().name : ""},
          {"group_size", scheme.group_size.value_or(QuantScheme::kPerRow)},
          {"symmetric", scheme.symmetric},
          {"activation_bits", config.activation_bits.value_or(0)}};
}

PlannedLayer parse_row(const Json& row) {
  const auto read_positive = [&](const char* key) {
    const int value = row.at(key);
    return value > 0 ? std::optional(value) : std::nullopt;
  };
  PlannedLayer layer{row.at("name"), row.at("projection"), row.at("block"), row.at("rows"), row.at("columns")};
  LayerConfig& config = layer.config;
  layer.expert_index = row.at("expert");
  config.is_removed = row.at("removed");
  config.activation_bits = read_positive("activation_bits");
  config.mask_block_size = read_positive("mask_block");

  std::optional<double> fraction;
  make_row_reader(row)("sparsity", fraction);
  if (fraction) config.sparsity = {*fraction, row.at("sparsity_n"), row.at("sparsity_m")};
  // Allocation can assign an unstructured sparsity of exactly 0 or 1.
  if (fraction && config.sparsity != Sparsity{} && config.sparsity != Sparsity{1}) validate_sparsity(*config.sparsity);

  if (const std::string name = row.at("weight_format"); !name.empty()) {
    const WeightFormat& format = get_weight_format(name);
    config.quant_scheme = {format.code_bits, read_positive("group_size").value_or(QuantScheme::kPerRow),
                           row.at("symmetric"), &format == &get_integer_format(format.code_bits) ? nullptr : &format};
  }
  validate_layer_config(layer, {&layer, 1});
  return layer;
}

}  // namespace

LayerConfig CompressionPlan::get_config(const std::string& module) const {
  const auto found = std::ranges::find(layers, module, &PlannedLayer::module);
  return found == layers.end() ? LayerConfig{} : found->config;
}

std::span<const PlannedLayer> CompressionPlan::get_block_layers(int block) const {
  return std::ranges::equal_range(layers, block, {}, &PlannedLayer::block);
}

std::vector<int> CompressionPlan::list_removed_experts(int block) const {
  std::set<int> indices;
  for (const PlannedLayer& layer : get_block_layers(block)) {
    if (layer.config.is_removed) indices.insert(layer.expert_index);
  }
  return {indices.begin(), indices.end()};
}

RuleResult apply_layer_rules(const Recipe& recipe, const std::string& module, const QuantScheme& base_scheme) {
  RuleResult result;
  LayerRule merged{
      .sparsity = recipe.sparsity, .activation_bits = recipe.sam.activation_bits, .format = recipe.weight_format};
  if (recipe.quantization) merged.bits = recipe.quantization->bits;
  for (const LayerRule& rule : recipe.layer_rules) {
    if (!rule.matches_module(module)) continue;
    result.has_rule = true;
    result.has_sparsity_override |= rule.skip || rule.sparsity;
    if (rule.skip) merged = {};
    if (rule.sparsity) merged.sparsity = rule.sparsity;
    if (rule.bits || rule.format != nullptr) std::tie(merged.bits, merged.format) = std::tie(rule.bits, rule.format);
    if (rule.activation_bits) merged.activation_bits = rule.activation_bits;
  }
  result.is_allocated = merged.bits == QuantScheme::kAutoBits;
  if (result.is_allocated) merged.bits = QuantScheme::kMaxBits;
  result.config = make_layer_config(recipe, merged.sparsity, merged.bits, base_scheme);
  if (merged.format != nullptr) result.config.quant_scheme = make_format_scheme(*merged.format, base_scheme);
  if (merged.activation_bits != LayerRule::kUnquantizedBits) result.config.activation_bits = merged.activation_bits;
  if (merged.format != nullptr && merged.format == recipe.activation_format)
    result.config.activation_bits = merged.format->code_bits;
  return result;
}

LayerConfig make_layer_config(const Recipe& recipe, std::optional<Sparsity> sparsity, std::optional<int> bits,
                              const QuantScheme& base_scheme) {
  LayerConfig config;
  if (sparsity && sparsity->fraction > 0) {
    config.sparsity = sparsity;
    if (recipe.method == Method::sparsegpt && !sparsity->is_structured())
      config.mask_block_size = recipe.mask_block_size;
  }
  if (bits && bits != LayerRule::kUnquantizedBits)
    config.quant_scheme = make_scheme(base_scheme, *bits, recipe.runtime);
  return config;
}

QuantScheme get_base_scheme(const Recipe& recipe, std::span<const PlannedLayer> layers) {
  QuantScheme scheme = recipe.quantization.value_or(QuantScheme{});
  if (recipe.has_fixed_groups() && recipe.runtime == Runtime::llama_cpp) scheme.group_size = kGgufBlockSize;
  for (const int size : {128, 64, 32}) {
    if (!scheme.group_size && compute_column_gcd(layers) % size == 0) scheme.group_size = size;
  }
  scheme.group_size = scheme.group_size.value_or(QuantScheme::kPerRow);
  return scheme;
}

QuantScheme make_format_scheme(const WeightFormat& format, QuantScheme base_scheme) {
  if (format.is_integer()) return {format.code_bits, base_scheme.group_size, base_scheme.symmetric};
  return {format.code_bits, format.has_levels() ? format.group_size : format.block_size, !format.has_offsets(),
          &format};
}

void apply_fallback_format(LayerConfig& config, std::int64_t column_count) {
  if (!config.quant_scheme) return;
  const WeightFormat& format = config.quant_scheme->get_format();
  if (column_count % format.block_size != 0 && !format.fallback_name.empty())
    config.quant_scheme = make_format_scheme(get_weight_format(format.fallback_name), {});
}

double compute_bits_per_weight(const QuantScheme& scheme, std::int64_t column_count) {
  const WeightFormat& format = scheme.get_format();
  if (format.gguf && format.has_levels()) return 8.0 * format.gguf->block_bytes / format.block_size;
  const int scale_bits = !format.has_levels() ? 16 : format.scale_fit == ScaleFit::row_absmax ? 32 : 8;
  const std::int64_t group_size = scheme.group_size == QuantScheme::kPerRow ? column_count : scheme.group_size.value();
  return scheme.bits + (scale_bits + (scheme.symmetric ? 0 : scheme.bits)) / static_cast<double>(group_size);
}

CompressionPlan make_plan(const Recipe& recipe, std::vector<PlannedLayer> layers) {
  const QuantScheme base_scheme = get_base_scheme(recipe, layers);
  CompressionPlan plan{std::move(layers)};
  for (PlannedLayer& layer : plan.layers) {
    layer.config = apply_layer_rules(recipe, layer.module, base_scheme).config;
    // transformers computes experts with unquantized activations.
    if (layer.expert_index != kNoExpert) layer.config.activation_bits.reset();
  }
  if (recipe.runtime == Runtime::llama_cpp)
    plan.embedding.quant_scheme = make_format_scheme(get_weight_format("q8_0"), {});
  if (recipe.embedding_format != nullptr)
    plan.embedding.quant_scheme = make_format_scheme(*recipe.embedding_format, base_scheme);
  plan.lm_head = plan.embedding;
  return plan;
}

void validate_layer_config(const PlannedLayer& layer, std::span<const PlannedLayer> layers) {
  const LayerConfig& config = layer.config;
  if (config.sparsity) validate_divisibility("N:M group size", config.sparsity->group_size, 2, layer, layers);
  if (!config.quant_scheme) return;
  const int group_size = config.quant_scheme->group_size.value();
  const WeightFormat& format = config.quant_scheme->get_format();
  if (format.group_size == 0) validate_divisibility("group size", group_size, 16, layer, layers);
  if (format.group_size != 0 && group_size != format.group_size)
    throw InputError("the weight format {} has groups of {} weights, not {}", format.name, format.group_size,
                     group_size);
  if ((group_size == QuantScheme::kPerRow || format.has_levels() ? layer.columns : group_size) % format.block_size !=
      0) {
    throw InputError("the weight format {} needs groups of a multiple of {} weights, and {} has {} input features",
                     format.name, format.block_size, layer.label, layer.columns);
  }
  if (config.sparsity && config.sparsity->fraction > 0 && !format.represents_zero) {
    throw InputError("the weight format {} cannot represent zero, so {} cannot be pruned. Use one of: {}", format.name,
                     layer.label, format_weight_format_names([&](const WeightFormat& other) {
                       return other.represents_zero && other.gguf.has_value() == format.gguf.has_value();
                     }));
  }
}

std::string_view get_format_name(const LayerConfig& config) {
  return config.quant_scheme ? config.quant_scheme->get_format().name : "unquantized";
}

std::string describe_formats(const CompressionPlan& plan) {
  std::map<std::string_view, double> weight_counts;
  double total_count = 0;
  for (const PlannedLayer& layer : plan.layers) {
    if (layer.config.is_removed) continue;
    weight_counts[get_format_name(layer.config)] += static_cast<double>(layer.rows * layer.columns);
    total_count += static_cast<double>(layer.rows * layer.columns);
  }
  std::vector<std::pair<std::string_view, double>> shares(std::from_range, weight_counts);
  std::ranges::stable_sort(shares, std::greater(), [](const auto& share) { return share.second; });
  std::vector<std::string> parts;
  parts.reserve(shares.size());
  for (const auto& [name, count] : shares)
    parts.push_back(shares.size() == 1 ? std::string(name)
                                       : fmt::format("{} {:.2g}%", name, std::min(99.0, 100 * count / total_count)));
  std::string text = fmt::to_string(fmt::join(parts, ", "));
  if (plan.embedding.quant_scheme) text += fmt::format("; {} {}", kEmbeddingLabel, get_format_name(plan.embedding));
  if (plan.lm_head.quant_scheme && plan.lm_head != plan.embedding)
    text += fmt::format("; {} {}", kLmHeadLabel, get_format_name(plan.lm_head));
  return text;
}

Json to_plan_rows(const CompressionPlan& plan) {
  Json rows = Json::array();
  for (const PlannedLayer& layer : plan.layers) rows.push_back(to_row(layer));
  rows.push_back(to_row({.module = kEmbeddingLabel, .block = kNoBlock, .config = plan.embedding}));
  rows.push_back(to_row({.module = kLmHeadLabel, .block = kNoBlock, .config = plan.lm_head}));
  return rows;
}

CompressionPlan parse_plan_rows(const Json& rows) {
  CompressionPlan plan;
  for (const Json& row : rows) {
    PlannedLayer layer = parse_row(row);
    if (layer.block != kNoBlock) {
      plan.layers.push_back(std::move(layer));
    } else {
      (layer.module == kEmbeddingLabel ? plan.embedding : plan.lm_head) = layer.config;
    }
  }
  return plan;
}

}  // namespace espalier
