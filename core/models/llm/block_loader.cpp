#include "core/models/llm/block_loader.h"

#include <ATen/ATen.h>

#include <cmath>

#include "core/backend/tensor_transfer.h"
#include "core/models/llm/attention.h"
#include "core/models/llm/recurrent.h"
#include "core/models/llm/token_lookups.h"

namespace espalier {
namespace {

/// Maps the state after a sublayer's input group to the output group's input.
using Operation = std::function<at::Tensor(BlockState&)>;

/// Either function may be empty.
StateFunction chain_functions(StateFunction first, StateFunction second) {
  if (!first || !second) return first ? std::move(first) : std::move(second);
  return [first = std::move(first), second = std::move(second)](BlockState& state) {
    first(state);
    second(state);
  };
}

/// Replaces the tensor in `slot` with `function` of it.
StateFunction map_slot(BlockState::Slot slot, auto function) {
  return [slot, function = std::move(function)](BlockState& state) { state[slot] = function(state[slot]); };
}

StateFunction normalize_slot(BlockState::Slot slot, const std::optional<Norm>& norm) {
  if (!norm) return {};
  return map_slot(slot, [norm = *norm](const at::Tensor& input) { return norm(input, at::kFloat); });
}

class BlockLoader {
 public:
  BlockLoader(const Model& model, const Backend& backend, int block_index, std::int64_t sequence_length,
              const DecodeState* decode_state)
      : loader_{model, backend, model.get_block_prefix(block_index)},
        config_(model.get_config()),
        dtype_(backend.compute_dtype),
        block_index_(block_index),
        sequence_length_(sequence_length),
        decode_state_(decode_state) {}

  DecoderBlock load_block() const {
    const BlockSpec& spec = config_.blocks[block_index_];
    DecoderBlock block;
    for (std::size_t index = 0; index < spec.sublayers.size(); ++index) {
      const SublayerSpec& sublayer = spec.sublayers[index];
      const bool has_parallel_successor = index + 1 < spec.sublayers.size() && spec.sublayers[index + 1].is_parallel;
      // A sublayer whose output is normalized together with the next one's leaves the hidden states unchanged.
      const bool defers_output = has_parallel_successor && !spec.sublayers[index + 1].sum_norm.module_name.empty();
      block.linear_groups.push_back(load_input_group(sublayer, has_parallel_successor && !defers_output));
      block.linear_groups.push_back(load_output_group(sublayer, defers_output));
    }
    if (spec.ngram_embedding) {
      StateFunction& first_step = block.linear_groups.front().compute_activations;
      first_step = chain_functions(load_ngram_embedding(*spec.ngram_embedding), first_step);
    }
    if (const at::Tensor scalar = loader_.load_parameter(spec.output_scalar); scalar.defined()) {
      StateFunction& last_step = block.linear_groups.back().finish;
      last_step = chain_functions(
          last_step, map_slot(BlockState::kHiddenStates, [scalar](const at::Tensor& input) { return input * scalar; }));
    }
    return block;
  }

 private:
  at::Tensor load_group_tensors(const LinearGroupSpec& group, bool is_bias) const {
    std::vector<std::string> names;
    for (const GroupLayer& layer : group.list_layers()) {
      if (!is_bias || layer.projection->has_bias)
        names.push_back(layer.get_module_name() + (is_bias ? ".bias" : ".weight"));
    }
    if (names.empty()) return {};
    return is_bias ? loader_.load_stacked(names).to(at::kFloat)
                   : loader_.load_stacked(names, config_.family.has_transposed_weights);
  }

  /// Sets the activations to the normalized input of `sublayer`.
  StateFunction load_read_step(const SublayerSpec& sublayer, bool saves_input) const {
    const bool has_pre_norm = sublayer.norm_placement == NormPlacement::before_input;
    const std::optional<Norm> norm = has_pre_norm ? loader_.load_norm(sublayer.norm) : std::nullopt;
    const std::optional<GatedResidual> residual =
        sublayer.gated_residual.transform([&](const auto& spec) { return loader_.load_gated_residual(spec); });
    StateFunction read = [norm, residual, saves_input, dtype = dtype_](BlockState& state) {
      at::Tensor input = state.take_tensor(BlockState::kParallelInput);
      if (!input.defined()) input = state.get_hidden_states();
      if (saves_input) state[BlockState::kParallelInput] = input.clone();
      if (residual) input = residual->read_streams(input, state[BlockState::kWriteGates]);
      state[BlockState::kActivations] = norm ? (*norm)(input, dtype) : input.to(dtype);
    };
    if (sublayer.norm_placement != NormPlacement::in_residual) return read;
    return chain_functions(normalize_slot(BlockState::kHiddenStates, loader_.load_norm(sublayer.norm)),
                           std::move(read));
  }

