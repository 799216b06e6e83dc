#include "core/models/llm/attention.h"

#include <ATen/ATen.h>

#include <bit>
#include <cmath>

#include "core/backend/cpu_attention.h"
#include "core/models/llm/fused_kernels.h"

namespace espalier {
namespace {

/// Each is [sequences, tokens, heads, head_dim]. The queries are those of the last tokens.
struct QkvTensors {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  at::Tensor output_gates;
};

QkvTensors split_heads(const AttentionSpec& spec, const at::Tensor& projected) {
  using enum AttentionSpec::Layout;
  const at::Tensor heads = projected.unflatten(2, {-1, spec.head_dim});
  if (spec.layout == queries_only) return {heads};
  if (spec.layout == interleaved) {
    const std::vector<at::Tensor> parts = heads.unflatten(2, {-1, 3}).unbind(3);
    return {parts[0], parts[1], parts[2]};
  }
  const std::int64_t key_head_count = spec.num_key_value_heads;
  if (spec.layout == keys_as_values) {
    const std::vector<at::Tensor> parts = heads.split_with_sizes({spec.num_heads, key_head_count}, 2);
    return {parts[0], parts[1], parts[1]};
  }
  const std::vector<at::Tensor> parts =
      heads.split_with_sizes({heads.size(2) - 2 * key_head_count, key_head_count, key_head_count}, 2);
  if (spec.layout == stacked) return {parts[0], parts[1], parts[2]};
  const std::vector<at::Tensor> query_parts = parts[0].unflatten(2, {-1, 2}).unbind(3);
  return {query_parts[0], parts[1], parts[2], query_parts[1]};
}

/// Appends one token's keys and values to `cache`, and replaces them with those of all tokens so far.
void extend_cache(KeyValueCache& cache, const DecodeState& state, QkvTensors& qkv) {
  for (const auto& [cached, tensor] : {std::pair(&cache.keys, &qkv.keys), std::pair(&cache.values, &qkv.values)}) {
    if (state.position == 0) {
      cached->reset();
      *cached = at::empty({tensor->size(0), tensor->size(2), state.capacity, tensor->size(3)}, tensor->options());
    }
    cached->select(2, state.position).copy_(tensor->squeeze(1));
    *tensor = cached->slice(2, 0, state.position + 1).transpose(1, 2);
  }
}

/// The additive mask, [heads or 1, queries, keys]. For sinks, it appends a key and a value of zeros to `qkv`.
at::Tensor make_attention_bias(const Attention& attention, std::int64_t sliding_window, QkvTensors& qkv) {
  const std::int64_t query_count = qkv.queries.size(1);
  const at::Tensor positions = at::arange(qkv.keys.size(1), attention.backend.get_float_options());
  const at::Tensor distances = (positions.slice(0, -query_count).unsqueeze(1) - positions).unsqueeze(0);
  at::Tensor bias = attention.alibi_slopes.defined() ? -attention.alibi_slopes.view({-1, 1, 1}) * distances
                                                     : at::zeros_like(distances);
  bias = bias.masked_fill_((distances < 0).logical_or_(distances >= sliding_window), -INFINITY)
             .to(qkv.queries.scalar_type());
  if (!attention.sinks.defined()) return bias;
  for (at::Tensor* tensor : {&qkv.keys, &qkv.values}) *tensor = at::constant_pad_nd(*tensor, {0, 0, 0, 0, 0, 1});
  return at::cat({bias.expand({attention.spec.num_heads, -1, -1}),
                  attention.sinks.to(bias.scalar_type()).view({-1, 1, 1}).expand({-1, query_count, 1})},
                 2);
}

bool has_head_biases(const Attention& attention) {
  return attention.alibi_slopes.defined() || attention.sinks.defined();
}

at::Tensor compute_full_attention(const Attention& attention, QkvTensors qkv, std::int64_t sliding_window) {
  const Backend& backend = attention.backend;
  // The custom CPU kernel is several times as fast as LibTorch's, but has no backward pass.
  if (!backend.is_gpu() && qkv.queries.size(3) % 2 == 0 && !qkv.queries.requires_grad()) {
    return cpu::compute_causal_attention(backend, qkv.queries, qkv.keys, qkv.values, attention.spec.scale,
                                         sliding_window, {attention.alibi_slopes, attention.sinks});
  }

  std::optional<at::Tensor> mask;
  if (sliding_window < qkv.queries.size(1) || has_head_biases(attention))
    mask = make_attention_bias(attention, sliding_window, qkv).unsqueeze(0);
  // Of LibTorch's fused kernels only flash attention supports GQA, and it supports neither fp32 nor a mask.
  constexpr std::int64_t kMaxFlashHeadDim = 256;
  const bool needs_repeats = mask || backend.compute_dtype == at::kFloat || qkv.queries.size(3) > kMaxFlashHeadDim;
  const std::int64_t repeat_count = needs_repeats ? qkv.queries.size(2) / qkv.keys.size(2) : 1;
  const auto to_head_major = [](const at::Tensor& tensor, std::int64_t repeats) {
    return (repeats > 1 ? tensor.repeat_interleave(repeats, 2) : tensor).transpose(1, 2);
  };
  return at::scaled_dot_product_attention(to_head_major(qkv.queries, 1), to_head_major(qkv.keys, repeat_count),
                                          to_head_major(qkv.values, repeat_count), mask, 0, /*is_causal=*/!mask,
                                          attention.spec.scale, /*enable_gqa=*/true)
      .transpose(1, 2);
}

at::Tensor compute_cached_attention(const Attention& attention, QkvTensors qkv, std::int64_t sliding_window) {
  qkv.keys = qkv.keys.slice(1, -sliding_window);
  qkv.values = qkv.values.slice(1, -sliding_window);
  // The query heads of one key-value head form the token dimension, so that the cache is read once.
  const std::array<std::int64_t, 2> head_shape{qkv.keys.size(2), -1};
  std::optional<at::Tensor> mask;
  if (has_head_biases(attention))
    mask = make_attention_bias(attention, sliding_window, qkv).transpose(0, 1).unflatten(1, head_shape);
  return at::scaled_dot_product_attention(qkv.queries.squeeze(1).unflatten(1, head_shape), qkv.keys.transpose(1, 2),
                                          qkv.values.transpose(1, 2), mask, 0, /*is_causal=*/false,
                                          attention.spec.scale)
      .reshape(qkv.queries.sizes());
}

}  // namespace

RopeTables make_rope_tables(const RopeSpec& rope, std::int64_t sequence_length, at::Device device) {
  if (rope.frequencies.empty()) return {};
  const bool exceeds_original_length = static_cast<double>(sequence_length) > rope.original_context_length;
  const std::vector<float>& frequencies =
      exceeds_original_length && !rope.long_frequencies.empty() ? rope.long_frequencies : rope.frequencies;
  const at::Tensor positions = at::arange(sequence_length, at::kFloat);
  const at::Tensor angles = at::outer(positions, at::tensor(frequencies, at::kFloat));
  RopeTables tables{copy_to_device(angles.cos().mul_(rope.scale), device),
                    copy_to_device(angles.sin().mul_(rope.scale), device)};
  if (exceeds_original_length && rope.query_scale_beta != 0) {
    const at::Tensor scales = (positions / rope.original_context_length).floor_().log1p_() * rope.query_scale_beta + 1;
    tables.query_scales = copy_to_device(scales.view({-1, 1, 1}), device);
  }
  return tables;
}

at::Tensor apply_rope(const at::Tensor& input, const at::Tensor& cosines, const at::Tensor& sines,
                      at::ScalarType dtype) {
  const std::int64_t pair_count = cosines.size(1);
  const std::int64_t head_dim = input.size(3);
  if (can_fuse(input, pair_count, dtype) && input.scalar_type() == dtype && head_dim == 2 * pair_count &&
      input.stride(2) == head_dim) {
    const at::Tensor rows = input.view({-1, input.size(2) * head_dim});
    return launch_fused_kernel(kernels::cuda::RopeArgs{.input = rows.const_data_ptr(),
                                                       .input_stride = rows.stride(0),
                                                       .cosines = cosines.const_data_ptr<float>(),
                                                       .sines = sines.const_data_ptr<float>(),
                                                       .position_count = static_cast<int>(input.size(1)),
                                                       .num_heads = static_cast<int>(input.size(2)),
                                                       .head_dim = static_cast<int>(head_dim)},
                               at::empty(input.sizes(), input.options()), rows.size(1));
  }
  const std::vector<at::Tensor> parts = input.split_with_sizes({pair_count, pair_count, head_dim - 2 * pair_count}, 3);
  const at::Tensor cos = cosines.unsqueeze(1).to(input.scalar_type());
  const at::Tensor sin = sines.unsqueeze(1).to(input.scalar_type());
  return at::cat({at::addcmul(parts[0] * cos, parts[1], sin, -1), at::addcmul(parts[1] * cos, parts[0], sin), parts[2]},
                 3)
      .to(dtype);
}

at::Tensor compute_alibi_slopes(std::int64_t num_heads) {
  // The exponents divide 8 evenly. Heads beyond a power of two take the midpoints.
  const auto base_count = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(num_heads)));
  const at::Tensor steps = at::arange(1, base_count + 1, at::kFloat);
  return (at::cat({steps, steps - 0.5}).slice(0, 0, num_heads) * -8 / base_count).exp2_();
}

