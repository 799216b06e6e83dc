#include "core/solvers/pruning_masks.h"

#include <ATen/ATen.h>

#include <cmath>

#include "core/backend/kernel_launch.h"

namespace espalier {

at::Tensor make_nonzero_mask(const at::Tensor& weights) {
  return weights.sign().abs_();
}

std::int64_t compute_pruned_count(double fraction, std::int64_t first, std::int64_t end) {
  return std::llround(fraction * static_cast<double>(end)) - std::llround(fraction * static_cast<double>(first));
}

void prune_lowest(const Backend& backend, const at::Tensor& scores, const at::Tensor& row_weights,
                  std::int64_t pruned_count, const at::Tensor& keep_mask) {
  if (pruned_count == 0) return;
  const at::Tensor weights = row_weights.contiguous();
  launch_kernel(backend, kernels::UnstructuredSelection{.values = scores.const_data_ptr<float>(),
                                                        .row_weights = weights.const_data_ptr<float>(),
                                                        .keep_mask = keep_mask.data_ptr<float>(),
                                                        .row_count = scores.size(0),
                                                        .column_count = scores.size(1),
                                                        .row_stride = scores.stride(0),
                                                        .pruned_count = pruned_count});
}

void prune_lowest(const Backend& backend, const at::Tensor& scores, const Sparsity& sparsity,
                  const at::Tensor& keep_mask) {
  if (!sparsity.is_structured()) {
    return prune_lowest(backend, scores, at::ones(scores.size(0), backend.get_float_options()),
                        compute_pruned_count(sparsity.fraction, 0, scores.numel()), keep_mask);
  }
  launch_kernel(backend, kernels::NmSelection{.values = scores.const_data_ptr<float>(),
                                              .keep_mask = keep_mask.data_ptr<float>(),
                                              .group_count = scores.numel() / sparsity.group_size,
                                              .pruned_count = sparsity.pruned_count,
                                              .group_size = sparsity.group_size});
}

void prune_lowest_per_row(const Backend& backend, const at::Tensor& scores, double fraction,
                          const at::Tensor& keep_mask) {
  const std::int64_t column_count = scores.size(1);
  // If fraction x column_count is not an integer, the remainder is distributed evenly over the rows.
  const at::Tensor boundaries =
      at::arange(scores.size(0) + 1, backend.get_float_options().dtype(at::kDouble)) * column_count;
  const at::Tensor pruned_counts = (boundaries * fraction + 0.5).floor_().diff().unsqueeze(1);
  const auto max_count = pruned_counts.max().item<std::int64_t>();
  if (max_count == 0) return;

  // A large layer takes a second on the CPU, so cancellation is checked between chunks of rows.
  const std::int64_t rows_per_chunk = std::max<std::int64_t>(1, (backend.is_gpu() ? 1 << 26 : 1 << 20) / column_count);
  for (std::int64_t first = 0; first < scores.size(0); first += rows_per_chunk) {
    backend.throw_if_stopped();
    const auto get_chunk = [&](const at::Tensor& matrix) { return matrix.slice(0, first, first + rows_per_chunk); };
    const auto [lowest_scores, columns] = at::where(get_chunk(keep_mask) > 0, get_chunk(scores).abs(), -1)
                                              .topk(max_count, 1, /*largest=*/false, /*sorted=*/false);
    const at::Tensor kept_values = at::zeros_like(lowest_scores)
                                       .scatter_(1, lowest_scores.argmax(1, /*keepdim=*/true),
                                                 (get_chunk(pruned_counts) < max_count).to(at::kFloat));
    get_chunk(keep_mask).mul_(at::ones_like(get_chunk(keep_mask)).scatter_(1, columns, kept_values));
  }
}

at::Tensor make_initial_mask(const at::Tensor& weights, const std::optional<QuantScheme>& quant_scheme) {
  if (quant_scheme && !quant_scheme->get_format().represents_zero)
    return at::ones(weights.sizes(), weights.options().dtype(at::kFloat));
  return make_nonzero_mask(weights).to(at::kFloat);
}

}  // namespace espalier
