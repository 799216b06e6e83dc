#include "core/solvers/refined.h"

#include <ATen/ATen.h>

#include <cmath>

#include "core/backend/kernel_launch.h"
#include "core/solvers/hessian.h"
#include "core/solvers/obs.h"
#include "core/solvers/pruning_masks.h"

namespace espalier {
namespace {

// The constants were tuned on held-out C4 with SmolLM2-135M; docs/methods.md has the ablation of each step.

/// The ADMM penalty and the ridge coefficient, relative to H's unit diagonal. They are equal so as to share an inverse.
constexpr double kPenalty = 1;
constexpr int kMaskSelectionIterations = 9;
constexpr int kSoftProjectionIterations = 13;
/// More damping would also suppress H's few dominant eigenvectors, which any sample estimates well.
constexpr double kMaxDamping = 10;

/// A low penalty lets weights move between quantization levels, and a high one then makes them converge.
double get_quantization_penalty(int iteration) {
  return iteration < 6 ? 0.1 : iteration < 11 ? 0.5 : kPenalty;
}

/// A covariance estimated from few samples per dimension is mostly noise, so damping grows with this ratio.
double compute_dimension_to_sample_ratio(const at::Tensor& covariance, double sample_count) {
  return static_cast<double>(covariance.size(0)) / sample_count;
}

/// With about a hundred effective samples or fewer, even the second moments of single channels are unreliable. This is
/// the weight, from 0 to 1, of the prior that all channels have equal variance and the original weights are optimal.
double compute_prior_weight(double sample_count) {
  constexpr double kHalfWeightSampleCount = 128;
  return 1 / (1 + std::pow(sample_count / kHalfWeightSampleCount, 2));
}

/// The additive floor gives a channel that is always zero a nonzero scale.
at::Tensor compute_input_scales(const at::Tensor& second_moment, double sample_count) {
  return (second_moment + (1e-8 + 0.2 * compute_prior_weight(sample_count)) * second_moment.mean() + 1e-30).sqrt_();
}

/// Uses a higher floor, because an output with no gradient on the calibration data may matter on other data.
at::Tensor compute_output_scales(const at::Tensor& second_moment, double sample_count) {
  return (second_moment + (0.01 + 0.7 * compute_prior_weight(sample_count)) * second_moment.mean() + 1e-30).sqrt_();
}

/// Scales `covariance` to a unit diagonal and shrinks the off-diagonal elements as adding damping x diag would.
at::Tensor compute_correlation(const at::Tensor& covariance, const at::Tensor& scales, double damping) {
  at::Tensor result = (covariance / scales).div_(scales.unsqueeze(1) * (1 + damping));
  result.diagonal().fill_(1);
  return result;
}

/// The ADMM inputs of one layer. Weights x `scales` are in the basis in which G and H have unit diagonals.
struct ScaledLayer {
  const std::vector<at::Tensor>& inverse_fisher_blocks;
  at::Tensor scales;
  at::Tensor target_weights;
};

/// The quantization levels of every weight of a `ScaledLayer`. A pruned weight's only level is zero.
class ScaledLevels {
 public:
  ScaledLevels(const WeightQuantParams& params, const at::Tensor& masked_scales)
      : levels_(params.get_level_set()),
        scales_(multiply_by_group(masked_scales, params.compute_scales())),
        offsets_(multiply_by_group(masked_scales, params.compute_offsets())) {}

  /// See `kernels::SoftProjection`.
  at::Tensor project_weights(const Backend& backend, const at::Tensor& weights, double fraction) const {
    const at::Tensor values = weights.contiguous();
    at::Tensor results = at::empty_like(values);
    launch_kernel(backend, kernels::SoftProjection{levels_, static_cast<float>(fraction), values.numel(),
                                                   values.const_data_ptr<float>(), scales_.const_data_ptr<float>(),
                                                   offsets_.const_data_ptr<float>(), results.data_ptr<float>()});
    return results;
  }

 private:
  static at::Tensor multiply_by_group(const at::Tensor& matrix, const at::Tensor& factors) {
    return (matrix.unflatten(1, {factors.size(1), -1}) * factors.unsqueeze(2)).contiguous();
  }

  kernels::LevelSet levels_;
  at::Tensor scales_;
  at::Tensor offsets_;
};

class RefinedSolver {
 public:
  RefinedSolver(const Backend& backend, const SolverProblem& problem, double damping)
      : backend_(backend),
        problem_(problem),
        sample_count_(problem.distinct_fraction * static_cast<double>(problem.token_count)),
        damping_(damping +
                 std::min(kMaxDamping, 1.5 * compute_dimension_to_sample_ratio(problem.hessian, sample_count_))),
        column_scales_(compute_input_scales(problem.hessian.diagonal(), sample_count_)),
        hessian_(compute_correlation(problem.hessian, column_scales_, damping_)),
        inverses_(backend, hessian_),
        factor_(factorize_hessian(backend, hessian_, 0)) {
    factor_.lower.mul_(column_scales_ * std::sqrt(1 + damping_));
    factor_.damping += damping;
  }

