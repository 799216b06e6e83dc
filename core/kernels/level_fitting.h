#pragma once

#include <cstdint>

/// The arguments of the kernels that round to a weight format's levels. A weight is level x scale + offset.
namespace espalier::kernels {

enum class LevelType : int { uniform, table, minifloat };

constexpr int kLevelTableSize = 16;

struct LevelSet {
  LevelType type;
  float min_level;
  float max_level;
  float min_normal;              ///< For a minifloat: the smallest normal value.
  float epsilon;                 ///< For a minifloat: the gap between 1 and the next level.
  float table[kLevelTableSize];  ///< For a table: in ascending order.
};

/// What a `ScaleSearch` refits by least squares, once it has rounded a group with a candidate.
enum class ScaleRefit : int { none, scale, scale_and_offset };

/// Selects each group's candidate with the lowest weighted squared error. Adjacent lanes hold adjacent rows.
struct ScaleSearch {
  LevelSet levels;
  ScaleRefit refit;
  std::int64_t row_count;
  std::int64_t group_count;
  int group_size;
  int candidate_count;
  const float* weights;            ///< [columns, rows]
  const float* column_weights;     ///< [columns], positive.
  const float* candidate_scales;   ///< [candidates, groups, rows], nonzero.
  const float* candidate_offsets;  ///< The same shape.
  float* scales;                   ///< Out, [groups, rows].
  float* offsets;                  ///< Out, [groups, rows].
};

/// Rounds each value that is within `fraction` of the half-gap around its level, and stretches the rest of the gap to
/// keep the mapping continuous. All arrays have `count` elements.
struct SoftProjection {
  LevelSet levels;
  float fraction;
  std::int64_t count;
  const float* values;
  const float* scales;  ///< An element whose scale is 0 becomes its offset.
  const float* offsets;
  float* results;
};

}  // namespace espalier::kernels
