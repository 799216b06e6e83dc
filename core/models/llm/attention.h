#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "core/models/llm/block_state.h"
#include "core/models/llm/layers.h"

namespace espalier {

struct RopeTables {
  at::Tensor cosines;  ///< fp32 [positions, rotated channels / 2], or undefined without RoPE.
  at::Tensor sines;
  at::Tensor query_scales;  ///< fp32 [positions, 1, 1], or undefined if all are 1.
};

RopeTables make_rope_tables(const RopeSpec& rope, std::int64_t sequence_length, at::Device device);

/// Rotates channel pairs (i, i + R / 2) of the first R channels of `input`, [sequences, tokens, heads, D]. The tables
/// are [tokens, R / 2].
at::Tensor apply_rope(const at::Tensor& input, const at::Tensor& cosines, const at::Tensor& sines,
                      at::ScalarType dtype);

/// Each head's ALiBi penalty per position of distance, as in BLOOM.
at::Tensor compute_alibi_slopes(std::int64_t num_heads);

struct KeyValueCache {
  at::Tensor keys;  ///< [sequences, num_key_value_heads, capacity, head_dim]
  at::Tensor values;
};

/// The operations between the stacked QKV projection and the output projection: norms, RoPE and attention.
struct Attention {
  Backend backend;
  AttentionSpec spec;
  RopeTables rope_tables;
  std::optional<Norm> query_norm;
  std::optional<Norm> key_norm;
  std::optional<Norm> value_norm;
  at::Tensor alibi_slopes;                    ///< fp32 [num_heads], or undefined.
  at::Tensor sinks;                           ///< The same.
  const DecodeState* decode_state = nullptr;  ///< If set, each call processes one new token per sequence.
  std::shared_ptr<KeyValueCache> cache = std::make_shared<KeyValueCache>();

  /// Maps the activations to [sequences, tokens, num_heads x head_dim], in `compute_dtype`.
  at::Tensor operator()(BlockState& state) const;
};

}  // namespace espalier
