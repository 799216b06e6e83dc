#pragma once

namespace espalier::kernels {

/// The quantization parameters of attention weights.
struct SoftmaxQuantParams {
  static constexpr int kUnquantizedBits = 16;

  int bits = kUnquantizedBits;
  /// Code c dequantizes to scale x 2^(-c / tau), and the maximum code to zero. If `tau` is 0, it is scale x c.
  int tau = 0;
  float scale = 1;
  /// If true, exp(logit - row max) is quantized, and then normalized by the sum of the quantized values.
  bool is_relative = false;
};

}  // namespace espalier::kernels
