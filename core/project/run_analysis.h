#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/project/project.h"

namespace espalier {

/// Metrics for the prediction of this token. They are zero for the first token of a sequence, which is not predicted.
struct TokenMetrics {
  std::string text;  ///< Valid UTF-8. A character that spans tokens is assigned to the last; the others are empty.
  float kl = 0;
  float reference_loss = 0;  ///< In nats.
  float loss = 0;

  bool operator==(const TokenMetrics&) const = default;
};

/// Per-token and per-layer differences from the reference model in one evaluation of a run.
struct EvaluationDetail {
  /// `tokens` holds whole sequences, and exceeds this limit only if a single sequence does.
  static constexpr int kMaxTokens = 16384;

  std::vector<TokenMetrics> tokens;  ///< The leading sequences, concatenated.
  /// By layer name: |y_compressed - y_reference|^2 / |y_reference|^2, averaged over the first 256 tokens. For a layer
  /// that writes to the residual stream, y is the hidden state after the addition. Unlike LayerRecord's errors, these
  /// include the error propagated from earlier layers, and are comparable between runs.
  std::map<std::string, double> output_errors;

  bool operator==(const EvaluationDetail&) const = default;
};

void store_evaluation_detail(const Project& project, const std::string& run_id, const Evaluation& evaluation,
                             const EvaluationDetail& detail);

/// Takes milliseconds, and needs no model. Returns nullopt if the run has no detail for `evaluation`.
std::optional<EvaluationDetail> load_evaluation_detail(const Project& project, const std::string& run_id,
                                                       const Evaluation& evaluation);

/// One setting in which two runs differ, formatted for display.
struct SettingDifference {
  std::string setting;  ///< Such as "model" or "calibration samples".
  std::string first;    ///< Empty where a run has no such setting.
  std::string second;

  bool operator==(const SettingDifference&) const = default;
};

struct LayerComparison {
  LayerRecord first;
  LayerRecord second;
  /// As in EvaluationDetail. Use these to compare runs, because LayerRecord::error depends on each run's own H. Both
  /// are unset unless the runs were evaluated on the same text.
  std::optional<double> first_output_error;
  std::optional<double> second_output_error;
};

/// Both runs' results for the newest evaluation of `first` that `second` also has.
struct CommonEvaluation {
  Evaluation first;
  Evaluation second;
  EvaluationDetail first_detail;  ///< Both have the same token texts. Both are empty if either run has no detail.
  EvaluationDetail second_detail;
};

struct RunComparison {
  std::vector<SettingDifference> settings;
  std::vector<LayerComparison> layers;  ///< The layers finished in both runs. Empty if their models differ.
  std::optional<CommonEvaluation> evaluation;
};

/// Takes milliseconds, and needs no model. A run may be compared with itself.
RunComparison compare_runs(const Project& project, const RunRecord& first, const RunRecord& second);

/// The KL that allocation predicts for the best formats within `bytes` of export.
struct SizeCurvePoint {
  std::int64_t bytes = 0;
  double kl = 0;
};

inline constexpr const char* kSizeCurveArtifact = "size-curve";

void store_size_curve(const Project& project, const std::string& run_id, const std::vector<SizeCurvePoint>& curve);
/// In ascending order of size. Empty unless the run has allocated its formats.
std::vector<SizeCurvePoint> load_size_curve(const Project& project, const std::string& run_id);

}  // namespace espalier
