// Stubs for the .cu files in a build without the CUDA toolkit. `get_unsupported_reason` rejects every GPU.

#include <stdexcept>

#include "core/kernels/cuda/cuda_kernels.h"

namespace espalier::kernels::cuda {
namespace {

constexpr const char* kNoKernelsMessage =
    "this build has no CUDA kernels; install the CUDA 13 toolkit and run installers/setup.sh build again";

}  // namespace

bool is_compiled() {
  return false;
}
std::optional<std::string> get_unsupported_reason(int) {
  return kNoKernelsMessage;
}
std::string get_device_name(int) {
  throw std::logic_error(kNoKernelsMessage);
}
void launch_obs_update(const ObsBlock&, Stream) {
  throw std::logic_error(kNoKernelsMessage);
}
void launch_kernel(const ScaleSearch&, Stream) {
  throw std::logic_error(kNoKernelsMessage);
}
void launch_kernel(const SoftProjection&, Stream) {
  throw std::logic_error(kNoKernelsMessage);
}
void launch_kernel(const RmsNormArgs&, RowBatch, Stream) {
  throw std::logic_error(kNoKernelsMessage);
}
void launch_kernel(const SwigluArgs&, RowBatch, Stream) {
  throw std::logic_error(kNoKernelsMessage);
}
void launch_kernel(const RopeArgs&, RowBatch, Stream) {
  throw std::logic_error(kNoKernelsMessage);
}
void prune_lowest(const NmSelection&, Stream) {
  throw std::logic_error(kNoKernelsMessage);
}
void prune_lowest(const UnstructuredSelection&, void*, Stream) {
  throw std::logic_error(kNoKernelsMessage);
}

}  // namespace espalier::kernels::cuda
