#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/common/tensor_view.h"
#include "core/config/run_record.h"
#include "core/heatmap/heatmap.h"
#include "core/project/stored_layer.h"

/// Conversions between fp32 and the compact encodings of a stored layer. Bits are LSB first.
namespace espalier::heatmaps {

inline constexpr std::int64_t kBitsPerByte = 8;

/// Converts finite f32, f16 or bf16 elements of `tensor`, starting at index `offset`.
void read_as_f32(const TensorView& tensor, std::int64_t offset, std::span<float> values);
/// Rounds `values` to the nearest f16 or bf16. A no-op for other dtypes.
void round_to_dtype(DataType type, std::span<float> values);

/// Returns the number of set bits among the first `count`.
std::int64_t count_bits(const std::uint8_t* bytes, std::int64_t count);
/// Writes 1 or 0 for each bit, starting at bit `offset`.
void unpack_bits(const std::uint8_t* bytes, std::int64_t offset, std::span<float> values);
/// Moves the first `count` values to the indices of the set bits, starting at bit `offset`, and zeroes the rest.
void expand_by_mask(const std::uint8_t* bytes, std::int64_t offset, std::int64_t count, std::span<float> values);

/// The scales and zero points of a quantized layer, one per group of each row: weight = (code - zero) * scale.
struct QuantParams {
  std::int64_t group_count = 1;  ///< Per row.
  std::int64_t group_size = 0;
  QuantizedMatrix matrix;
  std::vector<float> sorted_levels;  ///< Empty unless the format has `levels`.

  float get_scale(const Position& position) const;
  int get_level_count() const;
  /// The index of `weight` among the ascending levels, interpolated between them.
  float compute_level_index(float weight, const Position& position) const;
};

/// Decodes the tensors of stored_layer.h. A method returns null or an empty value if its tensors are absent, and throws
/// InputError if they do not match the layer's shape.
class StoredSources {
 public:
  StoredSources(LayerRecord layer, MappedTensors stored);

  /// 1 for a kept weight, 0 for a pruned one.
  SharedSource make_mask_source() const;
  SharedSource make_error_source() const;
  SharedSource make_reference_source() const;
  std::optional<DataType> get_reference_dtype() const;
  /// The compressed weights. Dequantized values are rounded to `model_dtype`, as in the engine.
  SharedSource make_weight_source(const std::optional<QuantScheme>& scheme, DataType model_dtype) const;
  std::optional<QuantParams> get_quant_params(const std::optional<QuantScheme>& scheme) const;
  /// Returns the f32 [columns] tensor `name`.
  std::vector<float> read_column_values(const char* name) const;

 private:
  bool has_tensor(const char* name) const { return stored_.tensors.contains(name); }
  TensorView get_validated_tensor(const char* name, std::initializer_list<DataType> types,
                                  std::int64_t element_count) const;
  TensorView get_mask_bits() const;
  SharedSource make_source(decltype(HeatmapSource::read_row) read, Pooling pooling = Pooling::max) const;
  SharedSource make_sparse_source() const;
  SharedSource make_quantized_source(const std::optional<QuantScheme>& scheme, DataType model_dtype) const;

  LayerRecord layer_;
  MappedTensors stored_;
};

}  // namespace espalier::heatmaps
