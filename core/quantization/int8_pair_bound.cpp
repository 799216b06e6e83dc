#include "core/quantization/int8_pair_bound.h"

#include <ATen/ATen.h>

namespace espalier::sam {
namespace {

constexpr int kBits = 8;
constexpr int kZeroPoint = 128;
constexpr double kMaxPairMagnitude = 128;

/// The maximum of |w0 x0 + w1 x1| over x in [0, 1]^2, for each pair of adjacent columns.
at::Tensor compute_pair_magnitudes(const at::Tensor& matrix) {
  const at::Tensor pairs = matrix.unflatten(1, {-1, 2});
  return at::maximum(pairs.abs().amax(2), pairs.sum(2).abs());
}

}  // namespace

WeightQuantParams fit_pair_bounded_params(const at::Tensor& weights) {
  return fit_quant_params(compute_pair_magnitudes(weights), {kBits, QuantScheme::kPerRow, /*symmetric=*/true},
                          at::kFloat);
}

at::Tensor clamp_pairs(const at::Tensor& codes) {
  const at::Tensor centered = codes - kZeroPoint;
  const at::Tensor excess =
      (compute_pair_magnitudes(centered) - kMaxPairMagnitude).clamp_min_(0).repeat_interleave(2, 1);
  return codes - centered.sign() * (excess / 2).ceil_();
}

bool has_bounded_pairs(const at::Tensor& codes, int bits) {
  if (bits < kBits) return true;
  return codes.size(1) % 2 == 0 &&
         compute_pair_magnitudes(codes.to(at::kFloat) - kZeroPoint).max().item<double>() <= kMaxPairMagnitude;
}

}  // namespace espalier::sam
