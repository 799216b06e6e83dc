#pragma once

#include <optional>

#include "core/common/kernel_density.h"
#include "core/config/recipe.h"
#include "core/pipeline/sam/calibration.h"

namespace espalier::sam {

/// The calibration samples of one attention, in its transformed basis.
class AttentionSamples {
 public:
  AttentionSamples(const Sublayer& sublayer, const AttentionParams& params, const StateDict& tensors,
                   const AttentionStatistics& statistics);

  /// [rows, num_heads, head_dim].
  const at::Tensor& get_rows(Operand operand) const { return rows_[operand]; }
  /// Concatenated over all samples.
  const at::Tensor& get_logits() const { return logits_; }

  /// The squared error of A V divided by its variance, when only the softmax or only `operand` is quantized.
  double compute_ablation_error(const SoftmaxQuantParams& quant_params) const;
  double compute_ablation_error(Operand operand) const;

 private:
  /// Concatenates the samples along the batch axis.
  std::pair<at::Tensor, AttentionInputs> compute_logits_and_values(std::optional<Operand> quantized_operand) const;
  double compute_relative_error(const at::Tensor& context) const;

  PreparedAttention prepared_;
  std::array<at::Tensor, kOperandCount> rows_;
  std::vector<AttentionInputs> samples_;
  at::Tensor logits_;
  AttentionInputs values_;
  at::Tensor reference_output_;
};

/// Pools all elements of `sample`.
Density estimate_tensor_density(const at::Tensor& sample);

/// BIG: negates the key and query channels whose key mean is negative, which makes bimodal keys unimodal.
AttentionTransform make_sign_transform(const Sublayer& sublayer, const AttentionStatistics& statistics);

/// `refined`: centers Q, K and V, and finds the per-head basis in which Q and K have equal covariance, which minimizes
/// their quantization error. `rel_pos_tables` is the untransformed member of `PreparedAttention`, or undefined.
AttentionTransform make_balancing_transform(const Sublayer& sublayer, const AttentionStatistics& statistics,
                                            const at::Tensor& rel_pos_tables, bool center_queries);

struct SolvedAttention {
  AttentionParams params;
  std::vector<TauCandidate> tau_candidates;
};

bool has_bimodal_keys(const Recipe& recipe, const AttentionStatistics& statistics);

/// `tensors` are the reference model's.
SolvedAttention solve_attention(const Recipe& recipe, const Sublayer& sublayer, const StateDict& tensors,
                                const AttentionStatistics& statistics);

}  // namespace espalier::sam