  at::Tensor load_side_projection(const SublayerSpec& sublayer) const {
    if (const auto* mlp = std::get_if<MlpSpec>(&sublayer.operation)) return loader_.load_parameter(mlp->output_gate);
    if (const auto* delta_net = std::get_if<DeltaNetSpec>(&sublayer.operation))
      return loader_.load_parameters({delta_net->write_strength_projection, delta_net->time_step_projection});
    return {};
  }

  Router load_router(const MoeSpec& spec) const {
    Router router{spec, loader_.load_parameter(spec.router), loader_.load_parameter(spec.router_bias),
                  loader_.load_parameter(spec.expert_scales)};
    if (const at::Tensor scale = loader_.load_parameter(spec.router_input_scale); scale.defined())
      router.input_norm = {NormType::rms_norm, config_.norm_epsilon, scale / std::sqrt(config_.hidden_size)};
    return router;
  }

  LinearGroup load_input_group(const SublayerSpec& sublayer, bool saves_input) const {
    LinearGroup group{.compute_activations = load_read_step(sublayer, saves_input),
                      .linear = {loader_.backend, load_group_tensors(sublayer.input, /*is_bias=*/false),
                                 load_group_tensors(sublayer.input, /*is_bias=*/true), sublayer.input.expert_count}};
    if (const at::Tensor weight = load_side_projection(sublayer); weight.defined()) {
      group.compute_activations = chain_functions(group.compute_activations, [weight](BlockState& state) {
        state[BlockState::kSideProjection] = at::linear(state[BlockState::kActivations].to(at::kFloat), weight);
      });
    }
    if (const auto* moe = std::get_if<MoeSpec>(&sublayer.operation)) group.router = load_router(*moe);
    return group;
  }

  /// Moves the activations into the hidden states, for a sublayer that does not just add them.
  StateFunction load_write_step(const SublayerSpec& sublayer, bool defers_output) const {
    const auto write = [sum_norm = loader_.load_norm(sublayer.sum_norm), defers_output](BlockState& state) {
      at::Tensor output = state.take_tensor(BlockState::kActivations);
      if (defers_output) {
        state[BlockState::kParallelOutput] = output;
        return;
      }
      if (sum_norm) output = (*sum_norm)(output + state.take_tensor(BlockState::kParallelOutput), at::kFloat);
      const at::Tensor gates = state.take_tensor(BlockState::kWriteGates);
      state[BlockState::kHiddenStates] = gates.defined()
                                             ? GatedResidual::write_streams(state.get_hidden_states(), output, gates)
                                             : state.get_hidden_states() + output;
    };
    return chain_functions(normalize_slot(BlockState::kActivations, loader_.load_norm(sublayer.output_norm)), write);
  }

  LinearGroup load_output_group(const SublayerSpec& sublayer, bool defers_output) const {
    // The output scale is folded into the input and the bias, so that the matmul can add to the hidden states.
    const double scale = sublayer.output_scale;
    const bool has_experts = sublayer.output.expert_count > 0;
    at::Tensor bias = load_group_tensors(sublayer.output, /*is_bias=*/true);
    if (bias.defined()) bias.mul_(scale);
    const Operation operation =
        std::visit([&](const auto& spec) { return load_operation(spec, scale); }, sublayer.operation);
    LinearGroup group{
        .compute_activations = [operation, dtype = dtype_](
                                   BlockState& state) { state[BlockState::kActivations] = operation(state).to(dtype); },
        .linear = {loader_.backend, load_group_tensors(sublayer.output, /*is_bias=*/false),
                   has_experts ? at::Tensor() : bias, sublayer.output.expert_count},
        .is_output = true,
        .adds_residual = sublayer.output_norm.module_name.empty() && !sublayer.gated_residual};

    if (has_experts && bias.defined()) {
      const auto slot = group.adds_residual ? BlockState::kHiddenStates : BlockState::kActivations;
      group.finish = [slot, biases = bias.view({sublayer.output.expert_count, -1})](BlockState& state) {
        state[slot] = state[slot] + combine_expert_biases(state, biases).view_as(state[slot]);
      };
    }
    if (!group.adds_residual) group.finish = chain_functions(group.finish, load_write_step(sublayer, defers_output));
    if (sublayer.norm_placement == NormPlacement::after_residual)
      group.finish =
          chain_functions(group.finish, normalize_slot(BlockState::kHiddenStates, loader_.load_norm(sublayer.norm)));
    return group;
  }

