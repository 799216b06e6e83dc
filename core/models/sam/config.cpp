#include "core/models/sam/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/common/errors.h"
#include "core/common/json.h"
#include "core/models/config_reader.h"
#include "core/models/fingerprint.h"
#include "core/models/sam/quantized_modules.h"

namespace espalier::sam {
namespace {

using nlohmann::json;

/// Pillow's resampling filter ids.
constexpr int kBilinear = 2;
constexpr int kBicubic = 3;

json read_processor_settings(const std::filesystem::path& directory) {
  if (const auto file = directory / "processor_config.json"; std::filesystem::exists(file)) {
    if (const json processor = read_json_file(file); processor.contains("image_processor"))
      return processor["image_processor"];
  }
  const auto file = directory / "preprocessor_config.json";
  return std::filesystem::exists(file) ? read_json_file(file) : json::object();
}

[[noreturn]] void reject_setting(const json& settings, const char* key, std::string_view supported) {
  throw InputError("preprocessor_config.json: \"{}\" is {:.100}, and must be {}", key, settings.at(key).dump(),
                   supported);
}

/// A scalar is broadcast to all three channels.
std::array<double, 3> read_channels(const json& settings, const char* key, const std::array<double, 3>& fallback) {
  if (!settings.contains(key)) return fallback;
  const json& values = settings[key];
  if (values.size() != 1 && values.size() != 3) reject_setting(settings, key, "one number or three");
  if (values.size() == 3) return values;
  const double value = values.front();
  return {value, value, value};
}

using Shape = std::vector<std::int64_t>;

class ModelConfigReader {
 public:
  ModelConfigReader(const NamedLayouts& tensors, const nlohmann::json& config_json)
      : tensors_(tensors),
        encoder_config_(config_json.value("vision_config", nlohmann::json::object())),
        decoder_config_(config_json.value("mask_decoder_config", nlohmann::json::object())),
        prompt_encoder_config_(config_json.value("prompt_encoder_config", nlohmann::json::object())) {}

  ModelConfig read() && {
    const ConfigReader encoder(encoder_config_);
    const ConfigReader decoder(decoder_config_);
    if (encoder.get<std::string>("hidden_act", "gelu") != "gelu" ||
        decoder.get<std::string>("hidden_act", "relu") != "relu") {
      throw InputError(
          "config.json: \"hidden_act\" must be gelu in Segment Anything's encoder, and relu in its decoder");
    }
    config_.encoder_epsilon = encoder.get_positive("layer_norm_eps", 1e-6);
    config_.decoder_epsilon = decoder.get_positive("layer_norm_eps", 1e-6);
    config_.embedding_dim = get_dimension(names::kIouToken, 1);
    read_encoder();
    read_transformer(decoder.get_size("num_attention_heads", 8));
    expect_prompt_encoder();
    expect_output_heads();
    validate_settings(encoder, decoder);
    reject_unexpected_tensors();
    config_.preprocessor.longest_edge = config_.get_image_size();
    return std::move(config_);
  }

 private:
  const TensorLayout& get_layout(const std::string& name) const {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) throw InputError("the Segment Anything checkpoint is missing tensor {}", name);
    return found->second;
  }

  std::int64_t get_dimension(const std::string& name, std::size_t axis) const {
    const Shape& shape = get_layout(name).shape;
    if (axis >= shape.size() || shape[axis] < 1) throw InputError("{} has the wrong shape, {}", name, shape);
    return shape[axis];
  }

