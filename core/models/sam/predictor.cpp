#include "core/models/sam/predictor.h"

#include <ATen/ATen.h>

#include "core/backend/torch_private.h"
#include "core/common/errors.h"
#include "core/models/sam/graph.h"

namespace espalier::sam {
namespace {

std::int64_t scale_length(std::int64_t length, const Image& image, std::int64_t longest_edge) {
  const double scaled_length = static_cast<double>(length * longest_edge) / std::max(image.width, image.height);
  return std::max<std::int64_t>(1, std::llround(scaled_length));
}

Mask to_mask(const at::Tensor& logits, const ResizeGeometry& geometry) {
  const auto resize = [](const at::Tensor& input, std::int64_t height, std::int64_t width) {
    return at::upsample_bilinear2d(input, {height, width}, /*align_corners=*/false);
  };
  const at::Tensor padded = resize(logits.unsqueeze(0).unsqueeze(0), geometry.input_size, geometry.input_size);
  const at::Tensor unpadded = padded.slice(2, 0, geometry.scaled_height).slice(3, 0, geometry.scaled_width);
  const at::Tensor foreground =
      (resize(unpadded, geometry.height, geometry.width) > 0).cpu().contiguous().view(at::kByte);
  const auto* pixels = foreground.const_data_ptr<std::uint8_t>();
  return {static_cast<int>(geometry.width), static_cast<int>(geometry.height), {pixels, pixels + foreground.numel()}};
}

}  // namespace

void TensorOps::begin_sublayer(const Sublayer& /*unit*/, const std::vector<Value>& /*inputs*/) {
  backend_.throw_if_stopped();
}

Backend TensorOps::get_module_backend(const std::string& module) const {
  const bool uses_compute_dtype = module.starts_with("vision_encoder.layers.");
  // No stop token: prepared layers outlive the job that created them, and a sublayer is short enough to run to its end.
  return {backend_.device, uses_compute_dtype ? backend_.compute_dtype : at::kFloat};
}

TensorOps::Value TensorOps::linear(const std::string& module, const Value& input) {
  const Backend backend = get_module_backend(module);
  auto found = layers_.find(module);
  if (found == layers_.end()) {
    const LayerParams params = LayerParams::load(tensors_, module, backend.device);
    const Linear linear_op(backend, params.affine.weight, params.affine.bias);
    found = layers_.emplace(module, PreparedLayer{params.input_transform, params.quantizer, linear_op}).first;
    if (params.positional_encoding_weight.defined()) {
      if (!positional_encoding_.defined())
        throw InputError("{}.places_weight is invalid: the layer's input has no positional encoding", module);
      found->second.positional_encoding_output = positional_encoding_.mm(params.positional_encoding_weight.t());
    }
  }
  const PreparedLayer& layer = found->second;
  const auto apply_quantized_linear = [&](const Value& rows) {
    return layer.linear(layer.quantizer(layer.input_transform.apply(backend, rows)), OutputPrecision::full);
  };
  return layer.positional_encoding_output.defined()
             ? apply_quantized_linear(input - positional_encoding_).add_(layer.positional_encoding_output)
             : apply_quantized_linear(input);
}

const PreparedAttention& TensorOps::get_attention(const Sublayer& sublayer) {
  if (const auto found = attentions_.find(sublayer.module); found != attentions_.end()) return found->second;
  const at::Device device = backend_.device;
  return attentions_
      .try_emplace(sublayer.module, AttentionParams::load(tensors_, sublayer, device), tensors_, sublayer, device)
      .first->second;
}

TensorOps::Value TensorOps::compute_attention(const Sublayer& sublayer, const Value& queries, const Value& keys,
                                              const Value& values) {
  const PreparedAttention& prepared = get_attention(sublayer);
  return prepared.transform_output(sam::compute_attention(
      get_module_backend(sublayer.module), prepared.make_inputs(queries, keys, values), prepared.params.softmax));
}

const TensorOps::Value& TensorOps::get_parameter(const std::string& name) {
  at::Tensor& parameter = parameters_[name];
  if (!parameter.defined()) parameter = find_tensor(tensors_, name, backend_.device);
  return parameter;
}

TensorOps::Value TensorOps::layer_norm(const std::string& module, const Value& input, double epsilon) {
  return at::layer_norm(input, {input.size(-1)}, get_parameter(module + ".weight"), get_parameter(module + ".bias"),
                        epsilon);
}

TensorOps::Value TensorOps::map_row_chunks(const Value& input,
                                           const std::function<Value(const Value&)>& function) const {
  constexpr std::int64_t kChunkRows = 512;
  if (backend_.is_gpu() || input.size(0) <= kChunkRows) return function(input);
  std::vector<at::Tensor> chunks = input.split(kChunkRows);
  for (at::Tensor& chunk : chunks) chunk = function(chunk);
  return at::cat(chunks);
}

ResizeGeometry::ResizeGeometry(const ModelConfig& config, const Image& image)
    : preprocessor(config.preprocessor),
      input_size(config.get_image_size()),
      width(image.width),
      height(image.height),
      scaled_width(scale_length(width, image, preprocessor.longest_edge)),
      scaled_height(scale_length(height, image, preprocessor.longest_edge)) {}

at::Tensor preprocess_image(const Image& image, const ResizeGeometry& geometry, at::Device device) {
  const at::Tensor original = at::tensor(at::ArrayRef(image.pixels)).view({1, image.height, image.width, 3});
  // Resize in uint8, like the imaging library that the model was trained with.
  const PreprocessorConfig& preprocessor = geometry.preprocessor;
  const at::Tensor channels = original.permute({0, 3, 1, 2});
  const std::array size{geometry.scaled_height, geometry.scaled_width};
  const at::Tensor resized = resize_antialiased(channels, size, preprocessor.is_bicubic);
  const at::Tensor mean = at::tensor(at::ArrayRef<float>(preprocessor.mean)).view({3, 1, 1}).to(device);
  const at::Tensor stddev = at::tensor(at::ArrayRef<float>(preprocessor.stddev)).view({3, 1, 1}).to(device);
  const at::Tensor normalized = (resized[0].contiguous().to(device) - mean) / stddev;
  return at::constant_pad_nd(
      normalized, {0, geometry.input_size - geometry.scaled_width, 0, geometry.input_size - geometry.scaled_height});
}

PointTensors to_point_tensors(const Prompt& prompt, const ResizeGeometry& geometry, at::Device device) {
  std::vector<float> coordinates;
  std::vector<std::int64_t> labels;
  const auto add_point = [&](float x, float y, PointLabel label) {
    coordinates.push_back(x * static_cast<float>(geometry.scaled_width) / static_cast<float>(geometry.width));
    coordinates.push_back(y * static_cast<float>(geometry.scaled_height) / static_cast<float>(geometry.height));
    labels.push_back(label);
  };
  for (const Click& click : prompt.clicks) add_point(click.x, click.y, click.is_foreground ? kForeground : kBackground);
  if (prompt.box) {
    add_point(prompt.box->left, prompt.box->top, kTopLeft);
    add_point(prompt.box->right, prompt.box->bottom, kBottomRight);
  } else {
    add_point(0, 0, kPadding);
  }
  return {at::tensor(coordinates).view({-1, 2}).to(device), at::tensor(labels).to(device)};
}

Predictor::Predictor(const ModelConfig& config, TensorOps& ops, const Image& image)
    : config_(config), ops_(ops), geometry_(config, image) {
  const at::NoTF32Guard no_tf32_guard;
  embedding_ = Graph(config, ops).encode_image(preprocess_image(image, geometry_, ops.get_backend().device));
}

Prediction Predictor::predict_mask(const Prompt& prompt) const {
  const at::NoTF32Guard no_tf32_guard;
  const PointTensors points = to_point_tensors(prompt, geometry_, ops_.get_backend().device);
  const auto masks = Graph(config_, ops_).decode_masks(embedding_, points.coordinates, points.labels);
  return {to_mask(masks.logits[0], geometry_), masks.iou_scores[0].item<double>()};
}

}  // namespace espalier::sam