at::Tensor Attention::operator()(BlockState& state) const {
  const at::ScalarType dtype = backend.compute_dtype;
  QkvTensors qkv = split_heads(spec, state[BlockState::kActivations]);
  const std::int64_t first_position = decode_state != nullptr ? decode_state->position : 0;
  const std::int64_t end_position = first_position + qkv.queries.size(1);
  const auto slice_positions = [&](const at::Tensor& table) { return table.slice(0, first_position, end_position); };
  const auto apply_norm_and_rope = [&](const at::Tensor& input, const std::optional<Norm>& norm) {
    const at::Tensor normed = norm ? (*norm)(input, input.scalar_type()) : input;
    if (!rope_tables.cosines.defined()) return normed.to(dtype);
    return apply_rope(normed, slice_positions(rope_tables.cosines), slice_positions(rope_tables.sines), dtype);
  };
  qkv.queries = apply_norm_and_rope(qkv.queries, query_norm);
  if (rope_tables.query_scales.defined())
    qkv.queries = (qkv.queries * slice_positions(rope_tables.query_scales)).to(dtype);

  at::Tensor& shared_keys = state[spec.sliding_window ? BlockState::kSlidingKeys : BlockState::kGlobalKeys];
  at::Tensor& shared_values = state[spec.sliding_window ? BlockState::kSlidingValues : BlockState::kGlobalValues];
  if (qkv.keys.defined()) {
    qkv.keys = apply_norm_and_rope(qkv.keys, key_norm);
    qkv.values = value_norm ? (*value_norm)(qkv.values, dtype) : qkv.values.to(dtype);
    if (decode_state != nullptr) extend_cache(*cache, *decode_state, qkv);
    if (spec.shares_keys) std::tie(shared_keys, shared_values) = std::tie(qkv.keys, qkv.values);
  } else {
    std::tie(qkv.keys, qkv.values) = std::tie(shared_keys, shared_values);
  }

  const std::int64_t sliding_window = spec.sliding_window.value_or(end_position);
  at::Tensor output =
      (decode_state != nullptr ? compute_cached_attention : compute_full_attention)(*this, qkv, sliding_window);
  if (qkv.output_gates.defined()) output = output * qkv.output_gates.sigmoid();
  return output.to(dtype).flatten(2).contiguous();
}

}  // namespace espalier