  void validate_settings(const ConfigReader& encoder, const ConfigReader& decoder) const {
    for (const char* key : {"use_abs_pos", "use_rel_pos", "qkv_bias"}) encoder.require_value(key, true);
    encoder.require_value("image_size", config_.get_image_size());
    encoder.require_value("num_hidden_layers", config_.encoder.back().block);
    encoder.require_value("num_attention_heads", config_.encoder.front().num_heads);
    decoder.require_value("num_hidden_layers", config_.decoder.back().block - config_.decoder.front().block);
    const ConfigReader prompt_encoder(prompt_encoder_config_);
    prompt_encoder.require_value("image_size", config_.get_image_size());
    prompt_encoder.require_value("patch_size", config_.patch_size);
    if (!encoder.has_value("window_size") || !encoder.has_value("global_attn_indexes")) return;
    const auto global_blocks = encoder.get<std::vector<int>>("global_attn_indexes");
    for (const Sublayer& sublayer : config_.encoder) {
      const auto window_size =
          std::ranges::contains(global_blocks, sublayer.block) ? 0 : encoder.get<std::int64_t>("window_size");
      if (sublayer.kind != SublayerKind::attention ||
          sublayer.window_size == (window_size == 0 ? config_.grid_size : window_size))
        continue;
      throw InputError("config.json: \"window_size\" and \"global_attn_indexes\" contradict {}.rel_pos_h",
                       sublayer.module);
    }
  }

  void reject_unexpected_tensors() const {
    // A packed export stores quantizers and transforms next to each layer's weights.
    std::set<std::string> quantized_modules;
    for (const Sublayer& sublayer : config_.get_sublayers()) {
      for (const Layer& layer : sublayer.layers) {
        if (tensors_.contains(layer.module + ".input_quantizer")) quantized_modules.insert(layer.module);
      }
    }
    std::vector<std::string> unused;
    for (const auto& [name, layout] : tensors_) {
      // Only mask prompts use mask_embed. Exports copy it unchanged.
      const bool is_passthrough = name.starts_with("prompt_encoder.mask_embed.");
      if (!expected_.contains(name) && !is_passthrough &&
          !quantized_modules.contains(name.substr(0, name.rfind('.')))) {
        unused.push_back(name);
      }
    }
    reject_unused_tensors(unused, "Segment Anything");
  }

  void expect_tensor(const std::string& name, const Shape& shape) {
    expected_.insert(name);
    const TensorLayout& found = get_layout(name);
    if (found.shape != shape) throw InputError("{} has the shape {}; expected {}", name, found.shape, shape);
    if (found.type != DataType::f32 && found.type != DataType::f16 && found.type != DataType::bf16) {
      throw InputError("{} is not float32, float16 or bfloat16. Open the original model", name);
    }
  }

  void expect_affine(const std::string& module, const Shape& weight, std::int64_t output_size) {
    expect_tensor(module + ".weight", weight);
    expect_tensor(module + ".bias", {output_size});
  }

  std::string expect_layer_norm(const std::string& module, std::int64_t hidden_size) {
    expect_affine(module, {hidden_size}, hidden_size);
    return module;
  }

  void add_layer(Sublayer& sublayer, const std::string& name, const std::string& label, std::int64_t rows,
                 std::int64_t columns, bool has_prompt_input) {
    sublayer.layers.push_back({sublayer.module + "." + name, label, rows, columns, has_prompt_input});
    expect_affine(sublayer.layers.back().module, {rows, columns}, rows);
  }

  Sublayer read_mlp(const std::string& block_module, int block, const std::string& norm_name, std::int64_t hidden_size,
                    bool in_encoder) {
    Sublayer sublayer{.module = block_module + "mlp",
                      .block = block,
                      .norm_module = expect_layer_norm(block_module + norm_name, hidden_size),
                      .in_encoder = in_encoder};
    const std::int64_t intermediate_size = get_dimension(sublayer.module + ".lin1.weight", 0);
    add_layer(sublayer, "lin1", "lin1", intermediate_size, hidden_size, !in_encoder);
    add_layer(sublayer, "lin2", "lin2", hidden_size, intermediate_size, !in_encoder);
    return sublayer;
  }

