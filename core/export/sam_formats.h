#pragma once

#include "core/config/run_record.h"
#include "core/export/llm_formats.h"
#include "core/io/export_plan.h"
#include "core/models/sam/config.h"
#include "core/models/sam/model.h"
#include "core/models/sam/state_dict.h"

namespace espalier::sam {

/// The fp32 tensors of the unmodified architecture with the dequantized weights of `tensors`. All input and attention
/// transforms are inverted, and activations are not quantized.
StateDict make_weights_only_tensors(const ModelConfig& config, const StateDict& tensors);

/// Returns config.json and preprocessor_config.json, which transformers requires and Meta's checkpoints do not include.
SmallFiles make_transformers_config(const ModelConfig& config, const StateDict& tensors);

inline constexpr const char* kPreprocessorFile = "preprocessor_config.json";
std::string make_preprocessor_config(const ModelConfig& config);

/// The quantized layers among a run's tensors.
CompressedLayers get_compressed_layers(const StateDict& tensors, const CompressionPlan& plan);

/// `model` must outlive the returned plan.
ExportPlan plan_export(const Model& model, const StateDict& tensors, const CompressedLayers& layers,
                       const ExportSettings& settings);

/// Computed from the actual export plans. `tensors` are the run's, or placeholders with the same shapes.
ExportSizes compute_export_sizes(const Model& model, const StateDict& tensors, const RunRecord& run);

}  // namespace espalier::sam
