#include "core/config/recipe_options.h"

#include <fmt/ranges.h>

#include <concepts>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "core/common/json.h"
#include "core/common/numbers.h"

namespace espalier {
namespace {

using Json = nlohmann::json;
using LayerRules = std::vector<LayerRule>;
using FormatPointer = const WeightFormat*;

constexpr std::int64_t kMaxCount = 1 << 20;
constexpr std::string_view kAutoBitsText = "auto";

struct OptionRange {
  std::string_view name;  ///< The subject of the error message. Empty if the option has no range.
  std::int64_t min_value = 0;
  std::int64_t max_value = kMaxCount;
};

/// For numbers whose command-line text is not a plain decimal.
enum class Notation { decimal, bit_width, byte_size, group_size, expert_fraction };

struct Option {
  const char* key;        ///< In the JSON object of the enclosing struct.
  std::string_view flag;  ///< Empty for a nested struct.
  std::string_view help;
  OptionRange range;
  Notation notation = Notation::decimal;
};

// The table: one `visit(option, field)` per field, in the order of the help text.

void for_each_field(QuantScheme& scheme, const auto& visit) {
  visit({"bits",
         "--bits",
         "2 to 8, or auto to meet --size. Default: 4 if the method only quantizes; 6 for Segment Anything",
         {"bits", QuantScheme::kMinBits, QuantScheme::kMaxBits},
         Notation::bit_width},
        scheme.bits);
  visit({"group_size",
         "--group-size",
         "Columns per scale, or row. Default: the largest of 128, 64 and 32 that divides every layer",
         {"the group size", QuantScheme::kPerRow},
         Notation::group_size},
        scheme.group_size);
  visit({"symmetric", "--symmetric", "Use symmetric quantization"}, scheme.symmetric);
}

void for_each_field(CalibrationSpec& calibration, const auto& visit) {
  visit({"source", "--calibration", "File, directory, wikitext2 or c4. Default: model-generated data"},
        calibration.source);
  visit({"column", "--calibration-column", "Table column or JSON key of the calibration text"}, calibration.column);
  visit({"samples",
         "--samples",
         "Number of calibration sequences. Default: 128 on a GPU, else 32",
         {"the number of calibration samples", 1}},
        calibration.sample_count);
  visit({"length",
         "--length",
         "Sequence length in tokens. Default: 2048 on a GPU, else 512",
         {"the calibration sequence length", 2}},
        calibration.sequence_length);
  visit({"seed", "--seed", "Random seed for sampling calibration sequences. Default: 0"}, calibration.seed);
}

void for_each_field(EvaluationSpec& evaluation, const auto& visit) {
  visit({"source", "--eval", "Evaluation data. Default: held-out calibration text, else the sample text"},
        evaluation.source);
  visit({"column", "--eval-column", "Table column or JSON key of the evaluation text"}, evaluation.column);
  visit({"count",
         "--eval-count",
         "Evaluate the first N sequences; 0 skips evaluation",
         {"the number of evaluation samples", 0}},
        evaluation.sample_count);
  visit({"length",
         "--eval-length",
         "Evaluation sequence length in tokens. Default: --length",
         {"the evaluation sequence length", 2}},
        evaluation.sequence_length);
}

void for_each_field(SamSettings& sam, const auto& visit) {
  visit({"activation_bits", "--activation-bits", "4 to 8, or 16 for unquantized. Default: --bits"},
        sam.activation_bits);
  visit({"static_scales", "--static-scales", "For refined: per-tensor instead of per-token scales"}, sam.static_scales);
  visit({"big", "--no-big", "Disable BIG, the sign flip of bimodal key channels"}, sam.use_big);
  visit({"agq", "--no-agq", "Disable AGQ: quantize softmax outputs uniformly"}, sam.use_agq);
  visit({"peak_height",
         "--peak-height",
         "BIG's minimum relative peak height. Default: 0.01",
         {"the peak height threshold", 0, 1}},
        sam.peak_height);
  visit({"peak_distance",
         "--peak-distance",
         "BIG's minimum distance between peaks. Default: 32",
         {"the peak distance threshold", 1, SamSettings::kDensitySteps}},
        sam.peak_distance);
  visit({"steps",
         "--steps",
         "Optimizer steps per sublayer. Default: 20000 on a GPU, else 200",
         {"the number of steps", 1}},
        sam.step_count);
  visit({"annotations", "--annotations", "COCO annotations, for prompts and ground-truth masks"}, sam.annotations_path);
  visit({"detections", "--detections", "COCO detection results, used as evaluation prompts"}, sam.detections_path);
}

void for_each_field(LayerRule& rule, const auto& visit) {
  visit({"pattern"}, rule.pattern);
  visit({"skip"}, rule.skip);
  visit({"sparsity"}, rule.sparsity);
  visit({"bits"}, rule.bits);
  visit({"activation_bits"}, rule.activation_bits);
  visit({"weight_format"}, rule.format);
}

void for_each_field(Recipe& recipe, const auto& visit) {
  visit({"method", "--method", "See below. Default: refined"}, recipe.method);
  visit({"sparsity", "--sparsity", "0.5, 50% or N:M. Default: 0.5 without --bits"}, recipe.sparsity);
  visit({"expert_sparsity",
         "--expert-sparsity",
         "Fraction of the experts to remove, such as 0.25 or 25%",
         {"the expert sparsity", 0, 1},
         Notation::expert_fraction},
        recipe.expert_sparsity);
  visit({"file_size",
         "--size",
         "Maximum export size, such as 150MB. With --target, selects a format per layer",
         {"the file size in bytes", 1, Recipe::kMaxFileSize},
         Notation::byte_size},
        recipe.file_size_limit);
  visit({"quantization"}, recipe.quantization);
  visit({"weight_format", "--weight-format", "Such as q4_k, nvfp4 or fp8, instead of --bits. See below"},
        recipe.weight_format);
  visit({"embedding_format", "--embedding-format", "Weight format of the embedding and lm_head"},
        recipe.embedding_format);
  visit({"activation_format", "--activation-format", "int8 or fp8: W8A8, with per-token scales"},
        recipe.activation_format);
  visit({"target", "--target", "Inference runtime, which sets the quantization scheme. See below"}, recipe.runtime);
  visit({"layers", "--layers",
         "Layer rule such as 'layers.0.*=skip', 'down_proj=30%,8bits' or 'v_proj=q6_k'; repeatable"},
        recipe.layer_rules);
  visit({"absorb", "--absorb", "Adjust layers without a --layers rule to reach the overall sparsity"},
        recipe.compensate_layer_rules);
  visit({"damping", "--damping", "Hessian damping, as a fraction of the diagonal. Default: 0.01", {"damping", 0, 100}},
        recipe.damping);
  visit({"mask_block",
         "--mask-block",
         "Columns per mask selection block in sparsegpt. Default: 128",
         {"the mask block size", 1}},
        recipe.mask_block_size);
  visit({"calibration"}, recipe.calibration);
  visit({"evaluation"}, recipe.evaluation);
  visit({"sam"}, recipe.sam);
}

// Algorithms over the table.

template <typename Value>
concept Optional = std::same_as<Value, std::optional<typename Value::value_type>>;

template <typename Value>
concept Struct =
    std::same_as<Value, Recipe> || std::same_as<Value, QuantScheme> || std::same_as<Value, CalibrationSpec> ||
    std::same_as<Value, EvaluationSpec> || std::same_as<Value, SamSettings>;

template <typename Field>
bool is_auto_bits(const Option& option, const Field& field) {
  if constexpr (std::same_as<Field, int>)
    return option.notation == Notation::bit_width && field == QuantScheme::kAutoBits;
  return false;
}

template <typename Field>
bool try_parse_auto_bits(const Option& option, std::string_view text, Field& field) {
  const bool is_auto = option.notation == Notation::bit_width && text == kAutoBitsText;
  if constexpr (std::same_as<Field, int>) field = is_auto ? QuantScheme::kAutoBits : field;
  return is_auto;
}

template <typename Value>
Json encode_value(const Value& value) {
  if constexpr (Optional<Value>) {
    return value ? encode_value(*value) : Json();
  } else if constexpr (std::same_as<Value, Method>) {
    return get_method_info(value).name;
  } else if constexpr (std::same_as<Value, FormatPointer>) {
    return value != nullptr ? Json(value->name) : Json();
  } else if constexpr (std::same_as<Value, Runtime>) {
    return to_string(value);
  } else if constexpr (std::same_as<Value, Sparsity>) {
    return value.is_structured() ? Json(to_string(value)) : Json(value.fraction);
  } else if constexpr (std::same_as<Value, LayerRules>) {
    Json array = Json::array();
    for (const LayerRule& rule : value) array.push_back(encode_value(rule));
    return array;
  } else if constexpr (std::is_arithmetic_v<Value> || std::same_as<Value, std::string>) {
    return value;
  } else {
    Json object;
    Value fields = value;
    for_each_field(fields, [&](const Option& option, const auto& field) {
      object[option.key] = is_auto_bits(option, field) ? Json(kAutoBitsText) : encode_value(field);
    });
    return object;
  }
}

template <typename Integer>
bool is_representable(const Json& json) {
  if (json.is_number_unsigned()) return std::in_range<Integer>(json.get<std::uint64_t>());
  return json.is_number_integer() && std::in_range<Integer>(json.get<std::int64_t>());
}

template <typename Value>
void decode_value(const Json& json, const std::string& json_path, Value& value) {
  const auto require_type = [&](bool is_valid, std::string_view expected_type) {
    if (!is_valid) throw InputError("{} must be {}, not {:.40}", json_path, expected_type, to_json_text(json));
  };
  if constexpr (Optional<Value>) {
    decode_value(json, json_path, value.emplace());
  } else if constexpr (std::same_as<Value, Method>) {
    require_type(json.is_string(), "a method name");
    value = parse_method(json.get<std::string>());
  } else if constexpr (std::same_as<Value, FormatPointer>) {
    require_type(json.is_string(), "a format name");
    value = &get_weight_format(json.get<std::string>());
  } else if constexpr (std::same_as<Value, Runtime>) {
    require_type(json.is_string(), "a runtime name");
    value = parse_runtime(json.get<std::string>());
  } else if constexpr (std::same_as<Value, Sparsity>) {
    value = parse_sparsity_or_zero(json.is_string() ? json.get<std::string>() : to_json_text(json));
  } else if constexpr (std::same_as<Value, LayerRules>) {
    require_type(json.is_array(), "an array");
    for (const Json& item : json) {
      const std::string item_path = fmt::format("{}[{}]", json_path, value.size());
      decode_value(item, item_path, value.emplace_back());
    }
  } else if constexpr (std::same_as<Value, std::string>) {
    require_type(json.is_string(), "a string");
    json.get_to(value);
  } else if constexpr (std::same_as<Value, bool>) {
    require_type(json.is_boolean(), "true or false");
    json.get_to(value);
  } else if constexpr (std::integral<Value>) {
    require_type(is_representable<Value>(json), "an integer in range");
    json.get_to(value);
  } else if constexpr (std::floating_point<Value>) {
    require_type(json.is_number(), "a number");
    json.get_to(value);
  } else {
    require_type(json.is_object(), "an object");
    std::vector<std::string_view> keys;
    for_each_field(value, [&](const Option& option, auto& field) {
      keys.emplace_back(option.key);
      if (!json.contains(option.key) || json.at(option.key).is_null()) return;
      const Json& item = json.at(option.key);
      if (item.is_string() && try_parse_auto_bits(option, item.get<std::string>(), field)) return;
      decode_value(item, fmt::format("{}.{}", json_path, option.key), field);
    });
    for (const auto& item : json.items()) {
      if (!std::ranges::contains(keys, item.key())) {
        throw InputError("{} has the unknown key \"{}\". Its keys are: {}", json_path, item.key(),
                         fmt::join(keys, ", "));
      }
    }
  }
}

/// Calls `visit(option, field)` for each field that has a flag, in nested structs too. Skips an unset optional struct.
void for_each_option(auto& fields, const auto& visit) {
  for_each_field(fields, [&]<typename Field>(const Option& option, Field& field) {
    if constexpr (std::same_as<Field, std::optional<QuantScheme>>) {
      if (field) for_each_option(*field, visit);
    } else if constexpr (Struct<Field>) {
      for_each_option(field, visit);
    } else {
      visit(option, field);
    }
  });
}

/// Flags and ranges are the same in every recipe, so any one in which all structs are set enumerates them.
Recipe make_enumerable_recipe() {
  return {.quantization = QuantScheme{}};
}

template <typename Value>
void parse_value(const Option& option, const std::string& text, Value& value) {
  if constexpr (Optional<Value>) {
    parse_value(option, text, value.emplace());
  } else if constexpr (std::same_as<Value, Method>) {
    value = parse_method(text);
  } else if constexpr (std::same_as<Value, FormatPointer>) {
    value = &get_weight_format(text);
  } else if constexpr (std::same_as<Value, Runtime>) {
    value = parse_runtime(text);
  } else if constexpr (std::same_as<Value, Sparsity>) {
    value = parse_sparsity(text);
  } else if constexpr (std::same_as<Value, LayerRules>) {
    value.push_back(parse_layer_rule(text));
  } else if constexpr (std::same_as<Value, std::string>) {
    value = text;
  } else if constexpr (std::same_as<Value, bool>) {
    value = !option.flag.starts_with("--no-");
  } else if (option.notation == Notation::byte_size) {
    value = static_cast<Value>(parse_file_size(text));
  } else if (option.notation == Notation::expert_fraction) {
    value = static_cast<Value>(parse_expert_sparsity(text));
  } else if (option.notation == Notation::group_size && (text == "row" || text == "-1")) {
    value = QuantScheme::kPerRow;
  } else if (!try_parse_auto_bits(option, text, value) && !try_parse_number(text, value)) {
    const char* expected = std::is_unsigned_v<Value> ? "a non-negative integer"
                           : std::integral<Value>    ? "an integer"
                                                     : "a number";
    throw InputError("{} must be {}, not \"{}\"", option.flag,
                     option.notation == Notation::group_size ? "a number of columns, or row" : expected, text);
  }
}

/// Returns the text of each occurrence of the option: none if `value` is unset, and an empty one for a set flag.
template <typename Value>
std::vector<std::string> format_value(const Option& option, const Value& value) {
  if constexpr (Optional<Value>) {
    return value ? format_value(option, *value) : std::vector<std::string>();
  } else if constexpr (std::same_as<Value, LayerRules>) {
    return {std::from_range, value | std::views::transform([](const LayerRule& rule) { return to_string(rule); })};
  } else if constexpr (std::same_as<Value, bool>) {
    return std::vector<std::string>(value != option.flag.starts_with("--no-") ? 1 : 0);
  } else if constexpr (std::is_arithmetic_v<Value>) {
    if (option.notation == Notation::group_size && value == QuantScheme::kPerRow) return {"row"};
    if (is_auto_bits(option, value)) return {std::string(kAutoBitsText)};
    return {fmt::format("{}{}", value, option.notation == Notation::byte_size ? "B" : "")};
  } else {
    const Json json = encode_value(value);
    if (json.is_null()) return {};
    return {json.is_string() ? json.get<std::string>() : to_json_text(json)};
  }
}

template <typename Value>
void validate_range(const OptionRange& range, const Value& value) {
  if constexpr (Optional<Value>) {
    if (value) validate_range(range, *value);
  } else if constexpr (std::is_signed_v<Value>) {
    if (range.name.empty()) return;
    require_in_range(range.name, value, static_cast<Value>(range.min_value), static_cast<Value>(range.max_value));
  }
}

template <typename Value>
std::string_view get_value_name(const Option& option) {
  if constexpr (Optional<Value>) {
    return get_value_name<typename Value::value_type>(option);
  } else {
    if (!std::is_arithmetic_v<Value> || option.notation != Notation::decimal) return "TEXT";
    return std::integral<Value> ? "INT" : "FLOAT";
  }
}

template <typename Fields>
bool has_flag(std::string_view flag) {
  Fields fields;
  bool is_found = false;
  for_each_option(fields, [&](const Option& option, const auto& /*field*/) { is_found |= option.flag == flag; });
  return is_found;
}

}  // namespace

std::vector<CommandLineOption> list_recipe_options() {
  std::vector<CommandLineOption> options;
  Recipe recipe = make_enumerable_recipe();
  for_each_option(recipe, [&]<typename Field>(const Option& option, const Field& /*field*/) {
    constexpr bool kIsFlag = std::same_as<Field, bool>;
    options.push_back({option.flag, option.help, kIsFlag ? "" : get_value_name<Field>(option),
                       kIsFlag                           ? OptionArity::flag
                       : std::same_as<Field, LayerRules> ? OptionArity::repeated
                                                         : OptionArity::single,
                       has_flag<SamSettings>(option.flag),
                       has_flag<CalibrationSpec>(option.flag) || has_flag<EvaluationSpec>(option.flag)});
  });
  return options;
}

void set_recipe_option(Recipe& recipe, std::string_view flag, const std::string& text) {
  if (!recipe.quantization && has_flag<QuantScheme>(flag)) recipe.quantization.emplace();
  for_each_option(recipe, [&](const Option& option, auto& field) {
    if (option.flag == flag) parse_value(option, text, field);
  });
}

std::vector<std::string> to_arguments(const Recipe& recipe) {
  std::map<std::string_view, std::vector<std::string>> default_texts;
  Recipe defaults;
  for_each_option(defaults, [&](const Option& option, const auto& field) {
    default_texts[option.flag] = format_value(option, field);
  });
  // The method is always stated, so that the command outlives a change of the default.
  default_texts.erase("--method");

  // Omit what other options imply.
  Recipe stated = recipe;
  if (stated.file_size_limit) stated.sparsity.reset();
  if (stated.evaluation.sequence_length == stated.calibration.sequence_length)
    stated.evaluation.sequence_length.reset();

  std::vector<std::string> arguments;
  for_each_option(stated, [&]<typename Field>(const Option& option, const Field& field) {
    const std::vector<std::string> texts = format_value(option, field);
    if (texts == default_texts[option.flag]) return;
    for (const std::string& text : texts) {
      // A separate value with a leading dash would be parsed as an option.
      if (text.starts_with('-')) {
        arguments.push_back(fmt::format("{}={}", option.flag, text));
        continue;
      }
      arguments.emplace_back(option.flag);
      if (!std::same_as<Field, bool>) arguments.push_back(text);
    }
  });
  return arguments;
}

void validate_option_ranges(const Recipe& recipe) {
  Recipe fields = recipe;
  for_each_option(fields, [](const Option& option, const auto& field) {
    if (!is_auto_bits(option, field)) validate_range(option.range, field);
  });
}

void to_json(Json& json, const Recipe& recipe) {
  json = encode_value(recipe);
}

void from_json(const Json& json, Recipe& recipe) {
  recipe = Recipe{};
  decode_value(json, "recipe", recipe);
}

}  // namespace espalier