  const CholeskyFactor& get_factor() const { return factor_; }

  /// Returns W + (1 - prior weight) C (H + lambda diag H)^-1, a ridge regression with C = E[(y_reference - y) x^T].
  at::Tensor compute_target_weights(const at::Tensor& original_weights, const at::Tensor& error_input_covariance) {
    return inverses_.get_inverse(kPenalty)
        .matmul(error_input_covariance / column_scales_)
        .div_(column_scales_ * ((1 + damping_) / (1 - compute_prior_weight(sample_count_))))
        .add_(original_weights);
  }

  LayerSolution solve_layer(const SolverLayer& layer, const at::Tensor& original_weights,
                            const at::Tensor& error_input_covariance) {
    const at::ScalarType model_dtype = original_weights.scalar_type();
    const at::Tensor target_weights = compute_target_weights(original_weights, error_input_covariance);
    const at::Tensor row_scales = compute_output_scales(layer.output_fisher.row_weights, sample_count_);
    const at::Tensor scales = at::outer(row_scales / row_scales.mean(), column_scales_);
    const ScaledLayer scaled{layer.output_fisher.inverse_fisher_blocks, scales, target_weights * scales};

    LayerSolution solution{.weights = target_weights,
                           .keep_mask = make_initial_mask(original_weights, layer.config.quant_scheme),
                           .damping = factor_.damping};
    if (layer.config.sparsity) prune_layer(scaled, *layer.config.sparsity, solution);
    if (layer.config.quant_scheme) quantize_layer(scaled, layer.config, model_dtype, solution);
    solution.weights = round_to_dtype(model_dtype, solution.weights);
    solution.error_map = compute_obs_errors(backend_, target_weights - solution.weights, factor_).square_();
    return solution;
  }

 private:
  /// Unstructured sparsity follows a cubic schedule so that the weights can adapt. N:M does not benefit from one.
  void prune_layer(const ScaledLayer& layer, const Sparsity& sparsity, LayerSolution& solution) {
    const at::Tensor initial_mask = solution.keep_mask;
    AdmmSolver admm(backend_, inverses_, layer.inverse_fisher_blocks, layer.target_weights, layer.target_weights);
    for (int iteration = 0; iteration < kPruningIterations; ++iteration) {
      const at::Tensor& unprojected = admm.begin_iteration(kPenalty);
      if (iteration < kMaskSelectionIterations) {
        Sparsity scheduled_sparsity = sparsity;
        if (!sparsity.is_structured())
          scheduled_sparsity.fraction *= 1 - std::pow(1 - (iteration + 1.0) / kMaskSelectionIterations, 3);
        solution.keep_mask = initial_mask.clone();
        prune_lowest(backend_, unprojected, scheduled_sparsity, solution.keep_mask);
      }
      admm.end_iteration(unprojected * solution.keep_mask);
    }
    solution.weights = (admm.begin_iteration(kPenalty) / layer.scales).mul_(solution.keep_mask);
  }

  /// Weights near a quantization level are projected first. The others compensate until they are projected too.
  void quantize_layer(const ScaledLayer& layer, const LayerConfig& layer_config, at::ScalarType model_dtype,
                      LayerSolution& solution) {
    solution.weights = solution.weights * solution.keep_mask;
    const WeightQuantParams quant_params = search_quant_params(
        backend_, solution.weights, problem_.make_search_settings(*layer_config.quant_scheme, column_scales_.square()));
    const ScaledLevels levels(quant_params, layer.scales * solution.keep_mask);

    AdmmSolver admm(backend_, inverses_, layer.inverse_fisher_blocks, layer.target_weights,
                    solution.weights.mul_(layer.scales));
    for (int iteration = 0; iteration < kQuantizationIterations; ++iteration) {
      const at::Tensor& unprojected = admm.begin_iteration(get_quantization_penalty(iteration));

      admm.end_iteration(levels.project_weights(backend_, unprojected, (iteration + 1.0) / kSoftProjectionIterations));
    }

    // The OBS update rounds the unconverged weights, and moves the residual error out of H's dominant eigenvectors.
    const ObsConfig obs_config{.quant_params = quant_params, .model_dtype = model_dtype};
    solution.codes =
        run_obs_update(backend_, admm.get_estimate().div_(layer.scales), solution.keep_mask, factor_, obs_config).codes;
    solution.quant_params = quant_params;
    solution.weights = quant_params.dequantize(solution.codes);
  }

