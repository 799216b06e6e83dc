#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/heatmap/heatmap.h"
#include "core/heatmap/layer_data.h"
#include "core/heatmap/stored_sources.h"
#include "tests/support/fixtures.h"
#include "tests/support/synthetic_layer.h"

namespace espalier::heatmaps {
namespace {

using testing::Each;

/// Seeded uniform values in [-1, 1). Must outlive the sources returned by `make_source`.
struct RandomMatrix {
  RandomMatrix(std::int64_t rows, std::int64_t columns) : bounds{0, 0, rows, columns}, values(bounds.size()) {
    std::minstd_rand rng(1);
    for (float& value : values) value = std::uniform_real_distribution(-1.0F, 1.0F)(rng);
  }

  float& at(std::int64_t row, std::int64_t column) { return values[row * bounds.right + column]; }

  SharedSource make_source(Pooling pooling = Pooling::max) {
    const auto read_row = [this](std::int64_t row, std::int64_t first_column, std::span<float> out) {
      std::copy_n(&at(row, first_column), out.size(), out.begin());
    };
    return std::make_shared<const HeatmapSource>(HeatmapSource{bounds, pooling, read_row, [] {}});
  }

  std::vector<float> get_magnitudes(const Region& region) {
    std::vector<float> result;
    for (std::int64_t row = region.top; row < region.bottom; ++row) {
      for (std::int64_t column = region.left; column < region.right; ++column)
        result.push_back(std::abs(at(row, column)));
    }
    return result;
  }

