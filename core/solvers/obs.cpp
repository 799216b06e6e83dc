#include "core/solvers/obs.h"

#include <ATen/ATen.h>

#include "core/backend/cpu_threads.h"
#include "core/backend/kernel_launch.h"
#include "core/backend/matmul.h"
#include "core/solvers/pruning_masks.h"

namespace espalier {
namespace {

constexpr std::int64_t kDefaultBlockSize = 128;
static_assert(Sparsity::kMaxGroupSize <= kernels::kMaxGroupSize);

std::int64_t get_block_size(const ObsConfig& config) {
  if (!config.sparsity) return kDefaultBlockSize;
  if (!config.sparsity->is_structured()) return config.mask_block_size;
  const std::int64_t group_size = config.sparsity->group_size;
  return std::max(group_size, kDefaultBlockSize / group_size * group_size);
}

int get_dropped_mantissa_bits(at::ScalarType dtype) {
  if (dtype == at::kFloat) return 0;
  return dtype == at::kHalf ? 13 : 16;
}

/// Holds a layer in the kernel's layout, [permuted columns, rows].
class ObsSolver {
 public:
  ObsSolver(const Backend& backend, const at::Tensor& weights, const at::Tensor& keep_mask,
            const CholeskyFactor& factor, const ObsConfig& config)
      : backend_(backend.with_compute_dtype(at::kFloat)),
        factor_(factor),
        config_(config),
        weights_(to_obs_layout(weights, factor.permutation)),
        keep_mask_(to_obs_layout(keep_mask, factor.permutation)),
        deltas_(weights_.clone()),
        errors_(at::empty_like(weights_)) {
    if (!config.quant_params) return;
    const std::int64_t column_count = weights_.size(0);
    const at::Tensor permutation = factor.permutation.defined()
                                       ? factor.permutation
                                       : at::arange(column_count, weights_.options().dtype(at::kLong));
    group_indices_ = at::floor_divide(permutation, column_count / config.quant_params->scales.size(1));
    scales_ = transpose_copy(config.quant_params->compute_scales());
    zero_points_ =
        transpose_copy(has_levels() ? config.quant_params->compute_offsets() : config.quant_params->zero_points);
    levels_ = config.quant_params->get_level_set();
    codes_ = at::empty_like(weights_);
  }

  ObsResult solve() {
    const std::int64_t column_count = weights_.size(0);
    const std::int64_t block_size = std::min(get_block_size(config_), column_count);
    const std::int64_t padding =
        (ceil_div(block_size, kernels::kObsTileWidth) + 1) * kernels::kObsTileWidth - block_size;
    const at::Tensor inverses =
        at::constant_pad_nd(invert_diagonal_blocks(factor_, block_size), {0, padding}).contiguous();
    const at::Tensor pivots = factor_.lower.diagonal().contiguous();
    for (std::int64_t first_column = 0; first_column < column_count; first_column += block_size) {
      backend_.throw_if_stopped();
      const std::int64_t block_column_count = std::min(block_size, column_count - first_column);
      const at::Tensor inverse =
          inverses[first_column / block_size].slice(0, 0, block_column_count).slice(1, 0, block_column_count);
      if (first_column > 0) apply_pending_updates(first_column, inverse);
      if (config_.sparsity && !config_.sparsity->is_structured())
        select_mask(first_column, pivots.narrow(0, first_column, block_column_count));
      update_block(first_column, inverse);
      deltas_.narrow(0, first_column, block_column_count).sub_(weights_.narrow(0, first_column, block_column_count));
    }
    deltas_.reset();
    if (has_levels()) codes_ = config_.quant_params->encode_levels(codes_);

    const auto restore_layout = [&](at::Tensor& matrix) {
      return matrix.defined() ? from_obs_layout(std::exchange(matrix, {}), factor_.permutation) : matrix;
    };
    return {restore_layout(weights_), restore_layout(keep_mask_), restore_layout(codes_), restore_layout(errors_)};
  }

 private:
  bool has_levels() const { return config_.quant_params && config_.quant_params->level_format != nullptr; }

