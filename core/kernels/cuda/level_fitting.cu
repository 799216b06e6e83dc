#include "core/kernels/cuda/launch.cuh"
#include "core/kernels/level_kernels.h"

namespace espalier::kernels::cuda {
namespace {

constexpr int kThreadsPerBlock = 256;

__device__ std::int64_t get_thread_index() {
  return std::int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
}

__global__ void scale_search_kernel(ScaleSearch search) {
  const std::int64_t index = get_thread_index();
  if (index < search.group_count * search.row_count)
    search_scale_lane<float>(search, index / search.row_count, index % search.row_count);
}

__global__ void soft_projection_kernel(SoftProjection projection) {
  const std::int64_t index = get_thread_index();
  if (index < projection.count) project_lane<float>(projection, index);
}

}  // namespace

void launch_kernel(const ScaleSearch& search, Stream stream) {
  const int block_count = ceil_div(search.group_count * search.row_count, kThreadsPerBlock);
  scale_search_kernel<<<block_count, kThreadsPerBlock, 0, activate_stream(stream)>>>(search);
  check_status(cudaGetLastError());
}

void launch_kernel(const SoftProjection& projection, Stream stream) {
  const int block_count = ceil_div(projection.count, kThreadsPerBlock);
  soft_projection_kernel<<<block_count, kThreadsPerBlock, 0, activate_stream(stream)>>>(projection);
  check_status(cudaGetLastError());
}

}  // namespace espalier::kernels::cuda
