#include "core/solvers/methods.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>
#include <span>

#include "core/backend/matmul.h"
#include "core/solvers/obs.h"
#include "core/solvers/pruning_masks.h"
#include "core/solvers/refined.h"

namespace espalier {
namespace {

/// All `layers` of `problem` have the same LayerConfig. `column_weights` serve the formats whose scales are searched.
ObsConfig make_obs_config(const Backend& backend, const SolverProblem& problem, std::span<const SolverLayer> layers,
                          const at::Tensor& weights, const at::Tensor& column_weights, int mask_block_size) {
  const at::ScalarType model_dtype = problem.weights.scalar_type();
  const LayerConfig& layer_config = layers.front().config;
  ObsConfig obs_config{
      .sparsity = layer_config.sparsity, .mask_block_size = mask_block_size, .model_dtype = model_dtype};
  for (const SolverLayer& layer : layers) obs_config.layer_row_counts.push_back(layer.row_count);
  if (const std::optional<QuantScheme>& scheme = layer_config.quant_scheme) {
    obs_config.quant_params =
        scheme->get_format().has_levels()
            ? search_quant_params(backend, weights, problem.make_search_settings(*scheme, column_weights))
            : fit_quant_params(weights, *scheme, model_dtype);
  }
  return obs_config;
}

std::vector<LayerSolution> split_by_layer(const ObsResult& result, const ObsConfig& obs_config, double damping) {
  // Resuming and exporting dequantize the stored codes, and must reproduce these weights bit for bit.
  const at::Tensor compressed_weights =
      round_to_dtype(obs_config.model_dtype,
                     obs_config.quant_params ? obs_config.quant_params->dequantize(result.codes) : result.weights);
  std::vector<LayerSolution> solutions;
  std::int64_t first_row = 0;
  for (const std::int64_t row_count : obs_config.layer_row_counts) {
    const auto slice_layer = [&](const at::Tensor& stacked) { return stacked.narrow(0, first_row, row_count); };
    LayerSolution& solution = solutions.emplace_back(LayerSolution{.weights = slice_layer(compressed_weights),
                                                                   .keep_mask = slice_layer(result.keep_mask),
                                                                   .error_map = slice_layer(result.errors).square_(),
                                                                   .damping = damping});
    if (obs_config.quant_params) {
      solution.quant_params = obs_config.quant_params->narrow_rows(first_row, row_count);
      solution.codes = slice_layer(result.codes);
    }
    first_row += row_count;
  }
  return solutions;
}

/// Returns `recipe`, with SparseGPT or GPTQ instead of `refined` if `problem` has too few effective samples.
Recipe resolve_solver_recipe(const SolverProblem& problem, Recipe recipe) {
  if (recipe.method == Method::refined && !has_enough_samples(problem.token_count, problem.distinct_fraction)) {
    const bool has_sparsity =
        std::ranges::any_of(problem.layers, [](const SolverLayer& layer) { return layer.config.sparsity.has_value(); });
    recipe.method = has_sparsity ? Method::sparsegpt : Method::gptq;
  }
  return recipe;
}

std::vector<LayerSolution> copy_skipped_layers(const SolverProblem& problem) {
  std::vector<LayerSolution> solutions;
  std::int64_t first_row = 0;
  for (const SolverLayer& layer : problem.layers) {
    solutions.push_back({.weights = problem.weights.narrow(0, first_row, layer.row_count)});
    first_row += layer.row_count;
  }
  return solutions;
}

/// The published methods (SparseGPT, GPTQ, Wanda, magnitude, RTN). All layers of a problem share one Cholesky factor.
class BaselineSolver {
 public:
  BaselineSolver(const Backend& backend, const SolverProblem& problem, const Recipe& recipe)
      : backend_(backend),
        problem_(problem),
        recipe_(recipe),
        factor_(factorize_hessian(backend, problem.hessian, recipe.damping,
                                  recipe.method == Method::gptq
                                      ? problem.hessian.diagonal().argsort(/*stable=*/true, 0, /*descending=*/true)
                                      : at::Tensor())),
        inverse_diagonal_(compute_inverse_diagonal(backend, factor_)) {}

  /// Solves `layers`, which have the same LayerConfig, in one OBS update.
  void solve_stacked(std::span<const SolverLayer> layers, const at::Tensor& original_weights,
                     std::vector<LayerSolution>& solutions) const {
    const at::Tensor weights = original_weights.to(at::kFloat);
    const bool uses_obs = recipe_.method == Method::sparsegpt || recipe_.method == Method::gptq;
    const at::Tensor second_moment = problem_.hessian.diagonal();
    const ObsConfig obs_config =
        make_obs_config(backend_, problem_, layers, weights, uses_obs ? second_moment : at::ones_like(second_moment),
                        recipe_.mask_block_size);
    const at::Tensor keep_mask = make_initial_mask(weights, layers.front().config.quant_scheme);
    const ObsResult result = uses_obs ? run_obs_update(backend_, weights, keep_mask, factor_, obs_config)
                                      : solve_without_update(weights, keep_mask, obs_config);
    for (const LayerSolution& solution : split_by_layer(result, obs_config, factor_.damping)) {
      solutions.emplace_back(solution).inverse_diagonal = inverse_diagonal_;
    }
  }

