#pragma once

#include <ATen/core/Tensor.h>

#include "core/backend/backend.h"

namespace espalier {

/// Accumulates H = X^T X / token count from chunks of X. Only the upper triangle is computed.
class HessianAccumulator {
 public:
  HessianAccumulator(Backend backend, std::int64_t in_features);

  /// `inputs` is [..., in_features].
  void add_batch(const at::Tensor& inputs);
  std::int64_t get_token_count() const { return token_count_; }
  /// Returns the full symmetric H.
  at::Tensor finalize() &&;

 private:
  Backend backend_;
  at::Tensor sum_;
  std::int64_t token_count_ = 0;
};

/// The damped H as L^T L, with L lower triangular. The U of GPTQ and SparseGPT, with U^T U = H^-1, is L^-T, so one
/// Cholesky factorization replaces their two factorizations and one inversion.
struct CholeskyFactor {
  at::Tensor lower;        ///< Row-major, with rows and columns in `permutation` order.
  at::Tensor permutation;  ///< The original column index at each OBS step (act-order), or undefined for the identity.
  double damping = 0;      ///< The value added to the diagonal, as a fraction of the diagonal's mean.
};

/// Multiplies `damping` by 10 until the factorization of the symmetric `hessian` is numerically stable.
CholeskyFactor factorize_hessian(const Backend& backend, const at::Tensor& hessian, double damping,
                                 const at::Tensor& permutation = {});

/// U's diagonal blocks, [blocks, block_size, block_size], the last padded with the identity. OBS needs only these.
at::Tensor invert_diagonal_blocks(const CholeskyFactor& factor, std::int64_t block_size);

/// The damped H^-1 in `permutation` order, at the precision of `backend.compute_dtype`.
at::Tensor compute_inverse(const Backend& backend, const CholeskyFactor& factor);

/// The diagonal of the damped H^-1, in the original column order.
at::Tensor compute_inverse_diagonal(const Backend& backend, const CholeskyFactor& factor);

/// Converts [rows, columns] to fp32 [permuted columns, rows], and back.
at::Tensor to_obs_layout(const at::Tensor& matrix, const at::Tensor& permutation);
at::Tensor from_obs_layout(const at::Tensor& matrix, const at::Tensor& permutation);

/// The objective of a method: tr(D H D^T), with D = weights - `target_weights` and the H of `factor`.
struct Objective {
  at::Tensor target_weights;  ///< fp32 [rows, columns].
  CholeskyFactor factor;
};

}  // namespace espalier
