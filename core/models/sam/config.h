#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/formats/tensor_layout.h"
#include "core/project/sam_statistics.h"

namespace espalier::sam {

/// An image is resized, normalized as (byte - mean) / stddev, and zero-padded to form the encoder's input.
struct PreprocessorConfig {
  std::array<float, 3> mean{123.675F, 116.28F, 103.53F};
  std::array<float, 3> stddev{58.395F, 57.12F, 57.375F};
  std::int64_t longest_edge = 0;
  bool is_bicubic = false;
};

/// Reads transformers' preprocessor_config.json or processor_config.json, if `model_directory` has one. Rejects an
/// unsupported setting by name. `image_size` is the side length of the encoder's input.
PreprocessorConfig read_preprocessor_config(const std::filesystem::path& model_directory, std::int64_t image_size);

/// A quantizable linear layer, or a convolution lowered to one.
struct Layer {
  std::string module;
  std::string label;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  bool has_prompt_input = false;  ///< The input is the decoder's few prompt tokens, not the thousands of image tokens.
};

enum class SublayerKind { attention, mlp, neck };

/// One attention, one MLP, or the neck. An attention's `layers` are its projections, with the output projection last.
struct Sublayer {
  SublayerKind kind = SublayerKind::mlp;
  std::string module;
  int block = 0;
  std::vector<Layer> layers;
  std::string norm_module;  ///< Pre-norm in the encoder, post-norm in the decoder.
  bool in_encoder = false;

  AttentionKind attention_kind = AttentionKind::encoder;
  std::int64_t num_heads = 0;
  std::int64_t window_size = 0;  ///< Encoder only: the side length of an attention window, in patches.

  std::int64_t get_head_dim() const { return layers.back().columns / num_heads; }
};

struct ModelConfig {
  static constexpr std::int64_t kMaskCount = 4;

  std::int64_t grid_size = 0;  ///< Patches per image side.
  std::int64_t patch_size = 0;
  std::int64_t embedding_dim = 0;
  double encoder_epsilon = 0;
  double decoder_epsilon = 0;
  PreprocessorConfig preprocessor;
  std::vector<Sublayer> encoder;  ///< Includes the neck.
  std::vector<Sublayer> decoder;

  std::int64_t get_image_size() const { return grid_size * patch_size; }
  int get_block_count() const { return decoder.back().block + 1; }
  std::vector<Sublayer> get_sublayers() const;

  /// The next three counts are for one image and one box prompt.
  std::int64_t get_token_count(const Layer& layer) const;
  std::int64_t get_key_count(const Sublayer& attention) const;
  /// Multiply-accumulates of Q K^T. A V has the same count.
  std::int64_t count_attention_macs(const Sublayer& attention) const;
};

/// The modules outside the sublayers, which are not quantized.
namespace names {
inline constexpr const char* kPatchEmbedding = "vision_encoder.patch_embed.projection";
inline constexpr const char* kPositionEmbedding = "vision_encoder.pos_embed";
inline constexpr const char* kFourierFrequencies = "shared_image_embedding.positional_embedding";
inline constexpr const char* kPointEmbeddingPrefix = "prompt_encoder.point_embed.";
inline constexpr const char* kNotAPointEmbedding = "prompt_encoder.not_a_point_embed.weight";
inline constexpr const char* kNoMaskEmbedding = "prompt_encoder.no_mask_embed.weight";
inline constexpr const char* kIouToken = "mask_decoder.iou_token.weight";
inline constexpr const char* kMaskTokens = "mask_decoder.mask_tokens.weight";
inline constexpr const char* kUpscaleConv1 = "mask_decoder.upscale_conv1";
inline constexpr const char* kUpscaleNorm = "mask_decoder.upscale_layer_norm";
inline constexpr const char* kUpscaleConv2 = "mask_decoder.upscale_conv2";
inline constexpr const char* kHypernetworkPrefix = "mask_decoder.output_hypernetworks_mlps.";
inline constexpr const char* kIouHead = "mask_decoder.iou_prediction_head";
}  // namespace names

/// Infers dimensions, head counts and window sizes from the tensor shapes, and the rest from `config_json`, which may
/// be empty. Rejects a missing, misshapen or unused tensor, and a setting that contradicts the tensors.
ModelConfig read_model_config(const NamedLayouts& tensors, const nlohmann::json& config_json);

}  // namespace espalier::sam
