#include "core/io/onnx_graph.h"

#include <fmt/ranges.h>
#include <onnx/onnx_pb.h>

#include <set>

#include "core/common/errors.h"
#include "core/common/hash.h"
#include "core/common/numbers.h"

namespace espalier {
namespace {

constexpr int kOpset = 21;
constexpr int kIrVersion = 10;
/// TensorProto::INT4, which the oldest supported ONNX headers do not define.
constexpr int kInt4 = 22;

int to_onnx_type(DataType type) {
  static const std::map<DataType, int> kTypes{{DataType::f32, onnx::TensorProto::FLOAT},
                                              {DataType::i64, onnx::TensorProto::INT64},
                                              {DataType::i32, onnx::TensorProto::INT32},
                                              {DataType::i8, onnx::TensorProto::INT8},
                                              {DataType::u8, onnx::TensorProto::UINT8}};
  return kTypes.at(type);
}

void set_value_info(onnx::ValueInfoProto& info, const std::string& name, DataType type,
                    const OnnxGraph::Integers& shape) {
  info.set_name(name);
  onnx::TypeProto::Tensor& tensor = *info.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(to_onnx_type(type));
  for (const std::int64_t extent : shape) {
    onnx::TensorShapeProto::Dimension& dimension = *tensor.mutable_shape()->add_dim();
    if (extent == OnnxGraph::kDynamicDim) {
      dimension.set_dim_param("points");
    } else {
      dimension.set_dim_value(extent);
    }
  }
}

void add_attribute(onnx::NodeProto& node, const std::string& name, const OnnxGraph::Attributes::mapped_type& value) {
  onnx::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(name);
  if (const auto* integer = std::get_if<std::int64_t>(&value)) {
    attribute.set_type(onnx::AttributeProto::INT);
    attribute.set_i(*integer);
  } else if (const auto* number = std::get_if<float>(&value)) {
    attribute.set_type(onnx::AttributeProto::FLOAT);
    attribute.set_f(*number);
  } else {
    attribute.set_type(onnx::AttributeProto::INTS);
    for (const std::int64_t item : std::get<OnnxGraph::Integers>(value)) attribute.add_ints(item);
  }
}

}  // namespace

struct OnnxGraph::State {
  onnx::ModelProto model;
  onnx::GraphProto& graph = *model.mutable_graph();
  std::set<Value> constants;

  Value add_constant(int type, const Integers& shape, std::span<const std::byte> bytes) {
    Value name = fmt::format("{}_{}_{}", compute_hash(bytes), type, fmt::join(shape, "x"));
    if (!constants.insert(name).second) return name;
    onnx::TensorProto& tensor = *graph.add_initializer();
    tensor.set_name(name);
    tensor.set_data_type(type);
    for (const std::int64_t extent : shape) tensor.add_dims(extent);
    tensor.set_raw_data(bytes.data(), bytes.size());
    return name;
  }

  onnx::NodeProto& add_node(const std::string& op_type, const std::vector<Value>& inputs,
                            const Attributes& attributes) {
    onnx::NodeProto& node = *graph.add_node();
    node.set_name(fmt::format("{}_{}", op_type, graph.node_size()));
    node.set_op_type(op_type);
    for (const Value& input : inputs) node.add_input(input);
    for (const auto& [name, value] : attributes) add_attribute(node, name, value);
    return node;
  }
};

OnnxGraph::OnnxGraph(const std::string& name) : state_(std::make_unique<State>()) {
  state_->model.set_ir_version(kIrVersion);
  state_->model.set_producer_name("Espalier");
  state_->model.set_producer_version(ESPALIER_VERSION);
  state_->model.add_opset_import()->set_version(kOpset);
  state_->graph.set_name(name);
}

OnnxGraph::~OnnxGraph() = default;

OnnxGraph::Value OnnxGraph::add_input(const std::string& name, DataType type, const Integers& shape) {
  set_value_info(*state_->graph.add_input(), name, type, shape);
  return name;
}

void OnnxGraph::add_output(const std::string& name, const Value& value, const Integers& shape) {
  state_->add_node("Reshape", {value, add_i64_constant(shape)}, {}).add_output(name);
  set_value_info(*state_->graph.add_output(), name, DataType::f32, shape);
}

OnnxGraph::Value OnnxGraph::add_constant(const TensorView& tensor) {
  return state_->add_constant(to_onnx_type(tensor.type), tensor.shape, tensor.bytes);
}

OnnxGraph::Value OnnxGraph::add_i64_constant(const Integers& values) {
  return state_->add_constant(onnx::TensorProto::INT64, {std::ssize(values)}, std::as_bytes(std::span(values)));
}

OnnxGraph::Value OnnxGraph::add_int4_constant(const TensorView& tensor) {
  std::vector<std::byte> packed(ceil_div(std::ssize(tensor.bytes), 2));
  for (std::size_t index = 0; index < tensor.bytes.size(); ++index) {
    packed[index / 2] |= (tensor.bytes[index] & std::byte{0xF}) << (index % 2 * 4);
  }
  return add_node("Cast", {state_->add_constant(kInt4, tensor.shape, packed)},
                  {{"to", std::int64_t{onnx::TensorProto::INT8}}});
}

OnnxGraph::Value OnnxGraph::add_node(const std::string& op_type, const std::vector<Value>& inputs,
                                     const Attributes& attributes) {
  onnx::NodeProto& node = state_->add_node(op_type, inputs, attributes);
  node.add_output(node.name());
  return node.name();
}

std::vector<OnnxGraph::Value> OnnxGraph::add_split(const Value& value, std::int64_t axis, std::int64_t extent,
                                                   std::int64_t chunk_size) {
  if (extent <= chunk_size) return {value};
  Integers sizes;
  for (std::int64_t offset = 0; offset < extent; offset += chunk_size)
    sizes.push_back(std::min(chunk_size, extent - offset));
  onnx::NodeProto& node = state_->add_node("Split", {value, add_i64_constant(sizes)}, {{"axis", axis}});
  for (std::size_t index = 0; index < sizes.size(); ++index) node.add_output(fmt::format("{}_{}", node.name(), index));
  return {node.output().begin(), node.output().end()};
}

std::string OnnxGraph::serialize() const {
  if (state_->model.ByteSizeLong() > INT_MAX)
    throw InputError("the ONNX file would exceed the format's limit of 2 GB. Quantize more layers");
  return state_->model.SerializeAsString();
}

}  // namespace espalier
