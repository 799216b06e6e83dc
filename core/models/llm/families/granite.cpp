#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

ModelConfig parse_granite_variant(const ConfigReader& config_json, LlamaVariant variant) {
  variant.has_qkv_bias = variant.has_output_bias = config_json.get<bool>("attention_bias", false);
  variant.interleaves_rope_in_gguf = true;
  ModelConfig config = parse_llama_variant(config_json, variant);
  const auto read_multiplier = [&](const char* key, const char* gguf_key) {
    const double multiplier = config_json.get_positive(key, 1);
    config.gguf.metadata[gguf_key] = static_cast<float>(multiplier);
    return multiplier;
  };
  config.embedding_scale = read_multiplier("embedding_multiplier", "embedding_scale");
  config.logit_scale = 1 / read_multiplier("logits_scaling", "logit_scale");
  const double attention_scale = read_multiplier("attention_multiplier", "attention.scale");
  const double residual_scale = read_multiplier("residual_multiplier", "residual_scale");
  for (BlockSpec& block : config.blocks) {
    get_attention(block).scale = attention_scale;
    for (SublayerSpec& sublayer : block.sublayers) sublayer.output_scale = residual_scale;
  }
  return config;
}

ModelConfig parse_granite_config(const ConfigReader& config_json) {
  return parse_granite_variant(config_json, {.has_mlp_bias = config_json.get<bool>("mlp_bias", false)});
}

ModelConfig parse_granite_moe_config(const ConfigReader& config_json) {
  ModelConfig config = parse_granite_variant(config_json, {.moe = MoeVariant{.experts = "block_sparse_moe.experts",
                                                                             .router = "block_sparse_moe.router.layer",
                                                                             .is_always_stacked = true}});
  for (BlockSpec& block : config.blocks) {
    block.sublayers.back().input.stacked_experts.name = "block_sparse_moe.input_linear.weight";
    block.sublayers.back().output.stacked_experts.name = "block_sparse_moe.output_linear.weight";
  }
  return config;
}

}  // namespace

std::vector<ModelFamily> list_granite_families() {
  return {{.name = "Granite",
           .model_type = "granite",
           .model_class = "GraniteForCausalLM",
           .parse_config = parse_granite_config,
           .gguf_architecture = "granite"},
          {.name = "GraniteMoE",
           .model_type = "granitemoe",
           .model_class = "GraniteMoeForCausalLM",
           .parse_config = parse_granite_moe_config,
           .gguf_architecture = "granitemoe",
           .config_defaults = R"({"num_local_experts": 8, "num_experts_per_tok": 2})"}};
}

}  // namespace espalier::families
