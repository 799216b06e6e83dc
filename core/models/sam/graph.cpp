#include "core/models/sam/graph.h"

#include <ATen/ATen.h>

#include "core/common/numbers.h"

namespace espalier::sam {
namespace {

at::Tensor make_padded_indices(std::int64_t grid_size, std::int64_t pad_before, std::int64_t pad_after) {
  const at::Tensor indices = at::arange(grid_size * grid_size, at::kLong).view({grid_size, grid_size});
  return at::constant_pad_nd(indices, {pad_before, pad_after, pad_before, pad_after}, grid_size * grid_size);
}

}  // namespace

at::Tensor make_window_partition_indices(std::int64_t grid_size, std::int64_t window_size) {
  const std::int64_t padding = ceil_div(grid_size, window_size) * window_size - grid_size;
  return make_padded_indices(grid_size, 0, padding)
      .unfold(0, window_size, window_size)
      .unfold(1, window_size, window_size)
      .flatten();
}

at::Tensor make_window_unpartition_indices(std::int64_t grid_size, std::int64_t window_size) {
  return make_window_partition_indices(grid_size, window_size).argsort().slice(0, 0, grid_size * grid_size);
}

at::Tensor make_im2col_indices(std::int64_t grid_size) {
  return make_padded_indices(grid_size, 1, 1).unfold(0, 3, 1).unfold(1, 3, 1).flatten();
}

at::Tensor compute_patch_centers(std::int64_t grid_size) {
  const at::Tensor coordinates = (at::arange(grid_size, at::kFloat) + 0.5) / grid_size;
  return at::cartesian_prod({coordinates, coordinates}).flip(1);
}

}  // namespace espalier::sam
