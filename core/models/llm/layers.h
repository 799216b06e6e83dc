#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "core/backend/backend.h"
#include "core/backend/matmul.h"
#include "core/models/llm/model_config.h"

namespace espalier {

/// One linear layer, or several stacked layers with a common input. Tensors may have any leading dimensions.
class Linear {
 public:
  enum class BiasMode { include, exclude };

  /// `weight` is [out_features, in_features] in the model dtype. `bias` is fp32, or undefined.
  /// With an `expert_count`, both hold that many layers, which only `get_experts` can apply.
  Linear(Backend backend, at::Tensor weight, at::Tensor bias = {}, int expert_count = 0);

  const at::Tensor& get_weight() const { return weight_; }
  void set_weight(at::Tensor weight);
  const std::vector<Linear>& get_experts() const { return experts_; }
  /// The weight must be 2:4 sparse and on a GPU, and not that of experts.
  void enable_sparse_matmul();

  at::Tensor operator()(const at::Tensor& input, OutputPrecision precision = OutputPrecision::fastest) const;
  /// Adds the output to the contiguous fp32 `accumulator`, fused with the matmul.
  void accumulate_output(const at::Tensor& accumulator, const at::Tensor& input,
                         BiasMode bias_mode = BiasMode::include) const;

  /// Maps the output `gradient` to the input gradient.
  at::Tensor backward(const at::Tensor& gradient) const;

 private:
  const PackedMatrix& get_packed_weight() const;

  Backend backend_;
  at::Tensor weight_;
  at::Tensor bias_;
  std::vector<Linear> experts_;
  /// Packed lazily, because weights that are about to be replaced are never multiplied.
  mutable std::optional<PackedMatrix> packed_weight_;
  mutable std::optional<PackedMatrix> packed_backward_weight_;
};

// The per-token operations of a decoder. Each returns its result in `dtype`.

struct Norm {
  NormType norm_type;
  double epsilon;
  at::Tensor weight;  ///< fp32, or undefined.
  at::Tensor bias;
  std::int64_t group_count = 1;  ///< RMSNorm only: the features are normalized in this many separate groups.

  at::Tensor operator()(const at::Tensor& input, at::ScalarType dtype) const;
};

/// `input` is contiguous. If `is_gated`, returns activation(first half of the channels) x second half.
at::Tensor apply_activation(const at::Tensor& input, Activation activation, bool is_gated, at::ScalarType dtype);

/// The weights of a `GatedResidualSpec`, in fp32.
struct GatedResidual {
  Norm norm;
  at::Tensor down_projection;
  at::Tensor up_projection;
  at::Tensor write_projection;  ///< Optional.

  /// Maps [..., streams x hidden_size] to [..., hidden_size]. With a `write_projection`, also sets `write_gates`.
  at::Tensor read_streams(const at::Tensor& hidden_states, at::Tensor& write_gates) const;
  static at::Tensor write_streams(const at::Tensor& hidden_states, const at::Tensor& output,
                                  const at::Tensor& write_gates);
};

}  // namespace espalier
