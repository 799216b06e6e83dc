#include "core/backend/torch_private.h"

#include <ATen/ATen.h>
#include <ATen/native/CPUBlas.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>

namespace espalier {
namespace {

/// Suppresses the deprecation warning of _cslt_sparse_mm_search, whose replacement has only a Python API.
class NullWarningHandler : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

std::int64_t find_fastest_algorithm(const at::Tensor& inputs, const at::Tensor& compressed) {
  using CacheKey = std::tuple<at::DeviceIndex, at::ScalarType, std::vector<std::int64_t>, std::int64_t>;
  thread_local std::map<CacheKey, std::int64_t> algorithm_cache;
  const CacheKey cache_key{inputs.device().index(), inputs.scalar_type(), inputs.sizes().vec(), compressed.numel()};
  if (!algorithm_cache.contains(cache_key)) {
    NullWarningHandler handler;
    const c10::WarningUtils::WarningHandlerGuard guard(&handler);
    algorithm_cache.emplace(cache_key,
                            at::_cslt_sparse_mm_search(compressed, inputs.t(), {}, {}, {}, /*transpose_result=*/true));
  }
  return algorithm_cache.at(cache_key);
}

}  // namespace

void run_micro_kernel(const MicroKernelCall& call) {
  const auto call_brgemm = [&]<typename Element>(const Element* left) {
    at::native::cpublas::brgemm(call.row_count, call.column_count, call.inner_count, call.left_stride,
                                call.right_stride, call.output_stride, call.accumulates, left,
                                static_cast<const Element*>(call.right), call.output);
  };
  if (call.dtype == at::kFloat) {
    call_brgemm(static_cast<const float*>(call.left));
  } else {
    call_brgemm(static_cast<const at::BFloat16*>(call.left));
  }
}

at::Tensor compress_two_of_four_weights(const at::Tensor& weights) {
  return at::_cslt_compress(weights);
}

at::Tensor sparse_matmul(const at::Tensor& inputs, const at::Tensor& compressed) {
  return at::_cslt_sparse_mm(compressed, inputs.t(), {}, {}, {}, /*transpose_result=*/true,
                             find_fastest_algorithm(inputs, compressed));
}

c10::Stream get_pooled_stream(at::Device gpu) {
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(gpu);
}

at::Tensor resize_antialiased(const at::Tensor& images, at::IntArrayRef size, bool is_bicubic) {
  return is_bicubic ? at::_upsample_bicubic2d_aa(images, size, /*align_corners=*/false)
                    : at::_upsample_bilinear2d_aa(images, size, /*align_corners=*/false);
}

void apply_adam_step(at::TensorList parameters, at::TensorList gradients, at::TensorList exp_avgs,
                     at::TensorList exp_avg_sqs, at::TensorList steps, double learning_rate) {
  at::_foreach_add_(steps, 1);
  at::_fused_adam_(parameters, gradients, exp_avgs, exp_avg_sqs, {}, steps, learning_rate, /*beta1=*/0.9,
                   /*beta2=*/0.999,
                   /*weight_decay=*/0, /*eps=*/1e-8, /*amsgrad=*/false, /*maximize=*/false);
}

}  // namespace espalier
