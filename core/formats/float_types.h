#pragma once

#include <array>
#include <cstddef>
#include <limits>
#include <span>

#include "core/common/tensor_view.h"

/// Compiles a function for both AVX2 and baseline x86-64. The variant is selected at load time.
#define ESPALIER_ALSO_FOR_AVX2 [[gnu::target_clones("arch=x86-64-v3", "default")]]

/// Conversions between fp32 and the weight dtypes: f32, f16 and bf16.
namespace espalier {

using Half = _Float16;

inline constexpr float kMaxHalf = 65504;

/// The value of each code of a sign bit, an exponent and a mantissa, with no infinity.
template <int kExponentBits, int kMantissaBits>
constexpr auto make_minifloat_table() {
  constexpr int kMagnitudeCount = 1 << (kExponentBits + kMantissaBits);
  constexpr int kInverseUnit = 1 << ((1 << (kExponentBits - 1)) + kMantissaBits - 2);
  std::array<float, 2 * std::size_t{kMagnitudeCount}> values{};
  for (int code = 0; code < kMagnitudeCount; ++code) {
    const int shift = code >> kMantissaBits > 0 ? (code >> kMantissaBits) - 1 : 0;
    values[code] = static_cast<float>((code - (shift << kMantissaBits)) << shift) / kInverseUnit;
    values[kMagnitudeCount + code] = -values[code];
  }
  return values;
}

inline constexpr auto kE2m1Values = make_minifloat_table<2, 1>();
inline constexpr auto kE4m3Values = [] {
  auto values = make_minifloat_table<4, 3>();
  values[0x7F] = values[0xFF] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();
inline constexpr float kMaxE4m3 = 448;
/// An E8M0 code e means 2^(e - kE8m0Bias).
inline constexpr int kE8m0Bias = 127;

bool is_weight_type(DataType type);

void convert_to_f32(DataType type, const std::byte* source, std::span<float> destination);
/// Rounds finite values to nearest. fp16 saturates at `kMaxHalf` instead of overflowing.
void convert_from_f32(std::span<const float> source, DataType type, std::byte* destination);

TensorView convert_dtype(const TensorView& tensor, DataType type);

}  // namespace espalier
