#include "core/kernels/cuda/launch.cuh"

namespace espalier::kernels::cuda {
namespace {

cudaDeviceProp get_device_properties(int device) {
  cudaDeviceProp properties;
  check_status(cudaGetDeviceProperties(&properties, device));
  return properties;
}

}  // namespace

bool is_compiled() {
  return true;
}

std::optional<std::string> get_unsupported_reason(int device) {
  // cudaGetLastError clears the error, which this thread's next launch would otherwise report.
  if (cudaSetDevice(device) != cudaSuccess) return cudaGetErrorString(cudaGetLastError());
  const cudaDeviceProp properties = get_device_properties(device);
  if (properties.major >= 8) return std::nullopt;
  return std::string(properties.name) + " has compute capability " + std::to_string(properties.major) + "." +
         std::to_string(properties.minor) + ", but 8.0 or higher is required";
}

std::string get_device_name(int device) {
  return get_device_properties(device).name;
}

}  // namespace espalier::kernels::cuda
