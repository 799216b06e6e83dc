#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

ModelConfig parse_mistral_config(const ConfigReader& config_json) {
  return parse_llama_variant(config_json, {.interleaves_rope_in_gguf = true, .first_sliding_block = 0});
}

ModelConfig parse_ministral3_config(const ConfigReader& config_json) {
  ModelConfig config = parse_llama_variant(
      config_json,
      {.interleaves_rope_in_gguf = true, .rope_features = {.has_query_scale = true}, .first_sliding_block = 0});
  const RopeSpec& rope = get_attention(config.blocks.front()).rope;
  config.gguf.metadata["attention.temperature_scale"] = static_cast<float>(rope.query_scale_beta);
  config.gguf.metadata["rope.scaling.original_context_length"] =
      static_cast<std::uint32_t>(rope.original_context_length);
  return config;
}

ModelConfig parse_mixtral_config(const ConfigReader& config_json) {
  return parse_llama_variant(config_json, {.interleaves_rope_in_gguf = true,
                                           .first_sliding_block = 0,
                                           .moe = MoeVariant{.experts = "block_sparse_moe.experts",
                                                             .router = "block_sparse_moe.gate",
                                                             .names = {.gate = "w1", .up = "w3", .down = "w2"}}});
}

}  // namespace

std::vector<ModelFamily> list_mistral_families() {
  return {{.name = "Mistral",
           .model_type = "mistral",
           .model_class = "MistralForCausalLM",
           .parse_config = parse_mistral_config,
           .gguf_architecture = "llama",
           .wrapper_type = "mistral3",
           .wrapper_class = "Mistral3ForConditionalGeneration",
           .wrapper_ties_embeddings = true,
           .has_gptq_export = true},
          {.name = "Ministral",
           .model_type = "ministral",
           .model_class = "MinistralForCausalLM",
           .parse_config = parse_mistral_config,
           .gguf_architecture = "llama",
           .config_defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072})"},
          {.name = "Ministral 3",
           .model_type = "ministral3",
           .model_class = "Ministral3ForCausalLM",
           .parse_config = parse_ministral3_config,
           .gguf_architecture = "mistral3",
           .config_defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
               "rms_norm_eps": 1e-5, "sliding_window": null,
               "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
                   "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})",
           .wrapper_type = "mistral3",
           .wrapper_class = "Mistral3ForConditionalGeneration",
           .wrapper_ties_embeddings = true},
          {.name = "Mixtral",
           .model_type = "mixtral",
           .model_class = "MixtralForCausalLM",
           .parse_config = parse_mixtral_config,
           .gguf_architecture = "llama",
           .config_defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
               "sliding_window": null, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2})"}};
}

}  // namespace espalier::families
