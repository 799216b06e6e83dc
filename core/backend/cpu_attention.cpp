#include "core/backend/cpu_attention.h"

#include <ATen/ATen.h>

#include <optional>
#include <vector>

#include "core/backend/cpu_threads.h"

namespace espalier::cpu {
namespace {

using panels::kPanelWidth;
using panels::MatrixView;

constexpr std::int64_t kTasksPerThread = 16;

/// Every `count`th query tile of a head, from `index`. Later tiles attend to more keys, so interleaving balances load.
struct QueryPartition {
  std::int64_t index;
  std::int64_t count;
};

/// One head's `HeadBiases`, divided by the scale of the logits.
struct LogitBiases {
  std::optional<float> alibi_slope;
  std::optional<float> sink;
};

/// Skips the key tiles that the causal mask excludes.
void compute_head_attention(const MatrixView& queries, QueryPartition partition, const PackedHead& head, float scale,
                            std::int64_t sliding_window, LogitBiases biases, float* output,
                            std::int64_t output_stride) {
  const kernels::CpuKernels& kernel_table = get_cpu_kernels();
  const TiledAttention attention(head, kPanelWidth);
  for (std::int64_t first_row = partition.index * kPanelWidth; first_row < queries.row_count;
       first_row += partition.count * kPanelWidth) {
    const MatrixView query_tile = queries.slice(first_row, kPanelWidth, 0, queries.column_count);
    const std::int64_t key_count = first_row + query_tile.row_count;
    const auto apply_softmax = [&](std::int64_t row, float* row_logits) {
      const std::int64_t end = first_row + row + 1;
      const std::int64_t first = std::max<std::int64_t>(0, end - sliding_window);
      if (const auto slope = biases.alibi_slope) {
        for (std::int64_t key = first; key < end; ++key) row_logits[key] -= *slope * static_cast<float>(end - 1 - key);
      }
      const std::int64_t width = first_row + kPanelWidth;
      if (!biases.sink) return 1 / kernel_table.compute_softmax_numerators(row_logits, first, end, width, scale);
      // The sink takes the position of the first masked key, for which each row has padding.
      row_logits[end] = *biases.sink;
      const float sum =
          kernel_table.compute_softmax_numerators(row_logits, first, end + 1, width + kernels::kMaxLanes, scale);
      row_logits[end] = 0;
      return 1 / sum;
    };
    attention.compute_tile(query_tile, {key_count, key_count, first_row + kPanelWidth},
                           output + first_row * output_stride, output_stride, apply_softmax);
  }
}

}  // namespace

at::Tensor compute_causal_attention(const Backend& backend, const at::Tensor& queries, const at::Tensor& keys,
                                    const at::Tensor& values, double scale, std::int64_t sliding_window,
                                    const HeadBiases& biases) {
  const std::int64_t num_heads = queries.size(2);
  const std::int64_t num_key_value_heads = keys.size(2);
  std::vector<std::optional<PackedHead>> packed_heads(keys.size(0) * num_key_value_heads);
  parallel_for_each(std::ssize(packed_heads), [&](std::int64_t index) {
    packed_heads[index].emplace(get_head_view(keys, index / num_key_value_heads, index % num_key_value_heads),
                                get_head_view(values, index / num_key_value_heads, index % num_key_value_heads));
  });

  const std::int64_t total_head_count = queries.size(0) * num_heads;
  const std::int64_t partition_count = std::min(ceil_div(kTasksPerThread * at::get_num_threads(), total_head_count),
                                                ceil_div(queries.size(1), kPanelWidth));
  at::Tensor output = at::empty(queries.sizes(), at::kFloat);
  parallel_for_each(total_head_count * partition_count, [&](std::int64_t task) {
    if (backend.stop_token.stop_requested()) return;
    const std::int64_t sequence_index = task / partition_count / num_heads;
    const std::int64_t head = task / partition_count % num_heads;
    const auto get_bias = [&](const at::Tensor& values_by_head) -> std::optional<float> {
      if (!values_by_head.defined()) return std::nullopt;
      return values_by_head.const_data_ptr<float>()[head] / static_cast<float>(scale);
    };
    compute_head_attention(
        get_head_view(queries, sequence_index, head), {task % partition_count, partition_count},
        *packed_heads[task / partition_count / (num_heads / num_key_value_heads)], static_cast<float>(scale),
        sliding_window, {get_bias(biases.alibi_slopes), get_bias(biases.sinks)},
        output.data_ptr<float>() + sequence_index * output.stride(0) + head * output.stride(2), output.stride(1));
  });
  backend.throw_if_stopped();
  return output;
}

}  // namespace espalier::cpu
