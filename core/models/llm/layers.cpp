#include "core/models/llm/layers.h"

#include <ATen/ATen.h>

#include "core/models/llm/fused_kernels.h"

namespace espalier {
namespace {

at::Tensor apply_elementwise(Activation activation, const at::Tensor& input) {
  if (activation == Activation::relu) return at::relu(input);
  if (activation == Activation::silu) return at::silu(input);
  if (activation == Activation::sigmoid) return at::sigmoid(input);
  return at::gelu(input, activation == Activation::gelu_tanh ? "tanh" : "none");
}

}  // namespace

Linear::Linear(Backend backend, at::Tensor weight, at::Tensor bias, int expert_count)
    : backend_(std::move(backend)), bias_(std::move(bias)) {
  for (int index = 0; index < expert_count; ++index)
    experts_.emplace_back(backend_, at::Tensor(), bias_.defined() ? bias_.view({expert_count, -1})[index] : bias_);
  set_weight(std::move(weight));
}

void Linear::set_weight(at::Tensor weight) {
  weight_ = std::move(weight);
  packed_weight_.reset();
  packed_backward_weight_.reset();
  for (std::int64_t index = 0; index < std::ssize(experts_); ++index)
    experts_[index].set_weight(weight_.unflatten(0, {std::ssize(experts_), -1})[index]);
}

void Linear::enable_sparse_matmul() {
  packed_weight_.emplace(backend_, weight_.t()).compress_semi_structured();
}

at::Tensor Linear::operator()(const at::Tensor& input, OutputPrecision precision) const {
  const at::Tensor output = get_packed_weight().matmul(input.flatten(0, -2), precision);
  if (bias_.defined()) output.add_(bias_.to(output.scalar_type()));
  return output.unflatten(0, input.sizes().slice(0, input.dim() - 1));
}

void Linear::accumulate_output(const at::Tensor& accumulator, const at::Tensor& input, BiasMode bias_mode) const {
  get_packed_weight().accumulate_matmul(input.flatten(0, -2), accumulator.view({-1, accumulator.size(-1)}));
  if (bias_.defined() && bias_mode == BiasMode::include) accumulator.add_(bias_);
}

at::Tensor Linear::backward(const at::Tensor& gradient) const {
  if (!packed_backward_weight_) packed_backward_weight_.emplace(backend_, weight_);
  return packed_backward_weight_->matmul(gradient.flatten(0, -2), OutputPrecision::fastest)
      .unflatten(0, gradient.sizes().slice(0, gradient.dim() - 1));
}

const PackedMatrix& Linear::get_packed_weight() const {
  if (!packed_weight_) packed_weight_.emplace(backend_, weight_.t());
  return *packed_weight_;
}

at::Tensor Norm::operator()(const at::Tensor& input, at::ScalarType dtype) const {
  const at::Tensor fp32_input = input.to(at::kFloat);
  const std::int64_t width = input.size(-1) / group_count;
  if (group_count > 1) {
    return (at::rms_norm(fp32_input.unflatten(-1, {group_count, width}), width, {}, epsilon).flatten(-2) * weight)
        .to(dtype);
  }
  if (norm_type == NormType::rms_norm && weight.defined() && can_fuse(fp32_input, width, dtype) &&
      fp32_input.is_contiguous()) {
    return launch_fused_kernel(kernels::cuda::RmsNormArgs{.input = fp32_input.const_data_ptr<float>(),
                                                          .weight = weight.const_data_ptr<float>(),
                                                          .width = static_cast<int>(width),
                                                          .epsilon = static_cast<float>(epsilon)},
                               at::empty_like(fp32_input, dtype), width);
  }
  return (norm_type == NormType::layer_norm ? at::layer_norm(fp32_input, width, weight, bias, epsilon)
                                            : at::rms_norm(fp32_input, width, weight, epsilon))
      .to(dtype);
}

at::Tensor apply_activation(const at::Tensor& input, Activation activation, bool is_gated, at::ScalarType dtype) {
  if (!is_gated) return apply_elementwise(activation, input).to(dtype);
  const std::vector<at::Tensor> halves = input.chunk(2, -1);
  const std::int64_t width = halves[0].size(-1);
  if (activation == Activation::silu && can_fuse(input, width, dtype) && input.scalar_type() == dtype) {
    return launch_fused_kernel(
        kernels::cuda::SwigluArgs{.input = input.const_data_ptr(), .width = static_cast<int>(width)},
        at::empty(halves[0].sizes(), input.options()), width);
  }
  return (apply_elementwise(activation, halves[0]) * halves[1]).to(dtype);
}

at::Tensor GatedResidual::read_streams(const at::Tensor& hidden_states, at::Tensor& write_gates) const {
  const std::int64_t stream_count = norm.group_count;
  const at::Tensor streams = norm(hidden_states, at::kFloat);
  if (write_projection.defined()) write_gates = 2 * at::sigmoid(at::linear(streams, write_projection) / stream_count);
  const at::Tensor read_gates =
      at::linear(at::silu(at::linear(streams, down_projection) / stream_count), up_projection).sigmoid_();
  return (read_gates * streams).unflatten(-1, {stream_count, -1}).mean(-2);
}

at::Tensor GatedResidual::write_streams(const at::Tensor& hidden_states, const at::Tensor& output,
                                        const at::Tensor& write_gates) {
  return at::addcmul(hidden_states.unflatten(-1, {write_gates.size(-1), -1}), output.unsqueeze(-2),
                     write_gates.unsqueeze(-1))
      .flatten(-2);
}

}  // namespace espalier
