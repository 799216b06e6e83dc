#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "core/models/llm/decoder.h"
#include "core/pipeline/llm/layer_plan.h"

namespace espalier {

/// Returns a linear group's concatenated weights, on the device. Thread-safe.
using WeightLoader = std::function<at::Tensor(int block, const LinearGroupSpec& layout)>;

/// The differences between a compressed model and its reference model.
struct CompressedModel {
  WeightLoader load_weights;
  std::optional<CompressedLayer> embedding;
  std::optional<CompressedLayer> lm_head;
  CompressionPlan plan;  ///< Supplies the removed experts and the activation formats.

  Embedding make_compressed(const Embedding& reference, const Decoder& decoder) const {
    return embedding ? decoder.load_embedding(embedding) : reference;
  }

  LmHead make_compressed(const LmHead& reference, const Decoder& decoder) const {
    return lm_head ? decoder.load_lm_head(lm_head) : reference;
  }

  /// Returns `reference` with the compressed linear weights. All other tensors are shared.
  DecoderBlock make_compressed(DecoderBlock reference, const ModelConfig& config, int index) const {
    for (std::size_t group_index = 0; group_index < reference.linear_groups.size(); ++group_index) {
      reference.linear_groups[group_index].linear.set_weight(
          load_weights(index, config.blocks[index].get_group(group_index)));
    }
    apply_block_plan(plan, config, index, reference);
    return reference;
  }
};

}  // namespace espalier