  Sublayer read_encoder_attention(const std::string& block_module, int block, std::int64_t hidden_size) {
    Sublayer sublayer{.kind = SublayerKind::attention,
                      .module = block_module + "attn",
                      .block = block,
                      .norm_module = expect_layer_norm(block_module + "layer_norm1", hidden_size),
                      .in_encoder = true};
    const std::string rel_pos_name = sublayer.module + ".rel_pos_h";
    sublayer.window_size = (get_dimension(rel_pos_name, 0) + 1) / 2;
    sublayer.num_heads = hidden_size / get_dimension(rel_pos_name, 1);
    if (sublayer.num_heads == 0 || hidden_size % sublayer.num_heads != 0)
      throw InputError("the head_dim of {} is incompatible with hidden size {}", rel_pos_name, hidden_size);
    for (const std::string& name : {rel_pos_name, sublayer.module + ".rel_pos_w"})
      expect_tensor(name, {2 * sublayer.window_size - 1, hidden_size / sublayer.num_heads});
    add_layer(sublayer, "qkv", "qkv", 3 * hidden_size, hidden_size, false);
    add_layer(sublayer, "proj", "proj", hidden_size, hidden_size, false);
    return sublayer;
  }

  Sublayer read_neck(int block, std::int64_t hidden_size) {
    const std::int64_t out_channels = config_.embedding_dim;
    Sublayer sublayer{.kind = SublayerKind::neck, .module = "vision_encoder.neck", .block = block, .in_encoder = true};
    const auto add_convolution = [&](const std::string& number, std::int64_t in_channels, std::int64_t kernel_size) {
      const Layer& layer = sublayer.layers.emplace_back(Layer{sublayer.module + ".conv" + number, "conv" + number,
                                                              out_channels, in_channels * kernel_size * kernel_size});
      // A packed export stores a quantized convolution as its 2-D weight matrix.
      const bool is_matrix = get_layout(layer.module + ".weight").shape.size() == 2;
      expect_tensor(layer.module + ".weight", is_matrix ? Shape{out_channels, layer.columns}
                                                        : Shape{out_channels, in_channels, kernel_size, kernel_size});
      expect_layer_norm(sublayer.module + ".layer_norm" + number, out_channels);
    };
    add_convolution("1", hidden_size, 1);
    add_convolution("2", out_channels, 3);
    return sublayer;
  }

  void read_encoder() {
    const std::int64_t hidden_size = get_dimension(names::kPositionEmbedding, 3);
    config_.grid_size = get_dimension(names::kPositionEmbedding, 1);
    config_.patch_size = get_dimension(std::string(names::kPatchEmbedding) + ".weight", 3);
    expect_tensor(names::kPositionEmbedding, {1, config_.grid_size, config_.grid_size, hidden_size});
    expect_affine(names::kPatchEmbedding, {hidden_size, 3, config_.patch_size, config_.patch_size}, hidden_size);

    const int block_count = count_blocks("vision_encoder.layers.");
    for (int block = 0; block < block_count; ++block) {
      const std::string module = fmt::format("vision_encoder.layers.{}.", block);
      config_.encoder.push_back(read_encoder_attention(module, block, hidden_size));
      config_.encoder.push_back(read_mlp(module, block, "layer_norm2", hidden_size, true));
    }
    config_.encoder.push_back(read_neck(block_count, hidden_size));
  }

  /// Counts a block with missing tensors too, so that it is rejected instead of skipped.
  int count_blocks(const std::string& prefix) const {
    for (int count = 1;; ++count) {
      const std::string module = fmt::format("{}{}.", prefix, count);
      const auto next = tensors_.lower_bound(module);
      if (next == tensors_.end() || !next->first.starts_with(module)) return count;
    }
  }

