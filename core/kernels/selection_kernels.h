#pragma once

#include "core/kernels/lanes.h"
#include "core/kernels/selection.h"

namespace espalier::kernels {

/// A 31-bit key with the ordering of the element's score: non-negative floats are ordered like their bit patterns.
ESPALIER_KERNEL std::uint32_t compute_sort_key(const UnstructuredSelection& selection, std::int64_t row,
                                               std::int64_t column) {
  const std::int64_t element_index = row * selection.row_stride + column;
  const auto magnitude =
      bitwise_cast<std::uint32_t>(selection.values[element_index] * selection.row_weights[row]) & 0x7FFFFFFFU;
  // NaN is clamped to infinity, because the bit pattern of a GPU's NaN plus 1 overflows 31 bits.
  constexpr std::uint32_t kInfinityBits = 0x7F800000U;
  return selection.keep_mask[element_index] > 0.F ? (magnitude < kInfinityBits ? magnitude : kInfinityBits) + 1 : 0;
}

/// Clears `keep_mask` for the `pruned_count` least salient of `group_size` elements. Elements that are already pruned
/// rank lowest, and ties prune the lower index.
template <typename Lane>
ESPALIER_KERNEL void prune_least_salient(Lane* saliency, Lane* keep_mask, int pruned_count, int group_size) {
  const Lane one = broadcast_lane<Lane>(1);
  ESPALIER_UNROLL
  for (int i = 0; i < group_size; ++i) saliency[i] = keep_mask[i] > 0.F ? lane_max(saliency[i], -saliency[i]) : -one;
  ESPALIER_UNROLL
  for (int i = 0; i < group_size; ++i) {
    Lane rank{};
    for (int k = 0; k < i; ++k) rank += saliency[k] <= saliency[i] ? one : Lane{};
    for (int k = i + 1; k < group_size; ++k) rank += saliency[k] < saliency[i] ? one : Lane{};
    keep_mask[i] = rank < static_cast<float>(pruned_count) ? Lane{} : keep_mask[i];
  }
}

/// `kGroupSize` is `selection.group_size`, or kDynamicSize.
template <int kGroupSize>
ESPALIER_KERNEL void prune_nm_group(const NmSelection& selection, std::int64_t group_index) {
  constexpr int kCapacity = kGroupSize == kDynamicSize ? kMaxGroupSize : kGroupSize;
  const int group_size = kGroupSize == kDynamicSize ? selection.group_size : kGroupSize;
  float saliency[kCapacity];
  float keep_mask[kCapacity];
  for (int i = 0; i < group_size; ++i) {
    saliency[i] = selection.values[group_index * group_size + i];
    keep_mask[i] = selection.keep_mask[group_index * group_size + i];
  }
  prune_least_salient(saliency, keep_mask, selection.pruned_count, group_size);
  for (int i = 0; i < group_size; ++i) selection.keep_mask[group_index * group_size + i] = keep_mask[i];
}

}  // namespace espalier::kernels
