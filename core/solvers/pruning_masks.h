#pragma once

#include <ATen/core/Tensor.h>

#include "core/backend/backend.h"
#include "core/config/recipe.h"

/// A mask is an fp32 matrix with 1 for a kept weight and 0 for a pruned one. These functions update it in place by
/// lowest magnitude. Elements that are already pruned rank lowest. The pruned count is exact, even with ties.
namespace espalier {

/// The mask of nonzero `weights`, which preserves earlier pruning.
at::Tensor make_nonzero_mask(const at::Tensor& weights);

/// `fraction` x (end - first), rounded so that the counts of consecutive ranges sum to the count of their union.
std::int64_t compute_pruned_count(double fraction, std::int64_t first, std::int64_t end);

/// Ranks all of `scores`, with each row multiplied by its `row_weights`. `keep_mask` has the strides of `scores`.
void prune_lowest(const Backend& backend, const at::Tensor& scores, const at::Tensor& row_weights,
                  std::int64_t pruned_count, const at::Tensor& keep_mask);

/// Ranks all of the contiguous `scores` or, for N:M, each group.
void prune_lowest(const Backend& backend, const at::Tensor& scores, const Sparsity& sparsity,
                  const at::Tensor& keep_mask);

void prune_lowest_per_row(const Backend& backend, const at::Tensor& scores, double fraction,
                          const at::Tensor& keep_mask);

/// The weights that a solver may keep: the nonzero ones or, if the layer's format cannot represent zero, all.
at::Tensor make_initial_mask(const at::Tensor& weights, const std::optional<QuantScheme>& quant_scheme);

}  // namespace espalier
