#include "core/models/llm/token_lookups.h"

#include <ATen/ATen.h>

#include <cmath>
#include <numbers>

#include "core/backend/tensor_transfer.h"

namespace espalier {
namespace {

/// Returns the table row of each head for each token: i64 [sequences, tokens, heads], on the host.
at::Tensor hash_ngrams(const NgramEmbedding& layer, const at::Tensor& token_ids) {
  const std::int64_t history_length = layer.spec.ngram_size - 1;
  const std::int64_t boundary_token = layer.spec.boundary_token;
  const at::Tensor tokens = token_ids.to(at::kCPU, at::kLong);
  const at::Tensor extended = layer.previous_tokens.prepend_history(tokens, history_length, boundary_token);

  at::Tensor hash = tokens * layer.multipliers[0];
  at::Tensor is_past_boundary = at::zeros_like(tokens, at::kBool);
  std::vector<at::Tensor> hashes;
  for (std::int64_t distance = 1; distance <= history_length; ++distance) {
    const at::Tensor earlier = extended.narrow(1, history_length - distance, tokens.size(1));
    is_past_boundary.logical_or_(earlier == boundary_token);
    hash = hash.bitwise_xor(earlier.masked_fill(is_past_boundary, boundary_token) * layer.multipliers[distance]);
    hashes.push_back(hash);
  }
  // Each n-gram length has the same number of heads, which differ in their modulus.
  return at::stack(hashes, 2).unsqueeze(3).remainder(layer.head_sizes.view({history_length, -1})).flatten(2) +
         layer.head_offsets;
}

at::Tensor gather_table_rows(const std::vector<TensorView>& shards, const at::Tensor& row_indices) {
  std::vector<std::int64_t> first_rows{0};
  for (const TensorView& shard : shards) first_rows.push_back(first_rows.back() + shard.shape[0]);
  const at::Tensor rows = at::empty({row_indices.numel(), shards[0].shape[1]}, to_scalar_type(shards[0].type));
  const std::size_t row_bytes = rows.size(1) * rows.element_size();
  auto* destination = static_cast<std::byte*>(rows.data_ptr());
  for (const std::int64_t row : std::span(row_indices.const_data_ptr<std::int64_t>(), row_indices.numel())) {
    if (row < 0 || row >= first_rows.back())
      throw InputError("the checkpoint is corrupt: its n-gram head sizes and offsets exceed the embedding table");
    const auto shard = std::ranges::upper_bound(first_rows, row) - first_rows.begin() - 1;
    destination =
        std::ranges::copy(shards[shard].bytes.subspan((row - first_rows[shard]) * row_bytes, row_bytes), destination)
            .out;
  }
  return rows.view({row_indices.size(0), row_indices.size(1), -1});
}

}  // namespace

at::Tensor PerLayerEmbedding::operator()(const BlockState& state) const {
  const at::Tensor& token_ids = state[BlockState::kTokenIds];
  const at::Tensor projected = at::linear(state[BlockState::kEmbeddings], projection) / std::sqrt(projection.size(1));
  const at::Tensor rows = table.index({token_ids.to(at::kCPU, at::kLong)}).to(projection.device(), at::kFloat);
  return norm(projected, at::kFloat).add(rows, std::sqrt(table.size(1))) / std::numbers::sqrt2;
}

void NgramEmbedding::operator()(BlockState& state) const {
  constexpr double kMinSimilarity = 1e-6;
  const at::Tensor hidden_states = state.get_hidden_states();
  const std::int64_t hidden_size = value_projection.size(0);
  const at::Tensor embeddings =
      gather_table_rows(table_shards, hash_ngrams(*this, state[BlockState::kTokenIds]).contiguous())
          .to(hidden_states.device(), at::kFloat);
  const at::Tensor similarities =
      (key_norm(at::linear(embeddings, key_projection), at::kFloat) * query_norm(hidden_states, at::kFloat))
          .unflatten(2, {-1, hidden_size})
          .sum(3, /*keepdim=*/true) /
      std::sqrt(hidden_size);
  const at::Tensor gates = (similarities.abs().clamp_min(kMinSimilarity).sqrt() * similarities.sign()).sigmoid();
  const at::Tensor values = (gates * at::linear(embeddings, value_projection).unsqueeze(2)).flatten(2);
  state[BlockState::kHiddenStates] =
      hidden_states + values + at::silu(convolution(convolution_norm(values, at::kFloat)));
}

}  // namespace espalier
