#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/io/directory_export.h"
#include "core/models/llm/model.h"

/// How exports store a block's layers: without the removed experts, and with the others renumbered or stacked.
namespace espalier {

struct ExportedLayer {
  const Projection* projection = nullptr;
  std::string source_module;
  std::string relative_name;                  ///< In the export, such as "mlp.experts.3.up_proj".
  std::optional<CompressedLayer> compressed;  ///< Has its module name in the export. Unset if the layer is unchanged.

  bool is_quantized() const { return compressed && compressed->quant_scheme; }
};

/// The source indices of the experts that `block` keeps.
std::vector<int> list_kept_experts(const Model& model, const CompressedLayers& layers, int block);

std::vector<ExportedLayer> list_exported_layers(const Model& model, const CompressedLayers& layers, int block,
                                                const LinearGroupSpec& group);

/// The compressed weight if there is one, in the layout of the source's.
TensorView load_exported_weight(const Model& model, const ExportedLayer& layer);

/// Copies these entries of the first axis.
TensorView select_rows(const TensorView& tensor, const std::vector<int>& indices);

enum class ExpertStorage {
  dense,      ///< Stacked, unless the source has one tensor per expert and transformers loads that.
  quantized,  ///< As `dense`, but one tensor per expert if they are quantized and transformers loads that.
  packed,     ///< One packed layer per expert.
};

/// Replaces the experts' tensors in `plan`, and removes the rows of removed experts from the routers and biases.
void plan_experts(const Model& model, const CompressedLayers& layers, ExpertStorage storage, DirectoryOverrides& plan);

}  // namespace espalier
