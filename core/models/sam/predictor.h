#pragma once

#include <ATen/ATen.h>

#include <map>
#include <string>
#include <vector>

#include "core/datasets/mask.h"
#include "core/models/llm/layers.h"
#include "core/models/sam/quantized_modules.h"

namespace espalier::sam {

/// The operation set of `Graph` that runs eagerly on tensors, for a reference or a quantized model. It uses fake
/// quantization: values are quantized and dequantized, and matmuls run in floating point.
class TensorOps {
 public:
  using Value = at::Tensor;

  /// The encoder uses the backend's compute dtype. The decoder needs fp32, because its queries are O(100) and its
  /// logits O(1). `tensors` must outlive this object; each tensor is loaded at first use.
  TensorOps(Backend backend, const StateDict& tensors) : backend_(std::move(backend)), tensors_(tensors) {}
  virtual ~TensorOps() = default;

  const Backend& get_backend() const { return backend_; }

  virtual void begin_sublayer(const Sublayer& sublayer, const std::vector<Value>& inputs);
  virtual Value linear(const std::string& module, const Value& input);
  virtual Value compute_attention(const Sublayer& sublayer, const Value& queries, const Value& keys,
                                  const Value& values);
  /// `positional_encoding` is the same for every image.
  Value add_positional_encoding(const Value& image, const Value& positional_encoding) {
    return image + (positional_encoding_ = positional_encoding);
  }
  Value get_padding(const Sublayer& sublayer) { return get_attention(sublayer).padding; }
  const Value& get_parameter(const std::string& name);
  Value layer_norm(const std::string& module, const Value& input, double epsilon);
  /// Applies a row-wise `function` in chunks on the CPU, so that wide intermediate results stay in cache.
  Value map_row_chunks(const Value& input, const std::function<Value(const Value&)>& function) const;

  Value make_constant(const at::Tensor& tensor) const {
    return tensor.dim() == 0 ? tensor : tensor.to(backend_.device);
  }
  static Value add(const Value& left, const Value& right) { return left + right; }
  static Value multiply(const Value& left, const Value& right) { return left * right; }
  static Value matmul(const Value& left, const Value& right) { return left.mm(right); }
  static Value gelu(const Value& input) { return at::gelu(input); }
  static Value relu(const Value& input) { return input.relu(); }
  static Value sin(const Value& input) { return input.sin(); }
  static Value cos(const Value& input) { return input.cos(); }
  static Value reshape(const Value& input, at::IntArrayRef shape) { return input.reshape(shape); }
  static Value permute(const Value& input, at::IntArrayRef axes) { return input.permute(axes); }
  static Value concat(const std::vector<Value>& chunks, int axis) { return at::cat(chunks, axis); }
  static Value slice(const Value& input, int axis, std::int64_t start, std::int64_t end) {
    return input.slice(axis, start, end);
  }
  static Value gather_rows(const Value& rows, const Value& indices) {
    return rows.index_select(0, indices.remainder(rows.size(0)));
  }

 protected:
  Backend get_module_backend(const std::string& module) const;
  const PreparedAttention& get_attention(const Sublayer& sublayer);

 private:
  struct PreparedLayer {
    InputTransform input_transform;
    ActivationQuantizer quantizer;
    Linear linear;
    at::Tensor positional_encoding_output;  ///< Defined if the positional encoding bypasses the quantizer.
  };

  Backend backend_;
  const StateDict& tensors_;
  at::Tensor positional_encoding_;
  std::map<std::string, at::Tensor> parameters_;
  std::map<std::string, PreparedLayer> layers_;
  std::map<std::string, PreparedAttention> attentions_;
};

/// An image's original size, and its resized size within the encoder's square input.
struct ResizeGeometry {
  ResizeGeometry(const ModelConfig& config, const Image& image);

  PreprocessorConfig preprocessor;
  std::int64_t input_size;
  std::int64_t width;
  std::int64_t height;
  std::int64_t scaled_width;
  std::int64_t scaled_height;
};

/// Returns [3, input_size, input_size]: resized, normalized, and zero-padded on the right and bottom.
at::Tensor preprocess_image(const Image& image, const ResizeGeometry& geometry, at::Device device);

struct PointTensors {
  at::Tensor coordinates;
  at::Tensor labels;
};

PointTensors to_point_tensors(const Prompt& prompt, const ResizeGeometry& geometry, at::Device device);

struct Prediction {
  Mask mask;
  double score = 0;  ///< The predicted IoU.
};

/// Encodes one image and predicts masks for prompts on it. `config` and `ops` must outlive this object.
class Predictor {
 public:
  Predictor(const ModelConfig& config, TensorOps& ops, const Image& image);

  const ResizeGeometry& get_geometry() const { return geometry_; }
  /// The single-mask output, at the image's original size.
  Prediction predict_mask(const Prompt& prompt) const;

 private:
  const ModelConfig& config_;
  TensorOps& ops_;
  ResizeGeometry geometry_;
  at::Tensor embedding_;
};

}  // namespace espalier::sam