  /// Each overload returns an operation whose result is multiplied by `scale`.
  template <typename Spec>
  Operation load_operation(const Spec& spec, double scale) const {
    Operation operation = load_unscaled_operation(spec);
    if (scale == 1) return operation;
    return [operation, scale](BlockState& state) { return operation(state) * scale; };
  }

  Operation load_operation(const MoeSpec& spec, double scale) const {
    return [spec, scale, dtype = dtype_](BlockState& state) { return activate_experts(spec, state, scale, dtype); };
  }

  Operation load_unscaled_operation(const AttentionSpec& spec) const {
    const at::Device device = loader_.backend.device;
    return Attention{
        loader_.backend,
        spec,
        make_rope_tables(spec.rope, sequence_length_, device),
        loader_.load_norm(spec.query_norm),
        loader_.load_norm(spec.key_norm),
        spec.normalizes_values ? std::optional(Norm{NormType::rms_norm, config_.norm_epsilon}) : std::nullopt,
        spec.has_alibi ? copy_to_device(compute_alibi_slopes(spec.num_heads), device) : at::Tensor(),
        loader_.load_parameter(spec.sinks),
        decode_state_};
  }

  Operation load_unscaled_operation(const MlpSpec& spec) const {
    return [spec, dtype = dtype_](BlockState& state) {
      const at::Tensor output =
          apply_activation(state[BlockState::kActivations], spec.activation, spec.is_gated, dtype);
      const at::Tensor gate_logits = state.take_tensor(BlockState::kSideProjection);
      return gate_logits.defined() ? output * gate_logits.sigmoid() : output;
    };
  }

  Operation load_unscaled_operation(const DeltaNetSpec& spec) const {
    return GatedDeltaNet{spec,
                         {loader_.load_parameter(spec.convolution), RecurrentState(decode_state_)},
                         loader_.load_parameter(spec.time_step_bias),
                         loader_.load_parameter(spec.log_decay_rates).exp(),
                         {NormType::rms_norm, config_.norm_epsilon, loader_.load_parameter(spec.output_norm)},
                         RecurrentState(decode_state_)};
  }

  Operation load_unscaled_operation(const ShortConvolutionSpec& spec) const {
    const CausalConvolution convolution{loader_.load_parameter(spec.convolution), RecurrentState(decode_state_),
                                        loader_.load_parameter(spec.bias)};
    return [convolution](BlockState& state) {
      const std::vector<at::Tensor> parts = state[BlockState::kActivations].chunk(3, 2);
      return parts[1] * convolution(parts[0] * parts[2]);
    };
  }

  Operation load_unscaled_operation(const PerLayerInputSpec& spec) const {
    const PerLayerEmbeddingSpec& tables = config_.per_layer_embedding.value();
    const Model& model = loader_.model;
    const auto map_block_part = [&](const ParameterSpec& table, std::int64_t axis) {
      return to_tensor(model.get_tensor(model.get_module_name(table.name)))
          .narrow(axis, block_index_ * tables.norm.feature_count, tables.norm.feature_count);
    };
    const PerLayerEmbedding embedding{
        map_block_part(tables.table, 1),
        copy_to_device(map_block_part(tables.projection, 0).to(at::kFloat), loader_.backend.device),
        ModuleLoader{model, loader_.backend, model.get_prefix()}.load_norm(tables.norm).value()};
    return [spec, embedding](BlockState& state) {
      return apply_activation(state[BlockState::kActivations], spec.activation, /*is_gated=*/false, at::kFloat) *
             embedding(state);
    };
  }

