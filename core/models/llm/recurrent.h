#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "core/models/llm/block_state.h"
#include "core/models/llm/layers.h"

/// The token mixers whose decode state has a fixed size.
namespace espalier {

/// A tensor that a layer carries from one step of incremental decoding to the next.
class RecurrentState {
 public:
  /// Without a `decode_state`, every call starts new sequences.
  explicit RecurrentState(const DecodeState* decode_state) : decode_state_(decode_state) {}

  /// Undefined at the start of the sequences.
  at::Tensor get_value() const {
    return decode_state_ != nullptr && decode_state_->position > 0 ? *value_ : at::Tensor();
  }
  void set_value(const at::Tensor& value) const {
    if (decode_state_ != nullptr) *value_ = value;
  }
  /// Prepends the previous `length` tokens to `tokens`, [sequences, tokens, ...], or `padding` at the start.
  at::Tensor prepend_history(const at::Tensor& tokens, std::int64_t length, std::int64_t padding = 0) const;

 private:
  const DecodeState* decode_state_;
  std::shared_ptr<at::Tensor> value_ = std::make_shared<at::Tensor>();
};

/// A causal depthwise convolution over the tokens.
struct CausalConvolution {
  at::Tensor weight;  ///< fp32 [channels, 1, kernel size].
  RecurrentState history;
  at::Tensor bias;  ///< Optional.
  std::int64_t dilation = 1;

  /// Maps [sequences, tokens, channels] to fp32.
  at::Tensor operator()(const at::Tensor& input) const;
};

/// The operations between the linear groups of a `DeltaNetSpec`. All tensors are fp32.
struct GatedDeltaNet {
  DeltaNetSpec spec;
  CausalConvolution convolution;
  at::Tensor time_step_bias;
  at::Tensor decay_rates;
  Norm output_norm;
  RecurrentState memory;  ///< [sequences, key heads, value heads per key head, key_head_dim, value_head_dim]

  /// Takes the logits of the write strengths and time steps from the state's side projection.
  at::Tensor operator()(BlockState& state) const;
};

}  // namespace espalier
