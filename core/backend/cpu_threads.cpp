#include "core/backend/cpu_threads.h"

#include <ATen/Version.h>

namespace espalier {

const kernels::CpuKernels& get_cpu_kernels() {
  static const kernels::CpuKernels kKernels = [] {
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") return kernels::get_avx512_kernels();
    return capability == "AVX2" ? kernels::get_avx2_kernels() : kernels::get_baseline_kernels();
  }();
  return kKernels;
}

}  // namespace espalier
