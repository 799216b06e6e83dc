#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "core/export/llm_formats.h"
#include "core/formats/packing.h"
#include "core/project/stored_layer.h"

namespace espalier {
namespace {

// Limits of transformers and GPTQModel.
constexpr std::array kSupportedBits{2, 3, 4, 8};
constexpr std::array kSupportedGroupSizes{16, 32, 64, 128, 256, 512, 1024};
constexpr std::int64_t kDimensionAlignment = 32;

PlannedTensors plan_gptq_layer(const CompressedLayer& layer) {
  const int bits = layer.quant_scheme->bits;
  const std::string& module = layer.module;
  const TensorLayout group_index_layout{DataType::i32, {layer.get_column_count()}};
  const auto make_tensors = [=] {
    const NamedTensors stored_tensors = layer.load_validated();
    const auto fill_group_indices = [size = layer.get_group_size()](std::span<std::int32_t> groups) {
      for (std::int64_t i = 0; i < std::ssize(groups); ++i) groups[i] = static_cast<std::int32_t>(i / size);
    };
    // The format stores zero_point - 1.
    const TensorView zeros = make_full_u8({layer.get_group_count(), layer.get_row_count()}, (1 << (bits - 1)) - 1);
    return NamedTensors{{module + ".qweight", transpose_matrix(pack_rows(stored_tensors.at(stored::kCodes), bits))},
                        {module + ".qzeros", pack_rows(zeros, bits)},
                        {module + ".scales", transpose_matrix(stored_tensors.at(stored::kScales))},
                        {module + ".g_idx", make_tensor<std::int32_t>(group_index_layout, fill_group_indices)}};
  };
  return {{{module + ".qweight",
            {DataType::i32, {get_packed_word_count(layer.get_column_count(), bits), layer.get_row_count()}}},
           {module + ".qzeros",
            {DataType::i32, {layer.get_group_count(), get_packed_word_count(layer.get_row_count(), bits)}}},
           {module + ".scales", {DataType::f16, {layer.get_group_count(), layer.get_row_count()}}},
           {module + ".g_idx", group_index_layout}},
          make_tensors};
}

void validate_for_gptq(const QuantScheme& scheme) {
  if (scheme.get_format().has_levels())
    throw InputError("the format stores integers, not {}", scheme.get_format().name);
  if (!scheme.symmetric) {
    throw InputError(
        "GPTQ loaders agree only on symmetric quantization, and this run is asymmetric. Rerun it as symmetric");
  }
  if (!std::ranges::contains(kSupportedBits, scheme.bits)) {
    throw InputError("the format supports {} bits, not {}", fmt::join(kSupportedBits, " or "), scheme.bits);
  }
  if (scheme.group_size != QuantScheme::kPerRow &&
      !std::ranges::contains(kSupportedGroupSizes, scheme.group_size.value())) {
    throw InputError("the format supports group sizes {} or per-row, not {}", fmt::join(kSupportedGroupSizes, ", "),
                     *scheme.group_size);
  }
}

void validate_for_gptq(const CompressedLayer& layer, const QuantScheme& expected_scheme) {
  if (layer.quant_scheme != expected_scheme) {
    throw InputError("transformers reads one quantization scheme for all layers, and {} differs", layer.module);
  }
  if (layer.get_row_count() % kDimensionAlignment != 0 || layer.get_column_count() % kDimensionAlignment != 0) {
    throw InputError("layer dimensions must be multiples of {}, and {} is {} by {}", kDimensionAlignment, layer.module,
                     layer.get_row_count(), layer.get_column_count());
  }
}

}  // namespace

void apply_gptq_format(const Model& model, const CompressedLayers& layers, DirectoryOverrides& plan) {
  const std::vector<BlockLinear> block_linears = list_block_linears(model, layers);
  if (const ModelConfig& config = model.get_config(); !config.family.has_gptq_export || config.is_multimodal) {
    throw InputError("the GPTQ format does not support {}{} models. Use compressed-tensors",
                     config.is_multimodal ? "multimodal " : "", config.family.name);
  }
  const auto is_quantized = [](const BlockLinear& layer) { return layer.quantized.has_value(); };
  const QuantScheme scheme = *std::ranges::find_if(block_linears, is_quantized)->quantized->quant_scheme;
  validate_for_gptq(scheme);

  std::set<std::string> quantized_names;
  std::set<std::string> unquantized_names;
  for (const BlockLinear& layer : block_linears) {
    (layer.quantized ? quantized_names : unquantized_names).insert(layer.relative_name);
    if (quantized_names.contains(layer.relative_name) && unquantized_names.contains(layer.relative_name)) {
      throw InputError("{} must be quantized in every block or in none, and this run quantizes it in only some",
                       layer.relative_name);
    }
    if (!layer.quantized) continue;
    validate_for_gptq(*layer.quantized, scheme);
    plan.replacements[layer.quantized->module + ".weight"] = plan_gptq_layer(*layer.quantized);
  }

  nlohmann::json settings{{"quant_method", "gptq"},
                          {"checkpoint_format", "gptq"},
                          {"bits", scheme.bits},
                          {"group_size", scheme.group_size == QuantScheme::kPerRow ? -1 : *scheme.group_size},
                          {"sym", true},
                          {"desc_act", false}};
  if (!unquantized_names.empty()) settings["modules_in_block_to_quantize"].push_back(quantized_names);
  set_config_value(model, "quantization_config", settings, plan);
}

}  // namespace espalier
