#pragma once

#include <cstdint>

namespace espalier::kernels {

/// Prunes exactly `pruned_count` elements of a strided matrix: those with the lowest |value| x row weight. Elements
/// that are already pruned rank lowest, and ties prune the lower index.
struct UnstructuredSelection {
  const float* values;
  const float* row_weights;
  float* keep_mask;  ///< 1 or 0, laid out like `values`.
  std::int64_t row_count;
  std::int64_t column_count;
  std::int64_t row_stride;
  std::int64_t pruned_count;  ///< At least 1.
};

/// The largest M of N:M.
constexpr int kMaxGroupSize = 256;

/// N:M pruning: the `pruned_count` smallest of every `group_size` consecutive elements, with the same tie-breaking.
struct NmSelection {
  const float* values;
  float* keep_mask;
  std::int64_t group_count;
  int pruned_count;
  int group_size;
};

}  // namespace espalier::kernels
