#include "tests/support/tiny_sam.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include <fstream>
#include <random>

#include "tests/support/save_safetensors.h"

namespace espalier::test {
namespace {

class RandomSam {
 public:
  explicit RandomSam(const SamShape& shape) : shape_(shape) {
    add_encoder();
    add_transformer();
    add_prompt_encoder_and_heads();
  }

  std::map<std::string, at::Tensor> tensors;

 private:
  at::Tensor randn(at::IntArrayRef shape) { return at::randn(shape, generator_); }

  void add_layer(const std::string& module, at::IntArrayRef shape, std::int64_t bias_size) {
    const at::Tensor weight = randn(shape);
    tensors[module + ".weight"] = weight / std::sqrt(weight[0].numel());
    if (bias_size > 0) tensors[module + ".bias"] = randn({bias_size}) / 8;
  }
  void add_linear(const std::string& module, std::int64_t rows, std::int64_t columns) {
    add_layer(module, {rows, columns}, rows);
  }

  /// Channel scales vary, as in a real model, so that calibration affects the result.
  void add_norm(const std::string& module, std::int64_t width) {
    tensors[module + ".weight"] = (randn({width}) / 2).exp();
    tensors[module + ".bias"] = randn({width}) / 4;
  }

  void add_mlp(const std::string& block, std::int64_t width, std::int64_t intermediate_size) {
    add_linear(block + "mlp.lin1", intermediate_size, width);
    add_linear(block + "mlp.lin2", width, intermediate_size);
  }

  void add_encoder() {
    const std::int64_t width = shape_.hidden_size;
    add_layer("vision_encoder.patch_embed.projection", {width, 3, shape_.patch_size, shape_.patch_size}, width);
    tensors["vision_encoder.pos_embed"] = randn({1, shape_.patches_per_side, shape_.patches_per_side, width}) / 4;
    for (int index = 0; index < shape_.block_count; ++index) {
      const std::string block = fmt::format("vision_encoder.layers.{}.", index);
      const std::int64_t window_size =
          (index + 1) % shape_.global_attention_period == 0 ? shape_.patches_per_side : shape_.window_size;
      add_linear(block + "attn.qkv", 3 * width, width);
      add_linear(block + "attn.proj", width, width);
      for (const char* table : {"attn.rel_pos_h", "attn.rel_pos_w"})
        tensors[block + table] = randn({2 * window_size - 1, width / shape_.num_heads}) / 8;
      add_mlp(block, width, shape_.intermediate_size);
      for (const char* norm : {"layer_norm1", "layer_norm2"}) add_norm(block + norm, width);
    }
    const std::int64_t output_channels = shape_.decoder_hidden_size;
    add_layer("vision_encoder.neck.conv1", {output_channels, width, 1, 1}, 0);
    add_layer("vision_encoder.neck.conv2", {output_channels, output_channels, 3, 3}, 0);
    for (const char* norm : {"layer_norm1", "layer_norm2"})
      add_norm(std::string("vision_encoder.neck.") + norm, output_channels);
  }

  void add_attention(const std::string& module, std::int64_t inner_size) {
    const std::int64_t width = shape_.decoder_hidden_size;
    for (const char* projection : {".q_proj", ".k_proj", ".v_proj"}) add_linear(module + projection, inner_size, width);
    add_linear(module + ".out_proj", width, inner_size);
  }

  void add_transformer() {
    const std::int64_t width = shape_.decoder_hidden_size;
    for (int index = 0; index < shape_.decoder_block_count; ++index) {
      const std::string block = fmt::format("mask_decoder.transformer.layers.{}.", index);
      add_attention(block + "self_attn", width);
      add_attention(block + "cross_attn_token_to_image", width / 2);
      add_attention(block + "cross_attn_image_to_token", width / 2);
      add_mlp(block, width, shape_.decoder_intermediate_size);
      for (int norm = 1; norm <= 4; ++norm) add_norm(fmt::format("{}layer_norm{}", block, norm), width);
    }
    add_attention(kBimodalAttention, width / 2);
    tensors[std::string(kBimodalAttention) + ".k_proj.bias"] = at::arange(width / 2).remainder(2) * 24.0 - 12;
    add_norm("mask_decoder.transformer.layer_norm_final_attn", width);
  }

