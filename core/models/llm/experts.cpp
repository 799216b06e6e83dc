#include "core/models/llm/experts.h"

#include <ATen/ATen.h>

#include <cmath>

namespace espalier {
namespace {

at::Tensor compute_expert_order(const BlockState& state) {
  return state[BlockState::kExpertIndices].flatten().argsort(/*stable=*/true, 0, /*descending=*/false);
}

}  // namespace

void Router::route_tokens(BlockState& state) const {
  const at::Tensor input =
      input_norm ? (*input_norm)(state.get_hidden_states(), at::kFloat) : state[BlockState::kActivations];
  const at::Tensor logits = at::linear(input.flatten(0, 1).to(at::kFloat), weight, bias);
  const auto [top_logits, indices] = logits.topk(spec.selected_count, 1);
  const at::Tensor weights =
      spec.normalizes_weights ? top_logits.softmax(1) : (top_logits - logits.logsumexp(1, /*keepdim=*/true)).exp();
  state[BlockState::kExpertIndices] = indices;
  state[BlockState::kExpertWeights] = expert_scales.defined() ? weights * expert_scales.take(indices) : weights;
}

void Router::remove_experts(std::span<const int> expert_indices) {
  if (expert_indices.empty()) return;
  bias =
      (bias.defined() ? bias : at::zeros(weight.size(0), weight.options()))
          .index_fill(
              0, at::tensor(at::ArrayRef(expert_indices.data(), expert_indices.size())).to(weight.device(), at::kLong),
              -INFINITY);
}

ExpertRouting::ExpertRouting(const BlockState& state, std::int64_t expert_count)
    : order_(compute_expert_order(state)),
      token_indices_(at::floor_divide(order_, state[BlockState::kExpertIndices].size(1))) {
  const at::Tensor offsets =
      at::searchsorted(state[BlockState::kExpertIndices].take(order_), at::arange(expert_count + 1, order_.options()))
          .cpu();
  offsets_.assign_range(std::span(offsets.const_data_ptr<std::int64_t>(), offsets.numel()));
}

at::Tensor ExpertRouting::sort_by_expert(const at::Tensor& values) const {
  return values.take(order_).unsqueeze(1);
}

at::Tensor ExpertRouting::dispatch(const at::Tensor& tokens, const ExpertFunction& function) const {
  const at::Tensor matrix = tokens.flatten(0, 1);
  at::Tensor output;
  for (std::size_t index = 0; index + 1 < offsets_.size(); ++index) {
    if (offsets_[index] == offsets_[index + 1]) continue;
    const at::Tensor rows = function(index, matrix.index_select(0, slice_rows(token_indices_, index)));
    if (!output.defined()) output = at::empty({order_.size(0), rows.size(1)}, rows.options());
    slice_rows(output, index).copy_(rows);
  }
  return output;
}

void ExpertRouting::combine(const at::Tensor& rows, const at::Tensor& accumulator,
                            const ExpertFunction& function) const {
  const at::Tensor matrix = accumulator.view({-1, accumulator.size(-1)});
  // One expert's tokens are distinct, so a GPU's atomic additions are deterministic.
  for (std::size_t index = 0; index + 1 < offsets_.size(); ++index) {
    if (offsets_[index] == offsets_[index + 1]) continue;
    matrix.index_add_(0, slice_rows(token_indices_, index), function(index, slice_rows(rows, index)).to(at::kFloat));
  }
}

at::Tensor activate_experts(const MoeSpec& spec, const BlockState& state, double scale, at::ScalarType dtype) {
  const at::Tensor& projected = state[BlockState::kActivations];
  const at::Tensor weights =
      state[BlockState::kExpertWeights].flatten().index_select(0, compute_expert_order(state)).unsqueeze(1) * scale;
  at::Tensor activations;
  if (const auto& swiglu = spec.clamped_swiglu) {
    const std::vector<at::Tensor> halves = projected.chunk(2, 1);
    const at::Tensor gate = halves[0].clamp_max(swiglu->limit);
    activations = gate * at::sigmoid(gate * swiglu->alpha) * (halves[1].clamp(-swiglu->limit, swiglu->limit) + 1);
  } else {
    activations = apply_activation(projected, spec.activation, /*is_gated=*/true, projected.scalar_type());
  }
  return (activations * weights.to(activations.scalar_type())).to(dtype);
}

at::Tensor combine_expert_biases(const BlockState& state, const at::Tensor& biases) {
  const at::Tensor& weights = state[BlockState::kExpertWeights];
  return at::zeros({weights.size(0), biases.size(0)}, weights.options())
      .scatter(1, state[BlockState::kExpertIndices], weights)
      .mm(biases);
}

}  // namespace espalier
