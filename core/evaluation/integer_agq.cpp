#include "core/evaluation/integer_agq.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace espalier::sam {
namespace {

/// With 8-bit values and a sign, a table entry uses 31 bits.
constexpr int kFractionBits = 22;
constexpr int kMaxShift = 31;

}  // namespace

IntegerAgq::IntegerAgq(const kernels::SoftmaxQuantParams& quant_params, int value_bits, int value_zero_point)
    : quant_params_(quant_params), value_bits_(value_bits) {
  for (int tau_remainder = 0; tau_remainder < quant_params.tau; ++tau_remainder) {
    const double weight = std::exp2(kFractionBits - static_cast<double>(tau_remainder) / quant_params.tau);
    for (int code = 0; code < 1 << value_bits; ++code)
      table_.push_back(static_cast<std::int32_t>(std::lround(weight * (code - value_zero_point))));
  }
}

std::int64_t IntegerAgq::dot(std::span<const std::uint8_t> weight_codes,
                             std::span<const std::uint8_t> value_codes) const {
  const int zero_code = (1 << quant_params_.bits) - 1;
  std::int64_t sum = 0;
  for (std::size_t index = 0; index < weight_codes.size(); ++index) {
    const int code = weight_codes[index];
    if (code != zero_code)
      sum += table_[(code % quant_params_.tau << value_bits_) + value_codes[index]] >>
             std::min(code / quant_params_.tau, kMaxShift);
  }
  return sum;
}

double IntegerAgq::get_output_scale() const {
  return std::ldexp(quant_params_.scale, -kFractionBits);
}

double compute_integer_agq_error() {
  constexpr kernels::SoftmaxQuantParams kQuantParams{.bits = 8, .tau = 4, .scale = 0.9F};
  constexpr int kCodeCount = 1 << kQuantParams.bits;
  constexpr int kZeroPoint = 100;
  const IntegerAgq agq(kQuantParams, kQuantParams.bits, kZeroPoint);
  double max_error = 0;
  for (int weight = 0; weight < kCodeCount; ++weight) {
    for (int value = 0; value < kCodeCount; ++value) {
      const double expected =
          weight == kCodeCount - 1
              ? 0
              : kQuantParams.scale * std::exp2(-static_cast<double>(weight) / kQuantParams.tau) * (value - kZeroPoint);
      const auto sum = static_cast<double>(
          agq.dot(std::array{static_cast<std::uint8_t>(weight)}, std::array{static_cast<std::uint8_t>(value)}));
      max_error = std::max(max_error, std::abs(sum * agq.get_output_scale() - expected) / kCodeCount);
    }
  }
  return max_error;
}

}  // namespace espalier::sam
