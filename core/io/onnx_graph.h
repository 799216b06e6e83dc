#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/common/tensor_view.h"

namespace espalier {

/// Builds an ONNX model with opset 21. A `Value` is the name of a tensor in the graph.
class OnnxGraph {
 public:
  using Value = std::string;
  using Integers = std::vector<std::int64_t>;
  using Attributes = std::map<std::string, std::variant<std::int64_t, float, Integers>>;

  /// A dynamic dimension in a shape: the number of prompt points.
  static constexpr std::int64_t kDynamicDim = -1;

  explicit OnnxGraph(const std::string& name);
  ~OnnxGraph();

  Value add_input(const std::string& name, DataType type, const Integers& shape);
  void add_output(const std::string& name, const Value& value, const Integers& shape);

  /// Identical constants are deduplicated.
  Value add_constant(const TensorView& tensor);
  Value add_i64_constant(const Integers& values);
  /// Stores i8 values in [-8, 7] as INT4, two per byte, and returns their Cast to i8.
  Value add_int4_constant(const TensorView& tensor);

  Value add_node(const std::string& op_type, const std::vector<Value>& inputs, const Attributes& attributes = {});
  /// Splits `axis`, of length `extent`, into chunks of `chunk_size`. The last chunk may be shorter.
  std::vector<Value> add_split(const Value& value, std::int64_t axis, std::int64_t extent, std::int64_t chunk_size);

  std::string serialize() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace espalier