  const Backend& backend_;
  const SolverProblem& problem_;
  double sample_count_;
  double damping_;
  at::Tensor column_scales_;
  at::Tensor hessian_;
  ShiftedInverseCache inverses_;
  CholeskyFactor factor_;
};

}  // namespace

const PackedMatrix& ShiftedInverseCache::get_inverse(double rho) {
  if (!inverses_.contains(rho))
    inverses_.try_emplace(rho, backend_, compute_inverse(backend_, factorize_hessian(backend_, hessian_, rho)));
  return inverses_.at(rho);
}

AdmmSolver::AdmmSolver(const Backend& backend, ShiftedInverseCache& inverses,
                       const std::vector<at::Tensor>& inverse_fisher_blocks, at::Tensor target_weights,
                       const at::Tensor& initial_weights)
    : backend_(backend),
      inverses_(inverses),
      inverse_fisher_blocks_(inverse_fisher_blocks),
      target_weights_(std::move(target_weights)),
      delta_(initial_weights - target_weights_),
      dual_(at::zeros_like(target_weights_)) {}

const at::Tensor& AdmmSolver::begin_iteration(double rho) {
  if (rho != rho_) dual_.mul_(rho_ / rho);
  rho_ = rho;
  return dual_.add_(target_weights_).add_(delta_);
}

// The new D solves G D H + rho D = rho T, where T = projected - dual - target_weights. An exact solution needs the
// eigenvectors of both G and H, so this takes one damped alternating-direction (ADI) step instead:
//   D <- (1 - 2w) D + 2w (K D + rho (D + K (T - 2D)) (H + rho)^-1),  with K = (G + I)^-1.
void AdmmSolver::end_iteration(const at::Tensor& projected) {
  constexpr double kStepSize = 0.75;
  const at::Tensor right_hand_side = projected.sub_(dual_.sub_(projected)).sub_(target_weights_);
  if (inverse_fisher_blocks_.empty()) {
    delta_ = inverses_.get_inverse(rho_).matmul(right_hand_side.mul_(rho_));
    return;
  }
  at::Tensor next_delta = delta_ * (0.5 / kStepSize - 1);
  accumulate_fisher_matmul(delta_, next_delta);
  accumulate_fisher_matmul(right_hand_side.sub_(delta_, 2), delta_);
  inverses_.get_inverse(rho_).accumulate_matmul(delta_.mul_(rho_), next_delta);
  delta_ = next_delta.mul_(2 * kStepSize);
}

void AdmmSolver::accumulate_fisher_matmul(const at::Tensor& matrix, const at::Tensor& accumulator) const {
  std::int64_t first_row = 0;
  for (const at::Tensor& fisher_block : inverse_fisher_blocks_) {
    PackedMatrix(backend_, matrix.narrow(0, first_row, fisher_block.size(0)))
        .accumulate_matmul(fisher_block, accumulator.narrow(0, first_row, fisher_block.size(0)));
    first_row += fisher_block.size(0);
  }
}

std::vector<LayerSolution> solve_refined(const Backend& backend, const SolverProblem& problem, double damping) {
  RefinedSolver solver(backend, problem, damping);
  const at::Tensor diagonal = compute_inverse_diagonal(backend, solver.get_factor());
  std::vector<LayerSolution> solutions;
  std::int64_t first_row = 0;
  for (const SolverLayer& layer : problem.layers) {
    const at::Tensor weights = problem.weights.narrow(0, first_row, layer.row_count);
    solutions.push_back(
        layer.config.is_skipped()
            ? LayerSolution{.weights = weights}
            : solver.solve_layer(layer, weights, problem.error_input_covariance.narrow(0, first_row, layer.row_count)));
    solutions.back().inverse_diagonal = diagonal;
    first_row += layer.row_count;
  }
  return solutions;
}

Objective make_refined_objective(const Backend& backend, const SolverProblem& problem, double damping) {
  RefinedSolver solver(backend, problem, damping);
  return {solver.compute_target_weights(problem.weights, problem.error_input_covariance), solver.get_factor()};
}

at::Tensor compute_inverse_fisher_block(const Backend& backend, const at::Tensor& covariance, double sample_count) {
  const double damping = 0.2 + 2 * compute_dimension_to_sample_ratio(covariance, sample_count);
  const at::Tensor scaled =
      compute_correlation(covariance, compute_output_scales(covariance.diagonal(), sample_count), damping);
  return compute_inverse(backend, factorize_hessian(backend, scaled, 1)).to(at::kBFloat16);
}

}  // namespace espalier
