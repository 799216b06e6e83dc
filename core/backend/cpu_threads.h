#pragma once

#include <ATen/Parallel.h>

#include <atomic>
#include <cstdint>

#include "core/common/numbers.h"
#include "core/kernels/cpu/cpu_kernels.h"

namespace espalier {

/// The kernels for the instruction set that LibTorch selected, which ATEN_CPU_CAPABILITY can lower.
const kernels::CpuKernels& get_cpu_kernels();

/// Calls `task` with each index in [0, task_count). Scheduling is dynamic, so tasks may differ in cost and cores in
/// speed.
template <typename Task>
void parallel_for_each(std::int64_t task_count, const Task& task) {
  std::atomic<std::int64_t> next_index = 0;
  at::parallel_for(0, task_count, 1, [&](std::int64_t, std::int64_t) {
    for (std::int64_t index = next_index++; index < task_count; index = next_index++) task(index);
  });
}

}  // namespace espalier
