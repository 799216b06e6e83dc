#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

ModelConfig parse_gpt2_config(const ConfigReader& config_json) {
  // In transformers, the generic key names override GPT-2's native ones.

  const std::int64_t hidden_size = config_json.get_size(config_json.select_key("hidden_size", "n_embd"));
  const std::int64_t intermediate_size = config_json.get_size("n_inner", 4 * hidden_size);
  const std::int64_t num_heads = config_json.get_size(config_json.select_key("num_attention_heads", "n_head"));
  const int block_count = read_block_count(config_json, config_json.select_key("num_hidden_layers", "n_layer"));

  ModelConfig config{.hidden_size = hidden_size,
                     .embedding_dim = hidden_size,
                     .context_length = static_cast<int>(config_json.get_size("n_positions", 1024)),
                     .norm_epsilon = config_json.get_positive("layer_norm_epsilon", 1e-5),
                     .tie_word_embeddings = config_json.get<bool>("tie_word_embeddings", true),

                     .module_names = {.prefixes = {"transformer.", ""},
                                      .token_embedding = "wte",
                                      .position_embedding = "wpe",
                                      .blocks = "h",
                                      .final_norm = "ln_f"}};

  const Activation activation = parse_activation(config_json.get<std::string>("activation_function", "gelu_new"));
  require_for_gguf(config, activation == Activation::gelu_tanh, "supports only gelu_new");

  // Both output projections are named c_proj, so their labels are their full names.
  const SublayerSpec mlp_sublayer{
      .norm = {"ln_2", "ffn_norm", hidden_size},
      .input = {{make_projection("mlp.c_fc", intermediate_size, true, "ffn_up")}, hidden_size},
      .operation = MlpSpec{activation},
      .output = {{{"mlp.c_proj", "mlp.c_proj", hidden_size, true, "ffn_down"}}, intermediate_size}};
  for (int index = 0; index < block_count; ++index) {
    AttentionSpec attention = make_attention(hidden_size, num_heads, num_heads, hidden_size / num_heads);
    const double default_scale = attention.scale;
    if (!config_json.get<bool>("scale_attn_weights", true)) attention.scale = 1;
    if (config_json.get<bool>("scale_attn_by_inverse_layer_idx", false)) attention.scale /= index + 1;
    require_for_gguf(config, attention.scale == default_scale, "supports only the default attention scale");
    const SublayerSpec attention_sublayer{
        .norm = {"ln_1", "attn_norm", hidden_size},
        .input = {{make_projection("attn.c_attn", 3 * hidden_size, true, "attn_qkv")}, hidden_size},
        .operation = attention,
        .output = {{{"attn.c_proj", "attn.c_proj", hidden_size, true, "attn_output"}}, num_heads * attention.head_dim}};
    config.blocks.push_back({{attention_sublayer, mlp_sublayer}});
  }
  return config;
}

}  // namespace

std::vector<ModelFamily> list_gpt2_families() {
  return {{.name = "GPT-2",
           .model_type = "gpt2",
           .model_class = "GPT2LMHeadModel",
           .parse_config = parse_gpt2_config,
           .gguf_architecture = "gpt2",
           .has_transposed_weights = true}};
}

}  // namespace espalier::families
