#pragma once

#include <cstdint>
#include <optional>
#include <ranges>
#include <string>
#include <variant>
#include <vector>

#include "core/models/llm/rope_config.h"

/// The structure of a decoder block. Module and tensor names are relative to the block, and an empty name means that
/// the block has no such module.
namespace espalier {

enum class Activation { relu, gelu, gelu_tanh, silu, sigmoid };

/// Splits an axis into `size()` equal parts, and takes part i of the result from this index. Empty for the identity.
using Permutation = std::vector<std::int64_t>;

/// A tensor that is never compressed.
struct ParameterSpec {
  /// How its GGUF tensor is computed. All but `copy` give fp32.
  enum class GgufConversion { to_f32, copy, add_one, negate_exp };
  enum class Storage { floating, integer, sharded };

  std::string name;
  std::vector<std::int64_t> shape;
  std::string gguf_name;  ///< With its suffix, such as "attn_sinks.weight".
  Permutation gguf_row_order;
  GgufConversion gguf_conversion = GgufConversion::to_f32;
  /// If `sharded`, MODULE.weight may be split by rows into MODULE.shard_0.weight, MODULE.shard_1.weight and so on.
  Storage storage = Storage::floating;
  bool is_per_expert = false;  ///< Its first axis is the expert.
};

struct NormSpec {
  std::string module_name;
  std::string gguf_name;
  std::int64_t feature_count = 0;
};

/// A linear layer that can be compressed.
struct Projection {
  std::string module_name;  ///< Such as "self_attn.q_proj". For experts, "{}" stands for the expert's index.
  std::string label;        ///< Unique within the block, such as "q_proj".
  std::int64_t out_features = 0;
  bool has_bias = false;
  std::string gguf_name;  ///< Such as "attn_q".
  bool is_gate = false;   ///< Its activated outputs multiply another projection's.
  Permutation gguf_row_order;
  Permutation gguf_column_order;
};

/// One tensor that holds a linear group's weights for all experts: [experts, out_features, in_features].
struct StackedExpertsSpec {
  std::string name;
  std::string bias_name;
  bool is_required = false;     ///< transformers does not load one tensor per expert instead.
  bool is_transposed = false;   ///< [experts, in_features, out_features].
  bool is_interleaved = false;  ///< The projections' rows alternate.
};

/// One weight matrix of a linear group.
struct GroupLayer {
  const Projection* projection = nullptr;
  std::optional<int> expert_index;
  std::int64_t first_row = 0;  ///< In the group's stacked matrix.

  std::string get_module_name() const;
};

/// Linear layers with a common input, which are stacked into one matrix.
struct LinearGroupSpec {
  std::vector<Projection> projections;
  std::int64_t in_features = 0;
  int expert_count = 0;  ///< If nonzero, the stacked matrix has the `projections` of each expert in turn.
  StackedExpertsSpec stacked_experts;

  /// Of one expert, if there are experts.
  std::int64_t get_out_features() const;
  std::int64_t get_weight_count() const;
  std::vector<GroupLayer> list_layers() const;
};

/// Causal self-attention.
struct AttentionSpec {
  /// The rows of the input group.
  enum class Layout {
    stacked,         ///< Queries, keys, values.
    interleaved,     ///< The query, key and value of each head in turn.
    gated_queries,   ///< As `stacked`, but each query is followed by a sigmoid gate for its head's output.
    keys_as_values,  ///< Queries, then keys, which are also the values.
    queries_only,    ///< The keys and values are those that an earlier block shares.
  };

  std::int64_t num_heads = 0;
  std::int64_t num_key_value_heads = 0;
  std::int64_t head_dim = 0;
  double scale = 1;
  std::optional<std::int64_t> sliding_window;
  NormSpec query_norm;
  NormSpec key_norm;
  RopeSpec rope;
  Layout layout = Layout::stacked;
  bool normalizes_values = false;
  bool shares_keys = false;  ///< With later `queries_only` blocks that are also sliding, or also global.
  bool has_alibi = false;
  ParameterSpec sinks;  ///< One more logit per head in the softmax, with no value.
};

struct MlpSpec {
  Activation activation = Activation::relu;
  bool is_gated = false;
  ParameterSpec output_gate;  ///< [1, hidden_size]. The sigmoid of its product with the input scales the output.
};

/// Gated MLPs, of which a softmax router selects `selected_count` for each token.
struct MoeSpec {
  /// gpt-oss: gate x sigmoid(alpha x gate) x (up + 1), with gate <= limit and |up| <= limit.
  struct ClampedSwiglu {
    double alpha = 0;
    double limit = 0;
  };