  NgramEmbedding load_ngram_embedding(const NgramEmbeddingSpec& spec) const {
    const Model& model = loader_.model;
    const auto load_integers = [&](const ParameterSpec& buffer) {
      return to_tensor(model.get_tensor(loader_.prefix + buffer.name)).clone();
    };
    const auto load_stream_norm = [&](const NormSpec& norm) {
      return loader_.load_norm(norm, config_.get_stream_count()).value();
    };
    std::vector<TensorView> shards;
    for (const std::string& name : model.list_shards(loader_.prefix + spec.table.name))
      shards.push_back(model.get_tensor(name));
    return {spec,
            shards,
            load_integers(spec.multipliers),
            load_integers(spec.head_sizes),
            load_integers(spec.head_offsets),
            loader_.load_parameter(spec.key_projection),
            loader_.load_parameter(spec.value_projection),
            load_stream_norm(spec.key_norm),
            load_stream_norm(spec.query_norm),
            load_stream_norm(spec.convolution_norm),
            {loader_.load_parameter(spec.convolution), RecurrentState(decode_state_), {}, spec.ngram_size},
            RecurrentState(decode_state_)};
  }

  ModuleLoader loader_;
  const ModelConfig& config_;
  at::ScalarType dtype_;
  int block_index_;
  std::int64_t sequence_length_;
  const DecodeState* decode_state_;
};

}  // namespace

/// Copies the tensors out of the memory-mapped file, so that its pages can be released immediately.
at::Tensor ModuleLoader::load_stacked(const std::vector<std::string>& names, bool is_transposed) const {
  TensorLayout layout = model.get_tensor_layout(prefix + names.front());
  if (is_transposed) std::ranges::reverse(layout.shape);
  layout.shape[0] = 0;
  for (const std::string& name : names)
    layout.shape[0] += model.get_tensor_layout(prefix + name).shape[is_transposed ? 1 : 0];
  const at::Tensor stacked = allocate_host_tensor(layout.shape, to_scalar_type(layout.type), backend.device);

  std::int64_t row = 0;
  for (const std::string& name : names) {
    const at::Tensor mapped = to_tensor(model.get_tensor(prefix + name));
    const at::Tensor part = is_transposed ? transpose_copy(mapped) : mapped;
    stacked.narrow(0, row, part.size(0)).copy_(part);
    row += part.size(0);
  }
  model.get_checkpoint().require_unchanged();
  return copy_to_device(stacked, backend.device);
}

at::Tensor ModuleLoader::load_parameters(const std::vector<ParameterSpec>& specs) const {
  if (specs.front().name.empty()) return {};
  return load_stacked({std::from_range, specs | std::views::transform(&ParameterSpec::name)}).to(at::kFloat);
}

std::optional<Norm> ModuleLoader::load_norm(const NormSpec& spec, std::int64_t group_count) const {
  if (spec.module_name.empty()) return std::nullopt;
  const ModelConfig& config = model.get_config();
  Norm norm{.norm_type = config.norm_type, .epsilon = config.norm_epsilon, .group_count = group_count};
  if (!config.norm_has_weights) return norm;
  norm.weight = load_parameter({spec.module_name + ".weight"});
  if (config.has_zero_centered_norms) norm.weight.add_(1);
  if (norm.norm_type == NormType::layer_norm) norm.bias = load_parameter({spec.module_name + ".bias"});
  return norm;
}

GatedResidual ModuleLoader::load_gated_residual(const GatedResidualSpec& spec) const {
  return {load_norm(spec.get_norm(), spec.stream_count).value(), load_parameter(spec.get_down_projection()),
          load_parameter(spec.get_up_projection()), load_parameter(spec.get_write_projection())};
}

DecoderBlock load_decoder_block(const Model& model, const Backend& backend, int block_index,
                                std::int64_t sequence_length, const DecodeState* decode_state) {
  return BlockLoader(model, backend, block_index, sequence_length, decode_state).load_block();
}

}  // namespace espalier
