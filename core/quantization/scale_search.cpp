#include "core/quantization/scale_search.h"

#include <ATen/ATen.h>

#include "core/backend/kernel_launch.h"
#include "core/backend/matmul.h"

namespace espalier {
namespace {

constexpr double kMinHalf = 0x1p-24;
/// Keeps the squares of scales, and their products with column weights, within fp32's range.
constexpr double kMinMagnitude = 0x1p-40;

/// Rounds to a nonzero fp16 value.
at::Tensor round_to_half(const at::Tensor& values) {
  return values.abs().clamp_(kMinHalf, kMaxHalf).to(at::kHalf).to(at::kFloat).copysign_(values);
}

/// The element of largest magnitude along axis 1.
at::Tensor find_signed_absmax(const at::Tensor& groups) {
  const at::Tensor minimum = groups.amin(1);
  const at::Tensor maximum = groups.amax(1);
  return at::where(maximum > -minimum, maximum, minimum);
}

/// All tensors are transposed, so that their last axis is the layer's rows.
class LevelScaleFitter {
 public:
  LevelScaleFitter(const Backend& backend, const at::Tensor& weights, const ScaleSearchSettings& settings)
      : backend_(backend),
        settings_(settings),
        format_(settings.quant_scheme.get_format()),
        levels_(make_level_set(format_)),
        groups_(
            transpose_copy(weights).unflatten(0, {-1, format_.group_size > 0 ? format_.group_size : weights.size(1)})),
        column_weights_((settings.column_weights / (settings.column_weights.mean() + 1e-30)).add_(1e-6).contiguous()) {}

  WeightQuantParams fit_params() const {
    WeightQuantParams params = format_.scale_fit == ScaleFit::two_level ? fit_two_level_scales() : fit_float_scales();
    if (!params.zero_points.defined()) params.zero_points = at::zeros_like(params.scales);
    for (at::Tensor* tensor : {&params.scales, &params.zero_points, &params.super_scales, &params.super_offsets}) {
      if (tensor->defined()) *tensor = tensor->t().contiguous();
    }
    params.bits = format_.code_bits;
    params.level_format = &format_;
    return params;
  }

 private:
  struct Affine {
    at::Tensor scales;
    at::Tensor offsets;  ///< Undefined for zeros.
  };

  /// Returns [count, 1, 1].
  at::Tensor make_range(double first, double last, std::int64_t count) const {
    return at::linspace(first, last, count, groups_.options()).view({-1, 1, 1});
  }

  /// Reduces `candidates`, which are [candidates, groups, rows], to the best of each group.
  Affine select_best(const Affine& candidates, kernels::ScaleRefit refit = kernels::ScaleRefit::none) const {
    const at::Tensor scales = candidates.scales.contiguous();
    const at::Tensor offsets = candidates.offsets.defined() ? candidates.offsets.contiguous() : at::zeros_like(scales);
    Affine best{at::empty_like(scales[0]), at::empty_like(scales[0])};
    launch_kernel(backend_, kernels::ScaleSearch{.levels = levels_,
                                                 .refit = refit,
                                                 .row_count = groups_.size(2),
                                                 .group_count = groups_.size(0),
                                                 .group_size = static_cast<int>(groups_.size(1)),
                                                 .candidate_count = static_cast<int>(scales.size(0)),
                                                 .weights = groups_.const_data_ptr<float>(),
                                                 .column_weights = column_weights_.const_data_ptr<float>(),
                                                 .candidate_scales = scales.const_data_ptr<float>(),
                                                 .candidate_offsets = offsets.const_data_ptr<float>(),
                                                 .scales = best.scales.data_ptr<float>(),
                                                 .offsets = best.offsets.data_ptr<float>()});
    return best;
  }

  /// Maps the extreme weights to within about a level of the extreme levels, and refits by least squares.
  Affine fit_unrounded_scales() const {
    const double mean_gap = (levels_.max_level - levels_.min_level) / static_cast<double>(format_.levels.size() - 1);
    if (format_.has_offsets()) {
      const at::Tensor minimum = groups_.amin(1).clamp_max_(0);
      const at::Tensor range = (groups_.amax(1) - minimum).clamp_min_(kMinMagnitude);
      const at::Tensor margins = make_range(-0.4, 0.5, 4);
      const at::Tensor low_margins = margins.repeat({4, 1, 1});
      const at::Tensor scales = range / (low_margins + margins.repeat_interleave(4, 0) + levels_.max_level);
      return select_best({scales, minimum + scales * low_margins}, kernels::ScaleRefit::scale_and_offset);
    }
    const at::Tensor extreme = find_signed_absmax(groups_);
    const at::Tensor extreme_levels = at::cat({levels_.min_level + mean_gap * make_range(-0.9, 0.9, 11),
                                               levels_.max_level + mean_gap * make_range(-0.3, 0.6, 5)});
    return select_best({extreme.abs().clamp_min_(kMinMagnitude).copysign_(extreme) / extreme_levels},
                       kernels::ScaleRefit::scale);
  }

