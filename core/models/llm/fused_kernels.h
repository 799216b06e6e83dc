#pragma once

#include <ATen/core/Tensor.h>

#include "core/backend/tensor_transfer.h"
#include "core/kernels/cuda/cuda_kernels.h"

/// Launches the CUDA kernels of the per-token operations.
namespace espalier {

/// Unfused, each operation takes 3 to 5 passes over memory, an eighth of a 7B block's GPU time.
inline bool can_fuse(const at::Tensor& input, std::int64_t width, at::ScalarType dtype) {
  return input.is_cuda() && !input.requires_grad() && dtype != at::kFloat && width % kernels::cuda::kVectorWidth == 0;
}

template <typename Arguments>
at::Tensor launch_fused_kernel(Arguments arguments, const at::Tensor& output, std::int64_t row_width) {
  arguments.output = output.data_ptr();
  kernels::cuda::launch_kernel(
      arguments, {static_cast<unsigned>(output.numel() / row_width), output.scalar_type() == at::kBFloat16},
      get_compute_stream(output.device()));
  return output;
}

}  // namespace espalier
