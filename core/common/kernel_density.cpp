#include "core/common/kernel_density.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <numbers>
#include <numeric>
#include <utility>

#include "core/common/numbers.h"

namespace espalier {
namespace {

// An outlier is more than `kOutlierMargin` times the 0.1%-99.9% quantile range outside that range.
constexpr int kSamplesPerTailSample = 1000;
constexpr double kOutlierMargin = 0.5;
constexpr std::size_t kMinSamplesForOutliers = 10;
// Samples are linearly binned, so that the cost of the kernel sum is independent of the sample count.
constexpr int kBinsPerStep = 64;
constexpr int kBinCount = (Density::kPointCount - 1) * kBinsPerStep + 1;

std::vector<float> remove_outliers(std::span<const float> samples) {
  std::vector<float> inliers;
  inliers.reserve(samples.size());
  std::ranges::copy_if(samples, std::back_inserter(inliers), [](float sample) { return std::isfinite(sample); });
  const std::int64_t tail_count = ceil_div(std::ssize(inliers), kSamplesPerTailSample);
  if (inliers.size() < kMinSamplesForOutliers) return inliers;
  const auto get_order_statistic = [&](std::int64_t rank) -> double {
    std::ranges::nth_element(inliers, inliers.begin() + rank);
    return inliers[rank];
  };
  const double low = get_order_statistic(tail_count);
  const double high = get_order_statistic(std::ssize(inliers) - 1 - tail_count);
  const double margin = kOutlierMargin * (high - low);
  std::erase_if(inliers, [&](float sample) { return sample < low - margin || sample > high + margin; });
  return inliers;
}

double compute_scott_bandwidth(const std::vector<float>& samples) {
  const auto count = static_cast<double>(samples.size());
  const double mean = std::accumulate(samples.begin(), samples.end(), 0.0) / count;
  double sum_of_squares = 0;
  for (const float sample : samples) sum_of_squares += (sample - mean) * (sample - mean);
  return std::sqrt(sum_of_squares / (count - 1)) * std::pow(count, -0.2);
}

std::vector<int> find_local_maxima(const std::vector<double>& values) {
  std::vector<int> maxima;
  int plateau_start = 0;  // 0 while the values decrease.
  for (int i = 1; i < std::ssize(values); ++i) {
    if (values[i] > values[i - 1]) {
      plateau_start = i;
    } else if (values[i] < values[i - 1]) {
      if (plateau_start > 0) maxima.push_back((plateau_start + i - 1) / 2);
      plateau_start = 0;
    }
  }
  return maxima;
}

}  // namespace

Density estimate_density(std::span<const float> samples) {
  const std::vector<float> inliers = remove_outliers(samples);
  Density density{.low = -1, .high = 1, .values = std::vector<double>(Density::kPointCount)};
  if (inliers.empty()) return density;
  const auto [min_value, max_value] = std::ranges::minmax(inliers);
  // Constant samples have zero range and variance, and produce one narrow peak.
  const double padding = min_value == max_value ? std::max(1.0f, std::abs(min_value)) : 0;
  density.low = min_value - padding;
  density.high = max_value + padding;
  const double bin_width = (density.high - density.low) / (kBinCount - 1);
  const double bandwidth = min_value == max_value ? kBinsPerStep * bin_width : compute_scott_bandwidth(inliers);

  std::vector<double> bins(kBinCount + 1);
  for (const float sample : inliers) {
    const double bin_position = (sample - density.low) / bin_width;
    const auto bin = static_cast<int>(bin_position);
    bins[bin] += bin + 1 - bin_position;
    bins[bin + 1] += bin_position - bin;
  }
  const double weight = 1 / (static_cast<double>(inliers.size()) * bandwidth * std::sqrt(2 * std::numbers::pi));
  std::vector<double> kernel(kBinCount);
  for (int bin = 0; bin < kBinCount; ++bin)
    kernel[bin] = weight * std::exp(-std::pow(bin * bin_width / bandwidth, 2) / 2);
  for (int point = 0; point < Density::kPointCount; ++point) {
    for (int bin = 0; bin < kBinCount; ++bin) {
      density.values[point] += bins[bin] * kernel[std::abs(bin - point * kBinsPerStep)];
    }
  }
  return density;
}

double compute_peak_threshold(const Density& density, double height) {
  return height * std::accumulate(density.values.begin(), density.values.end(), 0.0);
}

std::vector<int> find_peaks(const Density& density, double height, int distance) {
  std::vector<int> maxima = find_local_maxima(density.values);
  std::ranges::sort(maxima, std::greater(), [&](int index) { return std::pair(density.values[index], index); });
  const double threshold = compute_peak_threshold(density, height);
  std::vector<int> peaks;
  for (const int index : maxima) {
    const bool is_separated =
        std::ranges::all_of(peaks, [&](int higher_peak) { return std::abs(higher_peak - index) >= distance; });
    if (is_separated && density.values[index] >= threshold) peaks.push_back(index);
  }
  std::ranges::sort(peaks);
  return peaks;
}

}  // namespace espalier
