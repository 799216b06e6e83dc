#include "core/models/llm/family.h"

/// Qwen2 and Qwen3. The later generations are in qwen_hybrid.cpp.
namespace espalier::families {
namespace {

ModelConfig parse_qwen2_config(const ConfigReader& config_json) {
  return parse_llama_variant(config_json,
                             {.has_qkv_bias = true, .first_sliding_block = read_max_window_layers(config_json)});
}

ModelConfig parse_qwen3_variant(const ConfigReader& config_json, LlamaVariant variant) {
  variant.has_qk_norm = true;
  variant.has_qkv_bias = variant.has_output_bias = config_json.get<bool>("attention_bias", false);
  ModelConfig config = parse_llama_variant(config_json, variant);
  require_for_gguf(config, !variant.has_qkv_bias, "has no attention biases");
  return config;
}

ModelConfig parse_qwen3_config(const ConfigReader& config_json) {
  return parse_qwen3_variant(config_json, {.first_sliding_block = read_max_window_layers(config_json)});
}

ModelConfig parse_qwen3_moe_config(const ConfigReader& config_json) {
  LlamaVariant variant{.moe = MoeVariant{.intermediate_size_key = "moe_intermediate_size"}};
  if (config_json.get<bool>("use_sliding_window", false)) variant.first_sliding_block = 0;
  ModelConfig config = parse_qwen3_variant(config_json, variant);

  const bool normalizes_weights = config_json.get<bool>("norm_topk_prob", false);
  require_for_gguf(config, normalizes_weights, "requires norm_topk_prob");
  const auto dense_blocks = config_json.get<std::vector<int>>("mlp_only_layers", std::vector<int>());
  const std::int64_t sparse_period = config_json.get_size("decoder_sparse_step", 1);
  for (int index = 0; index < config.get_block_count(); ++index) {
    SublayerSpec& sublayer = config.blocks[index].sublayers.back();
    auto& moe = std::get<MoeSpec>(sublayer.operation);
    moe.normalizes_weights = normalizes_weights;
    if (!std::ranges::contains(dense_blocks, index) && (index + 1) % sparse_period == 0) continue;
    sublayer = make_gated_mlp(moe.activation, config.hidden_size, config_json.get_size("intermediate_size"));
    require_for_gguf(config, /*is_supported=*/false, "requires experts in every block");
  }
  return config;
}

}  // namespace

std::vector<ModelFamily> list_qwen_families() {
  return {
      {.name = "Qwen2",
       .model_type = "qwen2",
       .model_class = "Qwen2ForCausalLM",
       .parse_config = parse_qwen2_config,
       .gguf_architecture = "qwen2",
       .has_gptq_export = true},
      {.name = "Qwen3",
       .model_type = "qwen3",
       .model_class = "Qwen3ForCausalLM",
       .parse_config = parse_qwen3_config,
       .gguf_architecture = "qwen3",
       .config_defaults = R"({"head_dim": 128})",
       .has_gptq_export = true},
      {.name = "Qwen3-MoE",
       .model_type = "qwen3_moe",
       .model_class = "Qwen3MoeForCausalLM",
       .parse_config = parse_qwen3_moe_config,
       .gguf_architecture = "qwen3moe",
       .config_defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "num_experts_per_tok": 8})"}};
}

}  // namespace espalier::families
