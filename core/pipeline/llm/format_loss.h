#pragma once

#include <map>
#include <span>
#include <vector>

#include "core/pipeline/llm/fisher.h"

namespace espalier {

/// Predicts the KL that each weight format of a layer would cause, from the reference model's statistics.
class FormatLossModel {
 public:
  FormatLossModel(const Model& model, StatisticsCache fisher, Method method, std::stop_token stop_token)
      : model_(model), fisher_(std::move(fisher)), method_(method), host_{.stop_token = std::move(stop_token)} {}

  /// Returns one KL per scheme. `layer` may be the embedding or lm_head. Calls in plan order are fastest.
  std::vector<double> predict_losses(const PlannedLayer& layer, std::span<const QuantScheme> schemes);

 private:
  /// The KL from an error D is about sum(row_weights_i x column_weights_j x D_ij^2) / 2.
  struct ErrorWeights {
    at::Tensor row_weights;
    at::Tensor column_weights;
  };

  ErrorWeights get_error_weights(const PlannedLayer& layer);

  const Model& model_;
  StatisticsCache fisher_;
  Method method_;
  Backend host_;  ///< Only a few rows are quantized, which is faster on the CPU.

  int loaded_block_ = kNoBlock;
  BlockFisher block_fisher_;

  /// By label and format, in the loaded block. Experts use those of the first one.
  std::map<std::pair<std::string, const WeightFormat*>, double> relative_errors_;
};

}  // namespace espalier
