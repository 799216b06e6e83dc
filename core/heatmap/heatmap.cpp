#include "core/heatmap/heatmap.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

namespace espalier::heatmaps {
namespace {

constexpr std::int64_t kWeightsBetweenReleases = std::int64_t{8} << 20;

// A level of 2 x 2 cells would need more memory than the layer's stored tensors.
constexpr std::array<std::int64_t, 3> kPyramidSteps{4, 16, 64};
constexpr double kLowQuantile = 0.05;
constexpr std::int64_t kQuantileSampleSize = 8192;
constexpr std::size_t kCellsBetweenReleases = 64;

std::int64_t ceil_power_of_two(std::int64_t count) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(count)));
}

double compute_low_quantile(std::span<const float> values) {
  // An odd stride avoids aliasing with an N:M pattern.
  const std::size_t stride = values.size() / kQuantileSampleSize | 1;
  std::vector<float> sample;
  for (std::size_t index = 0; index < values.size(); index += stride) {
    if (values[index] != 0) sample.push_back(std::abs(values[index]));
  }
  if (sample.empty()) return 0;
  const auto quantile = sample.begin() + static_cast<std::ptrdiff_t>(kLowQuantile * static_cast<double>(sample.size()));
  std::ranges::nth_element(sample, quantile);
  return *quantile;
}

/// Builds a tile from rows of `step` x `step` cells. It reduces vertically first, and then pairwise along the row, so
/// that every inner loop is contiguous and vectorizes.
class TileBuilder {
 public:
  TileBuilder(Tile& tile, Pooling pooling, std::int64_t step)
      : tile_(tile),
        pooling_(pooling),
        step_(step),
        accumulator_(tile.get_width() * tile.column_step / step),
        scratch_(accumulator_) {
    tile.values.reserve(tile.get_height() * tile.get_width());
  }

  void add_row(std::int64_t row, std::span<const float> values) {
    if (tile_.get_cell_size() == 1) {
      tile_.values.append_range(values);
    } else if (pooling_ == Pooling::max) {
      add_row(row, values, [](float lhs, float rhs) { return std::max(lhs, rhs); });
    } else {
      add_row(row, values, std::plus{});
    }
  }

 private:
  template <typename Combine>
  void add_row(std::int64_t row, std::span<const float> values, Combine combine) {
    for (std::size_t x = 0; x < values.size(); ++x) accumulator_[x] = combine(accumulator_[x], std::abs(values[x]));
    const std::int64_t bottom = (row + 1) * step_;
    if (bottom % tile_.row_step != 0 && bottom < tile_.region.bottom) return;

    const std::int64_t cell_count = tile_.get_width();
    for (std::int64_t width = std::ssize(accumulator_) / 2; width >= cell_count; width /= 2) {
      for (std::int64_t x = 0; x < width; ++x) scratch_[x] = combine(accumulator_[2 * x], accumulator_[2 * x + 1]);
      std::swap(accumulator_, scratch_);
    }
    tile_.values.insert(tile_.values.end(), accumulator_.begin(), accumulator_.begin() + cell_count);
    std::ranges::fill(accumulator_, 0.0F);
  }

  Tile& tile_;
  Pooling pooling_;
  std::int64_t step_;
  std::vector<float> accumulator_;
  std::vector<float> scratch_;
};

constexpr std::size_t kTopInputCount = 4;
constexpr std::size_t kTopOutputCount = 2;

std::vector<std::int64_t> find_top_indices(const std::vector<double>& sums, std::size_t count) {
  std::vector<std::int64_t> indices(sums.size());
  std::ranges::iota(indices, 0);
  std::vector<std::int64_t> top_indices(std::min(count, sums.size()));
  const auto get_sum = [&](std::int64_t index) { return sums[index]; };
  std::ranges::partial_sort_copy(indices, top_indices, std::greater{}, get_sum, get_sum);
  return top_indices;
}

}  // namespace

float HeatmapSource::get_value(const Position& position) const {
  float value = 0;
  read_row(position.row, position.column, {&value, 1});
  return value;
}

