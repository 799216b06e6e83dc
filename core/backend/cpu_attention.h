#pragma once

#include <ATen/ATen.h>
#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

#include "core/backend/backend.h"
#include "core/backend/cpu_matmul.h"
#include "core/backend/cpu_threads.h"
#include "core/common/numbers.h"

/// Building blocks of the CPU attention implementations.
namespace espalier::cpu {

/// One [tokens, head_dim] matrix of `tensor`, which is [sequences, tokens, heads, head_dim].
inline panels::MatrixView get_head_view(const at::Tensor& tensor, std::int64_t sequence_index, std::int64_t head) {
  const std::int64_t offset = sequence_index * tensor.stride(0) + head * tensor.stride(2);
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr()) + offset * tensor.element_size();
  return {tensor.scalar_type(), data, tensor.size(1), tensor.size(3), tensor.stride(1), 1};
}

/// The packed right operand of single-threaded matmuls. Copies share the storage.
class PackedPanels {
 public:
  explicit PackedPanels(const panels::MatrixView& right)
      : panel_words_(ceil_div(right.row_count, panels::get_elements_per_word(right.dtype)) * panels::kPanelWidth),
        words_(at::empty({ceil_div(right.column_count, panels::kPanelWidth), panel_words_}, at::kInt)) {
    for (std::int64_t index = 0; index < words_.size(0); ++index) panels::pack_panel(right, index, get_panel(index));
  }

  /// Writes the first `column_count` columns of `left` x this. If `left` has k columns, only the first k rows are used.
  void matmul(const panels::MatrixView& left, std::int64_t column_count, float* output,
              std::int64_t output_stride) const {
    for (std::int64_t first_column = 0; first_column < column_count; first_column += panels::kPanelWidth) {
      panels::matmul_panel(left, get_panel(first_column / panels::kPanelWidth),
                           std::min(panels::kPanelWidth, column_count - first_column), output + first_column,
                           output_stride, false);
    }
  }

 private:
  panels::Word* get_panel(std::int64_t index) const {
    return static_cast<panels::Word*>(words_.data_ptr()) + index * panel_words_;
  }

  std::int64_t panel_words_;
  at::Tensor words_;
};

/// The packed K^T and V of one key-value head, which several query heads may share.
struct PackedHead {
  PackedHead(const panels::MatrixView& key_rows, const panels::MatrixView& value_rows)
      : keys(key_rows.transpose()),
        values(value_rows),
        key_count(key_rows.row_count),
        value_dim(value_rows.column_count),
        is_bfloat16(value_rows.dtype == at::kBFloat16) {}

  PackedPanels keys;
  PackedPanels values;
  std::int64_t key_count;
  std::int64_t value_dim;
  bool is_bfloat16;
};

/// The attention of one head, computed per tile of queries so that the logits stay in cache.
class TiledAttention {
 public:
  static constexpr std::int64_t kMaxTileRows = panels::kPanelWidth;

  TiledAttention(PackedHead head, std::int64_t tile_rows)
      : head_(std::move(head)),
        stride_(ceil_div(head_.key_count, panels::kPanelWidth) * panels::kPanelWidth + kernels::kMaxLanes),
        logits_(at::empty({tile_rows, stride_}, at::kFloat)),
        weights_(head_.is_bfloat16 ? at::empty_like(logits_, at::kBFloat16) : logits_) {}

  /// Per tile: the keys in Q K^T, the values in P V, and the initialized weights in a row of P, including zero padding.
  struct Extents {
    std::int64_t key_count;
    std::int64_t value_count;
    std::int64_t weight_count;
  };

  /// `apply_softmax(row, logits)` converts a row of logits to weights in place and returns the scale of its output row.
  void compute_tile(const panels::MatrixView& query_tile, Extents extents, float* output, std::int64_t output_stride,
                    auto apply_softmax) const {
    const kernels::CpuKernels& kernel_table = get_cpu_kernels();
    auto* logits = logits_.data_ptr<float>();
    auto* bfloat16_weights = static_cast<std::uint16_t*>(weights_.data_ptr());
    head_.keys.matmul(query_tile, extents.key_count, logits, stride_);

    std::array<float, kMaxTileRows> row_scales{};
    for (std::int64_t row = 0; row < query_tile.row_count; ++row) {
      row_scales[row] = apply_softmax(row, logits + row * stride_);
      if (head_.is_bfloat16)
        kernel_table.to_bfloat16(logits + row * stride_, extents.weight_count, bfloat16_weights + row * stride_);
    }
    const std::int64_t inner_dim = head_.is_bfloat16 ? ceil_div(extents.value_count, 2) * 2 : extents.value_count;
    head_.values.matmul({query_tile.dtype, weights_.const_data_ptr(), query_tile.row_count, inner_dim, stride_, 1},
                        head_.value_dim, output, output_stride);
    for (std::int64_t row = 0; row < query_tile.row_count; ++row)
      kernel_table.scale_values(output + row * output_stride, head_.value_dim, row_scales[row]);
  }

 private:
  PackedHead head_;
  std::int64_t stride_;
  at::Tensor logits_;
  at::Tensor weights_;
};

/// Each is fp32 [heads], or undefined.
struct HeadBiases {
  at::Tensor alibi_slopes;  ///< Subtracted from a logit for each position between its query and key.
  at::Tensor sinks;         ///< One more logit in the softmax, which has no value.
};

/// Causal attention in which a token attends to at most `sliding_window` tokens, itself included. All inputs are fp32
/// or bfloat16 [sequences, tokens, heads, head_dim]; `keys` and `values` may have fewer heads (GQA). Returns fp32.
at::Tensor compute_causal_attention(const Backend& backend, const at::Tensor& queries, const at::Tensor& keys,
                                    const at::Tensor& values, double scale, std::int64_t sliding_window,
                                    const HeadBiases& biases = {});

}  // namespace espalier::cpu
