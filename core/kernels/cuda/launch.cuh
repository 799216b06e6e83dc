#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/kernels/cuda/cuda_kernels.h"

namespace espalier::kernels::cuda {

inline void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which this thread's next launch would otherwise report again.
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline int ceil_div(std::int64_t count, int divisor) {
  return static_cast<int>((count + divisor - 1) / divisor);
}

inline int get_device_attribute(cudaDeviceAttr attribute_id, Stream stream) {
  int value = 0;
  check_status(cudaDeviceGetAttribute(&value, attribute_id, stream.device));
  return value;
}

inline cudaStream_t activate_stream(Stream stream) {
  check_status(cudaSetDevice(stream.device));
  return static_cast<cudaStream_t>(stream.handle);
}

}  // namespace espalier::kernels::cuda
