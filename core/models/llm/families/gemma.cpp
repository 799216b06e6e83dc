#include <cmath>
#include <map>

#include "core/models/llm/family.h"

namespace espalier::families {
namespace {

constexpr const char* kSlidingType = "sliding_attention";
constexpr const char* kGlobalType = "full_attention";

ModelConfig read_gemma_globals(const ConfigReader& config_json) {
  ModelConfig config = read_llama_globals(config_json);
  config.embedding_scale = std::sqrt(config.hidden_size);
  if (config_json.has_value("final_logit_softcapping"))
    config.logit_softcap = config_json.get_positive("final_logit_softcapping");
  config.gguf.metadata = {
      {"final_logit_softcapping", static_cast<float>(config.logit_softcap.value_or(0))},
      {"attention.sliding_window", static_cast<std::uint32_t>(config_json.get_size("sliding_window"))}};
  return config;
}

Activation read_gemma_activation(const ConfigReader& config_json) {
  return parse_activation(config_json.get<std::string>("hidden_activation", "gelu_pytorch_tanh"));
}

/// Attention and an MLP, each with a norm before and after it.
BlockSpec make_gemma_block(const ConfigReader& config_json, ModelConfig& config, const AttentionSpec& attention,
                           std::int64_t intermediate_size) {
  const std::int64_t hidden_size = config.hidden_size;
  const bool has_bias = config_json.get<bool>("attention_bias", false);
  const Activation activation = read_gemma_activation(config_json);
  require_for_gguf(config, !has_bias, "has no attention biases");
  require_for_gguf(config, activation == Activation::gelu_tanh, "supports only gelu_pytorch_tanh");
  if (attention.sliding_window) config.gguf.metadata["rope.freq_base_swa"] = static_cast<float>(attention.rope.theta);

  SublayerSpec attention_sublayer = make_llama_attention(
      attention, hidden_size, {.has_qkv_bias = has_bias, .has_output_bias = has_bias, .has_qk_norm = true});
  attention_sublayer.output_norm = {"post_attention_layernorm", "post_attention_norm", hidden_size};
  SublayerSpec mlp = make_gated_mlp(activation, hidden_size, intermediate_size);
  mlp.norm.module_name = "pre_feedforward_layernorm";
  mlp.output_norm = {"post_feedforward_layernorm", "post_ffw_norm", hidden_size};
  return {{attention_sublayer, mlp}};
}

/// transformers 4 has "rope_theta" and "rope_scaling" for global blocks, and "rope_local_base_freq" for sliding ones.
RopeSpec read_gemma3_rope(const ConfigReader& config_json, std::int64_t head_dim, bool is_sliding) {
  using Object = nlohmann::json::object_t;
  nlohmann::json rope{{"rope_theta", is_sliding ? config_json.get_positive("rope_local_base_freq", 1e4)
                                                : config_json.get_positive("rope_theta", 1e6)}};
  rope.update(config_json.get_optional_section("rope_parameters")
                  .get<Object>(is_sliding ? kSlidingType : kGlobalType, Object()));
  if (!is_sliding) rope.update(config_json.get<Object>("rope_scaling", Object()));
  return read_rope(config_json, ConfigReader(rope), head_dim, {});
}

ModelConfig parse_gemma3_config(const ConfigReader& config_json) {
  if (config_json.has_value("attn_logit_softcapping"))
    throw InputError("config.json sets \"attn_logit_softcapping\", which is not supported");
  ModelConfig config = read_gemma_globals(config_json);
  config.has_zero_centered_norms = true;
  const std::int64_t query_scalar = config_json.get_size("query_pre_attn_scalar", 256);
  const std::vector<bool> is_sliding =
      read_layer_types(config_json, kSlidingType, config_json.get_size("sliding_window_pattern", 6));
  AttentionSpec attention = read_llama_attention(config_json);
  attention.scale = 1 / std::sqrt(query_scalar);
  for (const bool has_window : is_sliding) {
    attention.sliding_window = has_window ? std::optional(config_json.get_size("sliding_window")) : std::nullopt;
    attention.rope = read_gemma3_rope(config_json, attention.head_dim, has_window);
    config.blocks.push_back(
        make_gemma_block(config_json, config, attention, config_json.get_size("intermediate_size")));
  }

  // llama.cpp infers the attention scale from the block count, which is 62 in Gemma 3 27B.
  const std::int64_t inferred_scalar =
      config.get_block_count() == 62 ? config.hidden_size / attention.num_heads : attention.head_dim;
  require_for_gguf(config, query_scalar == inferred_scalar,
                   fmt::format("requires a query_pre_attn_scalar of {}", inferred_scalar));
  const std::optional<std::uint32_t> period = find_period(is_sliding);
  require_for_gguf(config, period.has_value(), "requires global attention at a fixed interval");
  config.gguf.metadata["attention.sliding_window_pattern"] = period.value_or(0);
  return config;
}

/// Global blocks have their own head size: in "per_layer_config", or in the keys that transformers converts to it.
AttentionSpec read_gemma4_attention(const ConfigReader& config_json, std::size_t block_index, bool is_sliding) {
  const AttentionSpec base = read_llama_attention(config_json);
  const bool has_keys_as_values = !is_sliding && config_json.get<bool>("attention_k_eq_v", false);
  nlohmann::json overrides = nlohmann::json::object();
  if (config_json.contains("per_layer_config")) {
    using Entries = std::map<std::string, nlohmann::json::object_t>;
    for (const auto& [key, entry] : config_json.get<Entries>("per_layer_config", Entries())) {
      // transformers pads the indices with zeros.
      if (key == fmt::format("{:0{}}", block_index, key.size())) overrides = entry;
    }
  } else if (!is_sliding) {
    overrides["head_dim"] = config_json.get_size("global_head_dim", 512);
    if (has_keys_as_values)
      overrides["num_key_value_heads"] = config_json.get_size("num_global_key_value_heads", base.num_key_value_heads);
  }
  for (const auto& [key, value] : overrides.items()) {
    if (key != "head_dim" && key != "num_key_value_heads")
      throw InputError("config.json: \"per_layer_config\" sets \"{}\", which is not supported", key);
  }

  const ConfigReader block_json(overrides);
  AttentionSpec attention = make_attention(config_json.get_size("hidden_size"), base.num_heads,
                                           block_json.get_size("num_key_value_heads", base.num_key_value_heads),
                                           block_json.get_size("head_dim", base.head_dim));
  attention.scale = 1;
  attention.normalizes_values = true;
  if (is_sliding) attention.sliding_window = config_json.get_size("sliding_window");
  if (has_keys_as_values) attention.layout = AttentionSpec::Layout::keys_as_values;
  const auto rope =
      config_json.get_optional_section("rope_parameters").get<nlohmann::json>(is_sliding ? kSlidingType : kGlobalType);
  attention.rope = read_rope(config_json, ConfigReader(rope), attention.head_dim, {});
  return attention;
}

/// Makes `attention` read the keys and values of the last block of its kind that computes its own.
void share_keys(std::vector<BlockSpec>& earlier_blocks, AttentionSpec& attention) {
  attention.layout = AttentionSpec::Layout::queries_only;
  for (BlockSpec& block : earlier_blocks | std::views::reverse) {
    AttentionSpec& source = get_attention(block);
    if (source.layout == attention.layout || source.sliding_window != attention.sliding_window) continue;
    if (source.head_dim != attention.head_dim || source.num_key_value_heads != attention.num_key_value_heads) break;
    source.shares_keys = true;
    return;
  }
  throw InputError("config.json: \"num_kv_shared_layers\" leaves layer {} no earlier layer whose keys it can share",
                   earlier_blocks.size());
}

/// The experts run beside the dense MLP. Each output has a norm, and the MLP's former one applies to their sum.
void add_gemma4_experts(const ConfigReader& config_json, BlockSpec& block) {
  const std::int64_t hidden_size = config_json.get_size("hidden_size");
  SublayerSpec experts = make_moe(config_json, read_gemma_activation(config_json),
                                  {.experts = "experts",
                                   .router = "router.proj",
                                   .intermediate_size_key = "moe_intermediate_size",
                                   .selected_count_key = "top_k_experts",
                                   .is_always_stacked = true});
  auto& moe = std::get<MoeSpec>(experts.operation);
  moe.router_input_scale = {"router.scale", {hidden_size}, "ffn_gate_inp.scale"};
  moe.expert_scales = {.name = "router.per_expert_scale",
                       .shape = {experts.input.expert_count},
                       .gguf_name = "ffn_down_exps.scale",
                       .is_per_expert = true};
  experts.is_parallel = true;
  experts.norm = {"pre_feedforward_layernorm_2", "pre_ffw_norm_2", hidden_size};
  experts.output_norm = {"post_feedforward_layernorm_2", "post_ffw_norm_2", hidden_size};
  experts.sum_norm = std::exchange(block.sublayers.back().output_norm,
                                   {"post_feedforward_layernorm_1", "post_ffw_norm_1", hidden_size});
  block.sublayers.push_back(experts);
}

void add_per_layer_inputs(const ConfigReader& config_json, ModelConfig& config, std::int64_t feature_count) {
  constexpr auto kCopy = ParameterSpec::GgufConversion::copy;
  const std::int64_t hidden_size = config.hidden_size;
  const std::int64_t total_count = config.get_block_count() * feature_count;
  config_json.require_value("vocab_size_per_layer_input", config_json.get_size("vocab_size"));
  config.per_layer_embedding = {
      {"embed_tokens_per_layer.weight",
       {config_json.get_size("vocab_size"), total_count},
       "per_layer_token_embd.weight",
       {},
       kCopy},
      {"per_layer_model_projection.weight", {total_count, hidden_size}, "per_layer_model_proj.weight", {}, kCopy},
      {"per_layer_projection_norm", "per_layer_proj_norm", feature_count}};
  Projection gate = make_projection("per_layer_input_gate", feature_count, false, "inp_gate");
  gate.is_gate = true;
  const SublayerSpec sublayer{
      .input = {{gate}, hidden_size},
      .operation = PerLayerInputSpec{read_gemma_activation(config_json)},
      .output = {{make_projection("per_layer_projection", hidden_size, false, "proj")}, feature_count},
      .output_norm = {"post_per_layer_input_norm", "post_norm", hidden_size}};
  for (BlockSpec& block : config.blocks) block.sublayers.push_back(sublayer);
}

void set_gemma4_metadata(ModelConfig& config, const std::vector<bool>& is_sliding, std::int64_t shared_count,
                         std::int64_t per_layer_size) {
  gguf::Metadata& metadata = config.gguf.metadata;
  config.gguf.has_rope_factors = config.gguf.requires_rope_factors = true;
  metadata["attention.sliding_window_pattern"] = std::vector<std::int32_t>(std::from_range, is_sliding);
  metadata["attention.shared_kv_layers"] = static_cast<std::uint32_t>(shared_count);
  metadata["embedding_length_per_layer_input"] = static_cast<std::uint32_t>(per_layer_size);
  const auto head_dim = static_cast<std::uint32_t>(
      get_attention(config.blocks[std::ranges::max_element(is_sliding) - is_sliding.begin()]).head_dim);
  for (const char* key : {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
    metadata[key] = head_dim;
  const std::size_t own_count = is_sliding.size() - shared_count;
  require_for_gguf(config,
                   shared_count == 0 || (own_count >= 2 && is_sliding[own_count - 2] && !is_sliding[own_count - 1]),
                   "requires a sliding and then a global block before those that share their keys");
}

ModelConfig parse_gemma4_config(const ConfigReader& config_json) {
  ModelConfig config = read_gemma_globals(config_json);
  std::vector<bool> is_sliding = read_layer_types(config_json, kSlidingType, 6);
  is_sliding.back() = false;
  const std::int64_t shared_count = config_json.get_count("num_kv_shared_layers", std::ssize(is_sliding));
  for (std::size_t index = 0; index < is_sliding.size(); ++index) {
    AttentionSpec attention = read_gemma4_attention(config_json, index, is_sliding[index]);
    const bool is_shared = index + shared_count >= is_sliding.size();
    if (is_shared) share_keys(config.blocks, attention);
    const int width_factor = is_shared && config_json.get<bool>("use_double_wide_mlp", false) ? 2 : 1;
    BlockSpec block =
        make_gemma_block(config_json, config, attention, width_factor * config_json.get_size("intermediate_size"));
    block.output_scalar = {"layer_scalar", {1}, "layer_output_scale.weight"};
    if (is_shared) block.inert_prefixes = {"self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm."};
    if (config_json.get<bool>("enable_moe_block", false)) add_gemma4_experts(config_json, block);
    config.blocks.push_back(block);
  }
  const std::int64_t per_layer_size = config_json.get_count("hidden_size_per_layer_input");
  if (per_layer_size > 0) add_per_layer_inputs(config_json, config, per_layer_size);
  set_gemma4_metadata(config, is_sliding, shared_count, per_layer_size);
  return config;
}

}  // namespace

std::vector<ModelFamily> list_gemma_families() {
  return {{.name = "Gemma 3",
           .model_type = "gemma3_text",
           .model_class = "Gemma3ForCausalLM",
           .parse_config = parse_gemma3_config,
           .gguf_architecture = "gemma3",
           .config_defaults = R"({"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4,
               "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true, "bos_token_id": 2,
               "sliding_window": 4096})",
           .wrapper_type = "gemma3",
           .wrapper_class = "Gemma3ForConditionalGeneration",
           .wrapper_overrides = R"({"final_logit_softcapping": null})"},
          {.name = "Gemma 4",
           .model_type = "gemma4_text",
           .model_class = "Gemma4ForCausalLM",
           .parse_config = parse_gemma4_config,
           .gguf_architecture = "gemma4",
           .config_defaults = R"({"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
               "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true, "bos_token_id": 2,
               "sliding_window": 512, "hidden_size_per_layer_input": 256})",
           .wrapper_type = "gemma4",
           .wrapper_class = "Gemma4ForConditionalGeneration"},
          {.name = "Gemma 4 Unified",
           .model_type = "gemma4_unified_text",
           .model_class = "Gemma4UnifiedForCausalLM",
           .parse_config = parse_gemma4_config,
           .gguf_architecture = "gemma4",
           .config_defaults = R"({"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
               "head_dim": 256, "max_position_embeddings": 262144, "tie_word_embeddings": true, "bos_token_id": 2,
               "sliding_window": 1024})",
           .wrapper_type = "gemma4_unified",
           .wrapper_class = "Gemma4UnifiedForConditionalGeneration"}};
}

}  // namespace espalier::families
