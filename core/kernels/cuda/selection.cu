#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "core/kernels/cuda/launch.cuh"
#include "core/kernels/selection_kernels.h"

namespace espalier::kernels::cuda {
namespace {

// A radix select over unique keys, score << kIndexBits | element index. Each pass builds the histogram of one digit
// over the keys that match the prefix found so far. Without tied scores it terminates before the index bits.
constexpr int kDigitBits = 10;
constexpr int kBinCount = 1 << kDigitBits;
constexpr int kIndexBits = 32;
constexpr int kKeyBits = 31 + kIndexBits;
constexpr int kMaxPasses = (kKeyBits + kDigitBits - 1) / kDigitBits;
constexpr std::size_t kHistogramBytes = sizeof(unsigned) * kBinCount * kMaxPasses;
static_assert(kHistogramBytes <= kSelectionScratchBytes);

template <typename Visit>
__device__ void for_each_key(const UnstructuredSelection& selection, Visit visit) {
  for (std::int64_t row = blockIdx.x; row < selection.row_count; row += gridDim.x) {
#pragma unroll 4
    for (std::int64_t column = threadIdx.x; column < selection.column_count; column += kBinCount) {
      const std::uint64_t score = compute_sort_key(selection, row, column);
      visit(score << kIndexBits | (row * selection.column_count + column), row * selection.row_stride + column);
    }
  }
}

struct Bucket {
  std::uint64_t prefix;   ///< The digits found so far.
  unsigned pruned_count;  ///< The number of keys with this prefix to prune.
  unsigned size;          ///< The number of keys with this prefix.
};

/// One thread per histogram bin.
__global__ void __launch_bounds__(kBinCount)
    radix_select_kernel(UnstructuredSelection selection, unsigned* histograms) {
  using Scan = cub::BlockScan<unsigned, kBinCount, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ unsigned counts[kBinCount];
  __shared__ Bucket selected_bucket;

  Bucket bucket{0, static_cast<unsigned>(selection.pruned_count), 0};
  int unknown_bits = kKeyBits;
  for (; bucket.pruned_count != bucket.size; histograms += kBinCount) {
    const int digit_bits = min(kDigitBits, unknown_bits);
    unknown_bits -= digit_bits;

    counts[threadIdx.x] = 0;
    __syncthreads();
    for_each_key(selection, [&](std::uint64_t key, std::int64_t) {
      const std::uint64_t digits = key >> unknown_bits;
      if (digits >> digit_bits == bucket.prefix) atomicAdd(&counts[digits & ((1U << digit_bits) - 1)], 1U);
    });
    __syncthreads();
    if (counts[threadIdx.x] != 0) atomicAdd(&histograms[threadIdx.x], counts[threadIdx.x]);
    cooperative_groups::this_grid().sync();

    const unsigned size = histograms[threadIdx.x];
    unsigned lower_bin_total = 0;
    Scan(scan).ExclusiveSum(size, lower_bin_total);
    if (lower_bin_total < bucket.pruned_count && bucket.pruned_count <= lower_bin_total + size) {
      selected_bucket = {bucket.prefix << digit_bits | threadIdx.x, bucket.pruned_count - lower_bin_total, size};
    }
    __syncthreads();
    bucket = selected_bucket;
  }

  for_each_key(selection, [&](std::uint64_t key, std::int64_t element_index) {
    if (key >> unknown_bits <= bucket.prefix) selection.keep_mask[element_index] = 0;
  });
}

template <int kGroupSize>
__global__ void prune_nm_groups_kernel(NmSelection selection) {
  const std::int64_t index = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < selection.group_count) prune_nm_group<kGroupSize>(selection, index);
}

}  // namespace

void prune_lowest(const NmSelection& selection, Stream stream) {
  constexpr int kThreadsPerBlock = 256;
  const auto kernel = selection.group_size == 4 ? prune_nm_groups_kernel<4> : prune_nm_groups_kernel<kDynamicSize>;
  kernel<<<ceil_div(selection.group_count, kThreadsPerBlock), kThreadsPerBlock, 0, activate_stream(stream)>>>(
      selection);
  check_status(cudaGetLastError());
}

void prune_lowest(const UnstructuredSelection& selection, void* scratch, Stream stream) {
  const cudaStream_t handle = activate_stream(stream);
  const int multiprocessor_count = get_device_attribute(cudaDevAttrMultiProcessorCount, stream);
  check_status(cudaMemsetAsync(scratch, 0, kHistogramBytes, handle));
  void* arguments[] = {const_cast<UnstructuredSelection*>(&selection), &scratch};
  check_status(cudaLaunchCooperativeKernel(radix_select_kernel, multiprocessor_count, kBinCount, arguments, 0, handle));
}

}  // namespace espalier::kernels::cuda
