#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

ModelConfig parse_llama_config(const ConfigReader& config_json) {
  const bool has_bias = config_json.get<bool>("attention_bias", false);
  return parse_llama_variant(config_json, {.has_qkv_bias = has_bias,
                                           .has_output_bias = has_bias,
                                           .has_mlp_bias = config_json.get<bool>("mlp_bias", false),
                                           .interleaves_rope_in_gguf = true});
}

}  // namespace

std::vector<ModelFamily> list_llama_families() {
  return {{.name = "Llama",
           .model_type = "llama",
           .model_class = "LlamaForCausalLM",
           .parse_config = parse_llama_config,
           .gguf_architecture = "llama",
           .has_gptq_export = true}};
}

}  // namespace espalier::families
