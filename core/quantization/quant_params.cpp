#include "core/quantization/quant_params.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "core/formats/float_types.h"

namespace espalier {
namespace {

/// The range of magnitudes that both fp16 and bfloat16 represent.
constexpr double kMinScale = 0x1p-24;
constexpr double kMaxScale = 65280;

at::Tensor split_into_groups(const at::Tensor& matrix, std::int64_t group_count) {
  return matrix.unflatten(1, {group_count, -1});
}

at::Tensor round_scales(const at::Tensor& scales, at::ScalarType model_dtype) {
  return scales.abs().clamp_(kMinScale, kMaxScale).to(model_dtype).to(at::kHalf).to(at::kFloat).copysign_(scales);
}

at::Tensor multiply_by_super_block(const at::Tensor& values, const at::Tensor& factors) {
  return (split_into_groups(values, factors.size(1)) * factors.unsqueeze(2)).flatten(1);
}

}  // namespace

kernels::LevelSet make_level_set(const WeightFormat& format) {
  const std::vector<float> levels = list_sorted_levels(format);
  kernels::LevelSet level_set{
      .type = kernels::LevelType::uniform, .min_level = levels.front(), .max_level = levels.back()};
  if (format.level_spacing == LevelSpacing::table) {
    level_set.type = kernels::LevelType::table;
    std::ranges::copy(levels, level_set.table);
  } else if (format.level_spacing != LevelSpacing::uniform) {
    level_set.type = kernels::LevelType::minifloat;
    level_set.epsilon = *std::ranges::upper_bound(levels, 1.F) - 1;
    level_set.min_normal = format.levels[1] / level_set.epsilon;
  }
  return level_set;
}

kernels::LevelSet WeightQuantParams::get_level_set() const {
  if (level_format != nullptr) return make_level_set(*level_format);
  return {.type = kernels::LevelType::uniform, .min_level = 0, .max_level = get_max_code()};
}

at::Tensor WeightQuantParams::compute_scales() const {
  return super_scales.defined() ? multiply_by_super_block(scales, super_scales) : scales;
}

at::Tensor WeightQuantParams::compute_offsets() const {
  if (level_format == nullptr) return -zero_points * compute_scales();
  return super_offsets.defined() ? multiply_by_super_block(zero_points, -super_offsets) : at::zeros_like(scales);
}

at::Tensor WeightQuantParams::encode_levels(const at::Tensor& values) const {
  const std::vector<float> levels = list_sorted_levels(*level_format);
  if (level_format->level_spacing == LevelSpacing::uniform)
    return values.clamp(levels.front(), levels.back()).round_().sub_(levels.front());
  std::vector<float> codes;
  codes.reserve(levels.size());
  for (const float level : levels)
    codes.push_back(static_cast<float>(std::ranges::find(level_format->levels, level) - level_format->levels.begin()));
  const at::Tensor sorted = at::tensor(levels).to(values.device());
  const at::Tensor midpoints = (sorted.slice(0, 1) + sorted.slice(0, 0, -1)) / 2;
  return at::tensor(codes).to(values.device()).take(at::bucketize(values.contiguous(), midpoints));
}

WeightQuantParams WeightQuantParams::narrow_rows(std::int64_t first_row, std::int64_t row_count) const {
  WeightQuantParams params = *this;
  for (at::Tensor* tensor : {&params.scales, &params.zero_points, &params.super_scales, &params.super_offsets}) {
    if (tensor->defined()) *tensor = tensor->narrow(0, first_row, row_count);
  }
  return params;
}

at::Tensor WeightQuantParams::quantize(const at::Tensor& weights) const {
  if (level_format != nullptr) {
    return encode_levels((split_into_groups(weights, scales.size(1)) - compute_offsets().unsqueeze(2))
                             .div_(compute_scales().unsqueeze(2))
                             .flatten(1));
  }
  const at::Tensor scaled_weights = (split_into_groups(weights, scales.size(1)) / scales.unsqueeze(2)).round_();
  return scaled_weights.add_(zero_points.unsqueeze(2)).clamp_(0, get_max_code()).flatten(1);
}

at::Tensor WeightQuantParams::dequantize(const at::Tensor& codes) const {
  const at::Tensor groups = split_into_groups(codes, scales.size(1));
  const at::Tensor group_scales = compute_scales().unsqueeze(2);
  if (level_format == nullptr) return (groups - zero_points.unsqueeze(2)).mul_(group_scales).flatten(1);
  const std::span<const float> table = level_format->levels;
  const at::Tensor levels =
      level_format->level_spacing == LevelSpacing::uniform
          ? groups + table.front()
          : at::tensor(at::ArrayRef(table.data(), table.size())).to(codes.device()).take(groups.to(at::kLong));
  return levels.mul_(group_scales).add_(compute_offsets().unsqueeze(2)).flatten(1);
}

WeightQuantParams fit_quant_params(const at::Tensor& weights, const QuantScheme& quant_scheme,
                                   at::ScalarType model_dtype) {
  const int group_size = quant_scheme.group_size.value();
  const at::Tensor groups =
      split_into_groups(weights, group_size == QuantScheme::kPerRow ? 1 : weights.size(1) / group_size);
  const at::Tensor group_min = groups.amin(2).clamp_max_(0);
  const at::Tensor group_max = groups.amax(2).clamp_min_(0);

  WeightQuantParams params{.bits = quant_scheme.bits};
  if (!quant_scheme.symmetric) {
    params.scales = round_scales((group_max - group_min).abs_() / params.get_max_code(), model_dtype);
    params.zero_points = (-group_min / params.scales).round_().clamp_(0, params.get_max_code());
    return params;
  }
  const int midpoint = 1 << (params.bits - 1);
  const at::Tensor signed_absmax = at::where(group_max > -group_min, group_max, group_min);
  const bool is_signed = quant_scheme.get_format().scale_fit == ScaleFit::signed_absmax;
  params.scales = round_scales(is_signed ? signed_absmax / -midpoint : 2 * signed_absmax.abs() / params.get_max_code(),
                               model_dtype);
  params.zero_points = at::full_like(group_min, midpoint);
  return params;
}

WeightQuantParams search_clipped_params(const Backend& backend, const at::Tensor& weights,
                                        const at::Tensor& column_weights, const QuantScheme& quant_scheme,
                                        at::ScalarType model_dtype) {
  constexpr int kCandidateCount = 6;
  // Lower bit widths gain more from clipping: up to 27% of the range at 2 bits, and 14% at 4.
  const double clip_step = 0.11 / quant_scheme.bits;
  const WeightQuantParams unclipped = fit_quant_params(weights, quant_scheme, model_dtype);
  WeightQuantParams best = unclipped;
  at::Tensor min_errors;
  for (int candidate = 0; candidate < kCandidateCount; ++candidate) {
    backend.throw_if_stopped();
    const WeightQuantParams params{round_scales(unclipped.scales * (1 - candidate * clip_step), model_dtype),
                                   unclipped.zero_points, unclipped.bits};
    const at::Tensor errors =
        split_into_groups(params.dequantize(params.quantize(weights)).sub_(weights).square_().mul_(column_weights),
                          params.scales.size(1))
            .sum(2);
    if (candidate > 0) best.scales = at::where(errors < min_errors, params.scales, best.scales);
    min_errors = candidate > 0 ? at::minimum(errors, min_errors) : errors;
  }
  return best;
}

at::Tensor round_to_dtype(at::ScalarType model_dtype, const at::Tensor& weights) {
  return (model_dtype == at::kHalf ? weights.clamp(-kMaxHalf, kMaxHalf) : weights).to(model_dtype);
}

at::Tensor round_per_token(const at::Tensor& activations, const WeightFormat& format) {
  constexpr double kInt8HalfRange = 127.5;
  const at::Tensor scales = activations.abs()
                                .amax(-1, /*keepdim=*/true)
                                .to(at::kFloat)
                                .clamp_min_(kMinScale)
                                .div_(format.has_levels() ? kMaxE4m3 : kInt8HalfRange);
  const at::Tensor values = activations / scales;
  const at::Tensor levels =
      format.has_levels()
          ? values.clamp_(-kMaxE4m3, kMaxE4m3).to(at::kFloat8_e4m3fn).to(at::kFloat)
          : values.round_().clamp_(std::numeric_limits<std::int8_t>::min(), std::numeric_limits<std::int8_t>::max());
  return levels.mul_(scales).to(activations.scalar_type());
}

}  // namespace espalier
