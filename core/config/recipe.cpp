#include "core/config/recipe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "core/common/atomic_files.h"
#include "core/common/errors.h"
#include "core/common/files.h"
#include "core/common/json.h"
#include "core/common/numbers.h"
#include "core/config/recipe_options.h"
#include "core/config/runtime.h"

namespace espalier {
namespace {

constexpr int kDefaultSamBits = 6;

void require_capability(const MethodInfo& method, bool prunes, bool quantizes) {
  if (prunes && !method.can_prune) {
    throw InputError(
        "{} does not prune. Omit the sparsity, give a file size a target runtime or automatic bits, or use one of: {}",
        method.name, format_method_names(ModelKind::language, &MethodInfo::can_prune));
  }
  if (quantizes && !method.can_quantize) {
    throw InputError("{} does not quantize. Omit the bits, or use one of: {}", method.name,
                     format_method_names(ModelKind::language, &MethodInfo::can_quantize));
  }
}

void validate_formats(const Recipe& recipe) {
  if (recipe.allocates_formats() && !recipe.file_size_limit)
    throw InputError("automatic bits need a file size, such as --size 80MB");
  const QuantScheme scheme = recipe.quantization.value_or(QuantScheme{});
  for (const WeightFormat* format : {recipe.weight_format, recipe.activation_format}) {
    if (format != nullptr && recipe.quantization && scheme.bits != format->code_bits)
      throw InputError("the format {} has {} bits. Omit the bits", format->name, format->code_bits);
  }
  if (recipe.has_fixed_groups() && scheme.group_size)
    throw InputError("the weight format {} has its own group size. Omit the group size", recipe.weight_format->name);

  const WeightFormat* format = recipe.activation_format;
  if (format == nullptr) return;
  if (format->code_bits != QuantScheme::kMaxBits || format->gguf)
    throw InputError("the activation format must be int8 or fp8, not {}", format->name);
  if (recipe.weight_format != nullptr && recipe.weight_format != format)
    throw InputError("{0} activations need {0} weights, not {1}", format->name, recipe.weight_format->name);
  if (scheme.group_size.value_or(QuantScheme::kPerRow) != QuantScheme::kPerRow)
    throw InputError("{} activations need one weight scale per row. Omit the group size", format->name);
}

Recipe apply_format_defaults(Recipe recipe) {
  if (recipe.weight_format == nullptr) recipe.weight_format = recipe.activation_format;
  if (recipe.weight_format == nullptr) return recipe;
  if (!recipe.quantization) recipe.quantization = QuantScheme{recipe.weight_format->code_bits};
  if (recipe.activation_format != nullptr && !recipe.has_fixed_groups()) {
    recipe.quantization->symmetric = true;
    recipe.quantization->group_size = recipe.quantization->group_size.value_or(QuantScheme::kPerRow);
  }
  return recipe;
}

void validate_compression(const Recipe& recipe) {
  const MethodInfo& method = get_method_info(recipe.method);
  const bool prunes = recipe.sparsity || recipe.file_size_limit;
  require_capability(method, recipe.sparsity || recipe.prunes_to_size(),
                     recipe.quantization || recipe.embedding_format != nullptr);
  if (!prunes && !recipe.quantization && !recipe.expert_sparsity && recipe.method != Method::refined) {
    throw InputError("{} needs {}", method.name,
                     method.can_prune ? "a sparsity, such as 0.5 or 2:4" : "bits, such as 4");
  }
  if (recipe.method == Method::sparsegpt && !prunes && recipe.quantization) {
    throw InputError("sparsegpt needs a sparsity, such as 0.5 or 2:4. To quantize without pruning, use gptq");
  }
  const bool is_structured = recipe.sparsity && recipe.sparsity->is_structured();
  if (recipe.file_size_limit && is_structured)
    throw InputError("a file size determines the sparsity, so it cannot be combined with N:M");
  if (recipe.compensate_layer_rules && (!prunes || is_structured || recipe.allocates_formats())) {
    throw InputError("--absorb requires an unstructured sparsity, such as 0.5, or a file size");
  }
}

void validate_settings(const LayerRule& rule, const MethodInfo& method) {
  if (rule.pattern.empty() ||
      rule.skip == (rule.sparsity || rule.bits || rule.activation_bits || rule.format != nullptr)) {
    throw InputError("the layer rule \"{}\" needs a pattern, and either skip or a sparsity, bits or both",
                     to_string(rule));
  }
  const bool prunes = rule.sparsity && *rule.sparsity != Sparsity{};
  const bool quantizes = rule.bits && *rule.bits != LayerRule::kUnquantizedBits;
  require_capability(method, prunes, quantizes || rule.format != nullptr);
  if (rule.bits && rule.format != nullptr)
    throw InputError("the layer rule \"{}\" has both bits and a weight format", to_string(rule));
  if (prunes) validate_sparsity(*rule.sparsity);
  if (quantizes)
    require_in_range("a layer rule's bits, unless 16,", *rule.bits, QuantScheme::kMinBits, QuantScheme::kMaxBits);
}

void require_sam_bits(std::string_view name, std::optional<int> bits) {
  if (bits && bits != LayerRule::kUnquantizedBits)
    require_in_range(name, *bits, SamSettings::kMinBits, QuantScheme::kMaxBits);
}

void validate_for_sam(const Recipe& recipe) {
  if (recipe.sparsity || recipe.expert_sparsity || recipe.file_size_limit ||
      std::ranges::any_of(recipe.layer_rules, [](const LayerRule& rule) { return rule.sparsity.has_value(); })) {
    throw InputError("Segment Anything is quantized, not pruned. Omit the sparsity and the file size");
  }
  if (recipe.weight_format != nullptr || recipe.embedding_format != nullptr || recipe.activation_format != nullptr ||
      std::ranges::any_of(recipe.layer_rules, [](const LayerRule& rule) { return rule.format != nullptr; })) {
    throw InputError(
        "weight, embedding and activation formats are for language models. For Segment Anything, set bits");
  }
  if (const auto& scheme = recipe.quantization) {
    require_in_range("Segment Anything's bits", scheme->bits, SamSettings::kMinBits, QuantScheme::kMaxBits);
    if (scheme->group_size.value_or(QuantScheme::kPerRow) != QuantScheme::kPerRow) {
      throw InputError("Segment Anything's weights have one scale per row. Omit the group size");
    }
  }
  for (const LayerRule& rule : recipe.layer_rules) require_sam_bits("a layer rule's bits, unless 16,", rule.bits);
  if (recipe.calibration.sequence_length) throw InputError("a sequence length does not apply to images. Omit it");
  if (!recipe.calibration.column.empty() || !recipe.evaluation.column.empty()) {
    throw InputError("a text column applies to language models, and this model is Segment Anything");
  }
}

void validate_for_language(const Recipe& recipe) {
  if (!recipe.calibration.column.empty() && recipe.calibration.source.empty()) {
    throw InputError("the calibration column \"{}\" needs a calibration file", recipe.calibration.column);
  }
  const bool has_activation_rule =
      std::ranges::any_of(recipe.layer_rules, [](const LayerRule& rule) { return rule.activation_bits.has_value(); });
  if (recipe.sam != SamSettings{} || has_activation_rule) {
    throw InputError(
        "activation bits, annotations and the settings of PTQ4SAM are for Segment Anything, and this is a language "
        "model");
  }
}

namespace fs = std::filesystem;

std::array<std::string*, 4> get_source_fields(Recipe& recipe) {
  return {&recipe.calibration.source, &recipe.evaluation.source, &recipe.sam.annotations_path,
          &recipe.sam.detections_path};
}

}  // namespace

Runtime parse_runtime(std::string_view name) {
  const auto* found = std::ranges::find(kRuntimeNames, name);
  if (found == kRuntimeNames.end()) {
    throw InputError("there is no target runtime \"{}\". Use one of: {}", name, fmt::join(kRuntimeNames, ", "));
  }
  return static_cast<Runtime>(found - kRuntimeNames.begin());
}

std::string to_string(Runtime runtime) {
  return std::string(kRuntimeNames.at(static_cast<std::size_t>(runtime)));
}

Recipe apply_default_compression(Recipe recipe, ModelKind kind) {
  recipe = apply_runtime_defaults(apply_format_defaults(std::move(recipe)));
  if (recipe.sparsity || recipe.expert_sparsity || recipe.file_size_limit || recipe.quantization) return recipe;
  if (kind == ModelKind::sam || !supports_model_kind(recipe.method, ModelKind::language)) {
    recipe.quantization = QuantScheme{.bits = kDefaultSamBits};
  } else if (get_method_info(recipe.method).can_prune) {
    recipe.sparsity = Sparsity{.fraction = 0.5};
  } else {
    recipe.quantization = QuantScheme{};
  }
  return recipe;
}

void validate_settings(const Recipe& recipe) {
  if (recipe.method == Method::imported)
    throw InputError("an imported run has no method to run. Use one of: {}", format_method_names(ModelKind::language));
  validate_compression(recipe);
  if (recipe.sparsity) validate_sparsity(*recipe.sparsity);
  validate_option_ranges(recipe);
  validate_formats(recipe);
  require_sam_bits("the activation bits, unless 16,", recipe.sam.activation_bits);
  for (const LayerRule& rule : recipe.layer_rules) {
    validate_settings(rule, get_method_info(recipe.method));
    require_sam_bits("a rule's activation bits, unless 16,", rule.activation_bits);
  }
  validate_runtime_constraints(recipe);
}

void validate_settings(const Recipe& recipe, ModelKind kind) {
  validate_runtime_model_kind(recipe, kind);
  const bool is_sam = kind == ModelKind::sam;
  if (!supports_model_kind(recipe.method, kind)) {
    throw InputError("{} is not a method for {}. Use one of: {}", get_method_info(recipe.method).name,
                     is_sam ? "Segment Anything" : "language models", format_method_names(kind));
  }
  (is_sam ? validate_for_sam : validate_for_language)(recipe);
  validate_settings(recipe);
}

void validate_settings(const EvaluationSpec& evaluation) {
  validate_option_ranges({.evaluation = evaluation});
}

bool needs_fisher_for_formats(const Recipe& recipe) {
  const WeightFormat* format = recipe.embedding_format;
  return recipe.allocates_formats() ||
         (format != nullptr && format->round_row == nullptr && recipe.method != Method::rtn);
}

std::string format_recipe(const Recipe& recipe) {
  std::vector<std::string> parts;
  if (recipe.file_size_limit) {
    parts.push_back("to " + format_byte_size(*recipe.file_size_limit));
  } else if (recipe.sparsity) {
    parts.push_back(to_string(*recipe.sparsity));
  }
  if (recipe.quantization && recipe.sam.activation_bits) {
    parts.push_back(fmt::format("W{}A{}", recipe.quantization->bits, *recipe.sam.activation_bits));
    if (recipe.method == Method::refined && recipe.sam.static_scales) parts.emplace_back("static");
  } else if (recipe.activation_format != nullptr) {
    parts.push_back(fmt::format("W8A8 {}", recipe.activation_format->name));
  } else if (recipe.weight_format != nullptr) {
    parts.emplace_back(recipe.weight_format->name);
  } else if (recipe.allocates_formats()) {
    parts.emplace_back("mixed precision");
  } else if (recipe.quantization) {
    parts.push_back(fmt::format("{} bits", recipe.quantization->bits));
  }
  if (recipe.embedding_format != nullptr) parts.push_back(fmt::format("{} embedding", recipe.embedding_format->name));
  if (recipe.expert_sparsity) parts.push_back(fmt::format("{:.4g}% fewer experts", 100 * *recipe.expert_sparsity));
  if (const std::size_t rule_count = recipe.layer_rules.size(); rule_count > 0) {
    parts.push_back(fmt::format("{} layer rule{}", rule_count, rule_count == 1 ? "" : "s"));
  }
  return fmt::format("{}{}{}", get_method_info(recipe.method).display_name, parts.empty() ? "" : " ",
                     fmt::join(parts, ", "));
}

double parse_expert_sparsity(std::string_view text) {
  const Sparsity sparsity = parse_sparsity(text);
  if (sparsity.is_structured())
    throw InputError("the expert sparsity is a fraction, such as 0.25 or 25%, not {}", text);
  return sparsity.fraction;
}

std::int64_t parse_file_size(std::string_view text) {
  static const std::map<std::string_view, double> kUnits{
      {"b", 1}, {"kb", 1e3}, {"mb", 1e6}, {"gb", 1e9}, {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}};
  const std::size_t number_length = std::min(text.size(), text.find_first_not_of("0123456789."));
  std::string unit;
  for (const char character : text.substr(number_length)) {
    if (character != ' ') unit += static_cast<char>(character | ('a' - 'A'));
  }
  double value = 0;
  if (!try_parse_number(text.substr(0, number_length), value) || !kUnits.contains(unit) ||
      value * kUnits.at(unit) > Recipe::kMaxFileSize) {
    throw InputError("cannot parse the file size \"{}\". Write it as 150MB or 1.5GB", text);
  }
  return std::llround(value * kUnits.at(unit));
}

bool is_public_dataset(const std::string& source) {
  return source == "wikitext2" || source == "c4";
}

void resolve_source_paths(Recipe& recipe, const fs::path& directory) {
  for (std::string* source : get_source_fields(recipe)) {
    if (source->empty() || is_public_dataset(*source)) continue;
    std::error_code ignored;
    if (fs::exists(directory / *source, ignored)) *source = directory / *source;
  }
}

void make_sources_absolute(Recipe& recipe) {
  resolve_source_paths(recipe, fs::current_path());
}

std::string strip_directories(const fs::path& path) {
  return (path / "").lexically_normal().parent_path().filename();
}

Recipe strip_directories(Recipe recipe) {
  for (std::string* source : get_source_fields(recipe)) *source = strip_directories(*source);
  return recipe;
}

Recipe redact_local_sources(Recipe recipe) {
  for (std::string* source : get_source_fields(recipe)) {
    if (!source->empty() && !is_public_dataset(*source)) *source = "<local data>";
  }
  recipe.calibration.column.clear();
  recipe.evaluation.column.clear();
  return recipe;
}

Recipe load_recipe(const fs::path& path) {
  auto recipe = read_json_file(path).get<Recipe>();
  resolve_source_paths(recipe, fs::absolute(path).parent_path());
  return recipe;
}

void save_recipe(Recipe recipe, const fs::path& path, OverwritePolicy overwrite_policy) {
  make_sources_absolute(recipe);
  write_output_file(path, to_json_text(recipe, 2) + "\n", overwrite_policy);
}

}  // namespace espalier
