#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/models/llm/block_state.h"
#include "core/models/llm/layers.h"

/// Mixture-of-experts. Between its two linear groups the activations have one row per pair of a token and one of its
/// selected experts, sorted by expert.
namespace espalier {

struct Router {
  MoeSpec spec;
  at::Tensor weight;               ///< fp32 [experts, hidden_size].
  at::Tensor bias;                 ///< Optional. Minus infinity for a removed expert.
  at::Tensor expert_scales;        ///< Optional.
  std::optional<Norm> input_norm;  ///< If set, the router reads the hidden states through it.

  /// Sets the expert indices and weights of `state`, whose activations are the sublayer's input.
  void route_tokens(BlockState& state) const;
  void remove_experts(std::span<const int> expert_indices);
};

/// The assignment of a chunk's tokens to experts.
class ExpertRouting {
 public:
  /// Maps an expert's index and its rows to the output rows.
  using ExpertFunction = std::function<at::Tensor(std::size_t expert_index, const at::Tensor& rows)>;

  ExpertRouting(const BlockState& state, std::int64_t expert_count);

  /// The part of `rows` that belongs to one expert.
  at::Tensor slice_rows(const at::Tensor& rows, std::size_t expert_index) const {
    return rows.slice(0, offsets_[expert_index], offsets_[expert_index + 1]);
  }
  /// For each row, the index of its token among those of all sequences.
  const at::Tensor& get_token_indices() const { return token_indices_; }
  /// Reorders [tokens, selected experts] to [rows, 1].
  at::Tensor sort_by_expert(const at::Tensor& values) const;

  /// Maps [sequences, tokens, features] to rows.
  at::Tensor dispatch(const at::Tensor& tokens, const ExpertFunction& function) const;
  /// Adds each output row to its token in the contiguous fp32 `accumulator`.
  void combine(const at::Tensor& rows, const at::Tensor& accumulator, const ExpertFunction& function) const;

 private:
  at::Tensor order_;
  at::Tensor token_indices_;
  std::vector<std::int64_t> offsets_;
};

/// Computes the experts' hidden activations, and multiplies them by `scale` and by the router's weights. The output
/// group's results then only need to be summed.
at::Tensor activate_experts(const MoeSpec& spec, const BlockState& state, double scale, at::ScalarType dtype);

/// The sum of the selected rows of `biases`, [experts, hidden_size], with the router's weights: [tokens, hidden_size].
at::Tensor combine_expert_biases(const BlockState& state, const at::Tensor& biases);

}  // namespace espalier
