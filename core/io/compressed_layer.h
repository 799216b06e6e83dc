#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "core/config/recipe.h"
#include "core/io/export_plan.h"
#include "core/project/stored_layer.h"

namespace espalier {

/// A compressed weight matrix with lazily loaded tensors: the input of every export format.
struct CompressedLayer {
  std::string module;
  TensorLayout weight;         ///< The uncompressed layout. Axes after the first are flattened into columns.
  bool is_transposed = false;  ///< The checkpoint stores [in_features, out_features].
  std::optional<QuantScheme> quant_scheme;  ///< Per-row scales if it has no group size.
  std::optional<std::int64_t> kept_count;   ///< The number of unpruned weights. Set if packing omits the pruned ones.
  /// Returns the mask and values, or the codes, scales and zeros, as defined in stored_layer.h. Thread-safe.
  std::function<NamedTensors()> load;
  bool is_removed = false;       ///< With its expert. Only `module` is then set.
  bool quantizes_input = false;  ///< W8A8: the runtime rounds the input to the format of the weights.

  std::int64_t get_row_count() const;
  std::int64_t get_column_count() const;
  std::int64_t get_group_size() const;
  std::int64_t get_group_count() const { return get_column_count() / get_group_size(); }

  /// Calls `load`, and throws InputError if a tensor is missing or has the wrong dtype or shape.
  NamedTensors load_validated() const;
  /// The same for a layer with a `quant_scheme`.
  QuantizedMatrix load_quantized() const;
  bool has_levels() const { return quant_scheme && quant_scheme->get_format().has_levels(); }
};

/// Keyed by module name.
using CompressedLayers = std::map<std::string, CompressedLayer>;

/// Returns the dequantized, unpacked weight, in the layout `layer.weight`.
TensorView decode_weight(const CompressedLayer& layer);
PlannedTensors plan_dense_weight(const CompressedLayer& layer);

/// Round-to-nearest quantization. Throws InputError unless the column count is a multiple of the format's block size.
CompressedLayer round_to_format(const WeightFormat& format, const std::string& module, const TensorLayout& weight,
                                std::function<TensorView()> read_weight);

// Espalier's packed layer format, specified in docs/exports.md.

/// Plans the tensors that replace the layer's weight. Without `quant_scheme` and `kept_count`, the weight stays dense.
PlannedTensors plan_packed_layer(const CompressedLayer& layer);

/// The names and layouts of a packed layer's tensors.
NamedLayouts get_packed_layouts(const CompressedLayer& layer);

/// Returns the packed layers in `tensors`. Throws InputError for a corrupt one. Each layer's `load` passes its tensors
/// through `borrow`.
CompressedLayers find_packed_layers(const NamedTensors& tensors,
                                    const std::function<TensorView(const TensorView&)>& borrow);

}  // namespace espalier
