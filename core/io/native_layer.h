#pragma once

#include "core/formats/tensor_layout.h"
#include "core/project/stored_layer.h"

/// Converts between a layer's stored tensors and the bytes that the format's runtime defines.
namespace espalier::native {

/// u8: GGUF blocks [rows, bytes per row], FP4 pairs [rows, columns / 2], or FP8 [rows, columns].
inline constexpr const char* kCodes = ".compressed";
/// u8 [rows, groups], as E4M3 for NVFP4 and E8M0 for MXFP4. f32 [rows, 1] for FP8. Absent for GGUF.
inline constexpr const char* kScales = ".scales";
/// f32 [1], by which NVFP4 divides.
inline constexpr const char* kGlobalScale = ".global_scale";

/// `format` has `levels` or is a GGUF format, and its block size divides `column_count`.
NamedLayouts get_layouts(const WeightFormat& format, std::int64_t row_count, std::int64_t column_count);

/// `format` is that of `matrix`, or a GGUF format that holds its integers.
NamedTensors pack_matrix(const WeightFormat& format, const QuantizedMatrix& matrix);

/// `tensors` have the layouts of `get_layouts`, except that FP8 may have several scales per row.
NamedTensors unpack_matrix(const WeightFormat& format, const NamedTensors& tensors, std::int64_t column_count);

}  // namespace espalier::native
