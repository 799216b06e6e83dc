#pragma once

#include "core/kernels/level_kernels.h"
#include "core/kernels/obs_block.h"
#include "core/kernels/selection_kernels.h"

namespace espalier::kernels {

/// The buffer from which a lane rereads its errors: faster memory than ObsBlock::errors, where available.
struct ErrorCache {
  float* data;
  std::int64_t stride;
};

template <typename Lane>
ESPALIER_KERNEL void load_tile(const ObsBlock& block, const float* matrix, std::int64_t row, int first_column,
                               Lane* tile) {
  ESPALIER_UNROLL
  for (int k = 0; k < kObsTileWidth; ++k) {
    tile[k] = first_column + k < block.column_count
                  ? load_lane<Lane>(matrix + (first_column + k) * block.row_count + row)
                  : Lane{};
  }
}

/// Loads the weight tile at `first_column` and applies the error updates of the first `processed_count` columns.
template <typename Lane>
ESPALIER_KERNEL void load_updated_tile(const ObsBlock& block, std::int64_t row, ErrorCache error_cache,
                                       int processed_count, int first_column, Lane* tile) {
  Lane values[kObsTileWidth];
  load_tile(block, block.weights, row, first_column, values);
  const float* factor = block.inverse_factor + first_column;
  ESPALIER_UNROLL
  for (int j = 0; j < processed_count; ++j, factor += block.inverse_factor_stride) {
    const Lane error = load_lane<Lane>(error_cache.data + j * error_cache.stride);
    ESPALIER_UNROLL
    for (int k = 0; k < kObsTileWidth; ++k) values[k] -= error * factor[k];
  }
  ESPALIER_UNROLL
  for (int k = 0; k < kObsTileWidth; ++k) tile[k] = values[k];
}

ESPALIER_KERNEL const float* get_diagonal_pointer(const ObsBlock& block, int column) {
  return block.inverse_factor + static_cast<std::int64_t>(column) * (block.inverse_factor_stride + 1);
}

template <typename Lane, int kCapacity>
ESPALIER_KERNEL void prune_group(const ObsBlock& block, std::int64_t row, int first_column, int group_size,
                                 const Lane* values, Lane* keep_mask) {
  Lane saliency[kCapacity];
  ESPALIER_UNROLL
  for (int i = 0; i < group_size; ++i) saliency[i] = values[i] * (1 / *get_diagonal_pointer(block, first_column + i));
  prune_least_salient(saliency, keep_mask, block.pruned_count, group_size);
  ESPALIER_UNROLL
  for (int i = 0; i < group_size; ++i)
    store_lane(block.keep_mask + (first_column + i) * block.row_count + row, keep_mask[i]);
}

template <typename Lane>
ESPALIER_KERNEL Lane quantize_lane(const ObsBlock& block, std::int64_t row, int column, Lane value) {
  const std::int64_t param_index = block.group_indices[column] * block.row_count + row;
  const Lane scale = load_lane<Lane>(block.scales + param_index);
  const Lane zero_point = load_lane<Lane>(block.zero_points + param_index);
  if (block.has_levels) {
    const Lane level = find_nearest_level(block.levels, (value - zero_point) / scale).level;
    store_lane(block.codes + column * block.row_count + row, level);
    return round_mantissa(level * scale + zero_point, block.dropped_mantissa_bits);
  }
  const Lane centered_code =
      round_to_integer(lane_min(lane_max(value / scale, -zero_point), block.max_code - zero_point));
  store_lane(block.codes + column * block.row_count + row, centered_code + zero_point);
  return round_mantissa(centered_code * scale, block.dropped_mantissa_bits);
}

/// Errors propagate eagerly only within a panel of a few columns, which holds whole N:M groups. Later panels apply them
/// lazily when they are loaded. `kGroupSize` is `block.group_size`, or kDynamicSize.
template <typename Lane, int kGroupSize>
ESPALIER_KERNEL void obs_update_panels(const ObsBlock& block, std::int64_t row, ErrorCache error_cache) {
  constexpr int kCapacity = kGroupSize == kDynamicSize ? kMaxGroupSize : kObsTileWidth;
  const int group_size = kGroupSize == kDynamicSize ? block.group_size : kGroupSize;
  const int period = group_size > 0 ? group_size : kObsTileWidth;
  const int panel_width = (kObsTileWidth + period - 1) / period * period;
  Lane panel[kCapacity];
  Lane keep_mask[kCapacity];

  for (int first_column = 0; first_column < block.column_count; first_column += panel_width) {
    const int column_count =
        kGroupSize == kDynamicSize ? lane_min(panel_width, block.column_count - first_column) : kObsTileWidth;
    for (int j = 0; j < column_count; j += kObsTileWidth) {
      load_tile(block, block.keep_mask, row, first_column + j, keep_mask + j);
      load_updated_tile(block, row, error_cache, first_column, first_column + j, panel + j);
    }

    ESPALIER_UNROLL
    for (int j = 0; j < column_count; ++j) {
      const int column = first_column + j;
      if (group_size > 0 && j % period == 0)
        prune_group<Lane, kCapacity>(block, row, column, group_size, panel + j, keep_mask + j);

      Lane value = keep_mask[j] > 0.F ? panel[j] : Lane{};
      if (block.codes != nullptr) value = quantize_lane(block, row, column, value);

      const float* factor = get_diagonal_pointer(block, column);
      const Lane error = (panel[j] - value) * (1 / factor[0]);
      ESPALIER_UNROLL
      for (int k = j + 1; k < column_count; ++k) panel[k] -= error * factor[k - j];

      store_lane(error_cache.data + column * error_cache.stride, error);
      store_lane(block.errors + column * block.row_count + row, error);
      store_lane(block.weights + column * block.row_count + row, value);
    }
  }
}

/// Runs the OBS update of `block` for the rows of one lane.
template <typename Lane>
ESPALIER_KERNEL void obs_update_lane(const ObsBlock& block, std::int64_t row, ErrorCache error_cache) {
  switch (block.column_count % kObsTileWidth == 0 ? block.group_size : kDynamicSize) {
    case 0:
      return obs_update_panels<Lane, 0>(block, row, error_cache);
    case 4:
      return obs_update_panels<Lane, 4>(block, row, error_cache);
    default:
      return obs_update_panels<Lane, kDynamicSize>(block, row, error_cache);
  }
}

}  // namespace espalier::kernels
