#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "core/heatmap/tile.h"

namespace espalier::heatmaps {

/// The reduction of a cell's magnitudes. No weight is skipped, so `max` preserves single outliers and `mean` does not
/// alias with an N:M pattern.
enum class Pooling { max, mean };

/// One value per weight of a layer, decoded on demand from memory-mapped tensors. Reading is thread-safe.
struct HeatmapSource {
  using RowVisitor = std::function<void(std::int64_t row, std::span<const float> values)>;

  Region bounds;
  Pooling pooling = Pooling::max;
  std::function<void(std::int64_t row, std::int64_t first_column, std::span<float> values)> read_row;
  /// Evicts the pages that `read_row` made resident.
  std::function<void()> release_pages;

  float get_value(const Position& position) const;
  /// Calls `visit` for every `row_stride`-th row of `region`, and calls `release_pages` periodically.
  void scan_rows(const Region& region, const RowVisitor& visit, std::int64_t row_stride = 1) const;
};

using SharedSource = std::shared_ptr<const HeatmapSource>;

/// Returns the element-wise `operation(lhs, rhs)` of two sources with equal bounds.
template <typename Operation>
SharedSource combine_sources(const SharedSource& lhs, const SharedSource& rhs, Pooling pooling, Operation operation) {
  const auto read = [=](std::int64_t row, std::int64_t first_column, std::span<float> values) {
    std::vector<float> rhs_values(values.size());
    lhs->read_row(row, first_column, values);
    rhs->read_row(row, first_column, rhs_values);
    std::ranges::transform(values, rhs_values, values.begin(), operation);
  };
  const auto release = [=] {
    lhs->release_pages();
    rhs->release_pages();
  };
  return std::make_shared<const HeatmapSource>(HeatmapSource{lhs->bounds, pooling, read, release});
}

/// One value for each row, and one for each column.
struct AxisProfiles {
  std::vector<double> rows;
  std::vector<double> columns;
};

/// A multi-resolution heatmap of a layer. Construction scans the source once. Immutable, and therefore thread-safe.
class Heatmap {
 public:
  explicit Heatmap(SharedSource source);

  const SharedSource& get_source() const { return source_; }
  const Region& get_bounds() const { return source_->bounds; }
  /// The row and column sums of magnitudes. `get_total` and `get_max` also use magnitudes.
  const AxisProfiles& get_axis_sums() const { return axis_sums_; }
  double get_total() const;
  /// The largest magnitude. Valid only with `Pooling::max`.
  double get_max() const { return max_; }
  /// The lower limit for a color scale: about the 5th percentile of the non-zero cells of `cell_size` weights.
  /// It increases with `cell_size`; otherwise max-pooled cells would saturate the scale.
  double get_low_quantile(std::int64_t cell_size) const;

  /// Returns `region` clipped to the layer, with cells of at least one pixel at `pixel_height` x `pixel_width`.
  Tile make_tile(const Region& region, int pixel_height, int pixel_width) const;
  /// Returns the position of the largest magnitude in `region`, which must be non-empty and inside the layer.
  Position find_argmax(const Region& region) const;

 private:
  /// `row_step` and `column_step` are powers of two. With `Pooling::mean`, the cells contain sums.
  Tile pool_region(const Region& region, std::int64_t row_step, std::int64_t column_step) const;
  /// Returns the coarsest level with cells of at most `step` x `step` weights, or null.
  const Tile* find_pyramid_level(std::int64_t step) const;

  SharedSource source_;
  std::vector<Tile> pyramid_;  ///< The whole layer in square cells, from fine to coarse.
  AxisProfiles axis_sums_;
  double max_ = 0;
  std::map<std::int64_t, double> low_quantiles_;  ///< Keyed by the number of weights per cell.
};

/// The element-wise comparison of two masks of one layer, A and B.
struct MaskDifference {
  // The magnitude is 1 where the masks differ, so a cell's mean is the differing fraction. The sign bit is set where A
  // prunes.
  static constexpr float kInBoth = 0.0F;
  static constexpr float kInNeither = -0.0F;
  static constexpr float kOnlyInA = 1.0F;
  static constexpr float kOnlyInB = -1.0F;

  SharedSource source;
  /// The fraction of the layer's weights that is kept in both masks, in neither, only in A and only in B.
  double in_both = 0;
  double in_neither = 0;
  double only_in_a = 0;
  double only_in_b = 0;
};

/// A null mask keeps every weight.
MaskDifference compare_masks(const SharedSource& a, const SharedSource& b, const Region& bounds);

/// An input channel is a column, and an output channel is a row.
struct Channel {
  bool is_input = true;
  std::int64_t index = 0;
  Region region;
  double error_fraction = 0;  ///< Relative to the layer's total error.
};

/// Returns the 4 input channels with the largest error, then the 2 such output channels, each in descending order.
std::vector<Channel> find_top_error_channels(const Heatmap& errors);

}  // namespace espalier::heatmaps
