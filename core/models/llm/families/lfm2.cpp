#include "core/common/numbers.h"
#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

std::int64_t read_lfm2_intermediate_size(const ConfigReader& config_json) {
  constexpr const char* kMultiplierKey = "block_ffn_dim_multiplier";
  const std::int64_t size = config_json.get_size(config_json.select_key("block_ff_dim", "intermediate_size"));
  if (!config_json.get<bool>("block_auto_adjust_ff_dim", true)) return size;
  const std::int64_t reduced_size = 2 * size / 3;
  if (config_json.contains(kMultiplierKey) && !config_json.has_value(kMultiplierKey)) return reduced_size;
  const double multiplier = std::min(config_json.get_positive(kMultiplierKey, 1), 1024.0);
  const std::int64_t alignment = config_json.get_size("block_multiple_of", 256);
  return ceil_div(static_cast<std::int64_t>(multiplier * static_cast<double>(reduced_size)), alignment) * alignment;
}

std::vector<bool> read_convolution_blocks(const ConfigReader& config_json) {
  std::vector<bool> is_convolution = read_layer_types(config_json, "conv", 1);
  if (config_json.has_value("layer_types") || !config_json.has_value("full_attn_idxs")) return is_convolution;
  const auto attention_blocks = config_json.get<std::vector<std::size_t>>("full_attn_idxs");
  for (std::size_t index = 0; index < is_convolution.size(); ++index)
    is_convolution[index] = !std::ranges::contains(attention_blocks, index);
  return is_convolution;
}

SublayerSpec make_lfm2_attention(const ConfigReader& config_json, const NormSpec& norm) {
  AttentionSpec attention = read_llama_attention(config_json);
  attention.rope = read_rope(config_json, attention.head_dim);
  attention.query_norm = {"self_attn.q_layernorm", "attn_q_norm", attention.head_dim};
  attention.key_norm = {"self_attn.k_layernorm", "attn_k_norm", attention.head_dim};
  SublayerSpec sublayer = make_llama_attention(attention, norm.feature_count, {});
  sublayer.norm = norm;
  sublayer.output.projections = {make_projection("self_attn.out_proj", norm.feature_count, false, "attn_output")};
  return sublayer;
}

ModelConfig parse_lfm2_config(const ConfigReader& config_json) {
  ModelConfig config = read_llama_globals(config_json);
  config.norm_epsilon = config_json.get_positive("norm_eps", 1e-5);
  config.tie_word_embeddings = config_json.get<bool>("tie_embedding", config.tie_word_embeddings);
  config.module_names.final_norm = "embedding_norm";
  config.gguf.final_norm = "token_embd_norm";

  const std::int64_t hidden_size = config.hidden_size;
  const std::int64_t kernel_size = config_json.get_size("conv_L_cache", 3);
  const bool has_bias = config_json.get<bool>("conv_bias", false);
  const NormSpec norm{"operator_norm", "attn_norm", hidden_size};
  const SublayerSpec attention = make_lfm2_attention(config_json, norm);
  const SublayerSpec convolution{
      .norm = norm,
      .input = {{{"conv.in_proj", "conv.in_proj", 3 * hidden_size, has_bias, "shortconv.in_proj"}}, hidden_size},
      .operation = ShortConvolutionSpec{{"conv.conv.weight", {hidden_size, 1, kernel_size}, "shortconv.conv.weight"},
                                        {has_bias ? "conv.conv.bias" : "", {hidden_size}}},
      .output = {{{"conv.out_proj", "conv.out_proj", hidden_size, has_bias, "shortconv.out_proj"}}, hidden_size}};
  SublayerSpec mlp = make_gated_mlp(Activation::silu, hidden_size, read_lfm2_intermediate_size(config_json),
                                    {.prefix = "feed_forward.", .gate = "w1", .up = "w3", .down = "w2"});
  mlp.norm.module_name = "ffn_norm";

  // llama.cpp recognizes a convolution block by its 0 key-value heads.
  std::vector<std::int32_t> head_counts;
  for (const bool is_convolution : read_convolution_blocks(config_json)) {
    const AttentionSpec* spec =
        config.blocks.emplace_back(std::vector{is_convolution ? convolution : attention, mlp}).find_attention();
    head_counts.push_back(is_convolution ? 0 : static_cast<std::int32_t>(spec->num_key_value_heads));
  }
  config.gguf.metadata = {{"attention.head_count_kv", head_counts},
                          {"shortconv.l_cache", static_cast<std::uint32_t>(kernel_size)}};
  require_for_gguf(config, !has_bias, "has no convolution biases");
  return config;
}

}  // namespace

std::vector<ModelFamily> list_lfm2_families() {
  return {{.name = "LFM2",
           .model_type = "lfm2",
           .model_class = "Lfm2ForCausalLM",
           .parse_config = parse_lfm2_config,
           .gguf_architecture = "lfm2",
           .config_defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6,
               "tie_word_embeddings": true})"}};
}

}  // namespace espalier::families
