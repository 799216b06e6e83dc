#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <vector>

#include "core/backend/backend.h"
#include "core/backend/matmul.h"
#include "core/solvers/hessian.h"
#include "core/solvers/problem.h"

namespace espalier {

/// Caches (H + rho I)^-1 per `rho` for the layers with a common input. H is scaled to a unit diagonal.
class ShiftedInverseCache {
 public:
  ShiftedInverseCache(Backend backend, at::Tensor hessian)
      : backend_(std::move(backend)), hessian_(std::move(hessian)) {}

  const PackedMatrix& get_inverse(double rho);

 private:
  Backend backend_;
  at::Tensor hessian_;
  std::map<double, PackedMatrix> inverses_;
};

/// Minimizes tr(G D H D^T), with D = V - target_weights, over V in a constraint set that the caller projects onto.
/// G and H have unit diagonals, so the Euclidean projection is a good approximation.
class AdmmSolver {
 public:
  /// `inverse_fisher_blocks` are those of OutputFisher. `initial_weights` is the initial V.
  AdmmSolver(const Backend& backend, ShiftedInverseCache& inverses,
             const std::vector<at::Tensor>& inverse_fisher_blocks, at::Tensor target_weights,
             const at::Tensor& initial_weights);

  /// Sets the penalty `rho` and returns the point to project.
  const at::Tensor& begin_iteration(double rho);
  /// Updates the primal and dual variables. Overwrites `projected`.
  void end_iteration(const at::Tensor& projected);

  /// V, which is near the constraint set but not in it.
  at::Tensor get_estimate() const { return target_weights_.add(delta_); }

 private:
  void accumulate_fisher_matmul(const at::Tensor& matrix, const at::Tensor& accumulator) const;

  const Backend& backend_;
  ShiftedInverseCache& inverses_;
  const std::vector<at::Tensor>& inverse_fisher_blocks_;
  at::Tensor target_weights_;
  at::Tensor delta_;
  at::Tensor dual_;  ///< Between `begin_iteration` and `end_iteration`, holds the point to project.
  double rho_ = 1;
};

inline constexpr int kPruningIterations = 12;
inline constexpr int kQuantizationIterations = 16;

/// With fewer effective samples, the Fisher and reference output statistics increase the error, so `refined` falls
/// back to GPTQ or SparseGPT.
inline constexpr double kMinRefinedSampleCount = 100;

/// Whether `refined` applies. `distinct_fraction` discounts repeated text.
inline bool has_enough_samples(std::int64_t token_count, double distinct_fraction) {
  return distinct_fraction * static_cast<double>(token_count) >= kMinRefinedSampleCount;
}

/// The `refined` method. Minimizes tr(G D H D^T), where D is the difference from the weights that best reproduce the
/// reference model's outputs. G lets errors be compensated across rows, as H does across columns.
std::vector<LayerSolution> solve_refined(const Backend& backend, const SolverProblem& problem, double damping);

Objective make_refined_objective(const Backend& backend, const SolverProblem& problem, double damping);

/// One of OutputFisher::inverse_fisher_blocks, from a diagonal block `covariance` of G estimated with `sample_count`
/// effective samples.
at::Tensor compute_inverse_fisher_block(const Backend& backend, const at::Tensor& covariance, double sample_count);

}  // namespace espalier
