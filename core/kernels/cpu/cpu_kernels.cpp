// Compiled once for each instruction set. It must use no inline function with external linkage, such as those of the
// standard library: the linker could select a copy with instructions that the processor does not support.
#include "core/kernels/cpu/cpu_kernels.h"

#include <immintrin.h>

#include "core/kernels/obs_kernel.h"
#include "core/kernels/selection_kernels.h"

namespace espalier::kernels {

constexpr int kLaneCount = ESPALIER_LANES;
using FloatVector = float __attribute__((vector_size(kLaneCount * sizeof(float))));
using WordVector = Word __attribute__((vector_size(kLaneCount * sizeof(Word))));

template <>
struct LaneBits<FloatVector> {
  using Type = WordVector;
};

namespace {

void obs_update_rows(const ObsBlock& block, std::int64_t row, std::int64_t end_row, float* scratch) {
  for (; row + kLaneCount <= end_row; row += kLaneCount)
    obs_update_lane<FloatVector>(block, row, {scratch, kLaneCount});
  for (; row < end_row; ++row) obs_update_lane<float>(block, row, {scratch, 1});
}

void search_scales(const ScaleSearch& search, std::int64_t group, std::int64_t row, std::int64_t end_row) {
  for (; row + kLaneCount <= end_row; row += kLaneCount) search_scale_lane<FloatVector>(search, group, row);
  for (; row < end_row; ++row) search_scale_lane<float>(search, group, row);
}

void project_values(const SoftProjection& arguments, std::int64_t index, std::int64_t end) {
  // A copy, which the stores cannot alias.
  const SoftProjection projection = arguments;
  for (; index + kLaneCount <= end; index += kLaneCount) project_lane<FloatVector>(projection, index);
  for (; index < end; ++index) project_lane<float>(projection, index);
}

void prune_nm_groups(const NmSelection& selection, std::int64_t first, std::int64_t end) {
  if (selection.group_size == 4) {
    for (std::int64_t index = first; index < end; ++index) prune_nm_group<4>(selection, index);
  } else {
    for (std::int64_t index = first; index < end; ++index) prune_nm_group<kDynamicSize>(selection, index);
  }
}

void compute_sort_keys(const UnstructuredSelection& selection, std::int64_t row, std::uint32_t* __restrict keys) {
  for (std::int64_t i = 0; i < selection.column_count; ++i) keys[i] = compute_sort_key(selection, row, i);
}

void prune_keys_below(const std::uint32_t* keys, std::int64_t count, std::uint32_t threshold, float* keep_mask) {
  for (std::int64_t i = 0; i < count; ++i) keep_mask[i] = keys[i] < threshold ? 0.F : keep_mask[i];
}

void transpose_4x4(const Word* source, std::int64_t source_stride, Word* destination, std::int64_t destination_stride) {
  __m128 row_vectors[4];
  for (int i = 0; i < 4; ++i) row_vectors[i] = _mm_loadu_ps(reinterpret_cast<const float*>(source + i * source_stride));
  _MM_TRANSPOSE4_PS(row_vectors[0], row_vectors[1], row_vectors[2], row_vectors[3]);
  for (int i = 0; i < 4; ++i)
    _mm_storeu_ps(reinterpret_cast<float*>(destination + i * destination_stride), row_vectors[i]);
}

void transpose_words(const Word* source, std::int64_t source_stride, std::int64_t row_count, std::int64_t column_count,
                     Word* destination, std::int64_t destination_stride) {
  // A tile of this many rows writes whole cache lines of the result.
  constexpr std::int64_t kTileRows = 16;
  const std::int64_t aligned_row_count = row_count / 4 * 4;
  const std::int64_t aligned_column_count = column_count / 4 * 4;
  for (std::int64_t tile_start = 0; tile_start < aligned_row_count; tile_start += kTileRows) {
    for (std::int64_t column = 0; column < aligned_column_count; column += 4) {
      for (std::int64_t row = tile_start; row < lane_min(tile_start + kTileRows, aligned_row_count); row += 4) {
        transpose_4x4(source + row * source_stride + column, source_stride,
                      destination + column * destination_stride + row, destination_stride);
      }
    }
  }
  for (std::int64_t row = 0; row < row_count; ++row) {
    for (std::int64_t column = row < aligned_row_count ? aligned_column_count : 0; column < column_count; ++column) {
      destination[column * destination_stride + row] = source[row * source_stride + column];
    }
  }
}

void interleave_16bit(const std::uint16_t* low, const std::uint16_t* high, std::int64_t count, Word* destination) {
  for (std::int64_t i = 0; i < count; ++i) destination[i] = low[i] | static_cast<Word>(high[i]) << 16;
}

void to_bfloat16(const float* source, std::int64_t count, std::uint16_t* destination) {
  for (std::int64_t i = 0; i < count; ++i) destination[i] = bitwise_cast<Word>(round_mantissa(source[i], 16)) >> 16;
}

void scale_values(float* values, std::int64_t count, float factor) {
  for (std::int64_t i = 0; i < count; ++i) values[i] *= factor;
}

/// 2^x for x <= 0, with a relative error of about 1e-6. Returns zero for x < kMinExponent.
FloatVector approximate_exp2(FloatVector x) {
  constexpr float kMinExponent = -64;
  const FloatVector shifted = lane_max(x, broadcast_lane<FloatVector>(kMinExponent)) + kRoundingBias;
  const FloatVector y = (x - (shifted - kRoundingBias)) * 0.69314718F;
  const FloatVector polynomial =
      1.F + y * (1.F + y * (1 / 2.F + y * (1 / 6.F + y * (1 / 24.F + y * (1 / 120.F + y * (1 / 720.F))))));
  const auto result =
      bitwise_cast<FloatVector>(bitwise_cast<WordVector>(polynomial) + (bitwise_cast<WordVector>(shifted) << 23));
  return x < kMinExponent ? FloatVector{} : result;
}

/// Masks the scores outside [first, end) and returns the maximum of the rest.
float mask_and_find_max(float* scores, std::int64_t first, std::int64_t end, std::int64_t width) {
  constexpr float kMasked = -1e30F;
  for (std::int64_t i = 0; i < first; ++i) scores[i] = kMasked;
  for (std::int64_t i = end; i < width; ++i) scores[i] = kMasked;

  auto lane_maxima = broadcast_lane<FloatVector>(kMasked);
  for (std::int64_t i = 0; i < width; i += kLaneCount)
    lane_maxima = lane_max(lane_maxima, load_lane<FloatVector>(scores + i));
  float max_score = kMasked;
  for (int lane = 0; lane < kLaneCount; ++lane) max_score = lane_max(max_score, lane_maxima[lane]);
  return max_score;
}

/// Returns the sum of transform(score) over scores[0, width). If `kInPlace`, also stores the transformed scores.
template <bool kInPlace = true>
float transform_and_sum(float* scores, std::int64_t width, const auto& transform) {
  FloatVector sums{};
  for (std::int64_t i = 0; i < width; i += kLaneCount) {
    const FloatVector weights = transform(load_lane<FloatVector>(scores + i));
    if (kInPlace) store_lane(scores + i, weights);
    sums += weights;
  }
  float sum = 0;
  for (int lane = 0; lane < kLaneCount; ++lane) sum += sums[lane];
  return sum;
}

constexpr float kLog2E = 1.44269504F;

float compute_softmax_numerators(float* scores, std::int64_t first, std::int64_t end, std::int64_t width,
                                 float factor) {
  const float max_score = mask_and_find_max(scores, first, end, width);
  const float log2_scale = factor * kLog2E;
  return transform_and_sum(scores, width,
                           [=](FloatVector score) { return approximate_exp2((score - max_score) * log2_scale); });
}

float compute_quantized_softmax(float* scores, std::int64_t end, std::int64_t width, float factor,
                                const SoftmaxQuantParams& quant_params) {
  if (quant_params.bits == SoftmaxQuantParams::kUnquantizedBits)
    return 1 / compute_softmax_numerators(scores, 0, end, width, factor);
  const float max_score = mask_and_find_max(scores, 0, end, width);
  const float log2_scale = factor * kLog2E;
  const auto compute_numerator = [=](FloatVector score) { return approximate_exp2((score - max_score) * log2_scale); };
  const float effective_scale =
      quant_params.scale * (quant_params.is_relative ? 1 : transform_and_sum<false>(scores, width, compute_numerator));
  const auto max_code = broadcast_lane<FloatVector>(static_cast<float>((1 << quant_params.bits) - 1));

  float sum = 0;
  if (quant_params.tau == 0) {
    const float inverse_scale = 1 / effective_scale;
    sum = transform_and_sum(scores, width, [=](FloatVector score) {
      return round_to_integer(lane_min(compute_numerator(score) * inverse_scale, max_code));
    });
  } else {
    const auto tau = static_cast<float>(quant_params.tau);
    const float max_score_code = tau * __builtin_log2f(effective_scale);
    const float log2_step = -1 / tau;
    sum = transform_and_sum(scores, width, [=](FloatVector score) {
      const FloatVector code =
          round_to_integer(lane_max((max_score - score) * (log2_scale * tau) + max_score_code, FloatVector{}));
      return code < max_code ? approximate_exp2(code * log2_step) : FloatVector{};
    });
  }
  return quant_params.is_relative ? 1 / sum : quant_params.scale;
}

void add_values(float* __restrict sums, const float* terms, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

void add_outer_sum(float* __restrict matrix, std::int64_t matrix_size, const float* row_terms,
                   const float* column_terms) {
  for (std::int64_t i = 0; i < matrix_size; ++i) {
    for (std::int64_t j = 0; j < matrix_size; ++j) matrix[i * matrix_size + j] += row_terms[i] + column_terms[j];
  }
}

}  // namespace

CpuKernels ESPALIER_KERNELS_GETTER() {
  return {obs_update_rows,
          search_scales,
          project_values,
          prune_nm_groups,
          compute_sort_keys,
          prune_keys_below,
          transpose_words,
          interleave_16bit,
          to_bfloat16,
          scale_values,
          compute_softmax_numerators,
          compute_quantized_softmax,
          add_values,
          add_outer_sum};
}

}  // namespace espalier::kernels
