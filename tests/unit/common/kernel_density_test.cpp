#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "core/common/kernel_density.h"
#include "tests/support/synthetic_statistics.h"

namespace espalier::test {
namespace {

using testing::ElementsAre;

bool has_bimodal_density(const std::vector<float>& samples) {
  return is_bimodal(estimate_density(samples), SamSettings{}.peak_height, SamSettings{}.peak_distance);
}

TEST(KeyDensity, BimodalRequiresTwoSignificantModes) {
  EXPECT_TRUE(has_bimodal_density(sample_gaussian_mixture({-8, 8})));
  EXPECT_FALSE(has_bimodal_density(sample_gaussian_mixture({0})));
  EXPECT_FALSE(has_bimodal_density(sample_gaussian_mixture({-8, 0, 8})));
  std::vector<float> unbalanced_modes(19, -8);
  unbalanced_modes.push_back(8);
  EXPECT_FALSE(has_bimodal_density(sample_gaussian_mixture(unbalanced_modes)));
}

TEST(KeyDensity, IgnoresOutliersAndNonFiniteValues) {
  for (const int count : {200, 20'000, 1'000'000}) {
    std::vector<float> samples = sample_gaussian_mixture({-8, 8}, count);
    const Density clean = estimate_density(samples);
    samples.insert(samples.end(), {60, NAN, -INFINITY});
    const Density with_outliers = estimate_density(samples);
    EXPECT_EQ(with_outliers.high, clean.high);
    EXPECT_THAT(with_outliers.values, testing::Pointwise(testing::DoubleNear(1e-9), clean.values));
    EXPECT_TRUE(has_bimodal_density(samples));
  }
}

TEST(KeyDensity, ConstantSamplesHaveOnePeak) {
  const Density constant_density = estimate_density(std::vector<float>(50, 3));
  const std::vector<int> peaks = find_peaks(constant_density, 0.01, 32);
  ASSERT_EQ(peaks.size(), 1);
  EXPECT_NEAR(constant_density.get_position(peaks[0]), 3, 0.05);
}

TEST(KeyDensity, EmptySamplesHaveNoPeaks) {
  EXPECT_THAT(find_peaks(estimate_density({}), 0, 1), testing::IsEmpty());
}

TEST(KeyDensity, FindsInteriorPeaksByHeightAndDistance) {
  const Density density{.high = 1, .values = {9, 0, 2, 0, 5, 5, 5, 0, 0, 3, 0, 9}};
  EXPECT_THAT(find_peaks(density, 0, 3), ElementsAre(2, 5, 9));
  EXPECT_THAT(find_peaks(density, 0, 4), ElementsAre(5, 9));
  EXPECT_THAT(find_peaks(density, 0.1, 1), ElementsAre(5));
}

}  // namespace
}  // namespace espalier::test