  Region bounds;
  std::vector<float> values;
};

Region make_random_region(const Region& bounds, std::mt19937& rng) {
  const auto sample_integer = [&](std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution(low, high)(rng);
  };
  Region region{.top = sample_integer(0, bounds.bottom - 1), .left = sample_integer(0, bounds.right - 1)};
  region.bottom = sample_integer(region.top + 1, bounds.bottom);
  region.right = sample_integer(region.left + 1, bounds.right);
  return region;
}

void expect_pooled_cells_match(const Tile& tile, RandomMatrix& matrix, Pooling pooling) {
  ASSERT_EQ(std::ssize(tile.values), tile.get_height() * tile.get_width());
  for (std::int64_t index = 0; index < std::ssize(tile.values); ++index) {
    const Region cell = tile.get_cell_region(index / tile.get_width(), index % tile.get_width());
    const std::vector<float> weights = matrix.get_magnitudes(cell);
    if (tile.get_cell_size() == 1) {
      ASSERT_EQ(tile.values[index], matrix.at(cell.top, cell.left));
    } else if (pooling == Pooling::max) {
      ASSERT_EQ(tile.values[index], std::ranges::max(weights));
    } else {
      double sum = 0;
      for (const float weight : weights) sum += weight;
      ASSERT_NEAR(tile.values[index], sum / static_cast<double>(cell.size()), 1e-5);
    }
  }
}

TEST(Heatmap, TileCoversRegionAndMatchesWeights) {
  RandomMatrix matrix(333, 517);
  std::mt19937 rng(7);
  for (const Pooling pooling : {Pooling::max, Pooling::mean}) {
    const Heatmap heatmap(matrix.make_source(pooling));
    for (int iteration = 0; iteration < 200; ++iteration) {
      const Region region = make_random_region(matrix.bounds, rng);
      const int height = 1 << (rng() % 9);
      const int width = 1 << (rng() % 9);

      const Tile tile = heatmap.make_tile(region, height, width);
      ASSERT_EQ(tile.region.intersect(region), region);
      ASSERT_TRUE(tile.row_step * height >= region.get_row_count() &&
                  tile.column_step * width >= region.get_column_count());
      ASSERT_NO_FATAL_FAILURE(expect_pooled_cells_match(tile, matrix, pooling));
    }
  }
}

TEST(Heatmap, FindsMaxMagnitudeInRegion) {
  RandomMatrix matrix(333, 517);
  const Heatmap heatmap(matrix.make_source());
  std::mt19937 rng(8);
  for (int iteration = 0; iteration < 100; ++iteration) {
    Region region = make_random_region(matrix.bounds, rng);
    if (iteration % 4 == 0) region.right = region.left + 1;
    const Position largest = heatmap.find_argmax(region);
    ASSERT_FALSE(Region::from_position(largest).intersect(region).is_empty());
    ASSERT_EQ(std::abs(matrix.at(largest.row, largest.column)), std::ranges::max(matrix.get_magnitudes(region)));
  }
}

TEST(Heatmap, MaxPoolingPreservesOutlier) {
  RandomMatrix matrix(300, 700);
  matrix.at(299, 451) = -50;
  const Heatmap heatmap(matrix.make_source());
  for (const int pixels : {1, 7, 50, 400}) {
    EXPECT_EQ(std::ranges::count(heatmap.make_tile(heatmap.get_bounds(), pixels, pixels).values, 50), 1);
  }
  EXPECT_EQ(heatmap.get_max(), 50);
}

TEST(Heatmap, MeanPoolingOf2To4MaskIsUniform) {
  RandomMatrix mask(130, 520);
  for (std::size_t index = 0; index < mask.values.size(); ++index) mask.values[index] = index % 4 < 2 ? 1 : 0;
  const Heatmap heatmap(mask.make_source(Pooling::mean));
  for (const int pixels : {3, 37, 130, 259})
    EXPECT_THAT(heatmap.make_tile(heatmap.get_bounds(), pixels, pixels).values, Each(0.5));
}

TEST(Heatmap, ProfilesSumMagnitudes) {
  RandomMatrix matrix(21, 37);
  AxisProfiles sums{std::vector<double>(21), std::vector<double>(37)};
  for (int row = 0; row < 21; ++row) {
    for (int column = 0; column < 37; ++column) {
      sums.rows[row] += std::abs(matrix.at(row, column));
      sums.columns[column] += std::abs(matrix.at(row, column));
    }
  }
  const Heatmap heatmap(matrix.make_source());
  EXPECT_THAT(heatmap.get_axis_sums().rows, testing::Pointwise(testing::DoubleNear(1e-12), sums.rows));
  EXPECT_THAT(heatmap.get_axis_sums().columns, testing::Pointwise(testing::DoubleNear(1e-12), sums.columns));
}

TEST(Heatmap, LowQuantileIgnoresZerosAndOutliers) {
  RandomMatrix matrix(20, 20);
  std::ranges::fill(matrix.values, 0);
  std::fill_n(matrix.values.begin(), 100, 2);
  matrix.at(0, 0) = 1e-9F;
  EXPECT_EQ(Heatmap(matrix.make_source()).get_low_quantile(1), 2);
}

TEST(Heatmap, LowQuantileIncreasesWithCellSize) {
  RandomMatrix matrix(200, 200);
  const Heatmap heatmap(matrix.make_source());
  EXPECT_LT(heatmap.get_low_quantile(1), heatmap.get_low_quantile(16));
  EXPECT_LT(heatmap.get_low_quantile(16), heatmap.get_low_quantile(512));
}

TEST(Heatmap, ClipsRegionToBounds) {
  RandomMatrix matrix(9, 13);
  const Heatmap heatmap(matrix.make_source());
  EXPECT_EQ(heatmap.make_tile({-5, -5, 50, 50}, 100, 100).region, heatmap.get_bounds());
  EXPECT_TRUE(heatmap.make_tile({20, 20, 50, 50}, 100, 100).values.empty());
}

TEST(WorstChannels, RanksByErrorFraction) {
  RandomMatrix errors(10, 20);
  std::ranges::fill(errors.values, 0);
  errors.at(2, 7) = 5;
  errors.at(4, 11) = 2;
  errors.at(6, 11) = 1;
  const std::vector<Channel> channels = find_top_error_channels(Heatmap(errors.make_source()));
  ASSERT_EQ(channels.size(), 6);
  EXPECT_EQ(channels[0].region, (Region{0, 7, 10, 8}));
  EXPECT_EQ(channels[1].index, 11);
  EXPECT_EQ(channels[1].error_fraction, 3.0 / 8);
  EXPECT_EQ(channels[4].region, (Region{2, 0, 3, 20}));
  EXPECT_EQ(channels[5].error_fraction, 2.0 / 8);
}

TEST(MaskDifference, ClassifiesEntriesAndPoolsToDifferingFraction) {
  RandomMatrix a(1, 10);
  RandomMatrix b(1, 10);
  a.values = {1, 1, 1, 1, 0, 0, 0, 1, 1, 0};
  b.values = {1, 1, 1, 1, 0, 0, 0, 0, 0, 1};
  const MaskDifference difference = compare_masks(a.make_source(), b.make_source(), a.bounds);
  EXPECT_EQ(difference.in_both, 0.4);
  EXPECT_EQ(difference.in_neither, 0.3);
  EXPECT_EQ(difference.only_in_a, 0.2);
  EXPECT_EQ(difference.only_in_b, 0.1);
  EXPECT_FALSE(std::signbit(difference.source->get_value({0, 0})));
  EXPECT_TRUE(std::signbit(difference.source->get_value({0, 4})));
  EXPECT_EQ(difference.source->get_value({0, 7}), MaskDifference::kOnlyInA);
  EXPECT_EQ(difference.source->get_value({0, 9}), MaskDifference::kOnlyInB);
  EXPECT_FLOAT_EQ(Heatmap(difference.source).make_tile(a.bounds, 1, 1).values.at(0), 0.3F);

  EXPECT_EQ(compare_masks(nullptr, b.make_source(), a.bounds).only_in_a, 0.5);
}

using testing::HasSubstr;

float decode_bf16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

/// Rounds `value` to 8 significant bits, with ties to even.
float round_to_nearest_bf16(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 256) / 256, exponent);
}

