#pragma once

#include <span>
#include <vector>

/// The bimodality test that BIG (bimodal integration) applies to attention keys.
namespace espalier {

/// A density at evenly spaced points in [`low`, `high`].
struct Density {
  static constexpr int kPointCount = 128;

  double low = 0;
  double high = 0;
  std::vector<double> values;

  double get_position(int index) const { return low + (high - low) * index / static_cast<double>(values.size() - 1); }
  bool operator==(const Density&) const = default;
};

/// Gaussian KDE with Scott's bandwidth over the range of `samples` without outliers. Scales to millions of samples.
Density estimate_density(std::span<const float> samples);

/// The minimum density of a peak: `height` * sum(`density.values`).
double compute_peak_threshold(const Density& density, double height);

/// Ascending indices of the interior maxima that reach `compute_peak_threshold` and are at least `distance` points from
/// any higher peak.
std::vector<int> find_peaks(const Density& density, double height, int distance);

inline bool is_bimodal(const Density& density, double height, int distance) {
  return find_peaks(density, height, distance).size() == 2;
}

}  // namespace espalier