void HeatmapSource::scan_rows(const Region& region, const RowVisitor& visit, std::int64_t row_stride) const {
  std::vector<float> values(region.get_column_count());
  std::int64_t last_release_row = region.top;
  for (std::int64_t row = region.top; row < region.bottom; row += row_stride) {
    read_row(row, region.left, values);
    visit(row, values);
    // The kernel maps ranges of adjacent pages, so even a narrow region makes whole rows resident.
    if ((row - last_release_row) * bounds.right >= kWeightsBetweenReleases) {
      release_pages();
      last_release_row = row;
    }
  }
  release_pages();
}

Heatmap::Heatmap(SharedSource source)
    : source_(std::move(source)), axis_sums_{.columns = std::vector(get_bounds().right, 0.0)} {
  Tile finest_level{get_bounds(), kPyramidSteps.front(), kPyramidSteps.front()};
  TileBuilder builder(finest_level, source_->pooling, 1);
  std::vector<float> sample;
  const std::int64_t sample_stride = ceil_div(get_bounds().size(), 16 * kQuantileSampleSize);
  source_->scan_rows(get_bounds(), [&](std::int64_t row, std::span<const float> values) {
    builder.add_row(row, values);
    for (std::size_t x = 0; x < values.size(); ++x) axis_sums_.columns[x] += std::abs(values[x]);
    axis_sums_.rows.push_back(std::transform_reduce(values.begin(), values.end(), 0.0, std::plus{},
                                                    [](float value) { return double{std::abs(value)}; }));
    if (row % sample_stride == 0) sample.append_range(values);
  });

  pyramid_.push_back(std::move(finest_level));
  for (const std::int64_t step : std::span(kPyramidSteps).subspan(1))
    pyramid_.push_back(pool_region(get_bounds(), step, step));
  max_ = std::ranges::max(pyramid_.back().values);
  low_quantiles_[1] = compute_low_quantile(sample);
  for (const Tile& level : pyramid_) low_quantiles_[level.get_cell_size()] = compute_low_quantile(level.values);
}

double Heatmap::get_total() const {
  return std::reduce(axis_sums_.rows.begin(), axis_sums_.rows.end());
}

double Heatmap::get_low_quantile(std::int64_t cell_size) const {
  return std::prev(low_quantiles_.upper_bound(cell_size))->second;
}

Tile Heatmap::make_tile(const Region& region, int pixel_height, int pixel_width) const {
  const Region clipped = region.intersect(get_bounds());
  if (clipped.is_empty() || pixel_height <= 0 || pixel_width <= 0) return {};
  Tile tile = pool_region(clipped, ceil_power_of_two(ceil_div(clipped.get_row_count(), pixel_height)),
                          ceil_power_of_two(ceil_div(clipped.get_column_count(), pixel_width)));
  if (source_->pooling == Pooling::mean && tile.get_cell_size() > 1) {
    const std::int64_t width = tile.get_width();
    for (std::int64_t y = 0; y < tile.get_height(); ++y) {
      const auto cell_area = static_cast<float>(tile.get_cell_region(y, 0).size());
      float* sums = &tile.values[y * width];
      for (std::int64_t x = 0; x + 1 < width; ++x) sums[x] /= cell_area;
      sums[width - 1] /= static_cast<float>(tile.get_cell_region(y, width - 1).size());
    }
  }
  return tile;
}

const Tile* Heatmap::find_pyramid_level(std::int64_t step) const {
  const auto next_level = std::ranges::upper_bound(pyramid_, step, {}, &Tile::row_step);
  return next_level == pyramid_.begin() ? nullptr : &*std::prev(next_level);
}

Tile Heatmap::pool_region(const Region& region, std::int64_t row_step, std::int64_t column_step) const {
  // Cell boundaries are aligned to the layer's origin, so that pooled values are stable during panning.
  const Region aligned{region.top / row_step * row_step, region.left / column_step * column_step,
                       ceil_div(region.bottom, row_step) * row_step, ceil_div(region.right, column_step) * column_step};
  Tile tile{aligned.intersect(get_bounds()), row_step, column_step};
  const Tile* level = find_pyramid_level(std::min(row_step, column_step));
  const std::int64_t step = level ? level->row_step : 1;
  TileBuilder builder(tile, source_->pooling, step);
  if (!level) {
    source_->scan_rows(tile.region,
                       [&](std::int64_t row, std::span<const float> values) { builder.add_row(row, values); });
    return tile;
  }
  for (std::int64_t y = tile.region.top / step; y < ceil_div(tile.region.bottom, step); ++y) {
    builder.add_row(y, std::span(level->values)
                           .subspan(y * level->get_width() + tile.region.left / step,
                                    ceil_div(tile.region.get_column_count(), step)));
  }
  return tile;
}