  WeightQuantParams fit_two_level_scales() const {
    const Affine unrounded = fit_unrounded_scales();
    const std::int64_t groups_per_block = format_.block_size / format_.group_size;
    const auto fit_super_scales = [&](const at::Tensor& values, int extreme_integer) {
      return round_to_half(find_signed_absmax(values.unflatten(0, {-1, groups_per_block})) / extreme_integer);
    };
    WeightQuantParams params;
    params.super_scales =
        fit_super_scales(unrounded.scales, format_.min_scale < 0 ? format_.min_scale : format_.max_scale);
    if (groups_per_block == 1) {
      params.scales = at::ones_like(unrounded.scales);
      if (format_.has_offsets())
        std::tie(params.zero_points, params.super_offsets) =
            std::pair(params.scales, round_to_half(-unrounded.offsets));
      return params;
    }

    // The integers next to each unrounded value are the candidates.
    const at::Tensor neighbors = make_range(-1, 1, 3);
    const at::Tensor scale_units = params.super_scales.repeat_interleave(groups_per_block, 0);
    const at::Tensor integers =
        ((unrounded.scales / scale_units).round_() + neighbors).clamp_(format_.min_scale, format_.max_scale);
    Affine candidates{integers.masked_fill_(integers == 0, 1) * scale_units};
    at::Tensor offset_units;
    if (format_.has_offsets()) {
      params.super_offsets = fit_super_scales(unrounded.offsets.neg().clamp_min_(0), format_.max_zero_point);
      offset_units = -params.super_offsets.repeat_interleave(groups_per_block, 0);
      const at::Tensor zero_points =
          ((unrounded.offsets / offset_units).round_() + neighbors).clamp_(0, format_.max_zero_point);
      candidates = {candidates.scales.repeat({3, 1, 1}), (zero_points * offset_units).repeat_interleave(3, 0)};
    }
    const Affine best = select_best(candidates);
    params.scales = (best.scales / scale_units).round_();
    if (format_.has_offsets()) params.zero_points = (best.offsets / offset_units).round_();
    return params;
  }

  WeightQuantParams fit_float_scales() const {
    const at::Tensor magnitudes = groups_.abs().amax(1).clamp_min_(kMinMagnitude);
    const at::Tensor unclipped = magnitudes / levels_.max_level;
    if (format_.scale_fit == ScaleFit::row_absmax) {
      return {.scales = at::ones_like(unclipped),
              .super_scales = unclipped.clamp_min(kMinHalf).to(settings_.model_dtype).to(at::kFloat)};
    }
    if (format_.scale_fit == ScaleFit::power_of_two) {
      const at::Tensor candidates = (unclipped.log2().floor_() + make_range(0, 1, 2)).exp2_();
      return {.scales = at::ones_like(unclipped), .super_scales = select_best({candidates}).scales};
    }
    // A power of two has an exact reciprocal, which is what compressed-tensors stores.
    const at::Tensor max_magnitude =
        settings_.max_magnitude.defined() ? settings_.max_magnitude.clamp_min(kMinMagnitude) : magnitudes.max();
    const at::Tensor super_scale = (max_magnitude / (levels_.max_level * kMaxE4m3)).log2_().ceil_().exp2_();
    // Mapping the largest weight to 4 instead of 6 avoids the gap between those levels.
    const at::Tensor candidates = (magnitudes / super_scale / make_range(7, 3.7, 12))
                                      .clamp_(kE4m3Values[1], kMaxE4m3)
                                      .to(at::kFloat8_e4m3fn)
                                      .to(at::kFloat);
    return {.scales = select_best({candidates * super_scale}).scales / super_scale,
            .super_scales = super_scale.expand({1, groups_.size(2)})};
  }

  const Backend& backend_;
  const ScaleSearchSettings& settings_;
  const WeightFormat& format_;
  kernels::LevelSet levels_;
  at::Tensor groups_;  ///< [groups, group size, rows]
  at::Tensor column_weights_;
};

}  // namespace

WeightQuantParams search_quant_params(const Backend& backend, const at::Tensor& weights,
                                      const ScaleSearchSettings& settings) {
  if (settings.quant_scheme.get_format().has_levels()) return LevelScaleFitter(backend, weights, settings).fit_params();
  return search_clipped_params(backend, weights, settings.column_weights, settings.quant_scheme, settings.model_dtype);
}

}  // namespace espalier