/// A stored layer and its expected heatmaps, computed element by element.
struct SyntheticLayer {
  explicit SyntheticLayer(bool is_quantized) : tensors(test::make_synthetic_layer(layer, is_quantized)) {
    if (is_quantized) config.quant_scheme = QuantScheme{test::kSyntheticBits};
    reference.weights.tensors.insert(tensors.extract(stored::kOriginal));
    const auto get_byte = [&](const char* name, std::int64_t index) {
      return tensors.at(name).as_span<std::uint8_t>()[index];
    };
    std::int64_t kept_count = 0;
    for (std::int64_t index = 0; index < layer.row_count * layer.column_count; ++index) {
      const bool is_kept = (get_byte(stored::kMask, index / 8) >> (index % 8) & 1) != 0;
      const float before = decode_bf16(reference.weights.tensors.at(stored::kOriginal).as_span<std::uint16_t>()[index]);
      float after = 0;
      if (is_quantized) {
        const std::int64_t group = index / test::kSyntheticGroupSize;
        const auto scale = static_cast<float>(tensors.at(stored::kScales).as_span<_Float16>()[group]);
        after = round_to_nearest_bf16(
            static_cast<float>(get_byte(stored::kCodes, index) - get_byte(stored::kZeros, group)) * scale);
      } else if (is_kept) {
        after = decode_bf16(tensors.at(stored::kValues).as_span<std::uint16_t>()[kept_count++]);
      }
      const float max_error = tensors.at(stored::kMaxError).as_span<float>()[0];
      heatmaps[HeatmapKind::mask].push_back(is_kept ? 1 : 0);
      heatmaps[HeatmapKind::error].push_back(
          static_cast<float>(stored::decode_error(get_byte(stored::kErrorCodes, index), max_error)));
      heatmaps[HeatmapKind::saliency].push_back(
          before * before / tensors.at(stored::kInverseDiagonal).as_span<float>()[index % layer.column_count]);
      heatmaps[HeatmapKind::before].push_back(before);
      heatmaps[HeatmapKind::after].push_back(after);
      heatmaps[HeatmapKind::change].push_back(after - before);
    }
  }

  LayerData load_layer_data() const { return {layer, config, {tensors}, reference}; }

  LayerRecord layer{.name = "noise", .row_count = 12, .column_count = 1184};
  LayerConfig config;
  NamedTensors tensors;
  ReferenceWeights reference;
  std::map<HeatmapKind, std::vector<float>> heatmaps;
};

TEST(LayerData, RowSlicesMatchStoredTensors) {
  std::mt19937 rng(3);
  for (const bool is_quantized : {false, true}) {
    const SyntheticLayer synthetic(is_quantized);
    const LayerData data = synthetic.load_layer_data();
    for (int iteration = 0; iteration < 600; ++iteration) {
      const HeatmapKind kind = kHeatmapKinds[iteration % kHeatmapKinds.size()];
      const auto row = static_cast<std::int64_t>(rng() % synthetic.layer.row_count);
      const auto first_column = static_cast<std::int64_t>(rng() % synthetic.layer.column_count);
      std::vector<float> values(1 + rng() % (synthetic.layer.column_count - first_column));
      data.get_source(kind)->read_row(row, first_column, values);
      ASSERT_TRUE(std::equal(values.begin(), values.end(),
                             &synthetic.heatmaps.at(kind)[row * synthetic.layer.column_count + first_column]))
          << "map " << static_cast<int>(kind) << ", row " << row << ", from column " << first_column;
    }
  }
}

