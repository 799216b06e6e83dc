#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "core/config/compression_plan.h"
#include "core/models/llm/model.h"
#include "core/solvers/problem.h"

/// Reads another tool's export of a model, as the layers of a run.
namespace espalier {

struct ImportedLayer {
  std::optional<QuantScheme> quant_scheme;
  /// Returns the tensors of stored_layer.h or, without `quant_scheme`, `stored::kValues` as [rows, columns].
  std::function<NamedTensors()> load;
  bool quantizes_input = false;
};

struct ImportedModel {
  /// By module name, `kEmbeddingLabel` or `kLmHeadLabel`. Omits the layers that equal the reference model's.
  std::map<std::string, ImportedLayer> layers;
  std::int64_t byte_count = 0;
  bool ignores_activations = false;  ///< The file quantizes activations in a way that evaluation does not simulate.

  CompressionPlan make_plan(const Model& reference) const;
  /// Empty for a skipped layer.
  LayerSolution load_solution(const PlannedLayer& layer, at::ScalarType model_dtype, at::Device device) const;
};

/// `path` is a GGUF file or a directory of safetensors. Throws InputError for an unsupported format, and if a tensor
/// that is not compressed differs from that of `reference`.
ImportedModel read_imported_model(const Model& reference, const std::filesystem::path& path);

// For the readers of each format.

ImportedModel read_gguf_import(const Model& reference, const std::filesystem::path& file);
ImportedModel read_compressed_tensors_import(const Model& reference, const std::filesystem::path& directory);

/// Whether the tensors have as many elements, which differ by no more than a conversion to a 16-bit float.
bool has_same_values(const TensorView& actual, const TensorView& expected);
void require_same_values(const std::string& name, const TensorView& actual, const TensorView& expected);

}  // namespace espalier
