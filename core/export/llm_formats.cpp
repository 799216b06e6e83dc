#include "core/export/llm_formats.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/common/json.h"
#include "core/export/expert_layout.h"
#include "core/io/compressed_layer.h"
#include "core/io/model_directory.h"

namespace espalier {

namespace {

nlohmann::json read_planned_config(const Model& model, const DirectoryOverrides& plan) {
  return plan.small_files.contains(kConfigFile) ? parse_json(plan.small_files.at(kConfigFile), kConfigFile)
                                                : read_json_file(model.get_checkpoint().get_directory() / kConfigFile);
}

/// The export has dequantized weights, no code, and perhaps fewer experts.
void update_config(const Model& model, const CompressedLayers& layers, DirectoryOverrides& plan) {
  const ModelConfig& config = model.get_config();
  const nlohmann::json source_json = read_planned_config(model, plan);
  nlohmann::json json = source_json;
  nlohmann::json& text_json = config.is_multimodal ? json["text_config"] : json;
  for (int block = 0; block < config.get_block_count(); ++block) {
    const std::size_t kept_count = list_kept_experts(model, layers, block).size();
    if (kept_count == 0) continue;
    if (text_json.contains("num_experts")) text_json["num_experts"] = kept_count;
    if (text_json.contains("num_local_experts") || !text_json.contains("num_experts"))
      text_json["num_local_experts"] = kept_count;
  }
  text_json.erase("quantization_config");
  json.erase("quantization_config");
  json.erase("auto_map");
  if (json != source_json) plan.small_files[kConfigFile] = to_json_text(json, 2) + "\n";
}

ExpertStorage get_expert_storage(ExportFormat format) {
  if (format == ExportFormat::packed) return ExpertStorage::packed;
  return format == ExportFormat::compressed_tensors ? ExpertStorage::quantized : ExpertStorage::dense;
}

}  // namespace

ExportPlan plan_export(const Model& model, const CompressedLayers& layers, const ExportSettings& settings) {
  if (settings.format == ExportFormat::onnx) throw InputError("ONNX export supports SAM only, not a language model");
  if (settings.format == ExportFormat::gguf) return plan_gguf(model, layers, settings);

  const bool is_packed = settings.format == ExportFormat::packed;
  DirectoryOverrides plan;
  if (!settings.model_card.empty()) plan.small_files[kModelCardFile] = settings.model_card;
  // With the default file name, transformers would load the directory and randomly initialize the packed layers.
  if (is_packed) plan.file_stem = kPackedStem;
  for (const auto& [module, layer] : layers) {
    if (!layer.is_removed)
      plan.replacements[module + ".weight"] = is_packed ? plan_packed_layer(layer) : plan_dense_weight(layer);
  }
  plan_experts(model, layers, get_expert_storage(settings.format), plan);
  update_config(model, layers, plan);
  if (settings.format == ExportFormat::compressed_tensors)
    apply_compressed_tensors_format(model, layers, settings.runtime, plan);
  if (settings.format == ExportFormat::gptq) apply_gptq_format(model, layers, plan);
  return plan_directory_export(model.get_checkpoint(), std::move(plan));
}

std::vector<BlockLinear> list_block_linears(const Model& model, const CompressedLayers& layers) {
  const ModelConfig& config = model.get_config();
  if (config.family.has_transposed_weights) {
    throw InputError("transformers cannot load {}'s Conv1D layers quantized. Use dense or packed", config.family.name);
  }
  std::vector<BlockLinear> block_linears;
  for (int block = 0; block < config.get_block_count(); ++block) {
    for (const LinearGroupSpec& group : config.blocks[block].get_groups()) {
      if (group.stacked_experts.is_required) continue;
      for (const ExportedLayer& layer : list_exported_layers(model, layers, block, group)) {
        block_linears.push_back({layer.relative_name, fmt::format("{}.{}.", config.module_names.blocks, block),
                                 layer.is_quantized() ? layer.compressed : std::nullopt, group.expert_count > 0});
      }
    }
  }
  if (std::ranges::none_of(block_linears, [](const BlockLinear& layer) { return layer.quantized.has_value(); })) {
    throw InputError("the format stores quantized weights, and no layer is quantized. Use dense or packed");
  }
  return block_linears;
}

void set_config_value(const Model& model, const char* key, const nlohmann::json& value, DirectoryOverrides& plan) {
  nlohmann::json config = read_planned_config(model, plan);
  config[key] = value;
  plan.small_files["config.json"] = to_json_text(config, 2) + "\n";
}

}  // namespace espalier
