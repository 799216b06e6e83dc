#include "core/models/sam/quantized_modules.h"

#include <ATen/ATen.h>

#include <bit>

#include "core/backend/matmul.h"
#include "core/common/errors.h"
#include "core/models/sam/config.h"

namespace espalier::sam {
namespace {

constexpr double kMinScale = 1e-20;

at::Tensor apply_hadamard(const Backend& backend, const at::Tensor& rows, std::int64_t size) {
  if (size == 1) return rows;
  // Cached, because this runs for every layer of every image.
  thread_local std::map<std::pair<std::int64_t, std::string>, at::Tensor> matrices;
  at::Tensor& matrix = matrices[{size, backend.device.str()}];
  if (!matrix.defined()) matrix = make_hadamard(size, backend.device);
  return PackedMatrix(backend, matrix).matmul(rows.reshape({-1, size})).view(rows.sizes());
}

Affine load_affine(const StateDict& tensors, const std::string& module, at::Device device) {
  at::Tensor weight = find_tensor(tensors, module + ".weight", device);
  const at::Tensor bias = find_tensor(tensors, module + ".bias", device);
  if (module == names::kUpscaleConv1 || module == names::kUpscaleConv2) {
    return {weight.permute({2, 3, 1, 0}).flatten(0, 2), bias.repeat(4)};
  }
  if (weight.dim() == 4) weight = (module == names::kPatchEmbedding ? weight : weight.permute({0, 2, 3, 1})).flatten(1);
  return {weight, bias.defined() ? bias : at::zeros({weight.size(0)}, weight.options())};
}

constexpr std::array kQuantizerNames{"query_quantizer", "key_quantizer", "value_quantizer"};

void for_each_transform_tensor(auto& transform, const auto& visit) {
  visit("key_map", transform.key_matrix);
  visit("query_mean", transform.query_mean);
  visit("key_mean", transform.key_mean);
  visit("value_mean", transform.value_mean);
  visit("value_gain", transform.value_scale);
}

std::string get_tensor_name(const Sublayer& sublayer, const char* tensor) {
  return sublayer.layers.back().module + "." + tensor;
}

SoftmaxQuantParams read_softmax_params(const at::Tensor& stored) {
  if (!stored.defined()) return {};
  const SoftmaxQuantParams quant_params{stored[0].item<int>(), stored[1].item<int>(), stored[2].item<float>(),
                                        stored[3].item<bool>()};
  const bool is_valid = quant_params.bits >= 2 && quant_params.bits <= SoftmaxQuantParams::kUnquantizedBits &&
                        quant_params.tau >= 0 && quant_params.scale > 0;
  if (!is_valid)
    throw InputError("a stored softmax quantizer is corrupt: bits {}, tau {}, scale {}", quant_params.bits,
                     quant_params.tau, quant_params.scale);
  return quant_params;
}

}  // namespace

std::pair<at::Tensor, at::Tensor> ActivationQuantizer::compute_quant_params(const at::Tensor& values) const {
  if (!per_token) return {scale, at::scalar_tensor(zero_point, at::kFloat)};
  const at::Tensor low = values.amin(-1, /*keepdim=*/true).clamp_max_(0);
  const at::Tensor full_range_scale =
      values.amax(-1, /*keepdim=*/true).clamp_min_(0).sub_(low).div_(get_max_code()).clamp_min_(kMinScale);
  return {full_range_scale * scale, (-low / full_range_scale).round_()};
}

at::Tensor ActivationQuantizer::operator()(const at::Tensor& values) const {
  if (!is_enabled()) return values;
  if (!per_token) return round_ste(values / scale).clamp_(-zero_point, get_max_code() - zero_point).mul_(scale);
  const auto [scales, zero_points] = compute_quant_params(values);
  return (values * scales.reciprocal())
      .round_()
      .clamp_min_(-zero_points)
      .clamp_max_(get_max_code() - zero_points)
      .mul_(scales);
}

at::Tensor ActivationQuantizer::to_tensor() const {
  return at::tensor(
             {static_cast<double>(bits), per_token ? 1.0 : 0.0, is_enabled() ? scale.item<double>() : 1.0, zero_point})
      .to(at::kFloat);
}

ActivationQuantizer ActivationQuantizer::from_tensor(const at::Tensor& stored) {
  if (!stored.defined()) return {};
  const ActivationQuantizer quantizer{stored[0].item<int>(), stored[1].item<bool>(), stored[2].cpu(),
                                      stored[3].item<double>()};
  const bool is_valid =
      quantizer.bits >= 2 && quantizer.bits <= LayerRule::kUnquantizedBits && quantizer.scale.item<double>() > 0;
  if (!is_valid)
    throw InputError("a stored quantizer is corrupt: bits {}, scale {}", quantizer.bits,
                     quantizer.scale.item<double>());
  return quantizer;
}

at::Tensor make_hadamard(std::int64_t size, at::Device device) {
  at::Tensor matrix = at::ones({1, 1});
  while (matrix.size(0) < size) matrix = at::kron(at::tensor({1.F, 1.F, 1.F, -1.F}).view({2, 2}), matrix);
  return (matrix / std::sqrt(size)).to(device);
}

std::int64_t get_hadamard_block_size(std::int64_t dimension) {
  constexpr int kMaxLog2Size = 8;
  return std::int64_t{1} << std::min(kMaxLog2Size, std::countr_zero(static_cast<std::uint64_t>(dimension)));
}

at::Tensor make_block_hadamard(std::int64_t dimension, at::Device device) {
  const std::int64_t size = get_hadamard_block_size(dimension);
  return at::kron(at::eye(dimension / size), make_hadamard(size, at::kCPU)).to(device);
}

at::Tensor InputTransform::apply(const Backend& backend, const at::Tensor& rows) const {
  return mean.defined() ? apply_hadamard(backend, at::addcmul(-mean * scale, rows, scale), hadamard_block_size) : rows;
}

at::Tensor InputTransform::apply_to_covariance(const Backend& backend, const at::Tensor& covariance) const {
  if (!mean.defined()) return covariance;
  return apply_hadamard(backend,
                        transpose_copy(apply_hadamard(backend, covariance * scale, hadamard_block_size)).mul_(scale),
                        hadamard_block_size);
}

Affine InputTransform::fold(const Backend& backend, const Affine& layer) const {
  if (!mean.defined()) return layer;
  return {apply_hadamard(backend, layer.weight / scale, hadamard_block_size), layer.bias + layer.weight.mv(mean)};
}

Affine InputTransform::unfold(const Backend& backend, const Affine& layer) const {
  if (!mean.defined()) return layer;
  const at::Tensor weight = apply_hadamard(backend, layer.weight, hadamard_block_size) * scale;
  return {weight, layer.bias - weight.mv(mean)};
}

HeadTransform HeadTransform::stack(const std::vector<HeadTransform>& transforms) {
  std::vector<at::Tensor> means;
  std::vector<at::Tensor> matrices;
  for (const HeadTransform& transform : transforms) {
    means.push_back(transform.mean);
    matrices.push_back(transform.matrix);
  }
  return {at::cat(means), at::cat(matrices)};
}

at::Tensor HeadTransform::apply(const at::Tensor& input) const {
  return apply_matrix(input - mean);
}

at::Tensor HeadTransform::apply_matrix(const at::Tensor& input) const {
  const at::Tensor by_head = input.reshape({-1, mean.size(0), mean.size(1)}).transpose(0, 1);
  return at::bmm(by_head, matrix).transpose(0, 1).contiguous().view(input.sizes());
}

HeadTransform HeadTransform::compute_inverse() const {
  return {-apply_matrix(mean), at::linalg_inv(matrix.to(at::kCPU, at::kDouble)).to(matrix.options())};
}

Affine HeadTransform::fold(const Affine& layer) const {
  const at::Tensor weight = at::bmm(matrix.transpose(1, 2), layer.weight.unflatten(0, mean.sizes())).flatten(0, 1);
  return {weight, apply(layer.bias.view(mean.sizes())).flatten()};
}

LayerParams LayerParams::load(const StateDict& tensors, const std::string& module, at::Device device) {
  LayerParams params{.input_transform = {find_tensor(tensors, module + ".input_mean", device),
                                         find_tensor(tensors, module + ".input_gain", device)},
                     .quantizer = ActivationQuantizer::from_tensor(find_tensor(tensors, module + ".input_quantizer")),
                     .affine = load_affine(tensors, module, device),
                     .positional_encoding_weight = find_tensor(tensors, module + ".places_weight", device)};
  if (const at::Tensor block_size = find_tensor(tensors, module + ".input_rotation"); block_size.defined()) {
    params.input_transform.hadamard_block_size = block_size.item<std::int64_t>();
    const bool is_valid =
        params.input_transform.hadamard_block_size > 0 &&
        get_hadamard_block_size(params.affine.weight.size(1)) % params.input_transform.hadamard_block_size == 0;
    if (!is_valid)
      throw InputError("{}.input_rotation is {}; expected a power of two up to 256 that divides the input features",
                       module, params.input_transform.hadamard_block_size);
  }
  return params;
}

void LayerParams::store(StateDict& tensors, const std::string& module) const {
  put_tensor(tensors, module + ".weight", affine.weight);
  put_tensor(tensors, module + ".bias", affine.bias);
  put_tensor(tensors, module + ".input_quantizer", quantizer.to_tensor());
  if (!input_transform.mean.defined()) return;
  put_tensor(tensors, module + ".places_weight", positional_encoding_weight);
  put_tensor(tensors, module + ".input_mean", input_transform.mean);
  put_tensor(tensors, module + ".input_gain", input_transform.scale);
  put_tensor(tensors, module + ".input_rotation", at::full({1}, input_transform.hadamard_block_size, at::kFloat));
}

at::Tensor to_convolution(const at::Tensor& matrix, std::int64_t kernel_size) {
  return matrix.view({matrix.size(0), kernel_size, kernel_size, -1}).permute({0, 3, 1, 2}).contiguous();
}

HeadTransform AttentionTransform::get_operand_transform(Operand operand) const {
  const auto get_mean_or_zeros = [&](const at::Tensor& mean) {
    return mean.defined() ? mean : at::zeros_like(key_matrix.select(2, 0));
  };
  HeadTransform key_transform{get_mean_or_zeros(key_mean), key_matrix};
  if (operand == kKeys) return key_transform;
  if (operand == kQueries)
    return {get_mean_or_zeros(query_mean), key_transform.compute_inverse().matrix.transpose(1, 2)};

  const std::int64_t head_dim = key_matrix.size(1);
  if (!value_scale.defined())
    return {key_transform.mean * 0, at::eye(head_dim, key_matrix.options()).expand_as(key_matrix)};
  return {value_mean, value_scale.unsqueeze(2) * make_block_hadamard(head_dim, key_matrix.device())};
}

HeadTransform AttentionTransform::get_layer_transform(const Sublayer& sublayer, std::size_t index) const {
  if (sublayer.in_encoder)
    return HeadTransform::stack(
        {get_operand_transform(kQueries), get_operand_transform(kKeys), get_operand_transform(kValues)});
  return get_operand_transform(static_cast<Operand>(index));
}

AttentionParams AttentionParams::load(const StateDict& tensors, const Sublayer& sublayer, at::Device device) {
  AttentionParams params{.softmax =
                             read_softmax_params(find_tensor(tensors, get_tensor_name(sublayer, "softmax_quantizer")))};
  for (std::size_t operand = 0; operand < kOperandCount; ++operand) {
    params.quantizers[operand] =
        ActivationQuantizer::from_tensor(find_tensor(tensors, get_tensor_name(sublayer, kQuantizerNames[operand])));
  }
  if (tensors.contains(get_tensor_name(sublayer, "key_map"))) {
    for_each_transform_tensor(params.transform.emplace(), [&](const char* name, at::Tensor& tensor) {
      tensor = find_tensor(tensors, get_tensor_name(sublayer, name), device);
    });
  }
  if (!sublayer.in_encoder) return params;
  const std::string stored = get_tensor_name(sublayer, "padding");
  params.padding =
      find_tensor(tensors, tensors.contains(stored) ? stored : sublayer.layers.front().module + ".bias", device);
  return params;
}

void AttentionParams::store(StateDict& tensors, const Sublayer& sublayer) const {
  for (std::size_t operand = 0; operand < kOperandCount; ++operand) {
    put_tensor(tensors, get_tensor_name(sublayer, kQuantizerNames[operand]), quantizers[operand].to_tensor());
  }
  put_tensor(tensors, get_tensor_name(sublayer, "softmax_quantizer"),
             at::tensor({static_cast<float>(softmax.bits), static_cast<float>(softmax.tau), softmax.scale,
                         softmax.is_relative ? 1.F : 0.F}));
  put_tensor(tensors, get_tensor_name(sublayer, "padding"), padding);
  if (transform)
    for_each_transform_tensor(*transform, [&](const char* name, const at::Tensor& tensor) {
      put_tensor(tensors, get_tensor_name(sublayer, name), tensor);
    });
}

PreparedAttention::PreparedAttention(AttentionParams attention, const StateDict& tensors, const Sublayer& sublayer,
                                     at::Device device)
    : params(std::move(attention)), window_size(sublayer.window_size) {
  const std::optional<AttentionTransform>& transform = params.transform;
  if (transform && transform->query_mean.defined())
    query_mean = transform->get_operand_transform(kQueries).apply_matrix(transform->query_mean);
  if (transform && transform->value_scale.defined())
    output_transform = transform->get_operand_transform(kValues).compute_inverse();
  if (!sublayer.in_encoder) return;

  // The checkpoint indexes rows by query minus key position, and does not scale the bias by 1 / sqrt(head_dim).
  const auto load_table = [&](const char* name) {
    return find_tensor(tensors, sublayer.module + name, device).flip(0);
  };
  rel_pos_tables = (at::cat({load_table(".rel_pos_h"), load_table(".rel_pos_w")}) * std::sqrt(sublayer.get_head_dim()))
                       .view({1, -1, 1, sublayer.get_head_dim()})
                       .expand({-1, -1, sublayer.num_heads, -1});
  padding = params.padding.view({1, -1});
  if (!transform) return;
  rel_pos_tables = transform->get_operand_transform(kKeys).apply_matrix(rel_pos_tables);
  padding =
      transform->get_layer_transform(sublayer, 0).apply(padding.view({-1, sublayer.get_head_dim()})).view({1, -1});
}

AttentionInputs PreparedAttention::make_inputs(const at::Tensor& queries, const at::Tensor& keys,
                                               const at::Tensor& values, const QuantizeFunction& quantize) const {
  const auto quantize_operand = [&](Operand operand, const at::Tensor& tensor) {
    return quantize ? quantize(operand, tensor) : params.quantizers[operand](tensor);
  };
  const auto append_tables = [&](const at::Tensor& rows, const at::Tensor& table_rows) {
    return at::cat({rows, table_rows.repeat_interleave(rows.size(0), 0)}, 1);
  };
  AttentionInputs inputs{quantize_operand(kQueries, queries),
                         quantize_operand(kKeys, keys),
                         quantize_operand(kValues, values),
                         {},
                         window_size};
  if (rel_pos_tables.defined()) inputs.keys = append_tables(inputs.keys, rel_pos_tables);
  if (query_mean.defined()) {
    const at::Tensor bias = (keys * query_mean).sum(3);
    inputs.key_bias =
        (rel_pos_tables.defined() ? append_tables(bias, (rel_pos_tables * query_mean).sum(3)) : bias).transpose(1, 2);
  }
  return inputs;
}

}  // namespace espalier::sam
