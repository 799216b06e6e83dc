#include "core/models/llm/family.h"

#include <fmt/ranges.h>

#include <cmath>

namespace espalier {
namespace {

constexpr std::int64_t kMaxBlockCount = 1024;
constexpr std::int64_t kMaxExpertCount = 4096;

/// A null "sliding_window" disables it; a missing key selects the transformers default.
std::optional<std::int64_t> read_sliding_window(const ConfigReader& config_json) {
  if (config_json.contains("sliding_window") && !config_json.has_value("sliding_window")) return std::nullopt;
  return config_json.get_size("sliding_window", 4096);
}

void set_sliding_windows(std::vector<BlockSpec>& blocks, const ConfigReader& config_json,
                         std::size_t first_sliding_block) {
  const std::optional<std::int64_t> window_size = read_sliding_window(config_json);
  const std::vector<bool> is_sliding = read_layer_types(config_json, "sliding_attention", 1);
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    if (config_json.has_value("layer_types") ? is_sliding[index] : index >= first_sliding_block)
      get_attention(blocks[index]).sliding_window = window_size;
  }
}

Permutation interleave_rope_pairs(std::int64_t num_heads, std::int64_t head_dim) {
  Permutation order;
  const Permutation channels = make_transposition(2, head_dim / 2);
  for (std::int64_t head = 0; head < num_heads; ++head) {
    for (const std::int64_t channel : channels) order.push_back(head * head_dim + channel);
  }
  return order;
}

}  // namespace

Activation parse_activation(const std::string& name) {
  if (name == "relu") return Activation::relu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "sigmoid") return Activation::sigmoid;
  throw InputError("the activation \"{}\" is not supported; use relu, gelu, gelu_new or silu", name);
}

int read_block_count(const ConfigReader& config_json, const std::string& key) {
  return static_cast<int>(config_json.get_size(key, {}, kMaxBlockCount));
}

std::vector<bool> read_layer_types(const ConfigReader& config_json, const std::string& special_type,
                                   std::int64_t default_period, const std::vector<std::string>& other_types) {
  const int block_count = read_block_count(config_json);
  std::vector<bool> is_special;
  if (!config_json.has_value("layer_types")) {
    for (int index = 1; index <= block_count; ++index) is_special.push_back(index % default_period != 0);
    return is_special;
  }
  for (const std::string& type : config_json.get<std::vector<std::string>>("layer_types")) {
    if (type != special_type && !std::ranges::contains(other_types, type)) {
      throw InputError("config.json: \"layer_types\" has {} for layer {}, and this model supports only {} and {}", type,
                       is_special.size(), special_type, fmt::join(other_types, ", "));
    }
    is_special.push_back(type == special_type);
  }
  if (std::ssize(is_special) != block_count) {
    throw InputError("config.json: \"layer_types\" has {} entries for {} layers", is_special.size(), block_count);
  }
  return is_special;
}

Projection make_projection(const std::string& module_name, std::int64_t out_features, bool has_bias,
                           const std::string& gguf_name) {
  return {module_name, module_name.substr(module_name.rfind('.') + 1), out_features, has_bias, gguf_name};
}

AttentionSpec make_attention(std::int64_t hidden_size, std::int64_t num_heads, std::int64_t num_key_value_heads,
                             std::int64_t head_dim) {
  constexpr std::int64_t kMaxQueryFeatures = 1 << 17;
  if (num_heads % num_key_value_heads != 0 || head_dim < 1 || num_heads * head_dim > kMaxQueryFeatures) {
    throw InputError("config.json: {} heads with {} key-value heads are incompatible with hidden size {}", num_heads,
                     num_key_value_heads, hidden_size);
  }
  return {num_heads, num_key_value_heads, head_dim, 1 / std::sqrt(head_dim)};
}

AttentionSpec& get_attention(BlockSpec& block) {
  return std::get<AttentionSpec>(block.sublayers.front().operation);
}

Permutation make_transposition(std::int64_t outer_count, std::int64_t inner_count) {
  Permutation order;
  for (std::int64_t inner = 0; inner < inner_count; ++inner) {
    for (std::int64_t outer = 0; outer < outer_count; ++outer) order.push_back(outer * inner_count + inner);
  }
  return order;
}

SublayerSpec make_gated_mlp(Activation activation, std::int64_t hidden_size, std::int64_t intermediate_size,
                            const MlpNames& names, bool has_bias) {
  const auto make_layer = [&](const std::string& name, const char* gguf_name, std::int64_t out_features) {
    return Projection{names.prefix + name,           names.label_prefix + name,     out_features, has_bias,
                      gguf_name + names.gguf_suffix, /*is_gate=*/name == names.gate};
  };
  return {.norm = {"post_attention_layernorm", "ffn_norm", hidden_size},
          .input = {{make_layer(names.gate, "ffn_gate", intermediate_size),
                     make_layer(names.up, "ffn_up", intermediate_size)},
                    hidden_size},
          .operation = MlpSpec{activation, /*is_gated=*/true},
          .output = {{make_layer(names.down, "ffn_down", hidden_size)}, intermediate_size}};
}