 private:
  /// Magnitude, Wanda and round-to-nearest, which do not update the remaining weights to compensate for errors.
  ObsResult solve_without_update(const at::Tensor& weights, const at::Tensor& keep_mask,
                                 const ObsConfig& obs_config) const {
    ObsResult result{.keep_mask = keep_mask};
    if (obs_config.sparsity) {
      const bool is_wanda = recipe_.method == Method::wanda;
      const std::vector<at::Tensor> scores = (is_wanda ? weights * problem_.hessian.diagonal().sqrt() : weights)
                                                 .split_with_sizes(obs_config.layer_row_counts);
      const std::vector<at::Tensor> masks = result.keep_mask.split_with_sizes(obs_config.layer_row_counts);
      for (std::size_t layer = 0; layer < scores.size(); ++layer) {
        if (is_wanda && !obs_config.sparsity->is_structured()) {
          prune_lowest_per_row(backend_, scores[layer], obs_config.sparsity->fraction, masks[layer]);
        } else {
          prune_lowest(backend_, scores[layer], *obs_config.sparsity, masks[layer]);
        }
      }
    }
    if (obs_config.quant_params) result.codes = obs_config.quant_params->quantize(weights);
    result.weights = round_to_dtype(obs_config.model_dtype, obs_config.quant_params
                                                                ? obs_config.quant_params->dequantize(result.codes)
                                                                : weights * result.keep_mask);
    result.errors = compute_obs_errors(backend_, weights - result.weights, factor_);
    return result;
  }

  const Backend& backend_;
  const SolverProblem& problem_;
  const Recipe& recipe_;
  CholeskyFactor factor_;
  at::Tensor inverse_diagonal_;
};

}  // namespace

std::vector<LayerSolution> solve_layers(const Backend& backend, const SolverProblem& problem, const Recipe& requested) {
  if (std::ranges::all_of(problem.layers, &LayerConfig::is_skipped, &SolverLayer::config))
    return copy_skipped_layers(problem);
  const Recipe recipe = resolve_solver_recipe(problem, requested);
  if (recipe.method == Method::refined) return solve_refined(backend, problem, recipe.damping);

  const BaselineSolver solver(backend, problem, recipe);
  std::vector<LayerSolution> solutions;
  std::int64_t first_row = 0;
  for (auto first = problem.layers.begin(), end = first; first != problem.layers.end(); first = end) {
    const bool is_skipped = first->config.is_skipped();
    std::int64_t row_count = (end++)->row_count;
    while (!is_skipped && end != problem.layers.end() && end->config == first->config) row_count += (end++)->row_count;
    const at::Tensor weights = problem.weights.narrow(0, first_row, row_count);
    if (is_skipped) {
      solutions.push_back({.weights = weights});
    } else {
      solver.solve_stacked({first, end}, weights, solutions);
    }
    first_row += row_count;
  }
  return solutions;
}

std::vector<LayerSolution> score_solutions(const Backend& backend, const SolverProblem& problem, double damping,
                                           std::vector<LayerSolution> solutions) {
  const CholeskyFactor factor = factorize_hessian(backend, problem.hessian, damping);
  const at::Tensor inverse_diagonal = compute_inverse_diagonal(backend, factor);
  for (const auto& [layer, original, solution] :
       std::views::zip(problem.layers, copy_skipped_layers(problem), solutions)) {
    if (layer.config.is_skipped()) {
      solution = original;
      continue;
    }
    solution.error_map =
        compute_obs_errors(backend, original.weights.to(at::kFloat) - solution.weights, factor).square_();
    solution.damping = factor.damping;
    solution.inverse_diagonal = inverse_diagonal;
  }
  return solutions;
}

Objective make_objective(const Backend& backend, const SolverProblem& problem, const Recipe& recipe) {
  if (resolve_solver_recipe(problem, recipe).method == Method::refined)
    return make_refined_objective(backend, problem, recipe.damping);
  return {problem.weights.to(at::kFloat), factorize_hessian(backend, problem.hessian, recipe.damping)};
}

LayerSolution solve_with_obs(const Backend& backend, const Objective& objective, const at::Tensor& original_weights,
                             const LayerConfig& layer_config, int mask_block_size) {
  if (layer_config.is_skipped()) return {.weights = original_weights};
  const SolverLayer layer{original_weights.size(0), layer_config};
  const ObsConfig obs_config =
      make_obs_config(backend, {.weights = original_weights}, {&layer, 1}, objective.target_weights,
                      objective.factor.lower.square().sum(0), mask_block_size);
  const ObsResult result = run_obs_update(backend, objective.target_weights,
                                          make_initial_mask(original_weights.to(at::kFloat), layer_config.quant_scheme),
                                          objective.factor, obs_config);
  return split_by_layer(result, obs_config, objective.factor.damping).front();
}

at::Tensor compute_output_second_moment(const Backend& backend, const SolverProblem& problem) {
  // H is symmetric, so its lower triangle with a halved diagonal gives w^T H w / 2.
  const at::Tensor lower_triangle = problem.hessian.tril();
  lower_triangle.diagonal().div_(2);
  const at::Tensor columns = transpose_copy(problem.weights);
  return PackedMatrix(backend, columns).matmul_lower_triangular(lower_triangle).mul_(columns).sum(0).mul_(2);
}

}  // namespace espalier
