#include "core/pipeline/sam/attention_solver.h"

#include <ATen/ATen.h>

#include "core/pipeline/sam/range_search.h"
#include "core/pipeline/sam/settings.h"

namespace espalier::sam {
namespace {

constexpr double kEpsilon = 1e-20;
/// Weight quantization error still multiplies mean(q) after centering, so the mean keeps this weight in the moment.
constexpr double kCenteredMeanWeight = 0.25;

/// Returns [num_heads, rows, head_dim] in fp64 on the CPU, because the covariances span ten orders of magnitude.
at::Tensor split_heads(const at::Tensor& rows, const Sublayer& sublayer) {
  return rows.to(at::kCPU, at::kDouble).reshape({-1, sublayer.num_heads, sublayer.get_head_dim()}).transpose(0, 1);
}

at::Tensor compute_second_moment(const at::Tensor& rows) {
  return at::bmm(rows.transpose(1, 2), rows) / rows.size(1);
}

at::Tensor compute_covariance(const at::Tensor& rows) {
  return compute_second_moment(rows - rows.mean(1, /*keepdim=*/true));
}

at::Tensor add_ridge(const at::Tensor& matrices, double fraction) {
  const at::Tensor diagonal = matrices.diagonal(0, 1, 2);
  diagonal.add_(diagonal.mean(1, /*keepdim=*/true) * fraction + kEpsilon);
  return matrices;
}

/// With Ck = R R^T and R^T Cq R = V L V^T, keys times R^-T V L^(1/4) and queries times its inverse transpose both have
/// the covariance L^(1/2).
at::Tensor compute_balancing_matrix(const at::Tensor& query_moment, const at::Tensor& key_covariance) {
  const at::Tensor cholesky_factor = at::linalg_cholesky(key_covariance).transpose(1, 2);
  const auto [eigenvalues, eigenvectors] =
      at::linalg_eigh(cholesky_factor.bmm(query_moment).bmm(cholesky_factor.transpose(1, 2)));
  const at::Tensor scales =
      at::maximum(eigenvalues, eigenvalues.amax(1, /*keepdim=*/true) * 1e-14).pow(0.25).unsqueeze(1);
  return at::linalg_solve_triangular(cholesky_factor, eigenvectors * scales, /*upper=*/true);
}

constexpr int kPaperMaxTau = 4;
constexpr int kMaxTau = 32;
constexpr int kScaleCandidateCount = 6;

std::optional<AttentionTransform> select_transform(const Recipe& recipe, const Sublayer& sublayer,
                                                   const AttentionParams& initial_params, const StateDict& tensors,
                                                   const AttentionStatistics& statistics) {
  if (recipe.method == Method::refined) {
    const PreparedAttention untransformed(initial_params, tensors, sublayer,
                                          statistics.operands[kKeys].sample.device());
    return make_balancing_transform(sublayer, statistics, untransformed.rel_pos_tables,
                                    /*center_queries=*/!is_tuned_for_onnxruntime(recipe, sublayer));
  }
  if (uses_big(recipe) && has_bimodal_keys(recipe, statistics)) return make_sign_transform(sublayer, statistics);
  return std::nullopt;
}

/// AGQ: minimizes the error of A V over tau and, in the paper's variant (`is_relative` false), over the scale.
SoftmaxQuantParams search_agq_params(const AttentionSamples& samples, int bits, bool is_relative,
                                     std::vector<TauCandidate>& tau_candidates) {
  const float max_probability = is_relative ? 1 : samples.get_logits().softmax(3).max().item<float>();
  SoftmaxQuantParams best;
  double min_error = INFINITY;
  for (int tau = 1; tau <= (is_relative ? kMaxTau : kPaperMaxTau); tau *= 2) {
    TauCandidate& candidate = tau_candidates.emplace_back(TauCandidate{tau, INFINITY});
    for (int step = 0; step < (is_relative ? 1 : kScaleCandidateCount); ++step) {
      const SoftmaxQuantParams quant_params{bits, tau, max_probability * std::exp2(-0.5F * static_cast<float>(step)),
                                            is_relative};
      const double error = samples.compute_ablation_error(quant_params);
      candidate.error = std::min(candidate.error, error);
      if (error < min_error) std::tie(best, min_error) = std::pair(quant_params, error);
    }
  }
  return best;
}

SoftmaxQuantParams fit_softmax_params(const Recipe& recipe, const AttentionSamples& samples, int bits,
                                      std::vector<TauCandidate>& tau_candidates) {
  if (bits == SoftmaxQuantParams::kUnquantizedBits) return {};
  const bool is_relative = recipe.method == Method::refined;
  if (uses_agq(recipe)) return search_agq_params(samples, bits, is_relative, tau_candidates);
  if (is_relative) return {bits, 0, 1 / static_cast<float>((1 << bits) - 1), is_relative};
  return {bits, 0,
          fit_static_quantizer(compute_activation_statistics(samples.get_logits().softmax(3).flatten()), bits,
                               recipe.method)
              .scale.item<float>()};
}

}  // namespace

AttentionSamples::AttentionSamples(const Sublayer& sublayer, const AttentionParams& params, const StateDict& tensors,
                                   const AttentionStatistics& statistics)
    : prepared_(params, tensors, sublayer, statistics.operands[kKeys].sample.device()), samples_(statistics.samples) {
  constexpr std::array kMembers{&AttentionInputs::queries, &AttentionInputs::keys, &AttentionInputs::values};
  for (const Operand operand : {kQueries, kKeys, kValues}) {
    rows_[operand] = statistics.operands[operand].sample.unflatten(1, {sublayer.num_heads, -1});
    if (!params.transform) continue;
    const HeadTransform transform = params.transform->get_operand_transform(operand);
    rows_[operand] = transform.apply(rows_[operand]);
    for (AttentionInputs& sample : samples_) sample.*kMembers[operand] = transform.apply(sample.*kMembers[operand]);
  }
  std::tie(logits_, values_) = compute_logits_and_values(std::nullopt);
  reference_output_ = prepared_.transform_output(compute_context(compute_softmax(logits_, {}), values_));
}

std::pair<at::Tensor, AttentionInputs> AttentionSamples::compute_logits_and_values(
    std::optional<Operand> quantized_operand) const {
  const auto quantize = [&](Operand operand, const at::Tensor& tensor) {
    return operand == quantized_operand ? prepared_.params.quantizers[operand](tensor) : tensor;
  };
  std::vector<at::Tensor> logits;
  std::vector<at::Tensor> values;
  for (const AttentionInputs& sample : samples_) {
    AttentionInputs inputs = prepared_.make_inputs(sample.queries, sample.keys, sample.values, quantize);
    inputs.query_indices = sample.query_indices;
    logits.push_back(compute_logits(inputs));
    values.push_back(inputs.values.transpose(1, 2));
  }
  return {at::cat(logits), {.values = at::cat(values).contiguous().transpose(1, 2)}};
}

double AttentionSamples::compute_relative_error(const at::Tensor& context) const {
  const auto variance = (reference_output_ - reference_output_.flatten(0, 1).mean(0)).square().sum().item<double>();
  return variance > 0
             ? (prepared_.transform_output(context) - reference_output_).square().sum().item<double>() / variance
             : 0;
}

double AttentionSamples::compute_ablation_error(const SoftmaxQuantParams& quant_params) const {
  return compute_relative_error(compute_context(compute_softmax(logits_, quant_params), values_));
}

double AttentionSamples::compute_ablation_error(Operand operand) const {
  const auto [logits, values] = compute_logits_and_values(operand);
  return compute_relative_error(compute_context(compute_softmax(logits, {}), values));
}

Density estimate_tensor_density(const at::Tensor& sample) {
  const at::Tensor values = sample.cpu().contiguous();
  return estimate_density({values.const_data_ptr<float>(), static_cast<std::size_t>(values.numel())});
}

AttentionTransform make_sign_transform(const Sublayer& sublayer, const AttentionStatistics& statistics) {
  const at::Tensor means = statistics.operands[kKeys].sample.mean(0).view({sublayer.num_heads, -1});
  return {.key_matrix = at::diag_embed(at::where(means < 0, -1.0, 1.0).to(at::kFloat))};
}

AttentionTransform make_balancing_transform(const Sublayer& sublayer, const AttentionStatistics& statistics,
                                            const at::Tensor& rel_pos_tables, bool center_queries) {
  const at::Tensor queries = split_heads(statistics.operands[kQueries].sample, sublayer);
  const at::Tensor keys = split_heads(statistics.operands[kKeys].sample, sublayer);
  const at::Tensor values = split_heads(statistics.operands[kValues].sample, sublayer);

  const at::Tensor query_moment =
      compute_covariance(queries) +
      (center_queries ? kCenteredMeanWeight : 1) * compute_second_moment(queries.mean(1, /*keepdim=*/true));
  at::Tensor key_covariance = compute_covariance(keys);
  if (rel_pos_tables.defined()) {
    for (const at::Tensor& table : split_heads(rel_pos_tables, sublayer).chunk(2, 1))
      key_covariance += compute_covariance(table);
  }
  // Only image keys are numerous enough to estimate the small eigenvalues reliably.
  const double ridge = sublayer.attention_kind == AttentionKind::token_to_image ? 1e-6 : 1e-2;
  const std::int64_t block_size = get_hadamard_block_size(sublayer.get_head_dim());
  const at::Tensor hadamard = make_block_hadamard(sublayer.get_head_dim(), at::kCPU).to(at::kDouble);
  // Interleave the sorted eigenvalues, so that the large ones do not all fall in one Hadamard block.
  const at::Tensor permutation = at::arange(sublayer.get_head_dim(), at::kLong).view({block_size, -1}).t().flatten();
  const at::Tensor key_matrix =
      compute_balancing_matrix(add_ridge(query_moment, ridge), add_ridge(key_covariance, ridge))
          .index_select(2, permutation)
          .matmul(hadamard);

  const at::Tensor stddevs = compute_covariance(values).diagonal(0, 1, 2).sqrt();
  const auto to_sample_options = [&](const at::Tensor& tensor) {
    return tensor.to(statistics.operands[kKeys].sample.options()).contiguous();
  };
  return {.key_matrix = to_sample_options(key_matrix),
          .query_mean = center_queries ? to_sample_options(queries.mean(1)) : at::Tensor(),
          .key_mean = to_sample_options(keys.mean(1)),
          .value_mean = to_sample_options(values.mean(1)),
          .value_scale = to_sample_options((stddevs + (0.02 * stddevs.mean() + 1e-12)).reciprocal())};
}

bool has_bimodal_keys(const Recipe& recipe, const AttentionStatistics& statistics) {
  return is_bimodal(estimate_tensor_density(statistics.operands[kKeys].sample), recipe.sam.peak_height,
                    recipe.sam.peak_distance);
}

SolvedAttention solve_attention(const Recipe& recipe, const Sublayer& sublayer, const StateDict& tensors,
                                const AttentionStatistics& statistics) {
  const AttentionBits bits = get_bit_widths(recipe, sublayer);
  SolvedAttention solved{AttentionParams::load(tensors, sublayer, statistics.operands[kKeys].sample.device())};
  AttentionParams& params = solved.params;
  const bool is_skipped = bits.operands[kKeys] == LayerRule::kUnquantizedBits &&
                          get_bit_widths(recipe, sublayer.layers.front()).weights == LayerRule::kUnquantizedBits;
  if (is_skipped) return solved;

  params.transform = select_transform(recipe, sublayer, params, tensors, statistics);
  const AttentionSamples samples(sublayer, params, tensors, statistics);
  for (const Operand operand : {kQueries, kKeys, kValues}) {
    ActivationStatistics activations = compute_activation_statistics(samples.get_rows(operand).flatten(1));
    if (recipe.method != Method::refined) {
      // The only transform here is a sign flip, so the per-channel extrema over all rows remain exact.
      const ActivationStatistics& untransformed = statistics.operands[operand];
      const at::Tensor extrema =
          at::stack({untransformed.channel_mins, untransformed.channel_maxes}).unflatten(1, {sublayer.num_heads, -1});
      activations.channel_mins = activations.channel_maxes =
          params.transform ? params.transform->get_operand_transform(operand).apply(extrema) : extrema;
    }
    // Values use a static scale, because a per-token scale cannot be factored out of the sum in A V.
    params.quantizers[operand] = uses_per_token_scales(recipe) && operand != kValues
                                     ? fit_per_token_quantizer(samples.get_rows(operand), bits.operands[operand])
                                     : fit_static_quantizer(activations, bits.operands[operand], recipe.method);
  }
  params.softmax = fit_softmax_params(recipe, samples, bits.softmax, solved.tau_candidates);
  return solved;
}

}  // namespace espalier::sam
