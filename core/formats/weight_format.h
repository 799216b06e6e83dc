#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/formats/float_types.h"

namespace espalier {

/// The number of weights in a GGUF block, which share one scale.
inline constexpr int kGgufBlockSize = 32;

/// One row of a quantized matrix, as solvers produce it and projects store it: one code per byte, one scale and zero
/// point per group of `group_size` codes and, optionally, one super-scale per super-block of several groups.
struct QuantizedRow {
  const std::uint8_t* codes;
  const Half* scales;
  const std::uint8_t* zero_points;
  std::int64_t group_size;
  const float* super_scales = nullptr;
  const float* super_offsets = nullptr;
  std::int64_t groups_per_super_block = 1;

  float get_scale(std::int64_t group) const {
    return super_scales == nullptr ? float{scales[group]}
                                   : super_scales[group / groups_per_super_block] * scales[group];
  }
  /// For a format with `levels`.
  float get_offset(std::int64_t group) const {
    if (super_offsets == nullptr) return 0;
    return -super_offsets[group / groups_per_super_block] * static_cast<float>(zero_points[group]);
  }
};

/// The destination of an unpacked row. The pointers that its format does not use may be null.
struct QuantizedRowBuffers {
  std::uint8_t* codes;
  Half* scales;
  std::uint8_t* zero_points;
  float* super_scales;
  float* super_offsets;
};

/// How a format represents its scales, and thus how they are fitted.
enum class ScaleFit {
  min_max,
  /// The lowest code, which has no positive counterpart, maps to the weight of largest magnitude.
  signed_absmax,
  /// Integer scales and zero points, times an fp16 super-scale and super-offset per block.
  two_level,
  e4m3,          ///< E4M3 scales, times one super-scale per tensor.
  power_of_two,  ///< One super-scale per group.
  row_absmax,    ///< One super-scale per row.
};

enum class LevelSpacing { uniform, table, e2m1, e4m3 };

struct WeightFormat;

/// A format's encoding in a GGUF file.
struct GgufBlockType {
  std::uint32_t tensor_type;  ///< ggml's type id.
  std::uint32_t file_type;    ///< `general.file_type` of a file that is mostly of this type.
  int block_bytes;
  /// Writes `column_count / block_size` blocks.
  void (*pack_row)(const WeightFormat& format, const QuantizedRow& row, std::int64_t column_count, std::byte* blocks);
  void (*unpack_row)(const WeightFormat& format, const std::byte* blocks, std::int64_t column_count,
                     const QuantizedRowBuffers& row);
};

/// A number format for quantized weights. Without `levels`, weight = (code - zero point) x scale. With them,
/// weight = level x scale x super-scale - zero point x super-offset.
struct WeightFormat {
  std::string_view name;
  int code_bits;
  int block_size = 1;  ///< The column count must be a multiple of this. Without `levels`, so must the group size.
  ScaleFit scale_fit = ScaleFit::min_max;
  bool represents_zero = true;    ///< If false, the format cannot store a pruned layer.
  std::span<const float> levels;  ///< By code.
  LevelSpacing level_spacing = LevelSpacing::uniform;
  int group_size = 0;  ///< Fixed by a format with `levels`. 0 is one group per row.
  // The integer ranges of `ScaleFit::two_level`.
  int min_scale = 1;
  int max_scale = 1;
  int max_zero_point = 0;
  std::string_view fallback_name;  ///< The format of a layer whose columns are no multiple of `block_size`.
  /// Symmetric round-to-nearest with one scale per block, for tensors that no solver processes. May be null.
  void (*round_row)(std::span<const float> weights, std::uint8_t* codes, Half* scales) = nullptr;
  std::optional<GgufBlockType> gguf;

  bool has_levels() const { return !levels.empty(); }
  bool has_offsets() const { return max_zero_point > 0; }
  /// "int2" to "int8", whose group size and symmetry the recipe selects.
  bool is_integer() const { return !has_levels() && !gguf; }
};

std::span<const WeightFormat> get_weight_formats();
const WeightFormat* find_weight_format(std::string_view name);
/// Ignores case. Throws InputError, listing the known names, if there is no such format.
const WeightFormat& get_weight_format(std::string_view name);
/// The uniform integer format, such as "int4". Throws InputError unless `bits` is from 2 to 8.
const WeightFormat& get_integer_format(int bits);
/// The smallest GGUF format that stores symmetric integer codes of `code_bits`, or null.
const WeightFormat* find_gguf_format(int code_bits);
/// The comma-separated names of the formats that satisfy `predicate`.
std::string format_weight_format_names(const std::function<bool(const WeightFormat&)>& predicate);

/// The distinct finite `levels` of `format`, in ascending order.
std::vector<float> list_sorted_levels(const WeightFormat& format);

/// Writes the fp32 weights of the columns from `first_column` on.
void dequantize_row(const WeightFormat& format, const QuantizedRow& row, std::int64_t first_column,
                    std::span<float> weights);

}  // namespace espalier
