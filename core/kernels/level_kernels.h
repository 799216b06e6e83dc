#pragma once

#include "core/kernels/lanes.h"
#include "core/kernels/level_fitting.h"

namespace espalier::kernels {

template <typename Lane>
struct NearestLevel {
  Lane clamped_value;
  Lane level;
  Lane gap;  ///< Between the two levels that enclose the value.
};

template <LevelType kType, typename Lane>
ESPALIER_KERNEL NearestLevel<Lane> find_nearest_level(const LevelSet& levels, Lane unclamped) {
  const Lane value =
      lane_min(lane_max(unclamped, broadcast_lane<Lane>(levels.min_level)), broadcast_lane<Lane>(levels.max_level));
  if constexpr (kType == LevelType::uniform) {
    return {value, round_to_integer(value), broadcast_lane<Lane>(1)};
  } else if constexpr (kType == LevelType::minifloat) {
    constexpr std::uint32_t kExponentMask = 0x7F800000;
    const Lane binade = bitwise_cast<Lane>(bitwise_cast<typename LaneBits<Lane>::Type>(value) & kExponentMask);
    const Lane gap = lane_max(binade, broadcast_lane<Lane>(levels.min_normal)) * levels.epsilon;
    const Lane bias = gap * kRoundingBias;
    return {value, (value + bias) - bias, gap};
  } else {
    // A binary search, in which each comparison selects half of the remaining levels.
    constexpr int kHalfSize = kLevelTableSize / 2;
    Lane bounds[kHalfSize + 1];
    ESPALIER_UNROLL
    for (int i = 0; i <= kHalfSize; ++i) {
      bounds[i] = value > levels.table[kHalfSize - 1] ? broadcast_lane<Lane>(levels.table[kHalfSize - 1 + i])
                                                      : broadcast_lane<Lane>(levels.table[i]);
    }
    ESPALIER_UNROLL
    for (int width = kHalfSize / 2; width > 0; width /= 2) {
      const Lane pivot = bounds[width];
      ESPALIER_UNROLL
      for (int i = 0; i <= width; ++i) bounds[i] = value > pivot ? bounds[width + i] : bounds[i];
    }
    return {value, value + value > bounds[0] + bounds[1] ? bounds[1] : bounds[0], bounds[1] - bounds[0]};
  }
}

template <typename Lane>
ESPALIER_KERNEL NearestLevel<Lane> find_nearest_level(const LevelSet& levels, Lane value) {
  if (levels.type == LevelType::uniform) return find_nearest_level<LevelType::uniform>(levels, value);
  if (levels.type == LevelType::table) return find_nearest_level<LevelType::table>(levels, value);
  return find_nearest_level<LevelType::minifloat>(levels, value);
}

template <typename Lane>
ESPALIER_KERNEL void project_lane(const SoftProjection& projection, std::int64_t index) {
  const Lane scale = load_lane<Lane>(projection.scales + index);
  const Lane offset = load_lane<Lane>(projection.offsets + index);
  const Lane divisor = scale == 0.F ? broadcast_lane<Lane>(1) : scale;
  const NearestLevel<Lane> nearest =
      find_nearest_level(projection.levels, (load_lane<Lane>(projection.values + index) - offset) / divisor);
  Lane level = nearest.level;
  if (projection.fraction < 1) {
    const Lane residual = nearest.clamped_value - nearest.level;
    const Lane threshold = nearest.gap * (projection.fraction / 2);
    level += (residual - lane_min(lane_max(residual, -threshold), threshold)) * (1 / (1 - projection.fraction));
  }
  store_lane(projection.results + index, level * scale + offset);
}

template <typename Lane>
struct GroupFit {
  Lane scale;
  Lane offset;
  Lane error;
};

template <LevelType kType, typename Lane>
ESPALIER_KERNEL GroupFit<Lane> fit_candidate(const ScaleSearch& search, std::int64_t group, std::int64_t row,
                                             Lane scale, Lane offset) {
  const float* weights = search.weights + group * search.group_size * search.row_count + row;
  const float* column_weights = search.column_weights + group * search.group_size;
  const Lane inverse_scale = 1.F / scale;
  // Weighted sums. The residuals are in units of the scale.
  float weight_sum = 0;
  Lane level_sum{};
  Lane level_square_sum{};
  Lane residual_sum{};
  Lane residual_square_sum{};
  Lane product_sum{};
  for (int column = 0; column < search.group_size; ++column, weights += search.row_count) {
    const Lane value = (load_lane<Lane>(weights) - offset) * inverse_scale;
    const Lane level = find_nearest_level<kType>(search.levels, value).level;
    const Lane weighted_level = level * column_weights[column];
    const Lane weighted_residual = (value - level) * column_weights[column];
    weight_sum += column_weights[column];
    level_sum += weighted_level;
    level_square_sum += weighted_level * level;
    residual_sum += weighted_residual;
    residual_square_sum += weighted_residual * (value - level);
    product_sum += weighted_residual * level;
  }

  Lane slope{};
  Lane intercept{};
  if (search.refit != ScaleRefit::none) {
    // The ridge term keeps the scale of a group whose levels are all equal.
    constexpr float kRidge = 1e-3F;
    const float centering = search.refit == ScaleRefit::scale_and_offset ? 1 / weight_sum : 0;
    const Lane covariance = product_sum - level_sum * residual_sum * centering;
    slope = covariance / (level_square_sum * (1 + kRidge) - level_sum * level_sum * centering + kRidge * weight_sum);
    intercept = (residual_sum - slope * level_sum) * centering;
    residual_square_sum -= slope * covariance + residual_sum * residual_sum * centering;
  }
  return {scale + scale * slope, offset + scale * intercept, residual_square_sum * scale * scale};
}

template <LevelType kType, typename Lane>
ESPALIER_KERNEL void search_candidates(const ScaleSearch& search, std::int64_t group, std::int64_t row) {
  const std::int64_t index = group * search.row_count + row;
  GroupFit<Lane> best{};
  for (int candidate = 0; candidate < search.candidate_count; ++candidate) {
    const std::int64_t source = candidate * search.group_count * search.row_count + index;
    const GroupFit<Lane> fit =
        fit_candidate<kType>(search, group, row, load_lane<Lane>(search.candidate_scales + source),
                             load_lane<Lane>(search.candidate_offsets + source));
    if (candidate == 0) best = fit;
    best.scale = fit.error < best.error ? fit.scale : best.scale;
    best.offset = fit.error < best.error ? fit.offset : best.offset;
    best.error = lane_min(fit.error, best.error);
  }
  store_lane(search.scales + index, best.scale);
  store_lane(search.offsets + index, best.offset);
}

template <typename Lane>
ESPALIER_KERNEL void search_scale_lane(const ScaleSearch& search, std::int64_t group, std::int64_t row) {
  if (search.levels.type == LevelType::uniform) return search_candidates<LevelType::uniform, Lane>(search, group, row);
  if (search.levels.type == LevelType::table) return search_candidates<LevelType::table, Lane>(search, group, row);
  search_candidates<LevelType::minifloat, Lane>(search, group, row);
}

}  // namespace espalier::kernels
