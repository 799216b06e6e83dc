#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

ModelConfig parse_opt_config(const ConfigReader& config_json) {
  const std::int64_t hidden_size = config_json.get_size("hidden_size");
  const std::int64_t embedding_dim = config_json.get_size("word_embed_proj_dim", hidden_size);
  const std::int64_t intermediate_size = config_json.get_size("ffn_dim");
  const std::int64_t num_heads = config_json.get_size("num_attention_heads");
  const bool has_bias = config_json.get<bool>("enable_bias", true);
  const bool is_pre_norm = config_json.get<bool>("do_layer_norm_before", true);
  const NormPlacement norm_placement = is_pre_norm ? NormPlacement::before_input : NormPlacement::after_residual;
  const AttentionSpec attention = make_attention(hidden_size, num_heads, num_heads, hidden_size / num_heads);
  const auto make_hidden_projection = [&](const char* name) { return make_projection(name, hidden_size, has_bias); };

  const SublayerSpec attention_sublayer{
      .norm = {.module_name = "self_attn_layer_norm", .feature_count = hidden_size},
      .input = {{make_hidden_projection("self_attn.q_proj"), make_hidden_projection("self_attn.k_proj"),
                 make_hidden_projection("self_attn.v_proj")},
                hidden_size},
      .operation = attention,
      .output = {{make_hidden_projection("self_attn.out_proj")}, num_heads * attention.head_dim},
      .norm_placement = norm_placement};
  const SublayerSpec mlp_sublayer{
      .norm = {.module_name = "final_layer_norm", .feature_count = hidden_size},
      .input = {{make_projection("fc1", intermediate_size, has_bias)}, hidden_size},
      .operation = MlpSpec{parse_activation(config_json.get<std::string>("activation_function", "relu"))},
      .output = {{make_hidden_projection("fc2")}, intermediate_size},
      .norm_placement = norm_placement};

  const bool has_embedding_projection = embedding_dim != hidden_size;
  const bool has_final_norm = is_pre_norm && !config_json.get<bool>("_remove_final_layer_norm", false);
  return {.hidden_size = hidden_size,
          .embedding_dim = embedding_dim,
          .context_length = static_cast<int>(config_json.get_size("max_position_embeddings", 2048)),
          .norm_has_weights = config_json.get<bool>("layer_norm_elementwise_affine", true),
          .tie_word_embeddings = config_json.get<bool>("tie_word_embeddings", true),
          .position_offset = 2,
          .blocks = std::vector(read_block_count(config_json), BlockSpec{{attention_sublayer, mlp_sublayer}}),
          .module_names = {.prefixes = {"model.decoder.", "decoder."},
                           .token_embedding = "embed_tokens",
                           .position_embedding = "embed_positions",
                           .project_in = has_embedding_projection ? "project_in" : "",
                           .project_out = has_embedding_projection ? "project_out" : "",
                           .blocks = "layers",
                           .final_norm = has_final_norm ? "final_layer_norm" : ""}};
}

}  // namespace

std::vector<ModelFamily> list_opt_families() {
  return {{.name = "OPT",
           .model_type = "opt",
           .model_class = "OPTForCausalLM",
           .parse_config = parse_opt_config,
           .has_gptq_export = true}};
}

}  // namespace espalier::families