  void add_decoder_attention(const std::string& module, const std::string& norm_module, int block, AttentionKind kind,
                             std::int64_t num_heads) {
    const std::int64_t hidden_size = config_.embedding_dim;
    const std::int64_t inner_dim = get_dimension(module + ".q_proj.weight", 0);
    if (inner_dim % num_heads != 0)
      throw InputError("num_attention_heads {} does not divide the inner dimension of {}, {}", num_heads, module,
                       inner_dim);
    Sublayer sublayer{.kind = SublayerKind::attention,
                      .module = module,
                      .block = block,
                      .norm_module = expect_layer_norm(norm_module, hidden_size),
                      .attention_kind = kind,
                      .num_heads = num_heads};
    const bool queries_are_tokens = kind != AttentionKind::image_to_token;
    const bool keys_are_tokens = kind != AttentionKind::token_to_image;
    const std::string label = queries_are_tokens && keys_are_tokens ? "self "
                              : queries_are_tokens                  ? "to image "
                                                                    : "to token ";
    add_layer(sublayer, "q_proj", label + "q", inner_dim, hidden_size, queries_are_tokens);
    add_layer(sublayer, "k_proj", label + "k", inner_dim, hidden_size, keys_are_tokens);
    add_layer(sublayer, "v_proj", label + "v", inner_dim, hidden_size, keys_are_tokens);
    add_layer(sublayer, "out_proj", label + "out", hidden_size, inner_dim, queries_are_tokens);
    config_.decoder.push_back(std::move(sublayer));
  }

  void read_transformer(std::int64_t num_heads) {
    const std::string root = "mask_decoder.transformer.";
    const int first_block = config_.encoder.back().block + 1;
    const int end_block = first_block + count_blocks(root + "layers.");
    for (int block = first_block; block < end_block; ++block) {
      const std::string module = fmt::format("{}layers.{}.", root, block - first_block);
      add_decoder_attention(module + "self_attn", module + "layer_norm1", block, AttentionKind::token_self, num_heads);
      add_decoder_attention(module + "cross_attn_token_to_image", module + "layer_norm2", block,
                            AttentionKind::token_to_image, num_heads);
      config_.decoder.push_back(read_mlp(module, block, "layer_norm3", config_.embedding_dim, false));
      add_decoder_attention(module + "cross_attn_image_to_token", module + "layer_norm4", block,
                            AttentionKind::image_to_token, num_heads);
    }
    add_decoder_attention(root + "final_attn_token_to_image", root + "layer_norm_final_attn", end_block,
                          AttentionKind::token_to_image, num_heads);
  }

  void expect_prompt_encoder() {
    const std::int64_t hidden_size = config_.embedding_dim;
    expect_tensor(names::kFourierFrequencies, {2, hidden_size / 2});
    for (int label = 0; label < 4; ++label)
      expect_tensor(fmt::format("{}{}.weight", names::kPointEmbeddingPrefix, label), {1, hidden_size});
    for (const char* name : {names::kNotAPointEmbedding, names::kNoMaskEmbedding, names::kIouToken})
      expect_tensor(name, {1, hidden_size});
    expect_tensor(names::kMaskTokens, {ModelConfig::kMaskCount, hidden_size});
  }

  void expect_output_heads() {
    const std::int64_t hidden_size = config_.embedding_dim;
    expect_affine(names::kUpscaleConv1, {hidden_size, hidden_size / 4, 2, 2}, hidden_size / 4);
    expect_layer_norm(names::kUpscaleNorm, hidden_size / 4);
    expect_affine(names::kUpscaleConv2, {hidden_size / 4, hidden_size / 8, 2, 2}, hidden_size / 8);
    const auto expect_head = [&](const std::string& module, std::int64_t output_size) {
      const std::int64_t intermediate_size = get_dimension(module + ".proj_in.weight", 0);
      expect_affine(module + ".proj_in", {intermediate_size, hidden_size}, intermediate_size);
      expect_affine(module + ".layers.0", {intermediate_size, intermediate_size}, intermediate_size);
      expect_affine(module + ".proj_out", {output_size, intermediate_size}, output_size);
      if (count_blocks(module + ".layers.") > 1) throw InputError("{} has more than three layers", module);
    };
    for (int mask_index = 0; mask_index < ModelConfig::kMaskCount; ++mask_index)
      expect_head(names::kHypernetworkPrefix + std::to_string(mask_index), hidden_size / 8);
    expect_head(names::kIouHead, ModelConfig::kMaskCount);
  }

  const NamedLayouts& tensors_;
  nlohmann::json encoder_config_;
  nlohmann::json decoder_config_;
  nlohmann::json prompt_encoder_config_;
  std::set<std::string> expected_;
  ModelConfig config_;
};

}  // namespace