  /// Block b starts from W_b + (W - W')_<b R_<b,b U_bb, with R = L^T. GPTQ and SparseGPT get the same values by
  /// updating all later columns after each block, which requires all of U.
  void apply_pending_updates(std::int64_t first_column, const at::Tensor& inverse) const {
    const std::int64_t block_column_count = inverse.size(0);
    const at::Tensor off_diagonal_block =
        factor_.lower.narrow(0, first_column, block_column_count).slice(1, 0, first_column);
    const at::Tensor pending = PackedMatrix(backend_, deltas_.slice(0, 0, first_column)).matmul(off_diagonal_block);
    PackedMatrix(backend_, pending)
        .accumulate_matmul(inverse.t(), weights_.narrow(0, first_column, block_column_count));
  }

  /// The saliency w^2 / U_jj^2 has the same ordering as |w| L_jj.
  void select_mask(std::int64_t first_column, const at::Tensor& pivots) const {
    const std::int64_t block_column_count = pivots.size(0);
    std::int64_t row = 0;
    for (const std::int64_t row_count : config_.layer_row_counts) {
      const auto slice_block = [&](const at::Tensor& matrix) {
        return matrix.narrow(0, first_column, block_column_count).narrow(1, row, row_count);
      };
      prune_lowest(backend_, slice_block(weights_), pivots,
                   compute_pruned_count(config_.sparsity->fraction, first_column * row_count,
                                        (first_column + block_column_count) * row_count),
                   slice_block(keep_mask_));
      row += row_count;
    }
  }

  void update_block(std::int64_t first_column, const at::Tensor& inverse) const {
    const std::int64_t row_count = weights_.size(1);
    const auto get_block_data = [&](const at::Tensor& matrix) {
      return matrix.data_ptr<float>() + first_column * row_count;
    };
    kernels::ObsBlock block{.row_count = row_count,
                            .column_count = static_cast<int>(inverse.size(0)),
                            .weights = get_block_data(weights_),
                            .keep_mask = get_block_data(keep_mask_),
                            .errors = get_block_data(errors_),
                            .inverse_factor = inverse.const_data_ptr<float>(),
                            .inverse_factor_stride = static_cast<int>(inverse.stride(0)),
                            .pruned_count = config_.sparsity ? config_.sparsity->pruned_count : 0,
                            .group_size = config_.sparsity ? config_.sparsity->group_size : 0};
    if (config_.quant_params) {
      block.codes = get_block_data(codes_);
      block.scales = scales_.const_data_ptr<float>();
      block.zero_points = zero_points_.const_data_ptr<float>();
      block.group_indices = group_indices_.const_data_ptr<std::int64_t>() + first_column;
      block.max_code = config_.quant_params->get_max_code();
      block.dropped_mantissa_bits = get_dropped_mantissa_bits(config_.model_dtype);
      block.has_levels = has_levels();
      block.levels = levels_;
    }
    launch_kernel(backend_, block);
  }

  Backend backend_;
  const CholeskyFactor& factor_;
  const ObsConfig& config_;
  at::Tensor weights_;
  at::Tensor keep_mask_;
  at::Tensor deltas_;  ///< W - W' for the processed columns, and W for the rest.
  at::Tensor errors_;
  at::Tensor codes_;
  at::Tensor scales_;
  at::Tensor zero_points_;
  at::Tensor group_indices_;
  kernels::LevelSet levels_{};
};

}  // namespace

ObsResult run_obs_update(const Backend& backend, const at::Tensor& weights, const at::Tensor& keep_mask,
                         const CholeskyFactor& factor, const ObsConfig& config) {
  return ObsSolver(backend, weights, keep_mask, factor, config).solve();
}

at::Tensor compute_obs_errors(const Backend& backend, const at::Tensor& delta, const CholeskyFactor& factor) {
  const PackedMatrix packed_delta(backend.with_compute_dtype(at::kFloat), to_obs_layout(delta, factor.permutation));
  return from_obs_layout(packed_delta.matmul_lower_triangular(factor.lower), factor.permutation);
}

}  // namespace espalier
