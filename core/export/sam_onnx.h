#pragma once

#include <functional>

#include "core/io/compressed_layer.h"
#include "core/io/onnx_graph.h"
#include "core/models/sam/quantized_modules.h"

namespace espalier::sam {

/// The operation set of `Graph` that emits ONNX nodes. Each quantizer becomes a QuantizeLinear/DequantizeLinear pair,
/// which onnxruntime fuses with the next MatMul into an integer matmul. Throws InputError for unsupported quantizers.
class OnnxOps {
 public:
  using Value = OnnxGraph::Value;
  using Integers = OnnxGraph::Integers;

  OnnxOps(OnnxGraph& graph, const ModelConfig& config, const StateDict& tensors, const CompressedLayers& layers)
      : graph_(graph), config_(config), tensors_(tensors), layers_(layers) {}

  static void begin_sublayer(const Sublayer& /*unit*/, const std::vector<Value>& /*inputs*/) {}
  Value linear(const std::string& module, const Value& input);
  Value compute_attention(const Sublayer& sublayer, const Value& queries, const Value& keys, const Value& values);
  Value add_positional_encoding(const Value& image, const Value& positional_encoding) {
    return add(image, positional_encoding_ = positional_encoding);
  }
  Value get_padding(const Sublayer& sublayer);
  Value get_parameter(const std::string& name);
  Value layer_norm(const std::string& module, const Value& input, double epsilon);
  static Value map_row_chunks(const Value& input, const std::function<Value(const Value&)>& function) {
    return function(input);
  }

  Value make_constant(const at::Tensor& tensor);
  Value add(const Value& left, const Value& right) { return graph_.add_node("Add", {left, right}); }
  Value subtract(const Value& left, const Value& right) { return graph_.add_node("Sub", {left, right}); }
  Value multiply(const Value& left, const Value& right) { return graph_.add_node("Mul", {left, right}); }
  Value matmul(const Value& left, const Value& right) { return graph_.add_node("MatMul", {left, right}); }
  Value gelu(const Value& input) { return graph_.add_node("Gelu", {input}); }
  Value relu(const Value& input) { return graph_.add_node("Relu", {input}); }
  Value sin(const Value& input) { return graph_.add_node("Sin", {input}); }
  Value cos(const Value& input) { return graph_.add_node("Cos", {input}); }
  Value reshape(const Value& input, const Integers& shape) {
    return graph_.add_node("Reshape", {input, graph_.add_i64_constant(shape)});
  }
  Value permute(const Value& input, const Integers& axes) {
    return graph_.add_node("Transpose", {input}, {{"perm", axes}});
  }
  Value concat(const std::vector<Value>& parts, std::int64_t axis);
  Value slice(const Value& input, std::int64_t axis, std::int64_t start, std::int64_t end);
  Value gather_rows(const Value& rows, const Value& indices) { return graph_.add_node("Gather", {rows, indices}); }

 private:
  /// Layout operations run on the codes. DequantizeLinear must directly precede the MatMul to be fused with it.
  Value quantize_linear(const Value& input, const ActivationQuantizer& quantizer);
  Value dequantize_linear(const Value& codes, const ActivationQuantizer& quantizer, double gain = 1);
  Value transform_input(const Value& input, const InputTransform& transform);
  Value make_weight_node(const CompressedLayer& layer);
  PreparedAttention prepare_attention(const Sublayer& sublayer) const;
  /// The operands are codes of shape [windows, num_heads, tokens, head_dim]; `keys` has its last two axes swapped.
  Value compute_relative_attention(const Sublayer& sublayer, const PreparedAttention& prepared, const Value& queries,
                                   const Value& keys, const Value& values);

  OnnxGraph& graph_;
  const ModelConfig& config_;
  const StateDict& tensors_;
  const CompressedLayers& layers_;
  Value positional_encoding_;
};

}  // namespace espalier::sam