PreprocessorConfig read_preprocessor_config(const std::filesystem::path& model_directory, std::int64_t image_size) try {
  json settings = read_processor_settings(model_directory);
  std::erase_if(settings.get_ref<json::object_t&>(), [](const auto& entry) { return entry.second.is_null(); });

  if (!settings.value("image_processor_type", "SamImageProcessor").starts_with("SamImageProcessor")) {
    reject_setting(settings, "image_processor_type", "SamImageProcessor");
  }
  for (const auto& [key, expected] : {std::pair("do_resize", true), {"do_pad", true}, {"do_center_crop", false}}) {
    if (settings.value(key, expected) != expected) reject_setting(settings, key, expected ? "true" : "false");
  }
  if (const json expected_size{{"height", image_size}, {"width", image_size}};
      settings.value("pad_size", expected_size) != expected_size) {
    reject_setting(settings, "pad_size", "the encoder's image size, " + expected_size.dump());
  }
  const int filter = settings.value("resample", kBilinear);
  if (filter != kBilinear && filter != kBicubic) reject_setting(settings, "resample", "2 (bilinear) or 3 (bicubic)");
  const json size = settings.value("size", json(image_size));
  PreprocessorConfig preprocessor{.longest_edge = size.is_object() ? size.value("longest_edge", 0) : size.get<int>(),
                                  .is_bicubic = filter == kBicubic};
  if (preprocessor.longest_edge < 1 || preprocessor.longest_edge > image_size) {
    reject_setting(settings, "size", fmt::format("a longest_edge of at most {}", image_size));
  }

  const double scale = settings.value("do_rescale", true) ? settings.value("rescale_factor", 1.0 / 255) : 1;
  if (scale <= 0) reject_setting(settings, "rescale_factor", "above 0");
  const bool do_normalize = settings.value("do_normalize", true);
  const auto means = read_channels(settings, "image_mean", {0.485, 0.456, 0.406});
  const auto stddevs = read_channels(settings, "image_std", {0.229, 0.224, 0.225});
  for (std::size_t channel = 0; channel < means.size(); ++channel) {
    if (do_normalize && stddevs[channel] <= 0) reject_setting(settings, "image_std", "above 0");
    preprocessor.mean[channel] = static_cast<float>((do_normalize ? means[channel] : 0) / scale);
    preprocessor.stddev[channel] = static_cast<float>((do_normalize ? stddevs[channel] : 1) / scale);
  }
  return preprocessor;
} catch (const json::exception& error) {
  throw InputError("the image processor's settings in {} are malformed: {}", model_directory.string(),
                   get_json_error_message(error));
}

std::vector<Sublayer> ModelConfig::get_sublayers() const {
  std::vector<Sublayer> sublayers = encoder;
  sublayers.append_range(decoder);
  return sublayers;
}

std::int64_t ModelConfig::get_token_count(const Layer& layer) const {
  constexpr std::int64_t kPromptTokens = 7;
  return layer.has_prompt_input ? kPromptTokens : grid_size * grid_size;
}

std::int64_t ModelConfig::get_key_count(const Sublayer& attention) const {
  return attention.in_encoder ? attention.window_size * attention.window_size
                              : get_token_count(attention.layers[kKeys]);
}

std::int64_t ModelConfig::count_attention_macs(const Sublayer& attention) const {
  return get_token_count(attention.layers.front()) * get_key_count(attention) * attention.layers.back().columns;
}

ModelConfig read_model_config(const NamedLayouts& tensors, const nlohmann::json& config_json) {
  if (tensors.contains("mask_decoder.hq_token.weight") || tensors.contains("mask_decoder.hf_token.weight")) {
    throw InputError("this is SAM-HQ, whose decoder is not supported. Open SAM-B, L or H");
  }
  ConfigReader(config_json).require_value<std::string>("model_type", "sam");
  ConfigReader(config_json).require_model_class("SamModel");
  return ModelConfigReader(tensors, config_json).read();
}

}  // namespace espalier::sam
