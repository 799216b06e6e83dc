#include "core/backend/kernel_launch.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "core/backend/cpu_threads.h"
#include "core/backend/tensor_transfer.h"

namespace espalier::cpu {
namespace {

// A histogram of the keys' high bits finds the bucket that contains the threshold. Only that bucket is sorted.
constexpr int kBucketShift = 19;
constexpr std::size_t kBucketCount = std::size_t{1} << (31 - kBucketShift);
using Histogram = std::array<std::uint32_t, kBucketCount>;
constexpr std::int64_t kMinKeysPerThread = 16384;

/// Each thread reduces the keys of its rows to a `Result`. `merge` is called for each under a mutex.
template <typename Result, typename Visit, typename Merge>
void reduce_keys(const kernels::UnstructuredSelection& selection, const Visit& visit, const Merge& merge) {
  std::mutex merge_mutex;
  const std::int64_t grain_size = ceil_div(kMinKeysPerThread, selection.column_count);
  at::parallel_for(0, selection.row_count, grain_size, [&](std::int64_t first, std::int64_t end) {
    Result result{};
    std::vector<std::uint32_t> keys(selection.column_count);
    for (std::int64_t row = first; row < end; ++row) {
      get_cpu_kernels().compute_sort_keys(selection, row, keys.data());
      visit(result, row, std::span<const std::uint32_t>(keys));
    }
    const std::scoped_lock lock(merge_mutex);
    merge(result);
  });
}

}  // namespace

void prune_lowest(const kernels::UnstructuredSelection& selection) {
  Histogram bucket_sizes{};
  reduce_keys<Histogram>(
      selection,
      [](Histogram& counts, std::int64_t, std::span<const std::uint32_t> keys) {
        for (const std::uint32_t key : keys) ++counts[key >> kBucketShift];
      },
      [&](const Histogram& counts) {
        std::ranges::transform(bucket_sizes, counts, bucket_sizes.begin(), std::plus());
      });

  std::uint32_t bucket = 0;
  std::int64_t remaining_count = selection.pruned_count;
  for (; remaining_count > bucket_sizes[bucket]; ++bucket) remaining_count -= bucket_sizes[bucket];

  using Entries = std::vector<std::pair<std::uint32_t, float*>>;
  Entries threshold_entries;
  reduce_keys<Entries>(
      selection,
      [&](Entries& entries, std::int64_t row, std::span<const std::uint32_t> keys) {
        float* keep_mask = selection.keep_mask + row * selection.row_stride;
        get_cpu_kernels().prune_keys_below(keys.data(), selection.column_count, bucket << kBucketShift, keep_mask);
        for (std::size_t i = 0; i < keys.size(); ++i) {
          if (keys[i] >> kBucketShift == bucket) entries.emplace_back(keys[i], keep_mask + i);
        }
      },
      [&](const Entries& entries) { threshold_entries.append_range(entries); });

  std::ranges::nth_element(threshold_entries, threshold_entries.begin() + remaining_count - 1);
  for (const auto& entry : std::span(threshold_entries).first(remaining_count)) *entry.second = 0;
}

}  // namespace espalier::cpu

namespace espalier {

void launch_kernel(const Backend& backend, const kernels::ObsBlock& block) {
  if (backend.is_gpu()) return kernels::cuda::launch_obs_update(block, get_compute_stream(backend.device));

  constexpr std::int64_t kRowsPerTask = 128;
  parallel_for_each(ceil_div(block.row_count, kRowsPerTask), [&](std::int64_t task) {
    if (backend.stop_token.stop_requested()) return;
    const at::Tensor scratch = at::empty({block.column_count, kernels::kMaxLanes}, at::kFloat);
    const std::int64_t first_row = task * kRowsPerTask;
    get_cpu_kernels().obs_update_rows(block, first_row, std::min(first_row + kRowsPerTask, block.row_count),
                                      scratch.data_ptr<float>());
  });
  backend.throw_if_stopped();
}

void launch_kernel(const Backend& backend, const kernels::ScaleSearch& search) {
  if (backend.is_gpu()) return kernels::cuda::launch_kernel(search, get_compute_stream(backend.device));

  constexpr std::int64_t kRowsPerTask = 256;
  const std::int64_t tasks_per_group = ceil_div(search.row_count, kRowsPerTask);
  parallel_for_each(search.group_count * tasks_per_group, [&](std::int64_t task) {
    if (backend.stop_token.stop_requested()) return;
    const std::int64_t first_row = task % tasks_per_group * kRowsPerTask;
    get_cpu_kernels().search_scales(search, task / tasks_per_group, first_row,
                                    std::min(first_row + kRowsPerTask, search.row_count));
  });
  backend.throw_if_stopped();
}

void launch_kernel(const Backend& backend, const kernels::SoftProjection& projection) {
  if (backend.is_gpu()) return kernels::cuda::launch_kernel(projection, get_compute_stream(backend.device));

  constexpr std::int64_t kValuesPerTask = 16384;
  parallel_for_each(ceil_div(projection.count, kValuesPerTask), [&](std::int64_t task) {
    get_cpu_kernels().project_values(projection, task * kValuesPerTask,
                                     std::min((task + 1) * kValuesPerTask, projection.count));
  });
}

void launch_kernel(const Backend& backend, const kernels::UnstructuredSelection& selection) {
  if (!backend.is_gpu()) return cpu::prune_lowest(selection);

  const at::Tensor scratch =
      at::empty({kernels::cuda::kSelectionScratchBytes}, backend.get_float_options().dtype(at::kByte));
  kernels::cuda::prune_lowest(selection, scratch.data_ptr(), get_compute_stream(backend.device));
}

void launch_kernel(const Backend& backend, const kernels::NmSelection& selection) {
  if (backend.is_gpu()) return kernels::cuda::prune_lowest(selection, get_compute_stream(backend.device));

  constexpr std::int64_t kGroupsPerTask = 4096;
  parallel_for_each(ceil_div(selection.group_count, kGroupsPerTask), [&](std::int64_t task) {
    if (backend.stop_token.stop_requested()) return;
    get_cpu_kernels().prune_nm_groups(selection, task * kGroupsPerTask,
                                      std::min((task + 1) * kGroupsPerTask, selection.group_count));
  });
  backend.throw_if_stopped();
}

}  // namespace espalier
