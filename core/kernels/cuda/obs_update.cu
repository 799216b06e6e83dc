#include <algorithm>

#include "core/kernels/cuda/launch.cuh"
#include "core/kernels/obs_kernel.h"

namespace espalier::kernels::cuda {
namespace {

constexpr int kWarpSize = 32;
constexpr int kThreadsPerBlock = 256;

__global__ void obs_update_global_kernel(ObsBlock block) {
  const std::int64_t row = std::int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  if (row < block.row_count) obs_update_lane<float>(block, row, {block.errors + row, block.row_count});
}

// A layer has too few rows to hide global memory latency, so U and the errors are kept in shared memory. All threads
// load U; then `rows_per_block` threads continue, a count that distributes the rows over all multiprocessors.
__global__ void __launch_bounds__(kThreadsPerBlock, 1) obs_update_shared_kernel(ObsBlock block, int rows_per_block) {
  extern __shared__ float4 shared[];
  const int factor_size = block.column_count * block.inverse_factor_stride;
  ESPALIER_UNROLL
  for (int i = threadIdx.x; i < factor_size / 4; i += kThreadsPerBlock) {
    shared[i] = reinterpret_cast<const float4*>(block.inverse_factor)[i];
  }
  __syncthreads();

  float* factor = reinterpret_cast<float*>(shared);
  block.inverse_factor = factor;
  const std::int64_t row = std::int64_t{blockIdx.x} * rows_per_block + threadIdx.x;
  if (threadIdx.x >= rows_per_block || row >= block.row_count) return;
  obs_update_lane<float>(block, row, {factor + factor_size + threadIdx.x, rows_per_block});
}

}  // namespace

void launch_obs_update(const ObsBlock& block, Stream stream) {
  const cudaStream_t handle = activate_stream(stream);
  const int shared_bytes = get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, stream);
  const int row_bytes = block.column_count * static_cast<int>(sizeof(float));
  const int warp_count =
      std::min({(shared_bytes / row_bytes - block.inverse_factor_stride) / kWarpSize, kThreadsPerBlock / kWarpSize,
                ceil_div(block.row_count, kWarpSize * get_device_attribute(cudaDevAttrMultiProcessorCount, stream))});
  if (warp_count > 0) {
    const int rows_per_block = warp_count * kWarpSize;
    check_status(
        cudaFuncSetAttribute(obs_update_shared_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    obs_update_shared_kernel<<<ceil_div(block.row_count, rows_per_block), kThreadsPerBlock,
                               row_bytes*(block.inverse_factor_stride + rows_per_block), handle>>>(block,
                                                                                                   rows_per_block);
  } else {
    obs_update_global_kernel<<<ceil_div(block.row_count, kWarpSize), kWarpSize, 0, handle>>>(block);
  }
  check_status(cudaGetLastError());
}

}  // namespace espalier::kernels::cuda
