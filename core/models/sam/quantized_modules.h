#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "core/backend/backend.h"
#include "core/config/layer_rule.h"
#include "core/models/sam/attention.h"
#include "core/models/sam/config.h"
#include "core/models/sam/state_dict.h"

namespace espalier::sam {

/// A uniform asymmetric activation quantizer. Its range always includes zero.
struct ActivationQuantizer {
  int bits = LayerRule::kUnquantizedBits;
  bool per_token = false;  ///< Dynamic quantization: each row's range is computed at run time.
  at::Tensor scale;        ///< A scalar: the static scale, or if `per_token` the clipping ratio of each row's range.
  double zero_point = 0;   ///< Static quantization only.

  bool is_enabled() const { return bits != LayerRule::kUnquantizedBits; }
  double get_max_code() const { return (1 << bits) - 1; }

  /// Fake-quantizes `values`. Straight-through gradients reach both `values` and `scale`.
  at::Tensor operator()(const at::Tensor& values) const;

  /// Returns the scales and zero points of the rows of `values`, each [..., 1].
  std::pair<at::Tensor, at::Tensor> compute_quant_params(const at::Tensor& values) const;

  /// Serializes as [bits, per_token, scale, zero_point]. An undefined tensor deserializes to a disabled quantizer.
  at::Tensor to_tensor() const;
  static ActivationQuantizer from_tensor(const at::Tensor& stored);
};

/// Straight-through estimator: rounds in place, ties to even, with an identity gradient.
inline at::Tensor round_ste(const at::Tensor& values) {
  values.detach().round_();
  return values;
}

// Changes of basis that reduce quantization error and are compensated exactly in the layer's weights.

/// y = x weight^T + bias.
struct Affine {
  at::Tensor weight;
  at::Tensor bias;
};

/// The normalized Sylvester-Hadamard matrix, which is its own inverse. `size` must be a power of two.
at::Tensor make_hadamard(std::int64_t size, at::Device device);
/// The largest power of two, up to 256, that divides `dimension`.
std::int64_t get_hadamard_block_size(std::int64_t dimension);
/// Block-diagonal [dimension, dimension], with blocks of `get_hadamard_block_size(dimension)`.
at::Tensor make_block_hadamard(std::int64_t dimension, at::Device device);

/// t = ((x - mean) * scale) H, applied to a layer's input at run time. The identity if `mean` is undefined.
struct InputTransform {
  at::Tensor mean;
  at::Tensor scale;
  std::int64_t hadamard_block_size = 1;  ///< The block size of H.

  at::Tensor apply(const Backend& backend, const at::Tensor& rows) const;
  /// The covariance of t, from that of x.
  at::Tensor apply_to_covariance(const Backend& backend, const at::Tensor& covariance) const;
  /// `fold` converts a layer with input x to the equivalent layer with input t; `unfold` is its inverse.
  Affine fold(const Backend& backend, const Affine& layer) const;
  Affine unfold(const Backend& backend, const Affine& layer) const;
};

/// y' = (y - mean) matrix per head. It has no run-time cost once folded into the projection.
struct HeadTransform {
  at::Tensor mean;    ///< [num_heads, head_dim].
  at::Tensor matrix;  ///< [num_heads, head_dim, head_dim].

  static HeadTransform stack(const std::vector<HeadTransform>& transforms);

  /// `input` is [..., num_heads, head_dim]. `apply_matrix` does not subtract `mean`.
  at::Tensor apply(const at::Tensor& input) const;
  at::Tensor apply_matrix(const at::Tensor& input) const;
  HeadTransform compute_inverse() const;
  /// Returns the layer that outputs y' instead of y.
  Affine fold(const Affine& layer) const;
};

/// The parameters of a linear layer: y = affine(quantizer(input_transform(x))).
struct LayerParams {
  InputTransform input_transform;
  ActivationQuantizer quantizer;
  Affine affine;
  /// If defined, the positional encoding is subtracted from the input. Its matmul with these untransformed, unquantized
  /// weights is a constant that is added to the output.
  at::Tensor positional_encoding_weight;

  /// Reshapes a convolution to the matrix that `Graph` expects. A missing bias loads as zeros.
  static LayerParams load(const StateDict& tensors, const std::string& module, at::Device device);
  void store(StateDict& tensors, const std::string& module) const;
};

/// Reshapes `matrix` to a neck convolution's weight, [out_channels, in_channels, kernel_size, kernel_size].
at::Tensor to_convolution(const at::Tensor& matrix, std::int64_t kernel_size);

enum Operand : std::size_t { kQueries, kKeys, kValues, kOperandCount };

/// A change of basis for Q, K and V that preserves the attention's output. Vectors are [num_heads, head_dim].
struct AttentionTransform {
  at::Tensor key_matrix;  ///< [num_heads, head_dim, head_dim]. The queries use its inverse transpose.
  at::Tensor query_mean;  ///< If these four are undefined, nothing is centered and the values are unchanged.
  at::Tensor key_mean;
  at::Tensor value_mean;
  at::Tensor value_scale;  ///< Applied before a block Hadamard matrix.

  HeadTransform get_operand_transform(Operand operand) const;
  /// For the projection `sublayer.layers[index]`. In the encoder, that is the fused qkv projection.
  HeadTransform get_layer_transform(const Sublayer& sublayer, std::size_t index) const;
};

/// The transform and quantizers between an attention's projections. Stored under the output projection's name.
struct AttentionParams {
  std::optional<AttentionTransform> transform;
  std::array<ActivationQuantizer, kOperandCount> quantizers;
  SoftmaxQuantParams softmax;
  at::Tensor padding;  ///< Encoder only: the original qkv projection of a zero-padded token, which equals its bias.

  static AttentionParams load(const StateDict& tensors, const Sublayer& sublayer, at::Device device);
  void store(StateDict& tensors, const Sublayer& sublayer) const;
};

/// Constants precomputed from `AttentionParams`.
struct PreparedAttention {
  using QuantizeFunction = std::function<at::Tensor(Operand, const at::Tensor&)>;

  PreparedAttention(AttentionParams attention, const StateDict& tensors, const Sublayer& sublayer, at::Device device);

  /// Takes the outputs of the transformed projections. If set, `quantize` overrides `params.quantizers`.
  AttentionInputs make_inputs(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                              const QuantizeFunction& quantize = {}) const;
  at::Tensor transform_output(const at::Tensor& context) const {
    return output_transform ? output_transform->apply(context) : context;
  }

  AttentionParams params;
  std::int64_t window_size;
  at::Tensor rel_pos_tables;  ///< [1, rows, num_heads, head_dim]. These three tensors are in the transformed basis.
  at::Tensor query_mean;  ///< mean(q) K^T is computed in fp32 and added to the logits; only q - mean(q) is quantized.
  at::Tensor padding;     ///< [1, 3 * hidden_size].
  std::optional<HeadTransform> output_transform;
};

}  // namespace espalier::sam