Position Heatmap::find_argmax(const Region& region) const {
  // Branch and bound: a cell's value is an upper bound of its magnitudes, so most cells are never read.
  const Tile& level =
      *find_pyramid_level(std::max(std::min(region.get_row_count(), region.get_column_count()), kPyramidSteps.front()));
  const std::int64_t width = level.get_width();
  std::vector<std::pair<float, std::int64_t>> cells;
  for (std::int64_t y = region.top / level.row_step; y * level.row_step < region.bottom; ++y) {
    for (std::int64_t x = region.left / level.column_step; x * level.column_step < region.right; ++x) {
      cells.emplace_back(level.values[y * width + x], y * width + x);
    }
  }
  std::ranges::make_heap(cells);

  Position argmax{region.top, region.left};
  float max_magnitude = 0;
  std::vector<float> values;
  for (; !cells.empty() && cells.front().first > max_magnitude; cells.pop_back()) {
    std::ranges::pop_heap(cells);
    const Region cell =
        level.get_cell_region(cells.back().second / width, cells.back().second % width).intersect(region);
    values.resize(cell.get_column_count());
    for (std::int64_t row = cell.top; row < cell.bottom; ++row) {
      source_->read_row(row, cell.left, values);
      const auto found = std::ranges::max_element(values, {}, [](float value) { return std::abs(value); });
      if (std::abs(*found) <= max_magnitude) continue;
      max_magnitude = std::abs(*found);
      argmax = {row, cell.left + (found - values.begin())};
    }
    if (cells.size() % kCellsBetweenReleases == 0) source_->release_pages();
  }
  source_->release_pages();
  return argmax;
}

MaskDifference compare_masks(const SharedSource& a, const SharedSource& b, const Region& bounds) {
  const auto keep_all = [](std::int64_t, std::int64_t, std::span<float> values) { std::ranges::fill(values, 1.0F); };
  const auto all_kept = std::make_shared<const HeatmapSource>(HeatmapSource{bounds, Pooling::mean, keep_all, [] {}});
  const SharedSource source =
      combine_sources(a ? a : all_kept, b ? b : all_kept, Pooling::mean,
                      [](float in_a, float in_b) { return std::copysign(in_a - in_b, in_a - 0.5F); });

  std::int64_t in_a = 0;
  std::int64_t only_in_a = 0;
  std::int64_t only_in_b = 0;
  source->scan_rows(bounds, [&](std::int64_t, std::span<const float> values) {
    in_a += std::ranges::count_if(values, [](float value) { return !std::signbit(value); });
    only_in_a += std::ranges::count(values, MaskDifference::kOnlyInA);
    only_in_b += std::ranges::count(values, MaskDifference::kOnlyInB);
  });
  const auto to_fraction = [&](std::int64_t count) {
    return static_cast<double>(count) / static_cast<double>(bounds.size());
  };
  return {source, to_fraction(in_a - only_in_a), to_fraction(bounds.size() - in_a - only_in_b), to_fraction(only_in_a),
          to_fraction(only_in_b)};
}

std::vector<Channel> find_top_error_channels(const Heatmap& errors) {
  const double total = errors.get_total();
  if (total <= 0) return {};
  const auto& [rows, columns] = errors.get_axis_sums();
  std::vector<Channel> channels;
  for (const std::int64_t column : find_top_indices(columns, kTopInputCount)) {
    channels.push_back({true, column, {0, column, std::ssize(rows), column + 1}, columns[column] / total});
  }
  for (const std::int64_t row : find_top_indices(rows, kTopOutputCount)) {
    channels.push_back({false, row, {row, 0, row + 1, std::ssize(columns)}, rows[row] / total});
  }
  return channels;
}

}  // namespace espalier::heatmaps
