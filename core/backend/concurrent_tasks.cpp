#include "core/backend/concurrent_tasks.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <atomic>
#include <future>

#include "core/backend/cpu_threads.h"
#include "core/backend/tensor_transfer.h"

namespace espalier {

std::int64_t get_task_concurrency(const Backend& backend, std::int64_t task_count, std::int64_t task_bytes) {
  constexpr std::int64_t kMaxStreamCount = 8;
  // A larger task saturates the device by itself.
  const std::int64_t max_task_bytes = std::int64_t{backend.is_gpu() ? 1024 : 512} << 20;
  if (task_bytes > max_task_bytes) return 1;
  if (backend.is_gpu()) return std::min(task_count, kMaxStreamCount);
  return task_count >= at::get_num_threads() ? at::get_num_threads() : 1;
}

void run_concurrently(const Backend& backend, std::int64_t task_count, std::int64_t task_bytes,
                      const std::function<void(std::int64_t)>& task) {
  const std::int64_t concurrency = get_task_concurrency(backend, task_count, task_bytes);
  if (concurrency == 1) {
    for (std::int64_t index = 0; index < task_count; ++index) task(index);
    return;
  }
  if (!backend.is_gpu()) return parallel_for_each(task_count, task);

  // The workers' streams read what the current stream wrote, and reuse memory that it read.
  at::accelerator::getCurrentStream(backend.device.index()).synchronize();
  std::atomic<std::int64_t> next_index = 0;
  std::vector<std::future<void>> workers;
  workers.reserve(concurrency);
  for (int worker_index = 0; worker_index < concurrency; ++worker_index) {
    workers.push_back(std::async(std::launch::async, [&, worker_index] {
      const c10::Stream stream = get_worker_stream(backend.device, worker_index);
      const c10::StreamGuard guard(stream);
      try {
        for (std::int64_t index = next_index++; index < task_count; index = next_index++) task(index);
      } catch (...) {
        next_index = task_count;
        stream.synchronize();
        throw;
      }
      stream.synchronize();
    }));
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace espalier
