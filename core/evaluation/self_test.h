#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "core/backend/backend.h"
#include "core/config/run_record.h"
#include "core/solvers/obs.h"

namespace espalier {

/// Naive Optimal Brain Surgeon, for testing: in double precision, one column at a time, downdating H^-1 after each.
/// It shares no code with the optimized OBS update, and uses no Cholesky factor.
inline ObsResult run_naive_obs(const at::Tensor& original_weights, const at::Tensor& damped_hessian,
                               const at::Tensor& order, const ObsConfig& plan) {
  const std::int64_t rows = original_weights.size(0);
  const std::int64_t columns = original_weights.size(1);
  const at::Tensor weights = original_weights.index_select(1, order);
  const at::Tensor keep = at::ones_like(weights);
  const at::Tensor errors = at::zeros_like(weights);

  // Row j of `inverse_rows` is the first row of the inverse of H[j:, j:].
  at::Tensor inverse = at::linalg_inv(damped_hessian.index_select(0, order).index_select(1, order));
  const at::Tensor inverse_rows = at::zeros_like(inverse);
  for (std::int64_t j = 0; j < columns; ++j) {
    inverse_rows[j].slice(0, j).copy_(inverse[j].slice(0, j));
    inverse = inverse - at::outer(inverse[j], inverse[j]) / inverse[j][j];
  }

  for (std::int64_t j = 0; j < columns; ++j) {
    const std::int64_t mask_block_size =
        plan.sparsity && plan.sparsity->is_structured() ? plan.sparsity->group_size : plan.mask_block_size;
    if (plan.sparsity && j % mask_block_size == 0) {
      const at::Tensor saliency = (weights.square() / inverse_rows.diagonal()).slice(1, j, j + mask_block_size);
      const auto count_pruned_before = [&](std::int64_t column) {
        return std::llround(plan.sparsity->fraction * static_cast<double>(rows * column));
      };
      const at::Tensor threshold = std::get<0>(
          plan.sparsity->is_structured()
              ? saliency.kthvalue(plan.sparsity->pruned_count, 1, true)
              : saliency.flatten().kthvalue(count_pruned_before(j + saliency.size(1)) - count_pruned_before(j)));
      keep.slice(1, j, j + mask_block_size).copy_(saliency > threshold);
    }

    at::Tensor value = weights.select(1, j) * keep.select(1, j);
    if (plan.quant_params) {
      const std::int64_t group = order[j].item<std::int64_t>() / (columns / plan.quant_params->scales.size(1));
      const at::Tensor scale = plan.quant_params->scales.select(1, group).to(at::kCPU, at::kDouble);
      const at::Tensor zero = plan.quant_params->zero_points.select(1, group).to(at::kCPU, at::kDouble);
      value = (((value / scale).round() + zero).clamp(0, plan.quant_params->get_max_code()) - zero) * scale;
      value = value.to(plan.model_dtype).to(at::kDouble);
    }
    const at::Tensor delta = weights.select(1, j) - value;
    errors.select(1, j).copy_(delta / inverse_rows[j][j].sqrt());
    weights.sub_(at::outer(delta, inverse_rows[j] / inverse_rows[j][j]));
  }
  const at::Tensor inverse_order = order.argsort();
  return {.weights = weights.index_select(1, inverse_order),
          .keep_mask = keep.index_select(1, inverse_order),
          .errors = errors.index_select(1, inverse_order)};
}

/// Runs each kernel on the backend, and compares it with a reference on the CPU that shares no code with it.
std::vector<KernelCheck> check_kernels(const Backend& backend);

}  // namespace espalier
