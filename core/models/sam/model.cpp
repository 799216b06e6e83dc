#include "core/models/sam/model.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <array>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/backend/tensor_transfer.h"
#include "core/common/json.h"
#include "core/models/fingerprint.h"

namespace espalier::sam {
namespace {

struct RenameRule {
  std::string_view required_substring;  ///< The rule applies only to names that contain this.
  std::string_view from;
  std::string_view to;
};

// Order matters: in the MLP heads, layers.0 must be renamed before layers.1 becomes layers.0.
constexpr auto kRenameRules = std::to_array<RenameRule>({
    {"", "image_encoder.", "vision_encoder."},
    {"", ".blocks.", ".layers."},
    {"", "patch_embed.proj.", "patch_embed.projection."},
    {"", ".norm", ".layer_norm"},
    {"", "neck.0.", "neck.conv1."},
    {"", "neck.1.", "neck.layer_norm1."},
    {"", "neck.2.", "neck.conv2."},
    {"", "neck.3.", "neck.layer_norm2."},
    {"", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix", "shared_image_embedding.positional_embedding"},
    {"", "point_embeddings.", "point_embed."},
    {"", "mask_downscaling.0.", "mask_embed.conv1."},
    {"", "mask_downscaling.1.", "mask_embed.layer_norm1."},
    {"", "mask_downscaling.3.", "mask_embed.conv2."},
    {"", "mask_downscaling.4.", "mask_embed.layer_norm2."},
    {"", "mask_downscaling.6.", "mask_embed.conv3."},
    {"", "output_upscaling.0.", "upscale_conv1."},
    {"", "output_upscaling.1.", "upscale_layer_norm."},
    {"", "output_upscaling.3.", "upscale_conv2."},
    {"hypernetworks", ".layers.0.", ".proj_in."},
    {"hypernetworks", ".layers.1.", ".layers.0."},
    {"hypernetworks", ".layers.2.", ".proj_out."},
    {"iou_prediction_head", ".layers.0.", ".proj_in."},
    {"iou_prediction_head", ".layers.1.", ".layers.0."},
    {"iou_prediction_head", ".layers.2.", ".proj_out."},
});

/// Buffers of Meta's Sam class, which some fine-tuned checkpoints include.
constexpr const char* kPixelMean = "pixel_mean";
constexpr const char* kPixelStd = "pixel_std";

void read_pixel_buffer(const Checkpoint& checkpoint, const char* name, std::array<float, 3>& channels) {
  if (!checkpoint.get_layouts().contains(name)) return;
  const at::Tensor values = to_tensor(checkpoint.load_tensor(name)).flatten().to(at::kFloat);
  if (values.numel() != std::ssize(channels))
    throw InputError("{} has {} values; expected 3, one per channel", name, values.numel());
  std::copy_n(values.const_data_ptr<float>(), channels.size(), channels.begin());
}

}  // namespace

std::string to_hugging_face_name(std::string name) {
  for (const RenameRule& rule : kRenameRules) {
    const std::size_t position = name.find(rule.from);
    if (position != std::string::npos && name.contains(rule.required_substring)) {
      name.replace(position, rule.from.size(), rule.to);
    }
  }
  return name;
}

bool is_sam(const Checkpoint& checkpoint) {
  return checkpoint.get_layouts().contains(names::kIouToken);
}

Model::Model(const std::filesystem::path& path) : checkpoint_(path) {
  if (!is_sam(checkpoint_)) throw InputError("{} is not a Segment Anything model", path.string());
  const bool is_meta_format = checkpoint_.get_layouts().contains("image_encoder.pos_embed");
  for (const auto& [stored_name, layout] : checkpoint_.get_layouts()) {
    if (is_meta_format && (stored_name == kPixelMean || stored_name == kPixelStd)) continue;
    std::string name = is_meta_format ? to_hugging_face_name(stored_name) : stored_name;
    if (name == "prompt_encoder.shared_embedding.positional_embedding") name = names::kFourierFrequencies;
    layouts_[name] = layout;
    stored_names_[name] = stored_name;
  }

  // Meta's checkpoints have no config.json, so one in the same directory belongs to another model.
  nlohmann::json config_json{{"mask_decoder_config", {{"layer_norm_eps", 1e-5}}}};
  if (const auto file = checkpoint_.get_directory() / "config.json"; !is_meta_format && std::filesystem::exists(file)) {
    has_config_file_ = true;
    config_json = read_json_file(file);
    if (!config_json.is_object()) throw InputError("{} must contain a JSON object", file.string());
  }
  config_ = read_model_config(layouts_, config_json);
  PreprocessorConfig& preprocessor = config_.preprocessor;
  if (is_meta_format) {
    read_pixel_buffer(checkpoint_, kPixelMean, preprocessor.mean);
    read_pixel_buffer(checkpoint_, kPixelStd, preprocessor.stddev);
  } else {
    preprocessor = read_preprocessor_config(checkpoint_.get_directory(), config_.get_image_size());
  }
}

bool Model::is_quantized() const {
  return layouts_.contains(config_.encoder.front().layers.front().module + ".input_quantizer");
}

StateDict Model::load_tensors() const {
  StateDict tensors;
  for (const auto& [name, stored_name] : stored_names_) tensors[name] = to_tensor(checkpoint_.load_tensor(stored_name));
  return tensors;
}

std::int64_t Model::get_parameter_count() const {
  std::int64_t count = 0;
  for (const auto& [name, layout] : layouts_) count += c10::multiply_integers(layout.shape);
  return count;
}

std::int64_t Model::get_byte_count() const {
  std::int64_t count = 0;
  for (const auto& [name, layout] : layouts_) count += static_cast<std::int64_t>(layout.get_byte_count());
  return count;
}

std::string Model::verify_and_hash(const Job& job) const {
  std::vector<std::string> float_tensor_names;
  for (const auto& [name, layout] : layouts_) {
    const bool is_float = layout.type == DataType::f32 || layout.type == DataType::f16 || layout.type == DataType::bf16;
    if (is_float) float_tensor_names.push_back(stored_names_.at(name));
  }
  const std::string config_text =
      fmt::format("{} {} {}", config_.encoder_epsilon, config_.decoder_epsilon, config_.decoder.front().num_heads);
  const auto& [mean, stddev, longest_edge, is_bicubic] = config_.preprocessor;
  return compute_fingerprint(checkpoint_, float_tensor_names, config_text,
                             fmt::format("{} {} {} {}", mean, stddev, longest_edge, is_bicubic), job);
}

}  // namespace espalier::sam
