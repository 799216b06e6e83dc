#pragma once

#include <cstdint>

#include "core/kernels/obs_block.h"
#include "core/kernels/selection.h"
#include "core/kernels/softmax_quant_params.h"

namespace espalier::kernels {

/// The element of a packed matrix: one float, or two bfloat16 values that are adjacent in the inner dimension.
using Word = std::uint32_t;

/// The widest SIMD vector, in floats.
constexpr int kMaxLanes = 16;

/// The single-threaded CPU kernels, compiled once for each instruction set.
struct CpuKernels {
  /// `scratch` holds kMaxLanes x block.column_count floats.
  void (*obs_update_rows)(const ObsBlock& block, std::int64_t first_row, std::int64_t end_row, float* scratch);
  void (*search_scales)(const ScaleSearch& search, std::int64_t group, std::int64_t first_row, std::int64_t end_row);
  void (*project_values)(const SoftProjection& projection, std::int64_t first, std::int64_t end);
  void (*prune_nm_groups)(const NmSelection& selection, std::int64_t first, std::int64_t end);
  void (*compute_sort_keys)(const UnstructuredSelection& selection, std::int64_t row, std::uint32_t* keys);
  void (*prune_keys_below)(const std::uint32_t* keys, std::int64_t count, std::uint32_t threshold, float* keep);

  void (*transpose_words)(const Word* source, std::int64_t source_stride, std::int64_t row_count,
                          std::int64_t column_count, Word* destination, std::int64_t destination_stride);
  void (*interleave_16bit)(const std::uint16_t* low, const std::uint16_t* high, std::int64_t count, Word* destination);
  void (*to_bfloat16)(const float* source, std::int64_t count, std::uint16_t* destination);
  void (*scale_values)(float* values, std::int64_t count, float factor);

  /// Replaces scores[first, end) by exp(scale x (score - max score)), and the rest of scores[0, width) by zero.
  /// Returns their sum. `width` is a multiple of kMaxLanes.
  float (*compute_softmax_numerators)(float* scores, std::int64_t first, std::int64_t end, std::int64_t width,
                                      float scale);
  /// Replaces scores[0, end) by their unnormalized softmax, quantized with `quant_params`, and scores[end, width) by
  /// zero. Returns the factor by which the caller must multiply the weighted sum of values.
  float (*compute_quantized_softmax)(float* scores, std::int64_t end, std::int64_t width, float scale,
                                     const SoftmaxQuantParams& quant_params);
  void (*add_values)(float* sums, const float* terms, std::int64_t count);
  /// matrix[i][j] += row_terms[i] + column_terms[j].
  void (*add_outer_sum)(float* matrix, std::int64_t matrix_size, const float* row_terms, const float* column_terms);
};

CpuKernels get_baseline_kernels();
CpuKernels get_avx2_kernels();
CpuKernels get_avx512_kernels();

}  // namespace espalier::kernels
