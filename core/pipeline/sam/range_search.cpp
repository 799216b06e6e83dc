#include "core/pipeline/sam/range_search.h"

#include <ATen/ATen.h>

namespace espalier::sam {
namespace {

constexpr double kErrorExponent = 2.4;
constexpr double kPercentileTail = 1e-4;
constexpr double kMinRange = 1e-12;
constexpr std::int64_t kBinCount = 8192;

struct Range {
  double low;
  double high;
};

/// An activation histogram, so that evaluating a candidate range is O(bins) instead of O(values).
class Histogram {
 public:
  Histogram(const at::Tensor& sample, Range range)
      : counts_(at::histc(sample.cpu(), kBinCount, range.low, range.high)),
        bin_centers_((at::arange(kBinCount, at::kFloat) + 0.5) * ((range.high - range.low) / kBinCount) + range.low) {}

  double compute_quantile(double fraction) const {
    const at::Tensor cumulative_counts = counts_.cumsum(0, at::kDouble);
    return bin_centers_[(cumulative_counts < fraction * cumulative_counts[-1]).sum().item<std::int64_t>()]
        .item<double>();
  }

  /// Grid search: scales the selected bounds of `range` by each of `multipliers`, and returns the lowest-error range.
  Range search_range(Range range, bool search_low, bool search_high, const at::Tensor& multipliers,
                     double max_code) const {
    const at::Tensor lows = range.low * (search_low ? multipliers : at::ones_like(multipliers)).unsqueeze(1);
    const at::Tensor highs = range.high * (search_high ? multipliers : at::ones_like(multipliers)).unsqueeze(1);
    const at::Tensor scales = (highs - lows) / max_code;
    const at::Tensor zero_points = (-lows / scales).round_();
    const at::Tensor is_nonempty = counts_ > 0;
    const at::Tensor values = bin_centers_.masked_select(is_nonempty);
    const at::Tensor quantized =
        (values / scales).round_().clamp_min_(-zero_points).clamp_max_(max_code - zero_points).mul_(scales);
    const auto best = quantized.sub_(values)
                          .abs_()
                          .pow_(kErrorExponent)
                          .mv(counts_.masked_select(is_nonempty))
                          .argmin()
                          .item<std::int64_t>();
    return {lows[best].item<double>(), highs[best].item<double>()};
  }

 private:
  at::Tensor counts_;
  at::Tensor bin_centers_;
};

Range select_range(const ActivationStatistics& activations, double max_code, Method method) {
  const Range full_range{std::min(activations.channel_mins.min().item<double>(), 0.0),
                         std::max(activations.channel_maxes.max().item<double>(), kMinRange)};
  if (method == Method::minmax) return full_range;
  const Histogram histogram(activations.sample, full_range);
  if (method == Method::percentile) {
    return {std::min(histogram.compute_quantile(kPercentileTail), 0.0),
            std::max(histogram.compute_quantile(1 - kPercentileTail), kMinRange)};
  }
  const at::Tensor shrink_factors = at::logspace(0, -6, 49, 2);
  Range range = histogram.search_range(full_range, true, true, shrink_factors, max_code);
  range = histogram.search_range({full_range.low, range.high}, true, false, shrink_factors, max_code);
  return histogram.search_range({range.low, full_range.high}, false, true, shrink_factors, max_code);
}

}  // namespace

ActivationStatistics compute_activation_statistics(const at::Tensor& sample) {
  return {sample, sample.amin(0), sample.amax(0)};
}

ActivationQuantizer fit_static_quantizer(const ActivationStatistics& activations, int bits, Method method) {
  ActivationQuantizer quantizer{.bits = bits};
  if (!quantizer.is_enabled()) return quantizer;
  const Range range = select_range(activations, quantizer.get_max_code(), method);
  const double scale = (range.high - range.low) / quantizer.get_max_code();
  quantizer.scale = at::scalar_tensor(scale, at::kFloat);
  quantizer.zero_point = std::nearbyint(-range.low / scale);
  return quantizer;
}

ActivationQuantizer fit_per_token_quantizer(const at::Tensor& sample, int bits) {
  constexpr int kCandidateCount = 7;
  constexpr double kShrinkStep = 0.05;
  constexpr std::int64_t kMaxElements = 1 << 18;
  ActivationQuantizer best{.bits = bits};
  if (!best.is_enabled()) return best;
  const at::Tensor rows = sample.slice(0, 0, sample.size(0), 1 + sample.numel() / kMaxElements);
  double min_error = INFINITY;
  for (int candidate_index = 0; candidate_index < kCandidateCount; ++candidate_index) {
    const ActivationQuantizer candidate{bits, /*per_token=*/true,
                                        at::scalar_tensor(1 - candidate_index * kShrinkStep, at::kFloat)};
    const auto error = candidate(rows).sub_(rows).square_().sum().item<double>();
    if (candidate_index == 0 || error < min_error) std::tie(best, min_error) = std::pair(candidate, error);
  }
  return best;
}

WeightQuantParams fit_weight_params(const Backend& backend, const at::Tensor& weights, const QuantScheme& scheme,
                                    Method method) {
  constexpr int kCandidateCount = 9;
  WeightQuantParams best = fit_quant_params(weights, scheme, at::kFloat);
  if (method == Method::minmax || method == Method::percentile) return best;
  // Clips down to half of the range at 4 bits. Higher bit widths gain less from clipping.
  const double shrink_step = 1.0 / (scheme.bits * scheme.bits);
  at::Tensor min_errors;
  for (int candidate_index = 0; candidate_index < kCandidateCount; ++candidate_index) {
    backend.throw_if_stopped();
    WeightQuantParams quant_params = fit_quant_params(
        at::cat({weights.amin(1, true), weights.amax(1, true)}, 1) * (1 - candidate_index * shrink_step), scheme,
        at::kFloat);
    const at::Tensor errors = quant_params.dequantize(quant_params.quantize(weights))
                                  .sub_(weights)
                                  .abs_()
                                  .log2_()
                                  .mul_(kErrorExponent)
                                  .exp2_()
                                  .sum(1, true);
    if (candidate_index > 0) {
      quant_params.scales = at::where(errors < min_errors, quant_params.scales, best.scales);
      quant_params.zero_points = at::where(errors < min_errors, quant_params.zero_points, best.zero_points);
    }
    min_errors = candidate_index > 0 ? at::minimum(errors, min_errors) : errors;
    best = quant_params;
  }
  return best;
}

}  // namespace espalier::sam