TEST(LayerData, Fp16ConversionMatchesCompiler) {
  std::uint16_t next_bits = 0;
  const TensorView fp16_values = test::generate_tensor(DataType::f16, 1 << 16, [&] { return next_bits++; });
  std::vector<float> values(1 << 16);
  read_as_f32(fp16_values, 0, values);
  for (std::size_t index = 0; index < values.size(); ++index) {
    const auto expected = static_cast<float>(fp16_values.as_span<_Float16>()[index]);
    if (!(std::abs(expected) < 4096)) continue;
    ASSERT_EQ(values[index], expected);
    float level = 13 * expected;
    round_to_dtype(DataType::f16, {&level, 1});
    ASSERT_EQ(level, static_cast<float>(static_cast<_Float16>(13 * expected)));
  }
}

TEST(LayerData, ReportsUnavailableHeatmaps) {
  SyntheticLayer synthetic(false);
  synthetic.reference = {.unavailable_reason = "The model is gone."};
  EXPECT_TRUE(synthetic.load_layer_data().get_source(HeatmapKind::after));
  for (const HeatmapKind kind : {HeatmapKind::before, HeatmapKind::saliency, HeatmapKind::change}) {
    EXPECT_FALSE(synthetic.load_layer_data().get_source(kind));
    EXPECT_EQ(synthetic.load_layer_data().get_unavailable_reason(kind), "The model is gone.");
  }
  synthetic.tensors.erase(stored::kValues);
  EXPECT_TRUE(synthetic.load_layer_data().get_source(HeatmapKind::mask) &&
              synthetic.load_layer_data().get_error_heatmap());
  EXPECT_THAT(synthetic.load_layer_data().get_unavailable_reason(HeatmapKind::after), HasSubstr("discarded"));
}

TEST(LayerData, UncompressedLayerUsesReferenceWeights) {
  const SyntheticLayer synthetic(false);
  const LayerData stored = synthetic.load_layer_data();
  const LayerData uncompressed = stored.with_solution(synthetic.layer, {}, {});
  EXPECT_EQ(uncompressed.get_source(HeatmapKind::after), stored.get_source(HeatmapKind::before));
  EXPECT_EQ(uncompressed.get_source(HeatmapKind::saliency), stored.get_source(HeatmapKind::saliency));
  EXPECT_EQ(uncompressed.get_source(HeatmapKind::change)->get_value({3, 5}), 0);
  EXPECT_FALSE(uncompressed.get_error_heatmap() || uncompressed.get_source(HeatmapKind::mask));
}

TEST(LayerData, RejectsTensorsOfWrongSize) {
  for (const bool is_quantized : {false, true}) {
    const SyntheticLayer valid(is_quantized);
    for (const auto& [name, tensor] : valid.tensors) {
      SyntheticLayer corrupt = valid;
      corrupt.tensors[name].bytes = tensor.bytes.subspan(get_element_size(tensor.type));
      EXPECT_THAT([&] { corrupt.load_layer_data(); }, test::throws_input_error(name + " of layer noise"));
    }
  }
}

TEST(RegionSummary, MatchesElementwiseStatistics) {
  SyntheticLayer synthetic(true);
  const Region region{2, 100, 9, 900};
  double kept_fraction = 0;
  double error = 0;
  std::vector<double> level_fractions(1 << test::kSyntheticBits);
  for (std::int64_t row = region.top; row < region.bottom; ++row) {
    for (std::int64_t column = region.left; column < region.right; ++column) {
      const std::int64_t index = row * synthetic.layer.column_count + column;
      const double fraction = synthetic.heatmaps[HeatmapKind::mask][index] / static_cast<double>(region.size());
      kept_fraction += fraction;
      level_fractions[synthetic.tensors[stored::kCodes].as_span<std::uint8_t>()[index]] += fraction;
      error += synthetic.heatmaps[HeatmapKind::error][index];
    }
  }
  const std::vector<float>& errors = synthetic.heatmaps[HeatmapKind::error];

  const RegionSummary summary = summarize_region(synthetic.load_layer_data(), region, {});
  EXPECT_NEAR(summary.pruned_fraction, 1 - kept_fraction, 1e-9);
  EXPECT_NEAR(summary.error_fraction, error / std::accumulate(errors.begin(), errors.end(), 0.0), 1e-9);
  EXPECT_EQ(summary.quant_levels, 16);
  EXPECT_THAT(summary.after.fractions, testing::Pointwise(testing::DoubleNear(1e-9), level_fractions));
  EXPECT_DOUBLE_EQ(summary.after.get_bin_center(3), 3);
}

}  // namespace

}  // namespace espalier::heatmaps
