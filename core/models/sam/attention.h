#pragma once

#include <ATen/core/Tensor.h>

#include "core/backend/backend.h"
#include "core/kernels/softmax_quant_params.h"

namespace espalier::sam {

using kernels::SoftmaxQuantParams;

/// The operands of an attention, each [batch, tokens, num_heads, head_dim].
///
/// The encoder adds a decomposed relative position bias, q . rel_pos_h[dy] + q . rel_pos_w[dx], to each logit. Both
/// tables (2 * window_size - 1 rows each) are appended to `keys`, so that one matmul computes all terms.
struct AttentionInputs {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  at::Tensor key_bias;           ///< Optional [batch, num_heads, keys + table rows], added to Q K^T before scaling.
  std::int64_t window_size = 0;  ///< In patches, or 0 if there are no relative position tables.
  at::Tensor query_indices;      ///< The patch index of each query, if `queries` is a subset.
};

/// Returns [queries, 2 * window_size]: for each query, the columns of Q K^T that hold the bias for each key row and
/// each key column, relative to the first table row.
at::Tensor compute_relative_bias_indices(const at::Tensor& query_indices, std::int64_t window_size);

/// Returns [batch, num_heads, queries, keys].
at::Tensor compute_logits(const AttentionInputs& inputs);
/// Fake-quantized softmax with straight-through gradients. If defined, `scale` overrides `quant_params.scale`.
at::Tensor compute_softmax(const at::Tensor& logits, const SoftmaxQuantParams& quant_params,
                           const at::Tensor& scale = {});
at::Tensor compute_context(const at::Tensor& weights, const AttentionInputs& inputs);

/// The three functions above for all queries, in chunks, without materializing the full logits.
at::Tensor compute_attention(const Backend& backend, const AttentionInputs& inputs,
                             const SoftmaxQuantParams& quant_params);

at::Tensor compute_attention_on_cpu(const Backend& backend, const AttentionInputs& inputs,
                                    const SoftmaxQuantParams& quant_params);

}  // namespace espalier::sam