SublayerSpec make_moe(const ConfigReader& config_json, Activation activation, const MoeVariant& variant) {
  const std::int64_t hidden_size = config_json.get_size("hidden_size");
  const std::int64_t expert_count =
      config_json.get_size(config_json.select_key("num_experts", "num_local_experts"), {}, kMaxExpertCount);
  MlpNames names = variant.names;
  names.prefix = variant.experts + ".{}.";
  names.label_prefix = "experts.";
  names.gguf_suffix = "_exps";
  SublayerSpec sublayer = make_gated_mlp(activation, hidden_size, config_json.get_size(variant.intermediate_size_key),
                                         names, variant.has_bias);
  for (const auto& [group, suffix] :
       {std::pair(&sublayer.input, ".gate_up_proj"), std::pair(&sublayer.output, ".down_proj")}) {
    group->expert_count = static_cast<int>(expert_count);
    group->stacked_experts = {variant.experts + suffix, variant.has_bias ? variant.experts + suffix + "_bias" : "",
                              variant.is_always_stacked};
  }
  MoeSpec moe{.activation = activation,
              .selected_count = config_json.get_size(variant.selected_count_key, {}, expert_count),
              .router = {.name = variant.router + ".weight",
                         .shape = {expert_count, hidden_size},
                         .gguf_name = "ffn_gate_inp.weight",
                         .is_per_expert = true}};
  if (variant.has_bias) {
    moe.router_bias = {.name = variant.router + ".bias",
                       .shape = {expert_count},
                       .gguf_name = "ffn_gate_inp.bias",
                       .is_per_expert = true};
  }
  sublayer.operation = moe;
  return sublayer;
}

SublayerSpec make_llama_attention(AttentionSpec attention, std::int64_t hidden_size, const LlamaVariant& variant) {
  using enum AttentionSpec::Layout;
  const std::int64_t query_dim = attention.num_heads * attention.head_dim;
  const std::int64_t key_value_dim = attention.num_key_value_heads * attention.head_dim;
  std::vector projections{make_projection("self_attn.q_proj", (attention.layout == gated_queries ? 2 : 1) * query_dim,
                                          variant.has_qkv_bias, "attn_q"),
                          make_projection("self_attn.k_proj", key_value_dim, variant.has_qkv_bias, "attn_k"),
                          make_projection("self_attn.v_proj", key_value_dim, variant.has_qkv_bias, "attn_v")};
  if (variant.interleaves_rope_in_gguf) {
    projections[0].gguf_row_order = interleave_rope_pairs(attention.num_heads, attention.head_dim);
    projections[1].gguf_row_order = interleave_rope_pairs(attention.num_key_value_heads, attention.head_dim);
  }
  if (attention.layout == keys_as_values) projections.resize(2);
  if (attention.layout == queries_only) projections.resize(1);
  if (variant.has_qk_norm) {
    attention.query_norm = {"self_attn.q_norm", "attn_q_norm", attention.head_dim};
    if (attention.layout != queries_only) attention.key_norm = {"self_attn.k_norm", "attn_k_norm", attention.head_dim};
  }
  return {.norm = {"input_layernorm", "attn_norm", hidden_size},
          .input = {projections, hidden_size},
          .operation = attention,
          .output = {{make_projection("self_attn.o_proj", hidden_size, variant.has_output_bias, "attn_output")},
                     query_dim}};
}

AttentionSpec read_llama_attention(const ConfigReader& config_json) {
  const std::int64_t hidden_size = config_json.get_size("hidden_size");
  const std::int64_t num_heads = config_json.get_size("num_attention_heads");
  return make_attention(hidden_size, num_heads, config_json.get_size("num_key_value_heads", num_heads),
                        config_json.get_size("head_dim", hidden_size / num_heads));
}

ModelConfig read_llama_globals(const ConfigReader& config_json) {
  const std::int64_t hidden_size = config_json.get_size("hidden_size");
  return {.hidden_size = hidden_size,
          .embedding_dim = hidden_size,
          .context_length = static_cast<int>(config_json.get_size("max_position_embeddings", 2048)),
          .norm_type = NormType::rms_norm,
          .norm_epsilon = config_json.get_positive("rms_norm_eps", 1e-6),
          .tie_word_embeddings = config_json.get<bool>("tie_word_embeddings", false),
          .module_names = {
              .prefixes = {"model.", ""}, .token_embedding = "embed_tokens", .blocks = "layers", .final_norm = "norm"}};
}

ModelConfig parse_llama_variant(const ConfigReader& config_json, const LlamaVariant& variant) {
  ModelConfig config = read_llama_globals(config_json);
  AttentionSpec attention = read_llama_attention(config_json);
  attention.rope = read_rope(config_json, attention.head_dim, variant.rope_features);
  const Activation activation = parse_activation(config_json.get<std::string>("hidden_act", "silu"));
  const BlockSpec block{{make_llama_attention(attention, config.hidden_size, variant),
                         variant.moe
                             ? make_moe(config_json, activation, *variant.moe)
                             : make_gated_mlp(activation, config.hidden_size, config_json.get_size("intermediate_size"),
                                              {}, variant.has_mlp_bias)}};
  config.blocks.assign(read_block_count(config_json), block);
  if (variant.first_sliding_block) set_sliding_windows(config.blocks, config_json, *variant.first_sliding_block);
  config.gguf.has_rope_factors = variant.interleaves_rope_in_gguf;
  require_for_gguf(config, activation == Activation::silu, "supports only SiLU");
  return config;
}

std::optional<std::size_t> read_max_window_layers(const ConfigReader& config_json) {
  if (!config_json.get<bool>("use_sliding_window", false)) return std::nullopt;
  return config_json.get<std::size_t>("max_window_layers", 28);
}

void require_for_gguf(ModelConfig& config, bool is_supported, const std::string& requirement) {
  if (!is_supported) config.gguf.unsupported_reason = requirement;
}

std::optional<std::uint32_t> find_period(const std::vector<bool>& is_special) {
  const auto period = static_cast<std::size_t>(std::ranges::find(is_special, false) - is_special.begin()) + 1;
  for (std::size_t index = 0; index < is_special.size(); ++index) {
    if (is_special[index] != ((index + 1) % period != 0)) return std::nullopt;
  }
  return static_cast<std::uint32_t>(period);
}

}  // namespace espalier