  Activation activation = Activation::silu;
  std::int64_t selected_count = 0;
  bool normalizes_weights = true;  ///< The selected experts' weights sum to 1.
  ParameterSpec router;
  ParameterSpec router_bias;
  ParameterSpec router_input_scale;  ///< If set, it replaces the sublayer's norm weight in the router's input.
  ParameterSpec expert_scales;
  std::optional<ClampedSwiglu> clamped_swiglu;
};

/// Gated DeltaNet (Yang et al. 2025). The input group gives queries, keys, values and an output gate.
struct DeltaNetSpec {
  std::int64_t num_key_heads = 0;
  std::int64_t num_value_heads = 0;
  std::int64_t key_head_dim = 0;
  std::int64_t value_head_dim = 0;
  Activation activation = Activation::silu;
  Activation gate_activation = Activation::silu;
  ParameterSpec convolution;
  ParameterSpec write_strength_projection;
  ParameterSpec time_step_projection;
  ParameterSpec time_step_bias;
  ParameterSpec log_decay_rates;
  ParameterSpec output_norm;
};

/// LFM2's mixer. The input group gives b, c and x, and the result is c x convolution(b x x).
struct ShortConvolutionSpec {
  ParameterSpec convolution;
  ParameterSpec bias;
};

/// Gemma 4: the activated input multiplies an embedding of the token that is specific to the block.
struct PerLayerInputSpec {
  Activation activation = Activation::gelu_tanh;
};

/// Qwen4: reads a gated mean of several residual streams, and writes to each through a gate.
struct GatedResidualSpec {
  std::string module_name;
  std::int64_t stream_count = 0;
  std::int64_t hidden_size = 0;
  std::int64_t rank = 0;
  bool has_write_gates = true;

  NormSpec get_norm() const;
  ParameterSpec get_down_projection() const;
  ParameterSpec get_up_projection() const;
  ParameterSpec get_write_projection() const;
};

/// Qwen4: adds gated embeddings of the hashed n-grams that end at each token to the residual streams.
struct NgramEmbeddingSpec {
  std::int64_t ngram_size = 0;
  std::int64_t boundary_token = 0;  ///< No n-gram extends back past this token.
  ParameterSpec table;
  ParameterSpec multipliers;
  ParameterSpec head_sizes;
  ParameterSpec head_offsets;
  ParameterSpec key_projection;
  ParameterSpec value_projection;
  ParameterSpec convolution;
  NormSpec key_norm;
  NormSpec query_norm;
  NormSpec convolution_norm;
};

enum class NormPlacement {
  before_input,
  after_residual,  ///< hidden_states = norm(hidden_states + output).
  in_residual,     ///< hidden_states = norm(hidden_states) + output.
};

/// hidden_states += output_scale x output_norm(output(operation(input(norm(hidden_states)))))
struct SublayerSpec {
  NormSpec norm;
  LinearGroupSpec input;
  std::variant<AttentionSpec, MlpSpec, MoeSpec, DeltaNetSpec, ShortConvolutionSpec, PerLayerInputSpec> operation;
  LinearGroupSpec output;
  NormPlacement norm_placement = NormPlacement::before_input;
  NormSpec output_norm;
  double output_scale = 1;
  bool is_parallel = false;  ///< Reads the hidden states that the previous sublayer read.
  NormSpec sum_norm;         ///< Of the sum of this parallel sublayer's output and the previous one's.
  std::optional<GatedResidualSpec> gated_residual;  ///< Replaces `norm` and the addition.
};

/// The norms and other uncompressed tensors of a module.
struct ModuleParameters {
  std::vector<NormSpec> norms;
  std::vector<ParameterSpec> tensors;

  void add_gated_residual(const GatedResidualSpec& spec);
};

struct BlockSpec {
  std::vector<SublayerSpec> sublayers;
  std::optional<NgramEmbeddingSpec> ngram_embedding;  ///< Applied before the sublayers.
  ParameterSpec output_scalar;                        ///< Multiplies the hidden states after the sublayers.
  /// Prefixes of tensors that do not affect the output within the context length. Exports copy them.
  std::vector<std::string> inert_prefixes;

  /// The linear groups are numbered in forward order.
  std::size_t get_group_count() const { return 2 * sublayers.size(); }
  const LinearGroupSpec& get_group(std::size_t index) const {
    return index % 2 == 0 ? sublayers[index / 2].input : sublayers[index / 2].output;
  }
  auto get_groups() const {
    return std::views::iota(std::size_t{0}, get_group_count()) |
           std::views::transform([this](std::size_t index) -> const LinearGroupSpec& { return get_group(index); });
  }
  std::int64_t get_weight_count() const;

  /// The number of copies of a group's projections that each token passes through: 1, or the selected experts.
  std::int64_t get_rows_per_token(std::size_t group_index) const;
  std::int64_t get_macs_per_token(std::size_t group_index) const;
  std::int64_t get_macs_per_token() const;

  /// The first sublayer's operation of this type, or null.
  template <typename Operation>
  const Operation* find_operation() const {
    for (const SublayerSpec& sublayer : sublayers) {
      if (const auto* operation = std::get_if<Operation>(&sublayer.operation)) return operation;
    }
    return nullptr;
  }
  const AttentionSpec* find_attention() const { return find_operation<AttentionSpec>(); }
  /// 0 without a mixture-of-experts sublayer. A block has at most one.
  int get_expert_count() const;

  /// May contain empty names and duplicates.
  ModuleParameters list_parameters() const;

  /// For experts, the indices and rows are those within each expert.
  struct ProjectionLocation {
    std::size_t group_index = 0;
    std::size_t index_in_group = 0;
    std::int64_t first_row = 0;
    std::int64_t row_count = 0;
  };
  std::optional<ProjectionLocation> find_projection(const std::string& label) const;
};

}  // namespace espalier
