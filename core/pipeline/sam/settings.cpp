#include "core/pipeline/sam/settings.h"

#include <algorithm>

#include "core/common/errors.h"

namespace espalier::sam {
namespace {

constexpr int kUnquantizedBits = LayerRule::kUnquantizedBits;
constexpr int kCpuStepCount = 200;

LayerBits get_module_bits(const Recipe& recipe, const std::string& module) {
  const LayerConfig config = apply_layer_rules(recipe, module).config;
  return {config.get_bits().value_or(kUnquantizedBits), config.activation_bits.value_or(kUnquantizedBits)};
}

bool is_ptq4sam(Method method) {
  return method == Method::ptq4sam_s || method == Method::ptq4sam_l;
}

void validate_rule_matches(const LayerRule& rule, const ModelConfig& config) {
  for (const Sublayer& sublayer : config.get_sublayers()) {
    if (sublayer.kind == SublayerKind::attention && rule.matches_module(sublayer.module)) return;
    if (std::ranges::any_of(sublayer.layers, [&](const Layer& layer) { return rule.matches_module(layer.module); }))
      return;
  }
  throw InputError("the layer rule \"{}\" matches no layer or attention. Example names: {} and {}", to_string(rule),
                   config.encoder.front().layers.front().module, config.decoder.front().module);
}

}  // namespace

Recipe resolve_recipe(Recipe recipe, const ModelConfig& config, bool on_gpu) {
  recipe = apply_default_compression(recipe, ModelKind::sam);
  validate_settings(recipe, ModelKind::sam);
  for (const LayerRule& rule : recipe.layer_rules) validate_rule_matches(rule, config);
  if (recipe.calibration.source.empty()) {
    throw InputError("Segment Anything requires calibration images. Specify a directory of images, ideally 32 or more");
  }
  if (recipe.sam.annotations_path.empty() && !recipe.sam.detections_path.empty()) {
    throw InputError("detections refer to images by the ids of a COCO annotation file. Specify the annotations too");
  }
  recipe.quantization->group_size = QuantScheme::kPerRow;
  if (!recipe.sam.activation_bits) recipe.sam.activation_bits = recipe.quantization->bits;
  if (get_method_info(recipe.method).is_gradient_based && !recipe.sam.step_count)
    recipe.sam.step_count = on_gpu ? kPaperStepCount : kCpuStepCount;
  return recipe;
}

CompressionPlan plan_compression(const ModelConfig& config, const Recipe& recipe) {
  std::vector<PlannedLayer> layers;
  for (const Sublayer& sublayer : config.get_sublayers()) {
    for (const Layer& layer : sublayer.layers)
      layers.push_back({layer.module, layer.label, sublayer.block, layer.rows, layer.columns});
  }
  CompressionPlan plan = make_plan(recipe, std::move(layers));
  plan.is_final = true;
  return plan;
}

LayerBits get_bit_widths(const Recipe& recipe, const Layer& layer) {
  return get_module_bits(recipe, layer.module);
}

AttentionBits get_bit_widths(const Recipe& recipe, const Sublayer& attention) {
  const int bits = get_module_bits(recipe, attention.module).input;
  return {{bits, bits, bits}, recipe.runtime == Runtime::onnx ? kUnquantizedBits : bits};
}

bool uses_big(const Recipe& recipe) {
  return recipe.sam.use_big && is_ptq4sam(recipe.method);
}

bool uses_agq(const Recipe& recipe) {
  return recipe.sam.use_agq && (is_ptq4sam(recipe.method) || recipe.method == Method::refined);
}

bool uses_per_token_scales(const Recipe& recipe) {
  return recipe.method == Method::refined && !recipe.sam.static_scales;
}

bool is_tuned_for_onnxruntime(const Recipe& recipe, const Sublayer& sublayer) {
  return recipe.runtime == Runtime::onnx && sublayer.in_encoder;
}

bool has_positional_encoding_input(const Sublayer& sublayer, std::size_t index) {
  return (sublayer.attention_kind == AttentionKind::token_to_image && index == kKeys) ||
         (sublayer.attention_kind == AttentionKind::image_to_token && index == kQueries);
}

bool bypasses_positional_encoding(const Recipe& recipe, const Layer& layer) {
  return recipe.method == Method::refined && get_bit_widths(recipe, layer).input != kUnquantizedBits;
}

double compute_bit_operation_ratio(const ModelConfig& config, const Recipe& recipe) {
  constexpr double kFloatBits = 32;
  double fp32_bit_operations = 0;
  double quantized_bit_operations = 0;
  const auto add_matmul = [&](std::int64_t mac_count, int left_bits, int right_bits) {
    const bool is_integer = left_bits != kUnquantizedBits && right_bits != kUnquantizedBits;
    fp32_bit_operations += static_cast<double>(mac_count) * kFloatBits * kFloatBits;
    quantized_bit_operations +=
        static_cast<double>(mac_count) * (is_integer ? left_bits * right_bits : kFloatBits * kFloatBits);
  };
  for (const Sublayer& sublayer : config.get_sublayers()) {
    for (const Layer& layer : sublayer.layers) {
      const LayerBits bits = get_bit_widths(recipe, layer);
      add_matmul(config.get_token_count(layer) * layer.rows * layer.columns, bits.weights, bits.input);
    }
    if (sublayer.kind != SublayerKind::attention) continue;
    const std::int64_t mac_count = config.count_attention_macs(sublayer);
    const AttentionBits bits = get_bit_widths(recipe, sublayer);
    add_matmul(mac_count, bits.operands[kQueries], bits.operands[kKeys]);
    add_matmul(mac_count, bits.softmax, bits.operands[kValues]);
  }
  return fp32_bit_operations / quantized_bit_operations;
}

}  // namespace espalier::sam
