#include "core/export/sam_onnx.h"

#include <ATen/ATen.h>

#include "core/backend/tensor_transfer.h"
#include "core/common/numbers.h"
#include "core/models/sam/quantized_modules.h"
#include "core/project/stored_layer.h"
#include "core/quantization/int8_pair_bound.h"

namespace espalier::sam {
namespace {

constexpr int kActivationBits = 8;
/// Logits per chunk, chosen to fit in the CPU cache. One global attention has 200 million.
constexpr std::int64_t kLogitsPerChunk = 1 << 20;

[[noreturn]] void throw_unsupported(std::string_view feature) {
  throw InputError("ONNX export does not support {}. Quantize the model again with --target onnx", feature);
}

double get_logit_scale(const Sublayer& sublayer) {
  return 1 / std::sqrt(sublayer.get_head_dim());
}

}  // namespace

OnnxOps::Value OnnxOps::make_constant(const at::Tensor& tensor) {
  return graph_.add_constant(to_view(tensor.contiguous()));
}

OnnxOps::Value OnnxOps::get_parameter(const std::string& name) {
  return make_constant(find_tensor(tensors_, name));
}

OnnxOps::Value OnnxOps::concat(const std::vector<Value>& parts, std::int64_t axis) {
  return parts.size() == 1 ? parts.front() : graph_.add_node("Concat", parts, {{"axis", axis}});
}

OnnxOps::Value OnnxOps::slice(const Value& input, std::int64_t axis, std::int64_t start, std::int64_t end) {
  return graph_.add_node("Slice", {input, graph_.add_i64_constant({start}), graph_.add_i64_constant({end}),
                                   graph_.add_i64_constant({axis})});
}

OnnxOps::Value OnnxOps::layer_norm(const std::string& module, const Value& input, double epsilon) {
  return graph_.add_node("LayerNormalization",
                         {input, get_parameter(module + ".weight"), get_parameter(module + ".bias")},
                         {{"epsilon", static_cast<float>(epsilon)}});
}

OnnxOps::Value OnnxOps::quantize_linear(const Value& input, const ActivationQuantizer& quantizer) {
  if (!quantizer.is_enabled()) return input;
  if (quantizer.per_token || quantizer.bits != kActivationBits)
    throw_unsupported("per-token activation scales or activations of fewer than 8 bits");
  return graph_.add_node("QuantizeLinear", {input, make_constant(quantizer.scale),
                                            make_constant(at::scalar_tensor(quantizer.zero_point, at::kByte))});
}

OnnxOps::Value OnnxOps::dequantize_linear(const Value& codes, const ActivationQuantizer& quantizer, double gain) {
  if (!quantizer.is_enabled())
    return gain == 1 ? codes : multiply(codes, make_constant(at::scalar_tensor(gain, at::kFloat)));
  return graph_.add_node("DequantizeLinear", {codes, make_constant(quantizer.scale * gain),
                                              make_constant(at::scalar_tensor(quantizer.zero_point, at::kByte))});
}

/// Emits signed codes, which are faster, unless they could saturate; unsigned codes never do.
OnnxOps::Value OnnxOps::make_weight_node(const CompressedLayer& layer) {
  const NamedTensors stored = layer.load_validated();
  const int bits = layer.quant_scheme->bits;
  const bool is_signed = has_bounded_pairs(to_tensor(stored.at(stored::kCodes)), bits);
  const auto load = [&](const char* name) {
    const at::Tensor codes = to_tensor(stored.at(name));
    return is_signed ? (codes.to(at::kShort) - (1 << (bits - 1))).to(at::kChar) : codes;
  };
  const TensorView codes = to_view(load(stored::kCodes).t().contiguous());
  return graph_.add_node("DequantizeLinear",
                         {bits <= 4 ? graph_.add_int4_constant(codes) : graph_.add_constant(codes),
                          make_constant(to_tensor(stored.at(stored::kScales)).to(at::kFloat).flatten()),
                          make_constant(load(stored::kZeros).flatten())},
                         {{"axis", std::int64_t{1}}});
}

OnnxOps::Value OnnxOps::transform_input(const Value& input, const InputTransform& transform) {
  if (!transform.mean.defined()) return input;
  Value smoothed = multiply(subtract(input, make_constant(transform.mean)), make_constant(transform.scale));
  if (transform.hadamard_block_size == 1) return smoothed;
  return matmul(reshape(smoothed, {-1, transform.hadamard_block_size}),
                make_constant(make_hadamard(transform.hadamard_block_size, at::kCPU)));
}

OnnxOps::Value OnnxOps::linear(const std::string& module, const Value& input) {
  const LayerParams params = LayerParams::load(tensors_, module, at::kCPU);
  const bool bypasses_encoding = params.positional_encoding_weight.defined();
  if (bypasses_encoding && positional_encoding_.empty())
    throw InputError("{}.places_weight is invalid: the layer's input has no positional encoding", module);
  const Value transformed =
      transform_input(bypasses_encoding ? subtract(input, positional_encoding_) : input, params.input_transform);
  const auto layer = layers_.find(module);
  const Value weights =
      layer == layers_.end() ? make_constant(params.affine.weight.t()) : make_weight_node(layer->second);
  Value bias = make_constant(params.affine.bias);
  if (bypasses_encoding)
    bias = add(matmul(positional_encoding_, make_constant(params.positional_encoding_weight.t())), bias);
  // The Reshape between MatMul and Add stops onnxruntime from fusing them into a Gemm, which it would run in float.
  const Value rows = reshape(transformed, {1, -1, params.affine.weight.size(1)});
  const Value fake_quantized = dequantize_linear(quantize_linear(rows, params.quantizer), params.quantizer);
  return add(reshape(matmul(fake_quantized, weights), {-1, params.affine.weight.size(0)}), bias);
}

PreparedAttention OnnxOps::prepare_attention(const Sublayer& sublayer) const {
  return {AttentionParams::load(tensors_, sublayer, at::kCPU), tensors_, sublayer, at::kCPU};
}

OnnxOps::Value OnnxOps::get_padding(const Sublayer& sublayer) {
  return make_constant(prepare_attention(sublayer).padding);
}

OnnxOps::Value OnnxOps::compute_relative_attention(const Sublayer& sublayer, const PreparedAttention& prepared,
                                                   const Value& queries, const Value& keys, const Value& values) {
  if (prepared.query_mean.defined()) throw_unsupported("centered queries in the encoder");
  const auto& quantizers = prepared.params.quantizers;
  const auto dequantize_queries = [&](const Value& codes) {
    return dequantize_linear(codes, quantizers[kQueries], get_logit_scale(sublayer));
  };
  const std::int64_t window_size = sublayer.window_size;
  const std::int64_t token_count = window_size * window_size;
  const std::int64_t windows_per_side = ceil_div(config_.grid_size, window_size);
  const std::int64_t group_count = windows_per_side * windows_per_side * sublayer.num_heads;
  const Value relative_logits =
      matmul(dequantize_queries(queries), make_constant(prepared.rel_pos_tables.permute({0, 2, 3, 1})));
  const auto gather_bias = [&](const at::Tensor& columns) {
    const Value indices = graph_.add_node(
        "Expand",
        {make_constant(columns.to(at::kInt)),
         graph_.add_i64_constant({windows_per_side * windows_per_side, sublayer.num_heads, token_count, window_size})});
    return graph_.add_node("GatherElements", {relative_logits, indices}, {{"axis", std::int64_t{3}}});
  };
  const std::vector<at::Tensor> columns =
      compute_relative_bias_indices(at::arange(token_count, at::kLong), window_size).chunk(2, 1);

  // A group is one (window, head) pair. A chunk is several whole groups, or a range of one group's queries.
  const std::int64_t groups_per_chunk = std::max<std::int64_t>(1, kLogitsPerChunk / token_count / token_count);
  std::int64_t chunks_per_group = ceil_div(token_count * token_count, kLogitsPerChunk);
  while (token_count % chunks_per_group != 0) ++chunks_per_group;
  const auto split_chunks = [&](const Value& operand, const Integers& shape) {
    return graph_.add_split(reshape(operand, shape), 0, shape.front(), groups_per_chunk);
  };
  const auto query_chunks = split_chunks(queries, {group_count * chunks_per_group, token_count / chunks_per_group, -1});
  const auto height_bias = split_chunks(gather_bias(columns[0]), {group_count * chunks_per_group, -1, window_size, 1});
  const auto width_bias = split_chunks(gather_bias(columns[1]), {group_count * chunks_per_group, -1, 1, window_size});
  const auto group_keys = split_chunks(keys, {group_count, -1, token_count});
  // Dequantize before splitting; otherwise onnxruntime dequantizes a group's values once per chunk.
  const auto group_values =
      split_chunks(dequantize_linear(values, quantizers[kValues]), {group_count, token_count, -1});
  std::vector<Value> context;
  for (std::size_t chunk_index = 0; chunk_index < query_chunks.size(); ++chunk_index) {
    const Value dequantized_keys = dequantize_linear(group_keys[chunk_index / chunks_per_group], quantizers[kKeys]);
    const Value grid_logits = reshape(matmul(dequantize_queries(query_chunks[chunk_index]), dequantized_keys),
                                      {0, 0, window_size, window_size});
    const Value logits =
        reshape(add(add(grid_logits, height_bias[chunk_index]), width_bias[chunk_index]), {0, 0, token_count});
    context.push_back(
        reshape(matmul(graph_.add_node("Softmax", {logits}), group_values[chunk_index / chunks_per_group]),
                {-1, sublayer.get_head_dim()}));
  }
  return reshape(concat(context, 0), {-1, sublayer.num_heads, token_count, sublayer.get_head_dim()});
}

OnnxOps::Value OnnxOps::compute_attention(const Sublayer& sublayer, const Value& queries, const Value& keys,
                                          const Value& values) {
  const PreparedAttention prepared = prepare_attention(sublayer);
  const AttentionParams& params = prepared.params;
  if (params.softmax.bits != SoftmaxQuantParams::kUnquantizedBits) throw_unsupported("a quantized softmax");
  const auto& quantizers = params.quantizers;
  const Value query_codes = permute(quantize_linear(queries, quantizers[kQueries]), {0, 2, 1, 3});
  const Value key_codes = permute(quantize_linear(keys, quantizers[kKeys]), {0, 2, 3, 1});
  const Value value_codes = permute(quantize_linear(values, quantizers[kValues]), {0, 2, 1, 3});
  Value context;
  if (sublayer.in_encoder) {
    context = compute_relative_attention(sublayer, prepared, query_codes, key_codes, value_codes);
  } else {
    Value logits = matmul(dequantize_linear(query_codes, quantizers[kQueries], get_logit_scale(sublayer)),
                          dequantize_linear(key_codes, quantizers[kKeys]));
    if (prepared.query_mean.defined()) {
      const Value mean = make_constant(prepared.query_mean.unsqueeze(1) * get_logit_scale(sublayer));
      logits = add(logits, matmul(mean, permute(keys, {0, 2, 3, 1})));
    }
    context = matmul(graph_.add_node("Softmax", {logits}), dequantize_linear(value_codes, quantizers[kValues]));
  }
  if (const std::optional<HeadTransform>& transform = prepared.output_transform) {
    context = add(matmul(context, make_constant(transform->matrix)),
                  make_constant(-transform->apply_matrix(transform->mean).unsqueeze(1)));
  }
  return permute(context, {0, 2, 1, 3});
}

}  // namespace espalier::sam