  void add_prompt_encoder_and_heads() {
    const std::int64_t width = shape_.decoder_hidden_size;
    tensors["shared_image_embedding.positional_embedding"] = randn({2, width / 2});
    for (const char* name :
         {"point_embed.0", "point_embed.1", "point_embed.2", "point_embed.3", "not_a_point_embed", "no_mask_embed"}) {
      tensors[fmt::format("prompt_encoder.{}.weight", name)] = randn({1, width});
    }
    tensors["mask_decoder.iou_token.weight"] = randn({1, width});
    tensors["mask_decoder.mask_tokens.weight"] = randn({4, width});
    add_layer("mask_decoder.upscale_conv1", {width, width / 4, 2, 2}, width / 4);
    add_norm("mask_decoder.upscale_layer_norm", width / 4);
    add_layer("mask_decoder.upscale_conv2", {width / 4, width / 8, 2, 2}, width / 8);
    for (int head = 0; head <= 4; ++head) {
      const std::string module = head == 4 ? "mask_decoder.iou_prediction_head"
                                           : fmt::format("mask_decoder.output_hypernetworks_mlps.{}", head);
      add_linear(module + ".proj_in", width, width);
      add_linear(module + ".layers.0", width, width);
      add_linear(module + ".proj_out", head == 4 ? 4 : width / 8, width);
      // Outputs that sum to zero give masks that are neither empty nor full.
      for (const char* part : {".proj_out.weight", ".proj_out.bias"})
        tensors[module + part] -= tensors[module + part].mean(0);
    }
  }

  SamShape shape_;
  at::Generator generator_ = at::make_generator<at::CPUGeneratorImpl>(2);
};

}  // namespace

std::filesystem::path save_random_sam(const std::filesystem::path& directory, const SamShape& shape) {
  std::filesystem::create_directories(directory);
  save_safetensors(directory / "model.safetensors", RandomSam(shape).tensors);
  std::ofstream(directory / "config.json") << nlohmann::json{
      {"model_type", "sam"}, {"mask_decoder_config", {{"num_attention_heads", shape.decoder_num_heads}}}};
  return directory;
}

Image make_random_image(std::uint32_t seed, int width, int height) {
  std::mt19937 generator(seed);
  const at::Tensor pixels = at::full({height, width, 3}, 128, at::kByte);
  const auto random_below = [&](int count) { return static_cast<int>(generator() % count); };
  for (int patch = 0; patch < 12; ++patch) {
    const int top = random_below(height);
    const int left = random_below(width);
    for (int channel = 0; channel < 3; ++channel)
      pixels.slice(0, top, top + height / 3)
          .slice(1, left, left + width / 3)
          .select(2, channel)
          .fill_(random_below(256));
  }
  const auto* bytes = pixels.const_data_ptr<std::uint8_t>();
  return {width, height, {bytes, bytes + pixels.numel()}};
}

ImageSet save_random_images(const std::filesystem::path& directory, int first_seed, int count, int width, int height) {
  ImageSet set{.name = directory.filename(), .load = [=](const std::filesystem::path& file) {
                 std::uint32_t seed = 0;
                 std::ifstream(file) >> seed;
                 return make_random_image(seed, width, height);
               }};
  std::filesystem::create_directories(directory);
  for (int seed = first_seed; seed < first_seed + count; ++seed) {
    std::ofstream(set.files.emplace_back(directory / fmt::format("{}.png", seed))) << seed;
  }
  return set;
}

}  // namespace espalier::test
