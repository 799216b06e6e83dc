#include "core/models/llm/model_config.h"

#include <algorithm>
#include <set>

#include "core/models/config_reader.h"

namespace espalier {
namespace {

/// Rejects unimplemented options that transformers or other runtimes apply to every family.
void reject_unsupported_attention(const ConfigReader& config_json, const ModelConfig& config) {
  config_json.require_value("is_causal", true);
  // Image tokens never occur in text.
  if (config_json.get<nlohmann::json>("use_bidirectional_attention", nlohmann::json(false)) != "vision")
    config_json.require_value<nlohmann::json>("use_bidirectional_attention", false);
  config_json.require_value("add_cross_attention", false);
  config_json.require_value("is_encoder_decoder", false);
  for (const char* key : {"attention_chunk_size", "llama_4_scaling"}) {
    if (config_json.has_value(key)) throw InputError("config.json sets \"{}\", which is not supported", key);
  }
  const auto layer_types = config_json.get<std::vector<std::string>>("layer_types", std::vector<std::string>());
  for (std::size_t block = 0; block < std::min(layer_types.size(), config.blocks.size()); ++block) {
    const AttentionSpec* attention = config.blocks[block].find_attention();
    if (attention == nullptr || (layer_types[block] == "indexed_attention" && config.stream_mixer) ||
        layer_types[block] == (attention->sliding_window ? "sliding_attention" : "full_attention"))
      continue;
    throw InputError(
        "config.json: \"layer_types\" has {} for layer {}, which this {} model's other settings do not support",
        layer_types[block], block, config.family.name);
  }
}

/// `Checkpoint` dequantizes the formats in which vendors publish their only checkpoint.
void validate_source_quantization(const ConfigReader& config_json) {
  if (!config_json.has_value("quantization_config")) return;
  const ConfigReader quantization = config_json.get_section("quantization_config");
  const auto method = quantization.get<std::string>("quant_method", "");
  if (method != "fp8" && method != "mxfp4") {
    throw InputError(
        "the model is already quantized (config.json has quantization_config); use the unquantized model. Only the "
        "quant_method values fp8 and mxfp4 can be read");
  }
  quantization.require_value("weight_block_size", std::vector{128, 128});
}

ModelFamily find_family(const std::string& model_type, std::string_view ModelFamily::* key) {
  const std::vector<ModelFamily> families = list_model_families();
  const auto family = std::ranges::find(families, model_type, key);
  return family == families.end() || model_type.empty() ? ModelFamily{} : *family;
}

ModelConfig parse_text_config(const ModelFamily& family, const nlohmann::json& text_json) {
  nlohmann::json merged_json = nlohmann::json::parse(family.config_defaults);
  merged_json.update(text_json);
  const ConfigReader config_json(merged_json);
  ModelConfig config = family.parse_config(config_json);
  config.family = family;
  reject_unsupported_attention(config_json, config);
  config.vocab_size = config_json.get_size("vocab_size");
  if (const auto token_id = config_json.get<std::int64_t>("bos_token_id", -1);
      token_id >= 0 && token_id < config.vocab_size) {
    config.bos_token_id = token_id;
  }
  return config;
}

ModelConfig parse_multimodal_config(const ModelFamily& default_family, const ConfigReader& config_json) {
  config_json.require_model_class(std::string(default_family.wrapper_class));
  nlohmann::json text_json = config_json.get<nlohmann::json::object_t>("text_config");
  const auto text_type =
      config_json.get_section("text_config").get<std::string>("model_type", std::string(default_family.model_type));
  const ModelFamily family = find_family(text_type, &ModelFamily::model_type);
  if (family.wrapper_type != default_family.wrapper_type) {
    throw InputError("config.json: the \"text_config\" of a {} model cannot have the model type \"{}\"",
                     default_family.wrapper_type, text_type);
  }
  text_json.update(nlohmann::json::parse(family.wrapper_overrides));
  ModelConfig config = parse_text_config(family, text_json);
  config.is_multimodal = true;
  config.tie_word_embeddings |= config_json.get<bool>("tie_word_embeddings", family.wrapper_ties_embeddings);
  config.module_names.prefixes.insert(config.module_names.prefixes.begin(), "language_model.model.");
  config.module_names.lm_heads.emplace_back("language_model.lm_head");
  return config;
}

/// Expands the norms into tensors, and removes empty names and duplicates.
std::vector<ParameterSpec> list_tensors(const ModelConfig& config, const ModuleParameters& parameters) {
  using enum ParameterSpec::GgufConversion;
  std::vector<ParameterSpec> tensors;
  for (const NormSpec& norm : parameters.norms) {
    if (norm.module_name.empty() || !config.norm_has_weights) continue;
    tensors.push_back({.name = norm.module_name + ".weight",
                       .shape = {norm.feature_count},
                       .gguf_name = norm.gguf_name + ".weight",
                       .gguf_conversion = config.has_zero_centered_norms ? add_one : to_f32});
    if (config.norm_type == NormType::layer_norm)
      tensors.push_back({norm.module_name + ".bias", {norm.feature_count}, norm.gguf_name + ".bias"});
  }
  tensors.append_range(parameters.tensors);
  std::set<std::string> names{""};
  std::erase_if(tensors, [&](const ParameterSpec& tensor) { return !names.insert(tensor.name).second; });
  return tensors;
}

}  // namespace

std::int64_t ModelConfig::get_max_block_weight_count() const {
  return std::ranges::max(blocks | std::views::transform(&BlockSpec::get_weight_count));
}

std::int64_t ModelConfig::get_macs_per_token() const {
  std::int64_t macs = 0;
  for (const BlockSpec& block : blocks) macs += block.get_macs_per_token();
  return macs;
}

int ModelConfig::get_expert_count() const {
  return std::ranges::max(blocks | std::views::transform(&BlockSpec::get_expert_count));
}

std::int64_t ModelConfig::get_state_width() const {
  std::int64_t shared_width = per_layer_embedding ? hidden_size : 0;
  std::int64_t parallel_width = 0;
  for (const BlockSpec& block : blocks) {
    if (const AttentionSpec* attention = block.find_attention(); attention != nullptr && attention->shares_keys)
      shared_width += 2 * attention->num_key_value_heads * attention->head_dim;
    if (std::ranges::any_of(block.sublayers, &SublayerSpec::is_parallel)) parallel_width = get_residual_width();
  }
  return get_residual_width() + shared_width + parallel_width;
}

std::vector<ParameterSpec> ModelConfig::list_block_parameters(int block_index) const {
  return list_tensors(*this, blocks[block_index].list_parameters());
}

std::vector<ParameterSpec> ModelConfig::list_global_parameters() const {
  ModuleParameters parameters{.norms = {{module_names.final_norm, gguf.final_norm, hidden_size},
                                        {module_names.embedding_norm, "token_embd_norm", hidden_size}}};
  if (stream_mixer) parameters.add_gated_residual(*stream_mixer);
  if (per_layer_embedding) {
    parameters.norms.push_back(per_layer_embedding->norm);
    parameters.tensors.append_range(std::vector{per_layer_embedding->table, per_layer_embedding->projection});
  }
  return list_tensors(*this, parameters);
}

ModelConfig parse_model_config(const nlohmann::json& json) {
  const ConfigReader config_json(json);
  validate_source_quantization(config_json);
  const auto model_type = config_json.get<std::string>("model_type");
  ModelConfig config;
  if (const ModelFamily family = find_family(model_type, &ModelFamily::model_type); family.parse_config != nullptr) {
    config_json.require_model_class(std::string(family.model_class), family.ignores_auto_map);
    config = parse_text_config(family, json);
  } else if (const ModelFamily wrapped = find_family(model_type, &ModelFamily::wrapper_type);
             wrapped.parse_config != nullptr) {
    config = parse_multimodal_config(wrapped, config_json);
  } else {
    throw InputError(
        "the model type \"{}\" is not supported. `espalier-cli models` and the Open model dialog list the supported "
        "families",
        model_type);
  }
  // The text decoder of a multimodal model keeps this prefix when it is saved alone.
  if (!config.family.wrapper_type.empty()) config.module_names.prefixes.emplace_back("model.language_model.");
  return config;
}

}  // namespace espalier
