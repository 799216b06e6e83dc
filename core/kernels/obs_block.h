#pragma once

#include <cstdint>

#include "core/kernels/level_fitting.h"

namespace espalier::kernels {

/// The number of columns that are updated together in registers.
constexpr int kObsTileWidth = 8;

/// One column block of the OBS update. Matrices are stored transposed, [column_count, row_count], so that adjacent
/// lanes hold adjacent rows, which are independent.
struct ObsBlock {
  std::int64_t row_count;
  int column_count;

  float* weights;    ///< In: with all earlier blocks' errors applied. Out: the new values.
  float* keep_mask;  ///< 1 or 0. N:M pruning clears further elements.
  float* errors;     ///< Out: (w - q) / U_jj.

  const float* inverse_factor;  ///< This block of U, row-major, with kObsTileWidth readable floats after each row.
  int inverse_factor_stride;

  int pruned_count;  ///< N of N:M.
  int group_size;    ///< M of N:M, which divides `column_count`, or 0 if the mask is fixed.

  float* codes;                       ///< Out. Null when not quantizing; the members below are then unused.
  const float* scales;                ///< [groups, rows]
  const float* zero_points;           ///< [groups, rows]
  const std::int64_t* group_indices;  ///< [column_count]: the quantization group of each column.
  float max_code;
  int dropped_mantissa_bits;  ///< The fp32 mantissa bits that the model dtype does not have.

  /// If set, `codes` receives elements of `levels`, `zero_points` holds offsets, and `max_code` is unused.
  bool has_levels;
  LevelSet levels;
};

}  // namespace espalier::kernels
