#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <cstddef>

#include "core/backend/backend.h"

namespace espalier {

/// Smaller tensors are allocated from the heap, which reuses its pages.
inline constexpr std::size_t kMmapThresholdBytes = 32 << 20;

/// Makes later large CPU tensors use transparent huge pages. Each is a new mmap, and with small pages the page faults
/// take a quarter of the CPU time for a Llama-2-7B block.
void enable_huge_pages();

/// Sets the device, no-grad mode and malloc options for a job, and releases cached memory on destruction. A guard
/// around one phase of a job prevents that phase's cached memory from raising the peak usage of the next.
class AllocatorGuard {
 public:
  explicit AllocatorGuard(const Backend& backend);
  AllocatorGuard(const AllocatorGuard&) = delete;
  AllocatorGuard& operator=(const AllocatorGuard&) = delete;
  ~AllocatorGuard();

 private:
  bool is_gpu_;
  c10::DeviceGuard device_guard_;
  c10::NoGradGuard no_grad_guard_;
};

}  // namespace espalier
