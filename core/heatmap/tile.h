#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/common/numbers.h"

namespace espalier::heatmaps {

struct Position {
  std::int64_t row = 0;
  std::int64_t column = 0;

  bool operator==(const Position&) const = default;
};

/// Rows [top, bottom) and columns [left, right) of a layer.
struct Region {
  std::int64_t top = 0;
  std::int64_t left = 0;
  std::int64_t bottom = 0;
  std::int64_t right = 0;

  static Region from_position(const Position& position) {
    return {position.row, position.column, position.row + 1, position.column + 1};
  }

  std::int64_t get_row_count() const { return bottom - top; }
  std::int64_t get_column_count() const { return right - left; }
  std::int64_t size() const { return get_row_count() * get_column_count(); }
  bool is_empty() const { return get_row_count() <= 0 || get_column_count() <= 0; }
  Region intersect(const Region& other) const {
    return {std::max(top, other.top), std::max(left, other.left), std::min(bottom, other.bottom),
            std::min(right, other.right)};
  }
  bool operator==(const Region&) const = default;
};

/// A region pooled into cells of `row_step` x `column_step` weights. Cells at the layer's edge may be smaller.
struct Tile {
  Region region;
  std::int64_t row_step = 1;
  std::int64_t column_step = 1;
  std::vector<float> values;  ///< [height, width]. Signed for 1 x 1 cells, and magnitudes otherwise.

  std::int64_t get_height() const { return ceil_div(region.get_row_count(), row_step); }
  std::int64_t get_width() const { return ceil_div(region.get_column_count(), column_step); }
  std::int64_t get_cell_size() const { return row_step * column_step; }

  Region get_cell_region(std::int64_t y, std::int64_t x) const {
    const std::int64_t top = region.top + y * row_step;
    const std::int64_t left = region.left + x * column_step;
    return {top, left, std::min(top + row_step, region.bottom), std::min(left + column_step, region.right)};
  }
};

}  // namespace espalier::heatmaps
