#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

ModelConfig parse_gpt_oss_config(const ConfigReader& config_json) {
  constexpr MoeSpec::ClampedSwiglu kDefaultSwiglu{1.702, 7};
  const bool has_bias = config_json.get<bool>("attention_bias", true);
  ModelConfig config = parse_llama_variant(
      config_json, {.has_qkv_bias = has_bias,
                    .has_output_bias = has_bias,
                    .moe = MoeVariant{.router = "mlp.router", .is_always_stacked = true, .has_bias = true}});
  const MoeSpec::ClampedSwiglu swiglu{config_json.get_positive("swiglu_alpha", kDefaultSwiglu.alpha),
                                      config_json.get_positive("swiglu_limit", kDefaultSwiglu.limit)};
  const std::int64_t window_size = config_json.get_size("sliding_window", 128);
  const std::vector<bool> is_sliding = read_layer_types(config_json, "sliding_attention", 2);
  for (std::size_t index = 0; index < is_sliding.size(); ++index) {
    AttentionSpec& attention = get_attention(config.blocks[index]);
    attention.sinks = {"self_attn.sinks", {attention.num_heads}, "attn_sinks.weight"};
    if (is_sliding[index]) attention.sliding_window = window_size;

    SublayerSpec& experts = config.blocks[index].sublayers.back();
    experts.norm.gguf_name = "post_attention_norm";
    std::get<MoeSpec>(experts.operation).clamped_swiglu = swiglu;
    experts.input.stacked_experts.is_interleaved = true;
    experts.input.stacked_experts.is_transposed = experts.output.stacked_experts.is_transposed = true;
  }

  config.gguf.ignores_truncation = true;
  config.gguf.metadata["attention.sliding_window"] = static_cast<std::uint32_t>(window_size);
  require_for_gguf(config, has_bias, "requires attention biases");
  require_for_gguf(config, find_period(is_sliding) == 2, "requires alternating sliding and global attention");
  require_for_gguf(config, swiglu.alpha == kDefaultSwiglu.alpha && swiglu.limit == kDefaultSwiglu.limit,
                   "requires the default swiglu_alpha and swiglu_limit");
  return config;
}

}  // namespace

std::vector<ModelFamily> list_gpt_oss_families() {
  return {{.name = "gpt-oss",
           .model_type = "gpt_oss",
           .model_class = "GptOssForCausalLM",
           .parse_config = parse_gpt_oss_config,
           .gguf_architecture = "gpt-oss",
           .config_defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
               "rms_norm_eps": 1e-5, "num_experts_per_tok": 4, "rope_theta": 150000,
               "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                   "original_max_position_embeddings": 4096}})"}};
}

}  // namespace espalier::families
