#pragma once

#include <cstdint>
#include <cstring>

// A lane type is `float` in CUDA and a SIMD vector on the CPU, so that one source serves both. These functions have
// internal linkage because the CPU compiles them once for each instruction set.
#ifdef __CUDACC__
#define ESPALIER_KERNEL static __device__ __forceinline__
#define ESPALIER_UNROLL _Pragma("unroll 8")
#else
#define ESPALIER_KERNEL static inline __attribute__((always_inline))
#define ESPALIER_UNROLL _Pragma("GCC unroll 8")
#endif

namespace espalier::kernels {

/// A size that is known only at run time. A compile-time size lets loops unroll and keep their arrays in registers.
constexpr int kDynamicSize = -1;

/// The unsigned integer type with as many lanes as `Lane`.
template <typename Lane>
struct LaneBits {
  using Type = std::uint32_t;
};

template <typename To, typename From>
ESPALIER_KERNEL To bitwise_cast(From source) {
  static_assert(sizeof(To) == sizeof(From));
  To destination;
  memcpy(&destination, &source, sizeof(To));
  return destination;
}

template <typename Lane>
ESPALIER_KERNEL Lane load_lane(const float* source) {
  if constexpr (sizeof(Lane) == sizeof(float)) {
    return *source;
  } else {
    Lane lane;
    memcpy(&lane, source, sizeof(Lane));
    return lane;
  }
}

template <typename Lane>
ESPALIER_KERNEL void store_lane(float* destination, Lane lane) {
  if constexpr (sizeof(Lane) == sizeof(float)) {
    *destination = lane;
  } else {
    memcpy(destination, &lane, sizeof(Lane));
  }
}

template <typename Lane>
ESPALIER_KERNEL Lane broadcast_lane(float value) {
  return value - Lane{};
}

template <typename Lane>
ESPALIER_KERNEL Lane lane_max(Lane a, Lane b) {
  return a > b ? a : b;
}

template <typename Lane>
ESPALIER_KERNEL Lane lane_min(Lane a, Lane b) {
  return a < b ? a : b;
}

/// Adding this to a float of magnitude below 2^22 shifts its fractional bits out of the mantissa.
constexpr float kRoundingBias = 0x1.8p23F;

/// Rounds half to even.
template <typename Lane>
ESPALIER_KERNEL Lane round_to_integer(Lane value) {
  return (value + kRoundingBias) - kRoundingBias;
}

/// Rounds off the lowest `dropped_bit_count` mantissa bits, half to even, like a cast to a 16-bit float type.
template <typename Lane>
ESPALIER_KERNEL Lane round_mantissa(Lane value, int dropped_bit_count) {
  if (dropped_bit_count == 0) return value;
  const auto bits = bitwise_cast<typename LaneBits<Lane>::Type>(value);
  const std::uint32_t rounding_offset = (1U << (dropped_bit_count - 1)) - 1;
  return bitwise_cast<Lane>((bits + rounding_offset + ((bits >> dropped_bit_count) & 1U)) >> dropped_bit_count
                                                                                                 << dropped_bit_count);
}

}  // namespace espalier::kernels
