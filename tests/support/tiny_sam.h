#pragma once

#include <cstdint>
#include <filesystem>

#include "core/datasets/image.h"

namespace espalier::test {

/// The attention whose keys `save_random_sam` makes bimodal.
inline constexpr const char* kBimodalAttention = "mask_decoder.transformer.final_attn_token_to_image";

/// Defaults to a tiny model for 64 x 64 images, whose encoder has one windowed and one global attention block.
struct SamShape {
  std::int64_t hidden_size = 32;
  std::int64_t intermediate_size = 64;
  std::int64_t num_heads = 2;
  std::int64_t patch_size = 8;
  std::int64_t patches_per_side = 8;
  std::int64_t window_size = 3;
  int block_count = 2;
  int global_attention_period = 2;  ///< Every Nth block uses global attention.
  std::int64_t decoder_hidden_size = 32;
  std::int64_t decoder_intermediate_size = 64;
  std::int64_t decoder_num_heads = 2;
  int decoder_block_count = 1;
};

/// Saves a SAM with seeded random weights. Returns `directory`.
std::filesystem::path save_random_sam(const std::filesystem::path& directory, const SamShape& shape = {});

/// Returns an image of seeded random colored rectangles.
Image make_random_image(std::uint32_t seed, int width = 80, int height = 60);

/// Each file contains only the seed for `make_random_image`, so no image library is needed.
ImageSet save_random_images(const std::filesystem::path& directory, int first_seed, int count, int width = 80,
                            int height = 60);

}  // namespace espalier::test
