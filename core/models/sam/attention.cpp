#include "core/models/sam/attention.h"

#include <ATen/ATen.h>

#include <numbers>

#include "core/backend/cpu_attention.h"
#include "core/backend/cpu_threads.h"
#include "core/models/sam/quantized_modules.h"

namespace espalier::sam {
namespace {

using panels::MatrixView;

/// A tile of logits fits in the L2 cache, and a task has enough rows to amortize packing its keys and values.
constexpr std::int64_t kTileRows = 32;
constexpr std::int64_t kTaskRows = 1024;
static_assert(kTileRows <= cpu::TiledAttention::kMaxTileRows);

struct AttentionTask {
  MatrixView queries;
  MatrixView keys;
  MatrixView values;
  const float* key_bias;
  std::int64_t window_size;
  std::int64_t first_query;
  float* output;  ///< Points to the output of the head's first query.
  std::int64_t output_stride;
};

void run_task(const AttentionTask& task, const SoftmaxQuantParams& quant_params) {
  const kernels::CpuKernels& loops = get_cpu_kernels();
  const cpu::TiledAttention attention({task.keys, task.values}, kTileRows);
  const std::int64_t key_count = task.values.row_count;
  const std::int64_t padded_key_count = ceil_div(key_count, kernels::kMaxLanes) * kernels::kMaxLanes;
  const float scale = 1 / std::sqrt(static_cast<float>(task.queries.column_count));

  const std::int64_t end = std::min(task.queries.row_count, task.first_query + kTaskRows);
  for (std::int64_t start = task.first_query; start < end; start += kTileRows) {
    const auto softmax_row = [&](std::int64_t row, float* logits) {
      if (task.key_bias != nullptr) loops.add_values(logits, task.key_bias, task.keys.row_count);
      if (const std::int64_t window_size = task.window_size; window_size > 0) {
        const float* zero_offset_bias = logits + key_count + window_size - 1;
        loops.add_outer_sum(logits, window_size, zero_offset_bias - (start + row) / window_size,
                            zero_offset_bias + 2 * window_size - 1 - (start + row) % window_size);
      }
      return loops.compute_quantized_softmax(logits, key_count, padded_key_count, scale, quant_params);
    };
    attention.compute_tile(task.queries.slice(start, kTileRows, 0, task.queries.column_count),
                           {task.keys.row_count, key_count, padded_key_count}, task.output + start * task.output_stride,
                           task.output_stride, softmax_row);
  }
}

}  // namespace

at::Tensor compute_relative_bias_indices(const at::Tensor& query_indices, std::int64_t window_size) {
  const at::Tensor offsets = at::arange(window_size - 1, 2 * window_size - 1, query_indices.options());
  const at::Tensor query_index = query_indices.unsqueeze(1);
  return at::cat({offsets - at::floor_divide(query_index, window_size),
                  offsets - query_index.remainder(window_size) + (2 * window_size - 1)},
                 1);
}

at::Tensor compute_logits(const AttentionInputs& inputs) {
  const double scale = 1 / std::sqrt(inputs.queries.size(3));
  at::Tensor scores = at::matmul(inputs.queries.transpose(1, 2) * scale, inputs.keys.permute({0, 2, 3, 1}));
  if (inputs.key_bias.defined()) scores.add_(inputs.key_bias.unsqueeze(2), scale);
  if (inputs.window_size == 0) return scores;

  const std::int64_t window_size = inputs.window_size;
  const at::Tensor query_indices = inputs.query_indices.defined()
                                       ? inputs.query_indices
                                       : at::arange(window_size * window_size, scores.options().dtype(at::kLong));
  const at::Tensor columns =
      compute_relative_bias_indices(query_indices, window_size).expand({scores.size(0), scores.size(1), -1, -1});
  const at::Tensor relative_bias = scores.slice(3, window_size * window_size).gather(3, columns);
  const at::Tensor grid_scores = scores.slice(3, 0, window_size * window_size).unflatten(3, {window_size, window_size});
  return (grid_scores + relative_bias.slice(3, 0, window_size).unsqueeze(4))
      .add_(relative_bias.slice(3, window_size).unsqueeze(3))
      .flatten(3);
}

at::Tensor compute_softmax(const at::Tensor& logits, const SoftmaxQuantParams& quant_params,
                           const at::Tensor& learned_scale) {
  if (quant_params.bits == SoftmaxQuantParams::kUnquantizedBits) return logits.softmax(3);
  const at::Tensor scale = learned_scale.defined() ? learned_scale : at::scalar_tensor(quant_params.scale, at::kFloat);
  const double last_code = (1 << quant_params.bits) - 1;
  const at::Tensor log_probabilities =
      quant_params.is_relative ? logits - logits.amax(3, /*keepdim=*/true) : logits.log_softmax(3);
  at::Tensor weights;
  if (quant_params.tau == 0) {
    weights = round_ste(log_probabilities.exp() / scale).clamp_max(last_code) * scale;
  } else {
    const at::Tensor codes =
        round_ste((scale.log() - log_probabilities).mul_(quant_params.tau * std::numbers::log2e)).clamp(0, last_code);
    weights = ((codes / -quant_params.tau).exp2_() * scale).masked_fill_(codes == last_code, 0);
  }
  return quant_params.is_relative ? weights / weights.sum(3, /*keepdim=*/true) : weights;
}

at::Tensor compute_context(const at::Tensor& weights, const AttentionInputs& inputs) {
  return at::matmul(weights, inputs.values.transpose(1, 2)).transpose(1, 2);
}

at::Tensor compute_attention(const Backend& backend, const AttentionInputs& inputs,
                             const SoftmaxQuantParams& quant_params) {
  if (!backend.is_gpu()) return compute_attention_on_cpu(backend, inputs, quant_params);
  constexpr std::int64_t kQueriesPerChunk = 1024;
  const at::Tensor query_indices = at::arange(inputs.queries.size(1), backend.get_float_options().dtype(at::kLong));
  std::vector<at::Tensor> outputs;
  for (std::int64_t start = 0; start < query_indices.size(0); start += kQueriesPerChunk) {
    AttentionInputs chunk = inputs;
    chunk.queries = inputs.queries.slice(1, start, start + kQueriesPerChunk);
    chunk.query_indices = query_indices.slice(0, start, start + kQueriesPerChunk);
    outputs.push_back(compute_context(compute_softmax(compute_logits(chunk), quant_params), chunk));
  }
  return at::cat(outputs, 1);
}

at::Tensor compute_attention_on_cpu(const Backend& backend, const AttentionInputs& inputs,
                                    const SoftmaxQuantParams& quant_params) {
  // The CPU's bfloat16 dot products operate on pairs, so an odd head_dim uses fp32.
  const at::ScalarType dtype = inputs.queries.size(3) % 2 == 0 ? backend.compute_dtype : at::kFloat;
  const at::Tensor queries = inputs.queries.to(dtype).contiguous();
  const at::Tensor keys = inputs.keys.to(dtype).contiguous();
  const at::Tensor values = inputs.values.to(dtype).contiguous();
  const at::Tensor bias = inputs.key_bias.defined() ? inputs.key_bias.contiguous() : at::Tensor();
  at::Tensor output = at::empty(queries.sizes(), at::kFloat);

  const std::int64_t num_heads = queries.size(2);
  const std::int64_t tasks_per_head = ceil_div(queries.size(1), kTaskRows);
  parallel_for_each(queries.size(0) * num_heads * tasks_per_head, [&](std::int64_t index) {
    if (backend.stop_token.stop_requested()) return;
    const std::int64_t window = index / tasks_per_head / num_heads;
    const std::int64_t head = index / tasks_per_head % num_heads;
    run_task(
        {.queries = cpu::get_head_view(queries, window, head),
         .keys = cpu::get_head_view(keys, window, head),
         .values = cpu::get_head_view(values, window, head),
         .key_bias = bias.defined() ? bias.const_data_ptr<float>() + index / tasks_per_head * bias.size(2) : nullptr,
         .window_size = inputs.window_size,
         .first_query = index % tasks_per_head * kTaskRows,
         .output = output.data_ptr<float>() + window * output.stride(0) + head * output.stride(2),
         .output_stride = num_heads * output.size(3)},
        quant_params);
  });
  backend.throw_if_stopped();
  return output;
}

}  // namespace espalier::sam
