#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <cstdint>

/// The LibTorch operators that are not public API, and so may change in any release.
namespace espalier {

/// oneDNN's batch-reduce micro-kernel: output (+)= left x right. `dtype` is that of both operands, fp32 or bfloat16;
/// a bfloat16 `right` has pairs of rows interleaved. Strides are in elements.
struct MicroKernelCall {
  at::ScalarType dtype;
  std::int64_t row_count;
  std::int64_t column_count;
  std::int64_t inner_count;
  const void* left;
  std::int64_t left_stride;
  const void* right;
  std::int64_t right_stride;
  float* output;
  std::int64_t output_stride;
  bool accumulates;
};
void run_micro_kernel(const MicroKernelCall& call);

/// Converts 2:4 `weights` on a GPU to the layout of cuSPARSELt.
at::Tensor compress_two_of_four_weights(const at::Tensor& weights);
/// Returns inputs x weights^T on sparse tensor cores, where `compressed` is compress_two_of_four_weights(weights). The
/// first call for each shape is slow, because it benchmarks every cuSPARSELt algorithm.
at::Tensor sparse_matmul(const at::Tensor& inputs, const at::Tensor& compressed);

c10::Stream get_pooled_stream(at::Device gpu);

/// Antialiased resize of [batch, channels, height, width], which matches Pillow's.
at::Tensor resize_antialiased(const at::Tensor& images, at::IntArrayRef size, bool is_bicubic);

/// One Adam update of all `parameters` in a single pass, with PyTorch's default betas and epsilon. Increments `steps`.
void apply_adam_step(at::TensorList parameters, at::TensorList gradients, at::TensorList exp_avgs,
                     at::TensorList exp_avg_sqs, at::TensorList steps, double learning_rate);

}  // namespace espalier
