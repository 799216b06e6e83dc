#include "core/backend/allocator.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace espalier {
namespace {

constexpr std::size_t kHugePageBytes = 2 << 20;

/// Torch's equivalent option is an environment variable, which also pads every small tensor to a page.
class HugePageAllocator : public c10::Allocator {
 public:
  HugePageAllocator() { c10::SetCPUAllocator(this); }

  c10::DataPtr allocate(std::size_t bytes) override {
    c10::DataPtr memory = default_allocator_->allocate(bytes);
    void* start = memory.get();
    if (bytes >= kMmapThresholdBytes && std::align(kHugePageBytes, kHugePageBytes, start, bytes) != nullptr) {
      madvise(start, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
    }
    return memory;
  }

  c10::DeleterFnPtr raw_deleter() const override { return default_allocator_->raw_deleter(); }
  void copy_data(void* destination, const void* source, std::size_t bytes) const override {
    default_allocator_->copy_data(destination, source, bytes);
  }

 private:
  c10::Allocator* default_allocator_ = c10::GetDefaultCPUAllocator();
};

constexpr int kMebibyte = 1 << 20;

/// malloc_trim holds the heap lock while the kernel releases each page, which stalls allocations on the GUI thread.
/// Allocating the free memory first lets madvise release most pages without the lock.
void release_free_memory() {
  struct alignas(4096) Pages {
    std::byte bytes[kMebibyte];
  };
  // `fordblks` covers all arenas, so allocating it grows this thread's arena, which unbounded would double per job.
  constexpr std::size_t kMaxAllocationCount = 1024;
  std::vector<std::unique_ptr<Pages>> allocations(std::min(mallinfo2().fordblks / sizeof(Pages), kMaxAllocationCount));
  for (std::unique_ptr<Pages>& pages : allocations) {
    pages = std::make_unique_for_overwrite<Pages>();
    madvise(pages.get(), sizeof(Pages), MADV_DONTNEED);
  }
  allocations.clear();
  malloc_trim(0);
}

}  // namespace

void enable_huge_pages() {
  // Torch may allocate until the process ends, so this is never destroyed.
  [[maybe_unused]] static const auto* const allocator = new HugePageAllocator;
}

AllocatorGuard::AllocatorGuard(const Backend& backend) : is_gpu_(backend.is_gpu()), device_guard_(backend.device) {
  // By default glibc unmaps each large tensor when it is freed, so the next allocation repeats the page faults.
  mallopt(M_MMAP_THRESHOLD, kMmapThresholdBytes);
  mallopt(M_TOP_PAD, 64 * kMebibyte);
  mallopt(M_TRIM_THRESHOLD, 1024 * kMebibyte);
  enable_huge_pages();
}

AllocatorGuard::~AllocatorGuard() {
  try {
    release_free_memory();
    if (!is_gpu_) return;
    at::accelerator::emptyCache();
    at::getHostAllocator(at::kCUDA)->empty_cache();
  } catch (...) {  // NOLINT(bugprone-empty-catch): only out-of-memory or device errors, which jobs report.
  }
}

}  // namespace espalier
