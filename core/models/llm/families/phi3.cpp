#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

/// Early Phi-3 checkpoints call LongRoPE "su" or "yarn".
nlohmann::json read_phi3_rope_parameters(const ConfigReader& config_json) {
  using Object = nlohmann::json::object_t;
  nlohmann::json rope = config_json.get<Object>(config_json.select_key("rope_scaling", "rope_parameters"), Object());
  const nlohmann::json type = rope.value("rope_type", rope.value("type", nlohmann::json()));
  if (type == "su" || type == "yarn") rope["rope_type"] = "longrope";
  return rope;
}

ModelConfig parse_phi3_config(const ConfigReader& config_json) {
  ModelConfig config = read_llama_globals(config_json);
  const std::int64_t hidden_size = config.hidden_size;
  const std::int64_t intermediate_size = config_json.get_size("intermediate_size");
  AttentionSpec attention = read_llama_attention(config_json);
  const nlohmann::json rope = read_phi3_rope_parameters(config_json);
  attention.rope = read_rope(config_json, ConfigReader(rope), attention.head_dim, {.has_partial_rotation = true});
  if (config_json.has_value("sliding_window")) attention.sliding_window = config_json.get_size("sliding_window");

  SublayerSpec attention_sublayer = make_llama_attention(attention, hidden_size, {});
  attention_sublayer.input.projections = {
      make_projection("self_attn.qkv_proj", attention_sublayer.input.get_out_features(), false, "attn_qkv")};
  const Activation activation = parse_activation(config_json.get<std::string>("hidden_act", "silu"));
  SublayerSpec mlp = make_gated_mlp(activation, hidden_size, intermediate_size);
  mlp.input.projections = {make_projection("mlp.gate_up_proj", 2 * intermediate_size, false, "ffn_up")};
  config.blocks.assign(read_block_count(config_json), {{attention_sublayer, mlp}});
  config.gguf.has_long_rope_factors = true;
  require_for_gguf(config, activation == Activation::silu, "supports only SiLU");
  return config;
}

}  // namespace

std::vector<ModelFamily> list_phi3_families() {
  return {{.name = "Phi-3",
           .model_type = "phi3",
           .model_class = "Phi3ForCausalLM",
           .parse_config = parse_phi3_config,
           .gguf_architecture = "phi3",
           .config_defaults =
               R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})",
           .ignores_auto_map = true}};
}

}  // namespace espalier::families
