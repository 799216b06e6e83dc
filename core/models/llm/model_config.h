#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/gguf_file.h"
#include "core/models/llm/block_spec.h"

namespace espalier {

enum class NormType { layer_norm, rms_norm };

/// The modules outside the blocks, relative to the prefix. An empty name means that the family has no such module.
struct ModuleNames {
  std::vector<std::string> prefixes;  ///< The candidate name prefixes, which vary between checkpoints of a family.
  std::string token_embedding;
  std::string position_embedding;
  std::string project_in;
  std::string project_out;
  std::string blocks;
  std::string embedding_norm;
  std::string final_norm;
  std::vector<std::string> lm_heads{"lm_head"};  ///< The candidate names, which have no prefix.
};

/// Gemma 4's embeddings of each token for each block: a lookup plus a projection of the token embedding.
struct PerLayerEmbeddingSpec {
  ParameterSpec table;       ///< [vocabulary, blocks x features]
  ParameterSpec projection;  ///< [blocks x features, hidden_size]
  NormSpec norm;
};

/// How llama.cpp represents a model.
struct GgufSpec {
  std::string unsupported_reason;  ///< Set if llama.cpp would compute this model of the family differently.
  /// The keys that the block specs do not determine, without the architecture's prefix. They take precedence.
  gguf::Metadata metadata;
  std::string final_norm = "output_norm";
  bool has_rope_factors = false;       ///< The architecture reads `rope_freqs.weight`.
  bool requires_rope_factors = false;  ///< Even if all are 1.
  bool has_long_rope_factors = false;
  bool requires_lm_head = false;    ///< The architecture does not tie it to the embedding.
  bool ignores_truncation = false;  ///< Export a YaRN ramp that is not truncated, although llama.cpp truncates it.
};

class ConfigReader;
struct ModelConfig;

/// A `model_type` of transformers.
struct ModelFamily {
  std::string_view name;
  std::string_view model_type;
  std::string_view model_class;
  ModelConfig (*parse_config)(const ConfigReader&) = nullptr;
  std::string_view gguf_architecture;  ///< Empty if the family has no GGUF export.
  /// A JSON object with the defaults of transformers that differ from those of `parse_config`.
  std::string_view config_defaults = "{}";
  /// The multimodal model that has this family as its "text_config".
  std::string_view wrapper_type;
  std::string_view wrapper_class;
  std::string_view wrapper_overrides = "{}";  ///< A JSON object of the settings that it ignores in "text_config".
  bool wrapper_ties_embeddings = false;       ///< Its default for "tie_word_embeddings".
  bool has_gptq_export = false;
  bool has_transposed_weights = false;  ///< Stored as [in_features, out_features].
  /// Published checkpoints have an "auto_map" to code that transformers has since adopted, and does not run.
  bool ignores_auto_map = false;
};

/// The build generates this: `families/NAME.cpp` defines `families::list_NAME_families()`.
std::vector<ModelFamily> list_model_families();

/// The structure of a decoder-only language model. A file of `families/` builds it from config.json.
struct ModelConfig {
  ModelFamily family;
  bool is_multimodal = false;  ///< The checkpoint has other modules besides this text decoder.
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t embedding_dim = 0;
  int context_length = 0;
  std::string context_limit_reason;  ///< Set if `context_length` is less than the model's, and explains why.
  std::optional<std::int64_t> bos_token_id;

  NormType norm_type = NormType::layer_norm;
  double norm_epsilon = 1e-5;
  bool norm_has_weights = true;
  bool has_zero_centered_norms = false;  ///< Norms multiply by 1 + weight.
  bool tie_word_embeddings = false;

  std::int64_t position_offset = 0;
  double embedding_scale = 1;
  double logit_scale = 1;
  std::optional<double> logit_softcap;

  std::vector<BlockSpec> blocks;
  std::optional<GatedResidualSpec> stream_mixer;  ///< With several residual streams, it replaces the final norm.
  std::optional<PerLayerEmbeddingSpec> per_layer_embedding;
  ModuleNames module_names;
  GgufSpec gguf;

  int get_block_count() const { return static_cast<int>(blocks.size()); }
  /// Of the blocks' linear layers: in the largest block, and in all blocks.
  std::int64_t get_max_block_weight_count() const;
  std::int64_t get_macs_per_token() const;
  /// Per block that has experts, or 0.
  int get_expert_count() const;

  std::int64_t get_stream_count() const { return stream_mixer ? stream_mixer->stream_count : 1; }
  /// Per token: the residual streams' features, and an upper bound of those and the side tensors' features.
  std::int64_t get_residual_width() const { return get_stream_count() * hidden_size; }
  std::int64_t get_state_width() const;

  /// The uncompressed tensors of a block, and those outside the blocks other than the embeddings and projections.
  std::vector<ParameterSpec> list_block_parameters(int block_index) const;
  std::vector<ParameterSpec> list_global_parameters() const;
};

/// Parses a config.json. Every option that affects the forward pass is either implemented or rejected by name.
ModelConfig parse_model_config(const nlohmann::json& config_json);

}  // namespace espalier
