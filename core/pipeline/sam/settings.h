#pragma once

#include "core/config/compression_plan.h"
#include "core/config/recipe.h"
#include "core/models/sam/config.h"
#include "core/models/sam/quantized_modules.h"

/// Resolves a recipe into per-layer and per-attention settings.
namespace espalier::sam {

inline constexpr int kPaperStepCount = 20'000;
inline constexpr int kDefaultImageCount = 32;
/// The approximate number of input rows that calibration samples per layer.
inline constexpr std::int64_t kSampleRows = 1536;

/// Validates `recipe`, and fills in the defaults that do not depend on the images.
Recipe resolve_recipe(Recipe recipe, const ModelConfig& config, bool on_gpu);

CompressionPlan plan_compression(const ModelConfig& config, const Recipe& recipe);

/// 16 means not quantized.
struct LayerBits {
  int weights = 0;
  int input = 0;
};

struct AttentionBits {
  std::array<int, kOperandCount> operands{};
  int softmax = 0;
};

LayerBits get_bit_widths(const Recipe& recipe, const Layer& layer);
AttentionBits get_bit_widths(const Recipe& recipe, const Sublayer& attention);

bool uses_big(const Recipe& recipe);
bool uses_agq(const Recipe& recipe);
bool uses_per_token_scales(const Recipe& recipe);
/// The encoder dominates onnxruntime's run time. Rotating its inputs or centering its queries would cost more than int8
/// matmuls save.
bool is_tuned_for_onnxruntime(const Recipe& recipe, const Sublayer& sublayer);
/// Whether the input of `sublayer.layers[index]` is the image embedding plus its positional encoding.
bool has_positional_encoding_input(const Sublayer& sublayer, std::size_t index);
/// For such a layer: whether the encoding skips the input quantizer, because its range would dominate the embedding's.
bool bypasses_positional_encoding(const Recipe& recipe, const Layer& layer);

/// fp32 bit operations divided by those under `recipe`, over the quantizable layers and attention matmuls of one image
/// and one prompt.
double compute_bit_operation_ratio(const ModelConfig& config, const Recipe& recipe);

}  // namespace espalier::sam
