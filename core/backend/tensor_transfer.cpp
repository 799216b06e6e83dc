#include "core/backend/tensor_transfer.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "core/backend/torch_private.h"

namespace espalier {
namespace {

using DtypePair = std::pair<DataType, at::ScalarType>;
constexpr std::array<DtypePair, 10> kDtypePairs{{{DataType::f64, at::kDouble},
                                                 {DataType::f32, at::kFloat},
                                                 {DataType::f16, at::kHalf},
                                                 {DataType::bf16, at::kBFloat16},
                                                 {DataType::i64, at::kLong},
                                                 {DataType::i32, at::kInt},
                                                 {DataType::i16, at::kShort},
                                                 {DataType::i8, at::kChar},
                                                 {DataType::u8, at::kByte},
                                                 {DataType::boolean, at::kBool}}};

c10::Stream get_cached_stream(at::Device gpu, int stream_index) {
  // The caching allocator has one pool per stream, so a new stream per call would leave cached memory unusable.
  static std::map<std::pair<at::DeviceIndex, int>, c10::Stream> streams;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const std::pair key(gpu.index(), stream_index);
  if (!streams.contains(key)) streams.emplace(key, get_pooled_stream(gpu));
  return streams.at(key);
}

}  // namespace

kernels::cuda::Stream get_compute_stream(at::Device gpu) {
  return {gpu.index(), at::accelerator::getCurrentStream(gpu.index()).native_handle()};
}

c10::Stream get_transfer_stream(at::Device gpu, TransferDirection direction) {
  return get_cached_stream(gpu, direction == TransferDirection::upload ? -1 : -2);
}

c10::Stream get_worker_stream(at::Device gpu, int worker_index) {
  return get_cached_stream(gpu, worker_index);
}

at::ScalarType to_scalar_type(DataType dtype) {
  return std::ranges::find(kDtypePairs, dtype, &DtypePair::first)->second;
}

at::Tensor to_tensor(const TensorView& view) {
  return at::from_blob(
      const_cast<std::byte*>(view.bytes.data()), view.shape, [owner = view.owner](void*) {}, to_scalar_type(view.type));
}

TensorView to_view(const at::Tensor& tensor) {
  const auto owner = std::make_shared<const at::Tensor>(tensor.cpu().contiguous());
  return {.type = std::ranges::find(kDtypePairs, tensor.scalar_type(), &DtypePair::second)->first,
          .shape = tensor.sizes().vec(),
          .bytes = {static_cast<const std::byte*>(owner->const_data_ptr()), owner->nbytes()},
          .owner = owner};
}

at::Tensor allocate_host_tensor(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  return at::empty(shape, at::TensorOptions(dtype).pinned_memory(device.is_cuda()));
}

at::Tensor copy_to_device(const at::Tensor& tensor, at::Device device) {
  if (device.is_cpu()) return tensor;
  const c10::Stream consumer_stream = at::accelerator::getCurrentStream(device.index());
  const c10::StreamGuard guard(get_transfer_stream(device, TransferDirection::upload));
  at::Tensor copy = tensor.to(device);
  copy.record_stream(consumer_stream);
  return copy;
}

at::Tensor copy_to_host_async(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor.contiguous();
  return allocate_host_tensor(tensor.sizes(), tensor.scalar_type(), tensor.device())
      .copy_(tensor, /*non_blocking=*/true);
}

ChunkStore::ChunkStore(at::Device device, std::size_t chunk_count, std::int64_t device_budget_bytes)
    : device_(device), available_bytes_(device_budget_bytes), chunks_(chunk_count), host_buffers_(chunk_count) {}

at::Tensor ChunkStore::take_chunk(std::size_t index) {
  at::Tensor chunk = std::exchange(chunks_[index], at::Tensor());
  if (!chunk.defined()) return chunk;
  if (host_buffers_[index].defined() && chunk.is_alias_of(host_buffers_[index]))
    return chunk.to(device_, /*non_blocking=*/true);
  available_bytes_ += static_cast<std::int64_t>(chunk.nbytes());
  return chunk;
}

at::Tensor ChunkStore::put_chunk(std::size_t index, const at::Tensor& chunk) {
  const auto chunk_bytes = static_cast<std::int64_t>(chunk.nbytes());
  if (chunk_bytes <= available_bytes_) {
    chunks_[index] = chunk;
    available_bytes_ -= chunk_bytes;
    return chunk;
  }
  // Reuse the host buffer: new long-lived tensors would fragment the heap and double its size. With a GPU, Torch would
  // also pin new pages, which is slow, while the previous upload is queued. CUDA stream ordering makes reuse safe.
  at::Tensor& buffer = host_buffers_[index];
  if (!buffer.defined() || buffer.numel() < chunk_bytes)
    buffer = allocate_host_tensor({chunk_bytes}, at::kByte, device_);
  chunks_[index] = buffer.slice(0, 0, chunk_bytes).view(chunk.scalar_type()).view(chunk.sizes());
  return chunks_[index].copy_(chunk, /*non_blocking=*/true);
}

}  // namespace espalier
