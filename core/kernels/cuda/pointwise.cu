#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/block/block_reduce.cuh>

#include "core/kernels/cuda/cuda_kernels.h"
#include "core/kernels/cuda/launch.cuh"

namespace espalier::kernels::cuda {
namespace {

// These kernels are memory-bound, so each thread uses 16-byte vector accesses and nothing is read or written twice.
constexpr int kThreadsPerBlock = 256;

template <typename Element>
struct alignas(16) AlignedVector {
  Element values[kVectorWidth];

  __device__ float operator[](int i) const { return static_cast<float>(values[i]); }
};

template <typename Half, typename Compute>
__device__ AlignedVector<Half> make_vector(Compute compute) {
  AlignedVector<Half> result;
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) result.values[i] = static_cast<Half>(compute(i));
  return result;
}

template <typename Element>
__device__ AlignedVector<Element> load_vector(const void* data, std::int64_t index) {
  return static_cast<const AlignedVector<Element>*>(data)[index];
}

template <typename Half>
__global__ void rms_norm_kernel(RmsNormArgs norm) {
  using Reduce = cub::BlockReduce<float, kThreadsPerBlock>;
  __shared__ Reduce::TempStorage storage;
  __shared__ float scale;
  const int vector_count = norm.width / kVectorWidth;
  const std::int64_t row_offset = std::int64_t{blockIdx.x} * vector_count;

  float sum_of_squares = 0;
  for (int index = threadIdx.x; index < vector_count; index += kThreadsPerBlock) {
    const auto input = load_vector<float>(norm.input, row_offset + index);
    for (const float value : input.values) sum_of_squares += value * value;
  }
  sum_of_squares = Reduce(storage).Sum(sum_of_squares);
  if (threadIdx.x == 0) scale = rsqrtf(sum_of_squares / norm.width + norm.epsilon);
  __syncthreads();

  for (int index = threadIdx.x; index < vector_count; index += kThreadsPerBlock) {
    const auto input = load_vector<float>(norm.input, row_offset + index);
    const auto weight = load_vector<float>(norm.weight, index);
    static_cast<AlignedVector<Half>*>(norm.output)[row_offset + index] =
        make_vector<Half>([&](int i) { return input[i] * scale * weight[i]; });
  }
}

template <typename Half>
__global__ void swiglu_kernel(SwigluArgs swiglu) {
  const int vector_count = swiglu.width / kVectorWidth;
  const std::int64_t row_offset = std::int64_t{blockIdx.x} * vector_count;
  for (int index = threadIdx.x; index < vector_count; index += kThreadsPerBlock) {
    const auto gate = load_vector<Half>(swiglu.input, 2 * row_offset + index);
    const auto up = load_vector<Half>(swiglu.input, 2 * row_offset + vector_count + index);
    static_cast<AlignedVector<Half>*>(swiglu.output)[row_offset + index] =
        make_vector<Half>([&](int i) { return __fdividef(gate[i], 1 + __expf(-gate[i])) * up[i]; });
  }
}

template <typename Half>
__global__ void rope_kernel(RopeArgs rope) {
  const int half_vector_count = rope.head_dim / 2 / kVectorWidth;
  const std::int64_t input_row = blockIdx.x * (rope.input_stride / kVectorWidth);
  auto* output = static_cast<AlignedVector<Half>*>(rope.output) +
                 std::int64_t{blockIdx.x} * rope.num_heads * 2 * half_vector_count;
  for (int pair = threadIdx.x; pair < rope.num_heads * half_vector_count; pair += kThreadsPerBlock) {
    const int first = pair / half_vector_count * 2 * half_vector_count + pair % half_vector_count;
    const std::int64_t table_index = blockIdx.x % rope.position_count * half_vector_count + pair % half_vector_count;
    const auto x = load_vector<Half>(rope.input, input_row + first);
    const auto y = load_vector<Half>(rope.input, input_row + first + half_vector_count);
    const auto cos = load_vector<float>(rope.cosines, table_index);
    const auto sin = load_vector<float>(rope.sines, table_index);
    output[first] = make_vector<Half>([&](int i) { return x[i] * cos[i] - y[i] * sin[i]; });
    output[first + half_vector_count] = make_vector<Half>([&](int i) { return y[i] * cos[i] + x[i] * sin[i]; });
  }
}

template <typename Arguments>
void launch_per_row(void (*float16_kernel)(Arguments), void (*bfloat16_kernel)(Arguments), Arguments arguments,
                    RowBatch rows, Stream stream) {
  (rows.is_bfloat16 ? bfloat16_kernel
                    : float16_kernel)<<<rows.row_count, kThreadsPerBlock, 0, activate_stream(stream)>>>(arguments);
  check_status(cudaGetLastError());
}

}  // namespace

void launch_kernel(const RmsNormArgs& norm, RowBatch rows, Stream stream) {
  launch_per_row(rms_norm_kernel<__half>, rms_norm_kernel<__nv_bfloat16>, norm, rows, stream);
}

void launch_kernel(const SwigluArgs& swiglu, RowBatch rows, Stream stream) {
  launch_per_row(swiglu_kernel<__half>, swiglu_kernel<__nv_bfloat16>, swiglu, rows, stream);
}

void launch_kernel(const RopeArgs& rope, RowBatch rows, Stream stream) {
  launch_per_row(rope_kernel<__half>, rope_kernel<__nv_bfloat16>, rope, rows, stream);
}

}  // namespace espalier::kernels::cuda
