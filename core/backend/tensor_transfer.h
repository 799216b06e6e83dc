#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <vector>

#include "core/common/tensor_view.h"
#include "core/kernels/cuda/cuda_kernels.h"

namespace espalier {

/// LibTorch's current CUDA stream on this thread, on which the custom kernels are also launched.
kernels::cuda::Stream get_compute_stream(at::Device gpu);

/// Selects a CUDA stream for copies that overlap with computation.
enum class TransferDirection { upload, download };
c10::Stream get_transfer_stream(at::Device gpu, TransferDirection direction);
/// The CUDA stream of one of several threads that compute at once.
c10::Stream get_worker_stream(at::Device gpu, int worker_index);

at::ScalarType to_scalar_type(DataType dtype);

/// Shares the view's memory, which must not be written to.
at::Tensor to_tensor(const TensorView& view);
/// Shares the tensor's memory, if that is contiguous and on the host.
TensorView to_view(const at::Tensor& tensor);

/// Uninitialized host memory, pinned if `device` is a GPU so that copies can be asynchronous.
at::Tensor allocate_host_tensor(at::IntArrayRef shape, at::ScalarType dtype, at::Device device);
/// Copies on the upload stream, overlapping with queued computation. Blocks until the copy is complete.
at::Tensor copy_to_device(const at::Tensor& tensor, at::Device device);
/// Enqueues a copy to the host on the current stream. The result is valid once that stream is synchronized.
at::Tensor copy_to_host_async(const at::Tensor& tensor);

/// One activation tensor per chunk of sequences. Chunks beyond `device_budget_bytes` are offloaded to host memory.
class ChunkStore {
 public:
  ChunkStore(at::Device device, std::size_t chunk_count, std::int64_t device_budget_bytes);

  std::size_t size() const { return chunks_.size(); }
  /// Removes a chunk and returns it on the device, or an undefined tensor if there is none. The next `put_chunk` at
  /// `index` may overwrite its memory.
  at::Tensor take_chunk(std::size_t index);
  /// Returns the stored tensor, which is on the host if it was offloaded.
  at::Tensor put_chunk(std::size_t index, const at::Tensor& chunk);

 private:
  at::Device device_;
  std::int64_t available_bytes_;
  std::vector<at::Tensor> chunks_;
  std::vector<at::Tensor> host_buffers_;
};

}  // namespace espalier
