#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/models/config_reader.h"
#include "core/models/llm/model_config.h"

/// What the files of `families/` build a `ModelConfig` from.
namespace espalier {

Activation parse_activation(const std::string& name);
int read_block_count(const ConfigReader& config_json, const std::string& key = "num_hidden_layers");

/// Returns whether each block is `special_type`. "layer_types" may contain only that and `other_types`. Without the
/// key, every block but each `default_period`th is.
std::vector<bool> read_layer_types(const ConfigReader& config_json, const std::string& special_type,
                                   std::int64_t default_period,
                                   const std::vector<std::string>& other_types = {"full_attention"});

/// Its label is the last component of `module_name`.
Projection make_projection(const std::string& module_name, std::int64_t out_features, bool has_bias,
                           const std::string& gguf_name = {});
/// With the scale 1 / sqrt(`head_dim`). Throws InputError if the head counts are inconsistent.
AttentionSpec make_attention(std::int64_t hidden_size, std::int64_t num_heads, std::int64_t num_key_value_heads,
                             std::int64_t head_dim);
AttentionSpec& get_attention(BlockSpec& block);

/// The order of the parts after a [`outer_count`, `inner_count`] grid of them is transposed.
Permutation make_transposition(std::int64_t outer_count, std::int64_t inner_count);

/// The names of a gated MLP's modules, and their common suffix in GGUF.
struct MlpNames {
  std::string prefix = "mlp.";
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
  std::string label_prefix;
  std::string gguf_suffix;
};

/// Its norm is Llama's.
SublayerSpec make_gated_mlp(Activation activation, std::int64_t hidden_size, std::int64_t intermediate_size,
                            const MlpNames& names = {}, bool has_bias = false);

struct MoeVariant {
  std::string experts = "mlp.experts";  ///< The module of the experts.
  std::string router = "mlp.gate";
  MlpNames names;  ///< Only `gate`, `up` and `down` are used.
  std::string intermediate_size_key = "intermediate_size";
  std::string selected_count_key = "num_experts_per_tok";
  bool is_always_stacked = false;
  bool has_bias = false;
};

/// Its norm is Llama's.
SublayerSpec make_moe(const ConfigReader& config_json, Activation activation, const MoeVariant& variant);

/// The differences between the families whose blocks have Llama's structure and module names.
struct LlamaVariant {
  bool has_qkv_bias = false;
  bool has_output_bias = false;
  bool has_mlp_bias = false;
  bool has_qk_norm = false;
  /// llama.cpp's RoPE for this family pairs adjacent channels, whereas transformers pairs j and j + head_dim / 2.
  bool interleaves_rope_in_gguf = false;
  RopeFeatures rope_features;
  /// If set, attention may have a sliding window: in the blocks that "layer_types" selects or, without that key, in
  /// those from this index on.
  std::optional<std::size_t> first_sliding_block;
  std::optional<MoeVariant> moe;
};

/// The input group matches `attention.layout`, which must not be `interleaved`.
SublayerSpec make_llama_attention(AttentionSpec attention, std::int64_t hidden_size, const LlamaVariant& variant);
AttentionSpec read_llama_attention(const ConfigReader& config_json);
/// Everything but the blocks.
ModelConfig read_llama_globals(const ConfigReader& config_json);
ModelConfig parse_llama_variant(const ConfigReader& config_json, const LlamaVariant& variant);

/// `LlamaVariant::first_sliding_block` of the Qwen families.
std::optional<std::size_t> read_max_window_layers(const ConfigReader& config_json);

/// Sets `GgufSpec::unsupported_reason` unless `is_supported`.
void require_for_gguf(ModelConfig& config, bool is_supported, const std::string& requirement);
/// The n for which `is_special` is false exactly in each nth block, if there is one.
std::optional<std::uint32_t> find_period(const std::vector<bool>& is_special);

}  // namespace espalier
