#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/config/run_record.h"
#include "core/models/llm/block.h"
#include "core/models/llm/model.h"
#include "core/solvers/problem.h"

namespace espalier {

/// Every linear layer of the blocks, in solve order, with an empty config.
std::vector<PlannedLayer> list_layers(const Model& model);

/// The plan before allocation. Throws InputError if `recipe` is invalid for `model`. It removes the experts with the
/// lowest saliency in `expert_usage`, which has one list per block. Without that, it removes the first ones.
CompressionPlan plan_compression(const Model& model, const Recipe& recipe,
                                 std::span<const std::vector<ExpertUsage>> expert_usage = {});

std::span<const PlannedLayer> get_group_layers(const CompressionPlan& plan, const ModelConfig& config, int block,
                                               std::size_t group_index);

/// The embedding, then lm_head, with their configs in `plan`. They have the same module if they are tied.
std::array<PlannedLayer, 2> list_embedding_layers(const Model& model, const CompressionPlan& plan);

/// Whether transformers and vLLM load any quantized table of `model`. They cannot tie a quantized lm_head.
bool can_quantize_tables(const Model& model);
/// transformers loads a quantized embedding only with one code per byte. vLLM loads none.
inline bool is_loadable_embedding(const QuantScheme& scheme) {
  return scheme.bits == QuantScheme::kMaxBits && scheme.symmetric;
}

/// The width of the column ranges that a GGUF block of `layer` must not cross, since llama.cpp reorders them.
std::int64_t get_gguf_column_span(const ModelConfig& config, const PlannedLayer& layer);

/// Removes the experts of `block` that `plan` removes, and sets the formats of its quantized inputs.
void apply_block_plan(const CompressionPlan& plan, const ModelConfig& config, int block_index, DecoderBlock& block);
/// Throws InputError if only some layers of a linear group quantize the input that they share.
void validate_input_formats(const CompressionPlan& plan, const ModelConfig& config);

/// Whether omitting the pruned weights saves more bits than the bitmask costs.
bool is_bitmask_smaller(const PlannedLayer& layer, double sparsity, double unquantized_bits);

/// Bits per weight in the packed format: the kept values or codes, the bitmask if `is_bitmask_smaller`, and the
/// amortized scales and zero points.
double compute_packed_bits(const PlannedLayer& layer, double sparsity, double unquantized_bits);

/// For `Recipe::file_size_limit`: sets the sparsity to 0 in each layer that pruning would not shrink, unless a rule set
/// it.
void clear_ineffective_sparsity(CompressionPlan& plan, const Recipe& recipe, const Model& model);

/// Total bytes of the checkpoint's tensors.
std::int64_t get_checkpoint_bytes(const Model& model);

}  // namespace espalier
