#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "core/common/numbers.h"
#include "core/common/tensor_view.h"
#include "core/formats/weight_format.h"

/// The names of the tensors stored for a layer with O rows, I columns and G groups per row.
namespace espalier::stored {

/// u8 [O, ceil(I / 8)], low bit first, 1 = kept. Absent when nothing is pruned.
inline constexpr const char* kMask = "mask";
/// [unpruned weights] in the model's dtype, in row-major order. Absent when quantized.
inline constexpr const char* kValues = "values";
/// u8 [O, I], with f16 and u8 [O, G]. `WeightFormat` defines the weight, which is then rounded to the model's dtype.
inline constexpr const char* kCodes = "codes";
inline constexpr const char* kScales = "scales";
inline constexpr const char* kZeros = "zeros";
/// f32 [O, super-blocks per row]. Absent unless the format has them.
inline constexpr const char* kSuperScales = "super_scales";
inline constexpr const char* kSuperOffsets = "super_offsets";
/// u8 [O, I] and f32 [1]: the per-weight OBS error on a logarithmic scale, and its maximum.
inline constexpr const char* kErrorCodes = "error_codes";
inline constexpr const char* kMaxError = "error_peak";
/// f32 [I]: the mean square of each input channel.
inline constexpr const char* kInputSecondMoment = "input_power";
/// f32 [I]: the diagonal of the damped H^-1. The saliency of a weight in column j is w^2 / H^-1[j, j].
inline constexpr const char* kInverseDiagonal = "inverse_diagonal";
/// f16 [O, I]: the weights before quantization. Only for Segment Anything, whose runs transform the original weights.
inline constexpr const char* kOriginal = "original";

/// The tensors that define a layer's compressed weights.
inline std::vector<std::string> list_weight_tensors() {
  return {kMask, kValues, kCodes, kScales, kZeros, kSuperScales, kSuperOffsets};
}

inline constexpr int kMaxErrorCode = 255;
inline constexpr double kErrorCodesPerLog2 = 6;

/// Code 0 represents zero, and any error below `max_error` x 2^-42.
inline double decode_error(std::uint8_t code, double max_error) {
  return code == 0 ? 0 : max_error * std::exp2((code - kMaxErrorCode) / kErrorCodesPerLog2);
}

}  // namespace espalier::stored

namespace espalier {

/// Row access to a layer's stored codes, scales and zero points. The codes may be absent.
class QuantizedMatrix {
 public:
  /// Throws InputError, naming `module`, if a tensor does not fit `format` and the layer's shape.
  QuantizedMatrix(const WeightFormat& format, const NamedTensors& tensors, std::int64_t row_count,
                  std::int64_t column_count, const std::string& module);

  const WeightFormat& get_format() const { return *format_; }
  std::array<std::int64_t, 2> get_shape() const { return {row_count_, column_count_}; }
  const TensorView& get_codes() const { return codes_; }
  std::int64_t get_group_count() const { return group_count_; }
  std::int64_t get_group_size() const { return ceil_div(column_count_, group_count_); }
  QuantizedRow get_row(std::int64_t row) const;

 private:
  const WeightFormat* format_;
  std::int64_t row_count_;
  std::int64_t column_count_;
  std::int64_t group_count_ = 1;
  std::int64_t super_block_count_ = 1;
  TensorView codes_;
  TensorView scales_;
  TensorView zero_points_;
  TensorView super_scales_;
  TensorView super_offsets_;
};

}  // namespace espalier
