#include "core/models/llm/block.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/backend/deterministic_guard.h"
#include "core/quantization/quant_params.h"

namespace espalier {
namespace {

/// The autograd graph of one `StateFunction` call. Linear groups bypass autograd and use `backward_linear`.
class AutogradTrace {
 public:
  /// Applies `function`, which may be empty, to `state`.
  AutogradTrace(const StateFunction& function, BlockState& state) {
    if (!function) return;
    arguments_ = state.transform(
        [](const at::Tensor& tensor) { return tensor.detach().requires_grad_(tensor.is_floating_point()); });
    // No compressed layer precedes the embeddings.
    arguments_[BlockState::kEmbeddings] = state[BlockState::kEmbeddings];
    results_ = arguments_;
    {
      const c10::AutoGradMode grad_mode(true);
      function(results_);
    }
    state = get_results();
  }

  BlockState get_results() const { return results_.transform(std::mem_fn(&at::Tensor::detach)); }

  /// Replaces the gradients with respect to the results with those with respect to the arguments.
  void backward(BlockState& gradient) const {
    std::vector<at::Tensor> outputs;
    std::vector<at::Tensor> output_gradients;
    for (std::size_t slot = 0; slot < BlockState::kSlotCount; ++slot) {
      const at::Tensor& result = results_[slot];
      if (!result.defined() || !gradient[slot].defined() || result.is_same(arguments_[slot])) continue;
      const at::Tensor result_gradient = std::exchange(gradient[slot], {});
      if (!result.requires_grad()) continue;
      outputs.push_back(result);
      output_gradients.push_back(result_gradient.to(result.scalar_type()));
    }
    if (outputs.empty()) return;

    // The backward pass of flash attention otherwise accumulates in a nondeterministic order.
    const DeterministicGuard deterministic(/*is_strict=*/true);
    torch::autograd::backward(outputs, output_gradients);
    for (std::size_t slot = 0; slot < BlockState::kSlotCount; ++slot) {
      if (!arguments_[slot].defined() || !arguments_[slot].grad().defined()) continue;
      gradient[slot] = gradient[slot].defined() ? gradient[slot] + arguments_[slot].grad() : arguments_[slot].grad();
    }
  }

 private:
  BlockState arguments_;
  BlockState results_;
};

}  // namespace

void LinearGroup::compute_input(BlockState& state) const {
  compute_activations(state);
  if (router) router->route_tokens(state);
  if (input_format != nullptr)
    state[BlockState::kActivations] = round_per_token(state[BlockState::kActivations], *input_format);
}

void LinearGroup::apply_linear(BlockState& state) const {
  const at::Tensor input = state.take_tensor(BlockState::kActivations);
  at::Tensor& output = state[adds_residual ? BlockState::kHiddenStates : BlockState::kActivations];
  if (!has_experts()) {
    if (adds_residual) {
      linear.accumulate_output(output, input);
    } else {
      output = linear(input);
    }
    return;
  }

  const std::vector<Linear>& experts = linear.get_experts();
  const ExpertRouting routing(state, std::ssize(experts));
  const auto apply_expert = [&](std::size_t index, const at::Tensor& rows) { return experts[index](rows); };
  if (!is_output) {
    output = routing.dispatch(input, apply_expert);
    return;
  }
  if (!adds_residual) {
    const at::Tensor& hidden_states = state.get_hidden_states();
    output = at::zeros({hidden_states.size(0), hidden_states.size(1), experts.front().get_weight().size(0)},
                       hidden_states.options());
  }
  routing.combine(input, output, apply_expert);
}

void LinearGroup::forward(BlockState& state) const {
  apply_linear(state);
  if (finish) finish(state);
}

at::Tensor LinearGroup::backward_linear(const BlockState& state, const at::Tensor& gradient) const {
  if (!has_experts()) return linear.backward(gradient);
  const std::vector<Linear>& experts = linear.get_experts();
  const ExpertRouting routing(state, std::ssize(experts));
  const auto backward_expert = [&](std::size_t index, const at::Tensor& rows) { return experts[index].backward(rows); };
  if (is_output) return routing.dispatch(gradient, backward_expert);
  at::Tensor input_gradient = at::zeros_like(state[BlockState::kActivations], at::kFloat);
  routing.combine(gradient, input_gradient, backward_expert);
  return input_gradient;
}

void DecoderBlock::forward_groups(std::size_t group_count, BlockState& state, const OutputObserver& observer) const {
  for (std::size_t index = 0; index < group_count; ++index) {
    linear_groups[index].compute_input(state);
    linear_groups[index].forward(state);
    if (observer) observer(index, state);
  }
}

void DecoderBlock::remove_experts(std::span<const int> expert_indices) {
  for (LinearGroup& group : linear_groups) {
    if (group.router) group.router->remove_experts(expert_indices);
  }
}

at::Tensor LmHead::compute_features(const at::Tensor& hidden_states) const {
  const at::Tensor features = normalize(hidden_states);
  return projection ? (*projection)(features) : features;
}

at::Tensor LmHead::operator()(const at::Tensor& hidden_states) const {
  at::Tensor logits = output(compute_features(hidden_states), OutputPrecision::full);
  if (const double scale = logit_scale / logit_softcap.value_or(1); scale != 1) logits.mul_(scale);
  if (logit_softcap) logits.tanh_().mul_(*logit_softcap);
  return logits;
}

void backpropagate(const DecoderBlock& block, BlockState state, BlockState& gradient, const GradientVisitor& visit) {
  std::vector<std::pair<AutogradTrace, AutogradTrace>> traces;
  for (const LinearGroup& group : block.linear_groups) {
    AutogradTrace input_trace([&](BlockState& traced) { group.compute_input(traced); }, state);
    if (&group != &block.linear_groups.back() || group.finish) {
      if (group.adds_residual) state = state.clone();
      group.apply_linear(state);
    }
    traces.emplace_back(std::move(input_trace), AutogradTrace(group.finish, state));
  }

  for (std::size_t index = traces.size(); index-- > 0; traces.pop_back()) {
    const LinearGroup& group = block.linear_groups[index];
    const auto& [input_trace, finish_trace] = traces.back();
    finish_trace.backward(gradient);
    const at::Tensor output_gradient =
        gradient[group.adds_residual ? BlockState::kHiddenStates : BlockState::kActivations];
    const BlockState input = input_trace.get_results();
    visit(index, input, output_gradient);
    gradient[BlockState::kActivations] = group.backward_linear(input, output_gradient);
    input_trace.backward(gradient);
  }
}

at::Tensor backpropagate(const LmHead& head, const at::Tensor& hidden_states,
                         const std::function<at::Tensor(const at::Tensor& logits)>& compute_logit_gradient) {
  const at::Tensor logits = head(hidden_states);
  at::Tensor logit_gradient = compute_logit_gradient(logits);
  if (head.logit_softcap) logit_gradient = at::tanh_backward(logit_gradient, logits / *head.logit_softcap);
  at::Tensor feature_gradient = head.output.backward(logit_gradient);
  if (head.projection) feature_gradient = head.projection->backward(feature_gradient);

  BlockState state{{hidden_states}};
  BlockState gradient{{at::Tensor(), feature_gradient * head.logit_scale}};
  AutogradTrace(
      [&](BlockState& traced) { traced[BlockState::kActivations] = head.normalize(traced.get_hidden_states()); }, state)
      .backward(gradient);
  return gradient.get_hidden_states();
}

}  // namespace espalier
