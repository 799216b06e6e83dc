#include "core/models/llm/recurrent.h"

#include <ATen/ATen.h>

#include <cmath>

namespace espalier {
namespace {

/// All are [sequences, key heads, value heads per key head or 1, tokens, features or 1].
struct DeltaRuleInputs {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  at::Tensor write_strengths;
  at::Tensor log_decays;
};

/// For each token: memory *= decay; memory += key (strength x (value - key^T memory))^T; output = query^T memory.
/// The update vectors of a chunk of tokens solve one triangular system (Yang et al. 2024), so all else is matmuls.
at::Tensor apply_delta_rule(const DeltaRuleInputs& chunk, at::Tensor& memory) {
  // Smaller factors are negligible, and denormal ones are slow.
  constexpr double kMinLogDecay = -40;
  const auto to_factors = [&](const at::Tensor& logarithms) { return logarithms.clamp(kMinLogDecay, 0).exp(); };
  const at::Tensor cumulative = chunk.log_decays.cumsum(3);
  const at::Tensor pair_decays = to_factors(cumulative - cumulative.mT()).tril();
  const at::Tensor memory_decays = to_factors(cumulative);

  const at::Tensor interactions = chunk.keys.matmul(chunk.keys.mT()) * pair_decays * chunk.write_strengths;
  const at::Tensor residuals =
      memory.defined() ? at::addcmul(chunk.values, chunk.keys.matmul(memory), memory_decays, -1) : chunk.values;
  const at::Tensor updates = at::linalg_solve_triangular(interactions, residuals * chunk.write_strengths,
                                                         /*upper=*/false, /*left=*/true, /*unitriangular=*/true);

  at::Tensor output = (chunk.queries.matmul(chunk.keys.mT()) * pair_decays).matmul(updates);
  at::Tensor next_memory = chunk.keys.mT().matmul(updates * pair_decays.slice(3, -1).mT());
  if (memory.defined()) {
    output = at::addcmul(output, chunk.queries.matmul(memory), memory_decays);
    next_memory = at::addcmul(next_memory, memory, memory_decays.slice(3, -1));
  }
  memory = next_memory;
  return output;
}

}  // namespace

at::Tensor RecurrentState::prepend_history(const at::Tensor& tokens, std::int64_t length, std::int64_t padding) const {
  at::Tensor history = get_value();
  if (!history.defined()) {
    std::vector<std::int64_t> shape = tokens.sizes().vec();
    shape[1] = length;
    history = at::full(shape, padding, tokens.options());
  }
  at::Tensor extended = at::cat({history, tokens}, 1);
  set_value(extended.slice(1, tokens.size(1)));
  return extended;
}

at::Tensor CausalConvolution::operator()(const at::Tensor& input) const {
  const at::Tensor taps = weight.squeeze(1).t().contiguous();
  const at::Tensor extended = history.prepend_history(input, (taps.size(0) - 1) * dilation);
  at::Tensor output = extended.narrow(1, 0, input.size(1)) * taps[0];
  for (std::int64_t tap = 1; tap < taps.size(0); ++tap)
    output.addcmul_(extended.narrow(1, tap * dilation, input.size(1)), taps[tap]);
  if (bias.defined()) output.add_(bias);
  return output;
}

at::Tensor GatedDeltaNet::operator()(BlockState& state) const {
  constexpr std::int64_t kChunkSize = 64;
  constexpr double kUnitNormEpsilon = 1e-6;
  const std::int64_t key_dim = spec.num_key_heads * spec.key_head_dim;
  const std::int64_t value_dim = spec.num_value_heads * spec.value_head_dim;
  const std::vector<at::Tensor> projected =
      state[BlockState::kActivations].split_with_sizes({2 * key_dim + value_dim, value_dim}, 2);
  const std::vector<at::Tensor> qkv =
      apply_activation(convolution(projected[0]), spec.activation, /*is_gated=*/false, at::kFloat)
          .split_with_sizes({key_dim, key_dim, value_dim}, 2);
  const std::vector<at::Tensor> gate_logits = state.take_tensor(BlockState::kSideProjection).chunk(2, 2);

  const auto split_into_chunks = [&](const at::Tensor& tensor, std::int64_t feature_count) {
    return tensor.unflatten(2, {spec.num_key_heads, -1, feature_count}).permute({0, 2, 3, 1, 4}).split(kChunkSize, 3);
  };
  const auto normalize = [](const at::Tensor& vectors, double length) {
    return vectors * ((vectors.square().sum(-1, /*keepdim=*/true) + kUnitNormEpsilon).rsqrt() * length);
  };
  at::Tensor current_memory = memory.get_value();
  std::vector<at::Tensor> outputs;
  for (const auto& [queries, keys, values, strengths, log_decays] :
       std::views::zip(split_into_chunks(qkv[0], spec.key_head_dim), split_into_chunks(qkv[1], spec.key_head_dim),
                       split_into_chunks(qkv[2], spec.value_head_dim), split_into_chunks(gate_logits[0].sigmoid(), 1),
                       split_into_chunks(at::softplus(gate_logits[1] + time_step_bias) * -decay_rates, 1))) {
    const DeltaRuleInputs chunk{normalize(queries, 1 / std::sqrt(spec.key_head_dim)), normalize(keys, 1), values,
                                strengths, log_decays};
    outputs.push_back(output_norm(apply_delta_rule(chunk, current_memory), at::kFloat).permute({0, 3, 1, 2, 4}));
  }
  memory.set_value(current_memory);
  return at::cat(outputs, 1).flatten(2) *
         apply_activation(projected[1], spec.gate_activation, /*is_gated=*/false, at::kFloat);
}

}  // namespace espalier
