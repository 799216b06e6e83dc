#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/common/tensor_view.h"
#include "core/models/llm/recurrent.h"

/// Embeddings that blocks look up by token. Their tables have up to tens of GB, so they stay memory-mapped on the host.
namespace espalier {

/// One block's part of a `PerLayerEmbeddingSpec`.
struct PerLayerEmbedding {
  at::Tensor table;       ///< The block's columns, on the host.
  at::Tensor projection;  ///< The block's rows, in fp32.
  Norm norm;

  /// Returns fp32 [sequences, tokens, features].
  at::Tensor operator()(const BlockState& state) const;
};

struct NgramEmbedding {
  NgramEmbeddingSpec spec;
  std::vector<TensorView> table_shards;
  at::Tensor multipliers;  ///< i64, on the host, as are the next two.
  at::Tensor head_sizes;
  at::Tensor head_offsets;
  at::Tensor key_projection;
  at::Tensor value_projection;
  Norm key_norm;
  Norm query_norm;
  Norm convolution_norm;
  CausalConvolution convolution;
  RecurrentState previous_tokens;

  /// Adds the gated embeddings to the hidden states.
  void operator()(BlockState& state) const;
};

}  // namespace espalier
