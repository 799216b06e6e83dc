#pragma once

#include "core/backend/backend.h"
#include "core/solvers/hessian.h"
#include "core/solvers/problem.h"

namespace espalier {

/// Solves each layer for its LayerConfig, with the method, damping and mask block size of `recipe`.
std::vector<LayerSolution> solve_layers(const Backend& backend, const SolverProblem& problem, const Recipe& recipe);

/// Adds the error maps to `solutions` that another tool found. Those of skipped layers may be empty.
std::vector<LayerSolution> score_solutions(const Backend& backend, const SolverProblem& problem, double damping,
                                           std::vector<LayerSolution> solutions);

/// The objective of `recipe.method`, with the columns in their original order.
Objective make_objective(const Backend& backend, const SolverProblem& problem, const Recipe& recipe);

/// Solves one layer with only the OBS update, which is fast for any objective. `original_weights` has the model dtype.
LayerSolution solve_with_obs(const Backend& backend, const Objective& objective, const at::Tensor& original_weights,
                             const LayerConfig& layer_config, int mask_block_size);

/// The mean squared output of each row of the original weights.
at::Tensor compute_output_second_moment(const Backend& backend, const SolverProblem& problem);

}  // namespace espalier
