#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/formats/weight_format.h"
#include "core/models/llm/block_state.h"
#include "core/models/llm/experts.h"
#include "core/models/llm/layers.h"

namespace espalier {

/// Stacked linear layers, with the steps of the forward pass before and after them.
struct LinearGroup {
  StateFunction compute_activations;  ///< Sets the activations to the layers' input, in `compute_dtype`.
  std::optional<Router> router;       ///< Set for the input group of experts.
  Linear linear;
  bool is_output = false;                      ///< Whether it is its sublayer's second group.
  bool adds_residual = false;                  ///< The output is added to the hidden states as it is.
  StateFunction finish;                        ///< May be empty.
  const WeightFormat* input_format = nullptr;  ///< If set, the input is rounded to int8 or fp8 with per-token scales.

  bool has_experts() const { return !linear.get_experts().empty(); }

  void compute_input(BlockState& state) const;
  /// Replaces the activations with the layers' output or, if `adds_residual`, adds that to the hidden states in place.
  void apply_linear(BlockState& state) const;
  /// `apply_linear`, then `finish`.
  void forward(BlockState& state) const;
  /// Maps the gradient with respect to the layers' output to that with respect to their input in `state`.
  at::Tensor backward_linear(const BlockState& state, const at::Tensor& gradient) const;
};

/// A `BlockSpec` with its weights, as the sequence of its linear groups.
struct DecoderBlock {
  /// Receives each group's index and the state after its `forward`.
  using OutputObserver = std::function<void(std::size_t group_index, const BlockState& state)>;

  std::vector<LinearGroup> linear_groups;

  void forward(BlockState& state, const OutputObserver& observer = {}) const {
    forward_groups(linear_groups.size(), state, observer);
  }
  /// Advances `state` from the block's input to that of group `group_index`.
  void compute_group_input(std::size_t group_index, BlockState& state) const {
    forward_groups(group_index, state, {});
    linear_groups[group_index].compute_input(state);
  }
  void forward_groups(std::size_t group_count, BlockState& state, const OutputObserver& observer) const;

  /// The router then selects among the other experts.
  void remove_experts(std::span<const int> expert_indices);
};

struct LmHead {
  /// Maps hidden states to `compute_dtype`, or to fp32 if they require a gradient.
  std::function<at::Tensor(const at::Tensor&)> normalize;
  std::optional<Linear> projection;
  Linear output;
  double logit_scale = 1;
  std::optional<double> logit_softcap;

  /// The input of `output`.
  at::Tensor compute_features(const at::Tensor& hidden_states) const;
  /// Maps `hidden_states` to fp32 logits.
  at::Tensor operator()(const at::Tensor& hidden_states) const;
};

/// Receives a linear group's index, the state at its input and the gradient with respect to its output.
using GradientVisitor =
    std::function<void(std::size_t group_index, const BlockState& input, const at::Tensor& gradient)>;

/// Recomputes the forward pass from `block_input`, and replaces the block's output `gradient` with its input gradient.
void backpropagate(const DecoderBlock& block, BlockState block_input, BlockState& gradient,
                   const GradientVisitor& visit);

/// Returns dL/d`hidden_states`, [tokens, features]. `compute_logit_gradient` maps the logits to dL/dlogits.
at::Tensor backpropagate(const LmHead& head, const at::Tensor& hidden_states,
                         const std::function<at::Tensor(const at::Tensor& logits)>& compute_logit_gradient);

}  // namespace espalier
