#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/backend/backend.h"
#include "core/common/job.h"
#include "core/config/run_record.h"
#include "core/evaluation/compressed_model.h"
#include "core/models/llm/decoder.h"
#include "core/models/llm/model.h"

namespace espalier {

/// Row indices of a [metrics, predicted tokens] tensor. Without a compressed model it has only the first row.
enum TokenMetric { kReferenceLoss, kLoss, kDivergence, kAgreement };

/// The reference model's predictions for one chunk of sequences, reusable for any number of compressed models.
class ReferencePredictions {
 public:
  /// `token_ids` is [sequences, tokens]. `hidden_states` is the reference model's last block output, on any device.
  ReferencePredictions(const Backend& backend, const at::Tensor& token_ids, const at::Tensor& hidden_states,
                       std::int64_t vocab_size);

  /// Enables caching of the log-probabilities if they fit in `available_bytes`. Returns the remaining bytes.
  std::int64_t reserve_cache(std::int64_t available_bytes);

  /// Both overloads advance `meter` by the lm_head's multiply-accumulates for every token.
  at::Tensor compute_metrics(const LmHead& reference_head, ProgressMeter& meter) const;
  at::Tensor compute_metrics(const LmHead& reference_head, const LmHead& head, const at::Tensor& hidden_states,
                             ProgressMeter& meter);

 private:
  struct BatchPrediction {
    at::Tensor log_probabilities;
    at::Tensor top_tokens;
  };

  at::Tensor compute_log_probabilities(const LmHead& reference_head, std::size_t batch_index) const;
  BatchPrediction get_prediction(const LmHead& reference_head, std::size_t batch_index);
  std::vector<at::Tensor> split_batches(const at::Tensor& hidden_states) const;

  at::Device device_;
  std::int64_t vocab_size_;
  std::int64_t batch_tokens_;
  std::vector<at::Tensor> hidden_state_batches_;
  std::vector<at::Tensor> targets_;
  std::vector<BatchPrediction> cache_;  ///< Empty if caching is disabled.
};

/// Runs `kTokenCount` tokens through the reference and compressed models, and compares every layer's output.
class OutputErrorTracker {
 public:
  static constexpr std::int64_t kTokenCount = 256;

  /// Both states are the first block's input. They are copied.
  OutputErrorTracker(const Model& model, const BlockState& reference_state, const BlockState& state);

  void forward_block(int index, const DecoderBlock& reference, const DecoderBlock& compressed);

  /// Same as `EvaluationDetail::output_errors`.
  std::map<std::string, double> get_errors_by_layer() const;
  /// The value of `metrics::kRouterChange`, or nullopt without experts.
  std::optional<double> get_router_change() const;

 private:
  const Model& model_;
  BlockState reference_state_;
  BlockState state_;
  std::vector<std::string> layer_names_;
  std::vector<at::Tensor> errors_;
  std::vector<at::Tensor> router_changes_;
};

struct EvaluationResult {
  Evaluation evaluation;     ///< The metrics, sequence count and sequence length. The text's name and hash are unset.
  at::Tensor token_metrics;  ///< f64 [TokenMetric, sequences, sequence_length - 1], on the host.
  std::map<std::string, double> output_errors;  ///< Same as `EvaluationDetail::output_errors`.
  std::optional<double> router_change;
};

/// Caches reference predictions, as far as memory allows, for later evaluations of the same model and sequences.
struct ReferenceCache {
  std::optional<at::ScalarType> compute_dtype;
  std::map<std::size_t, ReferencePredictions> chunks;
};

/// Evaluates `sequences`, i32 [count, sequence_length], with the reference model and, if given, `compressed`.
EvaluationResult evaluate_sequences(const Model& model, const Backend& backend, const at::Tensor& sequences,
                                    const std::optional<CompressedModel>& compressed, const Job& job,
                                    ReferenceCache* reference_cache = nullptr);

}  // namespace espalier
