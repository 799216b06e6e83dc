#include "core/pipeline/sam/layer_solver.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "core/backend/matmul.h"
#include "core/pipeline/sam/range_search.h"
#include "core/pipeline/sam/settings.h"
#include "core/quantization/int8_pair_bound.h"
#include "core/solvers/obs.h"

namespace espalier::sam {
namespace {

constexpr double kFloorFraction = 0.02;
constexpr double kMinMagnitude = 1e-12;
/// A Hessian from few rows, or from highly repetitive prompt tokens, generalizes poorly to other inputs.
constexpr double kLowSampleDamping = 0.1;

at::Tensor add_floor(const at::Tensor& magnitudes) {
  return magnitudes + (kFloorFraction * magnitudes.mean() + kMinMagnitude);
}

/// Equalizes each channel's magnitude between input and weights (as SmoothQuant does), then rotates blocks of channels.
InputTransform make_smoothing_transform(const Recipe& recipe, const Sublayer& sublayer, const at::Tensor& weight,
                                        const LayerStatistics& statistics) {
  const at::Tensor stddevs = add_floor(statistics.covariance.diagonal().clamp_min(0).sqrt());
  at::Tensor scale = (add_floor(weight.square().sum(0).sqrt()) / stddevs).sqrt();
  scale /= (scale * stddevs).square().mean().sqrt();
  if (is_tuned_for_onnxruntime(recipe, sublayer)) return {statistics.mean, scale};
  const at::Tensor signs =
      at::randint(2, scale.sizes(), at::make_generator<at::CPUGeneratorImpl>(recipe.calibration.seed), at::kFloat) * 2 -
      1;
  return {statistics.mean, scale * signs.to(scale.device()), get_hadamard_block_size(weight.size(1))};
}

/// Noise model: quantize(x) = `slope` * x + white noise of `variance`.
struct InputNoise {
  double slope = 1;
  double variance = 0;
};

InputNoise measure_noise(const ActivationQuantizer& quantizer, const at::Tensor& input_sample) {
  const at::Tensor quantized = quantizer(input_sample);
  const auto sum_of_squares = input_sample.square().sum().item<double>();
  const auto dot_product = (quantized * input_sample).sum().item<double>();
  if (!quantizer.is_enabled() || dot_product <= 0) return {};
  return {dot_product / sum_of_squares,
          (quantized - dot_product / sum_of_squares * input_sample).square().mean().item<double>()};
}

/// GPTQ with target weights that compensate for input noise: (W - variance W H^-1) / slope, H being the noisy Hessian.
void solve_gptq(const Backend& backend, const Recipe& recipe, const Sublayer& sublayer, const QuantScheme& scheme,
                std::int64_t sample_count, SolvedLayer& solved) {
  const InputNoise noise = measure_noise(solved.params.quantizer, solved.input_sample);
  const at::Tensor noisy_hessian = solved.hessian * (noise.slope * noise.slope);
  noisy_hessian.diagonal().add_(noise.variance);
  const bool has_few_samples = solved.layer.has_prompt_input || sample_count <= 4 * solved.layer.columns;
  const at::Tensor order = noisy_hessian.diagonal().argsort(/*stable=*/true, 0, /*descending=*/true);
  solved.cholesky_factor = factorize_hessian(
      backend, noisy_hessian, has_few_samples ? std::max(recipe.damping, kLowSampleDamping) : recipe.damping, order);

  const at::Tensor weights_times_inverse = PackedMatrix(backend, to_obs_layout(solved.original_weights, order))
                                               .matmul(compute_inverse(backend, solved.cholesky_factor));
  const at::Tensor target_weights =
      (solved.original_weights - noise.variance * from_obs_layout(weights_times_inverse, order)) / noise.slope;
  const bool needs_pair_bound =
      is_tuned_for_onnxruntime(recipe, sublayer) && scheme.bits == 8 && target_weights.size(1) % 2 == 0;
  solved.quant_params = needs_pair_bound ? fit_pair_bounded_params(target_weights)
                                         : fit_weight_params(backend, target_weights, scheme, recipe.method);
  const ObsConfig plan{.layer_row_counts = {target_weights.size(0)}, .quant_params = solved.quant_params};
  const at::Tensor codes =
      run_obs_update(backend, target_weights, at::ones_like(target_weights), solved.cholesky_factor, plan).codes;
  solved.set_codes(needs_pair_bound ? clamp_pairs(codes) : codes);
}

}  // namespace

void SolvedLayer::set_codes(at::Tensor new_codes) {
  codes = std::move(new_codes);
  params.affine.weight = quant_params->dequantize(codes);
}

SolvedLayer solve_layer(const Backend& backend, const Recipe& recipe, const Sublayer& sublayer, const Layer& layer,
                        const Affine& affine, const LayerStatistics& statistics) {
  const LayerBits bits = get_bit_widths(recipe, layer);
  const bool is_refined = recipe.method == Method::refined;
  const bool is_skipped = bits.weights == LayerRule::kUnquantizedBits && bits.input == LayerRule::kUnquantizedBits;
  const InputTransform transform = is_refined && !is_skipped
                                       ? make_smoothing_transform(recipe, sublayer, affine.weight, statistics)
                                       : InputTransform{};

  SolvedLayer solved{.layer = layer,
                     .params = {.input_transform = transform, .affine = transform.fold(backend, affine)},
                     .input_sample = transform.apply(backend, statistics.input.sample)};
  solved.original_weights = solved.params.affine.weight;
  solved.hessian = transform.mean.defined() ? transform.apply_to_covariance(backend, statistics.covariance)
                                            : statistics.covariance.addr(statistics.mean, statistics.mean);
  solved.params.quantizer =
      uses_per_token_scales(recipe)
          ? fit_per_token_quantizer(solved.input_sample, bits.input)
          : fit_static_quantizer(is_refined ? compute_activation_statistics(solved.input_sample) : statistics.input,
                                 bits.input, recipe.method);
  if (bits.weights == LayerRule::kUnquantizedBits) return solved;

  const QuantScheme scheme{bits.weights, QuantScheme::kPerRow, recipe.quantization->symmetric};
  if (is_refined) {
    solve_gptq(backend, recipe, sublayer, scheme, statistics.row_count, solved);
  } else {
    solved.cholesky_factor = factorize_hessian(backend, solved.hessian, recipe.damping);
    solved.quant_params = fit_weight_params(backend, solved.original_weights, scheme, recipe.method);
    solved.set_codes(solved.quant_params->quantize(solved.original_weights));
  }
  return solved;
}

}  // namespace espalier::sam
