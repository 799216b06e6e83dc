#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/kernels/softmax_quant_params.h"

namespace espalier::sam {

/// AGQ's multiplication-free dot product, as hardware would compute it. An attention weight's code is tau * u + r, and
/// its product with a value is table[r][value code] >> u.
class IntegerAgq {
 public:
  IntegerAgq(const kernels::SoftmaxQuantParams& quant_params, int value_bits, int value_zero_point);

  /// Returns sum(weight * (value code - zero point)), in units of `get_output_scale()`.
  std::int64_t dot(std::span<const std::uint8_t> weight_codes, std::span<const std::uint8_t> value_codes) const;
  double get_output_scale() const;

 private:
  kernels::SoftmaxQuantParams quant_params_;
  int value_bits_;
  std::vector<std::int32_t> table_;
};

/// The maximum error of the integer form against floating point over all pairs of 8-bit codes, relative to the range.
double compute_integer_agq_error();

}  // namespace espalier::sam
