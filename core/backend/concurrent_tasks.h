#pragma once

#include <cstdint>
#include <functional>

#include "core/backend/backend.h"

namespace espalier {

/// The number of tasks that `run_concurrently` runs at once, if each needs `task_bytes` of memory.
std::int64_t get_task_concurrency(const Backend& backend, std::int64_t task_count, std::int64_t task_bytes);

/// Calls `task` with each index in [0, task_count), for independent tasks that are each too small to saturate the
/// device: one per CPU thread, or on several CUDA streams. All their GPU work is complete when it returns.
void run_concurrently(const Backend& backend, std::int64_t task_count, std::int64_t task_bytes,
                      const std::function<void(std::int64_t)>& task);

}  // namespace espalier
