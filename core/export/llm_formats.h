#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/config/runtime.h"
#include "core/io/directory_export.h"
#include "core/models/llm/model.h"

/// Export plans for a language model and its compressed layers. Planning reads no weights, and throws InputError for
/// what the format cannot represent. The plans hold references to `model`.
namespace espalier {

inline constexpr const char* kModelCardFile = "README.md";

struct ExportSettings {
  ExportFormat format = ExportFormat::dense;
  std::string model_name;
  std::string model_card;
  bool is_single_file = false;     ///< GGUF only: write one file instead of a directory.
  std::optional<Runtime> runtime;  ///< The target of the run.
};

ExportPlan plan_export(const Model& model, const CompressedLayers& layers, const ExportSettings& settings);

/// These two convert a `plan` in which every layer is in the `dense` format.
void apply_compressed_tensors_format(const Model& model, const CompressedLayers& layers, std::optional<Runtime> runtime,
                                     DirectoryOverrides& plan);
void apply_gptq_format(const Model& model, const CompressedLayers& layers, DirectoryOverrides& plan);

ExportPlan plan_gguf(const Model& model, const CompressedLayers& layers, const ExportSettings& settings);

// Shared by the compressed-tensors and GPTQ formats.

struct BlockLinear {
  std::string relative_name;                 ///< Such as "self_attn.q_proj".
  std::string block_path;                    ///< Such as "layers.3.".
  std::optional<CompressedLayer> quantized;  ///< Unset if the layer is not quantized.
  bool is_expert = false;
};

/// Every linear layer of the blocks, in order, except experts that transformers loads only as dense stacked tensors.
/// Throws InputError if none is quantized, or if they are Conv1D layers.
std::vector<BlockLinear> list_block_linears(const Model& model, const CompressedLayers& layers);

void set_config_value(const Model& model, const char* key, const nlohmann::json& value, DirectoryOverrides& plan);

}  // namespace espalier
