#include "core/solvers/hessian.h"

#include <ATen/ATen.h>

#include <utility>

#include "core/backend/cpu_threads.h"
#include "core/backend/matmul.h"

namespace espalier {
namespace {

constexpr double kMinRetryDamping = 1e-4;
constexpr double kMaxRetryDamping = 1e3;
/// A squared pivot below this fraction of its diagonal element is dominated by rounding error.
constexpr double kMinPivotRatio = 1e-5;

/// Overwrites the upper triangle with C, where C^T C = `matrix`. The CPU uses a blocked algorithm, so that nearly all
/// the work is in matmuls, which are faster than LAPACK's and can be cancelled.
bool factorize_in_place(const Backend& backend, const at::Tensor& matrix) {
  const at::NoTF32Guard full_precision;
  const Backend fp32_backend = backend.with_compute_dtype(at::kFloat);
  const std::int64_t size = matrix.size(0);
  const std::int64_t block_size = backend.is_gpu() ? size : 128;
  for (std::int64_t first_row = 0; first_row < size; first_row += block_size) {
    const std::int64_t row_count = std::min(block_size, size - first_row);
    const at::Tensor panel = matrix.narrow(0, first_row, row_count).slice(1, first_row);
    if (first_row > 0) {
      const at::Tensor previous_rows = matrix.slice(0, 0, first_row).slice(1, first_row);
      PackedMatrix(fp32_backend, previous_rows)
          .accumulate_matmul(transpose_copy(previous_rows.slice(1, 0, row_count)).neg_(), panel);
    }
    // LAPACK's matrices are column-major, so the transposes cost nothing.
    const auto [diagonal_block, error_info] = at::linalg_cholesky_ex(panel.slice(1, 0, row_count).t());
    if (error_info.item<int>() != 0) return false;
    panel.slice(1, 0, row_count).copy_(diagonal_block.t());
    if (row_count < panel.size(1)) {
      const at::Tensor off_diagonal = panel.slice(1, row_count);
      const at::Tensor inverse = at::linalg_solve_triangular(diagonal_block, at::eye(row_count), /*upper=*/false);
      off_diagonal.copy_(PackedMatrix(fp32_backend, off_diagonal).matmul_lower_triangular(inverse));
    }
  }
  return true;
}

/// Computes U^T = L^-1, one block of rows at a time.
at::Tensor invert_lower(const Backend& backend, const CholeskyFactor& factor) {
  const Backend fp32_backend = backend.with_compute_dtype(at::kFloat);
  const std::int64_t size = factor.lower.size(0);
  const std::int64_t block_size = std::min<std::int64_t>(backend.is_gpu() ? 512 : 128, size);
  // Multiplying the finished rows in column panels skips the zeros above the diagonal.
  const std::int64_t panel_width = (backend.is_gpu() ? 8 : 2) * block_size;
  const at::Tensor diagonal_blocks = invert_diagonal_blocks(factor, block_size);

  at::Tensor inverse = at::zeros_like(factor.lower);
  for (std::int64_t first_row = 0; first_row < size; first_row += block_size) {
    const std::int64_t row_count = std::min(block_size, size - first_row);
    const at::Tensor diagonal_block =
        diagonal_blocks[first_row / block_size].slice(0, 0, row_count).slice(1, 0, row_count).t();
    const at::Tensor row_block = inverse.narrow(0, first_row, row_count);
    row_block.narrow(1, first_row, row_count).copy_(diagonal_block);
    if (first_row == 0) continue;
    const at::Tensor left =
        PackedMatrix(fp32_backend, factor.lower.narrow(0, first_row, row_count).slice(1, 0, first_row))
            .matmul(-diagonal_block);
    for (std::int64_t start = 0; start < first_row; start += panel_width) {
      const std::int64_t end = std::min(start + panel_width, first_row);
      PackedMatrix(fp32_backend, inverse.slice(0, start, first_row).slice(1, start, end))
          .accumulate_matmul(left.slice(1, start), row_block.slice(1, start, end));
    }
  }
  return inverse;
}

}  // namespace

HessianAccumulator::HessianAccumulator(Backend backend, std::int64_t in_features)
    : backend_(std::move(backend)), sum_(at::zeros({in_features, in_features}, backend_.get_float_options())) {}

void HessianAccumulator::add_batch(const at::Tensor& inputs) {
  const at::Tensor rows = inputs.flatten(0, -2);
  accumulate_upper_gram(backend_, rows, sum_);
  token_count_ += rows.size(0);
}

at::Tensor HessianAccumulator::finalize() && {
  return symmetrize_upper(std::exchange(sum_, {})).div_(token_count_);
}

CholeskyFactor factorize_hessian(const Backend& backend, const at::Tensor& hessian, double damping,
                                 const at::Tensor& permutation) {
  // L is the standard Cholesky factor of H with rows and columns reversed, reversed again.
  const at::Tensor reversed_permutation = permutation.defined() ? permutation.flip(0) : at::Tensor();
  const at::Tensor mean = hessian.diagonal().mean();
  const at::Tensor damping_scale = at::where(mean > 0, mean, 1);

  while (damping <= kMaxRetryDamping) {
    const at::Tensor matrix =
        permutation.defined()
            ? hessian.index_select(0, reversed_permutation).gather(1, reversed_permutation.expand_as(hessian))
            : hessian.flip({0, 1});
    const at::Tensor diagonal = matrix.diagonal().add_(damping_scale, damping).clone();
    if (factorize_in_place(backend, matrix) &&
        (matrix.diagonal().square() > kMinPivotRatio * diagonal).all().item<bool>()) {
      return {matrix.triu_().flip({0, 1}), permutation, damping};
    }
    damping = std::max(10 * damping, kMinRetryDamping);
  }
  throw std::runtime_error("the Cholesky factorization of the Hessian failed: the layer's inputs overflow");
}

at::Tensor invert_diagonal_blocks(const CholeskyFactor& factor, std::int64_t block_size) {
  const at::Tensor& lower = factor.lower;
  const at::NoTF32Guard full_precision;
  const std::int64_t size = lower.size(0);
  const std::int64_t full_block_count = size / block_size;
  const std::int64_t remainder = size % block_size;
  const at::Tensor identity = at::eye(block_size, lower.options());
  const at::Tensor blocks = identity.repeat({ceil_div(size, block_size), 1, 1});
  blocks.slice(0, 0, full_block_count)
      .copy_(lower.as_strided({full_block_count, block_size, block_size}, {block_size * (size + 1), size, 1}));
  if (remainder > 0)
    blocks[full_block_count]
        .slice(0, 0, remainder)
        .slice(1, 0, remainder)
        .copy_(lower.slice(0, -remainder).slice(1, -remainder));

  return at::linalg_solve_triangular(blocks.mT(), identity, /*upper=*/true);
}

at::Tensor compute_inverse(const Backend& backend, const CholeskyFactor& factor) {
  // Each temporary is as large as H, so it is freed immediately after use.
  at::Tensor inverse_factor = transpose_copy(invert_lower(backend, factor)).to(backend.compute_dtype);
  const at::Tensor gram_matrix = at::zeros_like(factor.lower);
  accumulate_upper_gram(backend, std::exchange(inverse_factor, {}), gram_matrix);
  return symmetrize_upper(gram_matrix);
}

at::Tensor compute_inverse_diagonal(const Backend& backend, const CholeskyFactor& factor) {
  const at::Tensor diagonal = invert_lower(backend, factor).square_().sum(1);
  return factor.permutation.defined() ? at::empty_like(diagonal).index_copy_(0, factor.permutation, diagonal)
                                      : diagonal;
}

at::Tensor to_obs_layout(const at::Tensor& matrix, const at::Tensor& permutation) {
  const at::Tensor columns = transpose_copy(matrix);
  return permutation.defined() ? columns.index_select(0, permutation) : columns;
}

at::Tensor from_obs_layout(const at::Tensor& matrix, const at::Tensor& permutation) {
  return transpose_copy(permutation.defined() ? matrix.index_select(0, permutation.argsort()) : matrix);
}

}  // namespace espalier
