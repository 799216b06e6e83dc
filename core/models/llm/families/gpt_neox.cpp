#include "core/models/llm/family.h"

/// GPT-NeoX and BLOOM, which both have the block of Megatron-LM.
namespace espalier::families {
namespace {

BlockSpec make_megatron_block(const std::string& attention_module, AttentionSpec attention, bool has_attention_bias,
                              std::int64_t intermediate_size, Activation activation) {
  const std::int64_t hidden_size = attention.num_heads * attention.head_dim;
  attention.layout = AttentionSpec::Layout::interleaved;
  Projection qkv =
      make_projection(attention_module + ".query_key_value", 3 * hidden_size, has_attention_bias, "attn_qkv");
  qkv.gguf_row_order = make_transposition(attention.num_heads, 3);
  return {{{.norm = {"input_layernorm", "attn_norm", hidden_size},
            .input = {{qkv}, hidden_size},
            .operation = attention,
            .output = {{make_projection(attention_module + ".dense", hidden_size, has_attention_bias, "attn_output")},
                       hidden_size}},
           {.norm = {"post_attention_layernorm", "ffn_norm", hidden_size},
            .input = {{make_projection("mlp.dense_h_to_4h", intermediate_size, true, "ffn_up")}, hidden_size},
            .operation = MlpSpec{activation},
            .output = {{make_projection("mlp.dense_4h_to_h", hidden_size, true, "ffn_down")}, intermediate_size}}}};
}

AttentionSpec make_megatron_attention(std::int64_t hidden_size, std::int64_t num_heads) {
  return make_attention(hidden_size, num_heads, num_heads, hidden_size % num_heads == 0 ? hidden_size / num_heads : 0);
}

ModelConfig parse_gpt_neox_config(const ConfigReader& config_json) {
  const std::int64_t hidden_size = config_json.get_size("hidden_size");
  AttentionSpec attention = make_megatron_attention(hidden_size, config_json.get_size("num_attention_heads"));
  const auto context_length = static_cast<int>(config_json.get_size("max_position_embeddings", 2048));
  const nlohmann::json rope_defaults{{"rope_theta", config_json.get_positive("rotary_emb_base", 10000)},
                                     {"partial_rotary_factor", config_json.get_positive("rotary_pct", 0.25)},
                                     {"max_position_embeddings", context_length}};
  attention.rope = read_rope(ConfigReader(rope_defaults), get_rope_section(config_json), attention.head_dim,
                             {.has_partial_rotation = true});

  const Activation activation = parse_activation(config_json.get<std::string>("hidden_act", "gelu"));
  const bool has_bias = config_json.get<bool>("attention_bias", true);
  const bool is_parallel = config_json.get<bool>("use_parallel_residual", true);
  BlockSpec block =
      make_megatron_block("attention", attention, has_bias, config_json.get_size("intermediate_size"), activation);
  block.sublayers.back().is_parallel = is_parallel;
  ModelConfig config{.hidden_size = hidden_size,
                     .embedding_dim = hidden_size,
                     .context_length = context_length,
                     .norm_epsilon = config_json.get_positive("layer_norm_eps", 1e-5),
                     .tie_word_embeddings = config_json.get<bool>("tie_word_embeddings", false),
                     .blocks = std::vector(read_block_count(config_json), block),
                     .module_names = {.prefixes = {"gpt_neox.", ""},
                                      .token_embedding = "embed_in",
                                      .blocks = "layers",
                                      .final_norm = "final_layer_norm",
                                      .lm_heads = {"embed_out", "lm_head"}},
                     .gguf = {.metadata = {{"use_parallel_residual", is_parallel}}, .requires_lm_head = true}};
  require_for_gguf(config, has_bias, "requires attention biases");
  require_for_gguf(config, activation == Activation::gelu || activation == Activation::gelu_tanh, "supports only GELU");
  return config;
}

ModelConfig parse_bloom_config(const ConfigReader& config_json) {
  const std::int64_t hidden_size = config_json.get_size(config_json.select_key("n_embed", "hidden_size"));
  AttentionSpec attention = make_megatron_attention(
      hidden_size, config_json.get_size(config_json.select_key("num_attention_heads", "n_head")));
  attention.has_alibi = true;
  // transformers omits the output projections' biases on this path.
  if (config_json.get_size("pretraining_tp", 1) > 1) config_json.require_value("slow_but_exact", false);

  BlockSpec block = make_megatron_block("self_attention", attention, true, 4 * hidden_size, Activation::gelu_tanh);
  const bool normalizes_residual = config_json.get<bool>("apply_residual_connection_post_layernorm", false);
  for (SublayerSpec& sublayer : block.sublayers) {
    if (normalizes_residual) sublayer.norm_placement = NormPlacement::in_residual;
  }
  ModelConfig config{.hidden_size = hidden_size,
                     .embedding_dim = hidden_size,
                     .context_length = static_cast<int>(config_json.get_size("seq_length", 2048)),
                     .norm_epsilon = config_json.get_positive("layer_norm_epsilon", 1e-5),
                     .tie_word_embeddings = config_json.get<bool>("tie_word_embeddings", true),
                     .blocks = std::vector(
                         read_block_count(config_json, config_json.select_key("num_hidden_layers", "n_layer")), block),
                     .module_names = {.prefixes = {"transformer.", ""},
                                      .token_embedding = "word_embeddings",
                                      .blocks = "h",
                                      .embedding_norm = "word_embeddings_layernorm",
                                      .final_norm = "ln_f"}};
  require_for_gguf(config, !normalizes_residual, "has no apply_residual_connection_post_layernorm");
  return config;
}

}  // namespace

std::vector<ModelFamily> list_gpt_neox_families() {
  return {{.name = "GPT-NeoX",
           .model_type = "gpt_neox",
           .model_class = "GPTNeoXForCausalLM",
           .parse_config = parse_gpt_neox_config,
           .gguf_architecture = "gptneox"},
          {.name = "BLOOM",
           .model_type = "bloom",
           .model_class = "BloomForCausalLM",
           .parse_config = parse_bloom_config,
           .gguf_architecture = "bloom"}};
}

}  // namespace espalier::families
