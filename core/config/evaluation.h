#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace espalier {

/// What an evaluation's samples are.
enum class EvaluationKind { text, images };

enum class MetricUnit {
  perplexity,  ///< Its standard error is that of the logarithm.
  nats_per_token,
  fraction,  ///< Shown as a percentage.
  score,     ///< From 0 to 1.
};

/// A quality metric. Storage, JSON, the CLI, metric cards, curves, reports and model cards are driven by `kMetrics`.
struct MetricInfo {
  EvaluationKind kind;
  std::string_view label;
  MetricUnit unit;
  bool is_higher_better;
  std::string_view help;
  /// The JSON keys and table columns of the parts of a `MetricValue`. Empty for a part that the metric lacks.
  std::string_view key;
  std::string_view error_key;
  std::string_view reference_key;
  std::string_view tail_key;
  std::string_view tail_label;  ///< Such as "99th pct.".
  /// The reference model's value, if it is a constant that a plot should mark.
  std::optional<double> baseline;
  bool has_card = true;        ///< Whether the Overview shows it.
  bool needs_experts = false;  ///< It applies only to a mixture-of-experts model.
};

namespace metrics {

inline constexpr MetricInfo kPerplexity{
    .kind = EvaluationKind::text,
    .label = "Perplexity",
    .unit = MetricUnit::perplexity,
    .is_higher_better = false,
    .help = "Perplexity of the compressed model and of the reference model on the same tokens.",
    .key = "perplexity",
    .error_key = "log_perplexity_error",
    .reference_key = "dense_perplexity"};
inline constexpr MetricInfo kKl{
    .kind = EvaluationKind::text,
    .label = "KL",
    .unit = MetricUnit::nats_per_token,
    .is_higher_better = false,
    .help = "KL(reference || compressed) of the next-token distributions, in nats per token.",
    .key = "kl",
    .error_key = "kl_error",
    .tail_key = "kl_p99",
    .tail_label = "99th pct."};
inline constexpr MetricInfo kTop1Agreement{
    .kind = EvaluationKind::text,
    .label = "Top-1 match",
    .unit = MetricUnit::fraction,
    .is_higher_better = true,
    .help = "Fraction of tokens for which both models have the same top-1 prediction.",
    .key = "top1_agreement"};
inline constexpr MetricInfo kRouterChange{
    .kind = EvaluationKind::text,
    .label = "Rerouted",
    .unit = MetricUnit::fraction,
    .is_higher_better = false,
    .help = "Fraction of the compressed model's expert selections that the reference model does not make.",
    .key = "router_change",
    .needs_experts = true};
inline constexpr MetricInfo kBoxIou{
    .kind = EvaluationKind::images,
    .label = "Box IoU",
    .unit = MetricUnit::score,
    .is_higher_better = true,
    .help = "Intersection over union (IoU) of the quantized and reference models' masks, for box prompts.",
    .key = "iou_to_float",
    .error_key = "iou_to_float_error",
    .tail_key = "worst_iou_to_float",
    .tail_label = "worst 5%",
    .baseline = 1};
inline constexpr MetricInfo kClickIou{
    .kind = EvaluationKind::images,
    .label = "Click IoU",
    .unit = MetricUnit::score,
    .is_higher_better = true,
    .help = "IoU with the reference model's masks for single-click prompts, which are more ambiguous.",
    .key = "click_iou_to_float",
    .error_key = "click_iou_to_float_error",
    .tail_key = "click_worst_iou_to_float",
    .tail_label = "worst 5%",
    .baseline = 1};
inline constexpr MetricInfo kBoxGroundTruthIou{
    .kind = EvaluationKind::images,
    .label = "Ground-truth IoU",
    .unit = MetricUnit::score,
    .is_higher_better = true,
    .help = "IoU with the ground-truth masks, for box prompts. Requires COCO annotations.",
    .key = "iou_to_truth",
    .reference_key = "float_iou_to_truth"};
inline constexpr MetricInfo kClickGroundTruthIou{
    .kind = EvaluationKind::images,
    .label = "Ground-truth click IoU",
    .unit = MetricUnit::score,
    .is_higher_better = true,
    .help = "IoU with the ground-truth masks, for single-click prompts. Requires COCO annotations.",
    .key = "click_iou_to_truth",
    .reference_key = "click_float_iou_to_truth",
    .has_card = false};
inline constexpr MetricInfo kMaskAp{
    .kind = EvaluationKind::images,
    .label = "Mask AP",
    .unit = MetricUnit::score,
    .is_higher_better = true,
    .help = "COCO mask average precision, from 0 to 1, for box prompts. Requires COCO annotations.",
    .key = "mask_ap",
    .reference_key = "float_mask_ap"};

/// In display order. The first metric of a kind is its headline.
inline constexpr std::array kMetrics{&kPerplexity, &kKl,       &kTop1Agreement,     &kRouterChange,
                                     &kBoxIou,     &kClickIou, &kBoxGroundTruthIou, &kClickGroundTruthIou,
                                     &kMaskAp};

}  // namespace metrics

std::vector<const MetricInfo*> get_metrics(EvaluationKind kind);

struct MetricValue {
  double value = 0;
  std::optional<double> standard_error;  ///< Over sequences or images. Unset for a single one.
  std::optional<double> reference;       ///< The reference model's value.
  std::optional<double> tail;            ///< The value on the worst samples; see `MetricInfo::tail_label`.

  bool operator==(const MetricValue&) const = default;
};

/// The metrics of a model on one dataset. Values are comparable only between evaluations with `has_same_data`.
struct Evaluation {
  EvaluationKind kind = EvaluationKind::text;
  std::string data_name;  ///< For display: the base name of a file or directory, or the name of a dataset.
  std::string data_hash;  ///< Of the evaluated tokens, or of the pixels and prompts.
  int sample_count = 0;   ///< Sequences or images.

  // Text only.
  int sequence_length = 0;
  std::int64_t token_count = 0;  ///< In the whole text.
  bool is_sample_text = false;   ///< If true, the metrics are not comparable with published ones.

  // Images only.
  int box_prompt_count = 0;
  int click_prompt_count = 0;
  int skipped_file_count = 0;         ///< Files in the directory that are not images.
  int maskless_annotation_count = 0;  ///< Used as box prompts, but excluded from the ground-truth metrics.

  double seconds = 0;
  std::map<const MetricInfo*, MetricValue> metrics;  ///< Omits those that were not measured.

  /// Throws std::out_of_range if `metric` was not measured.
  const MetricValue& at(const MetricInfo& metric) const { return metrics.at(&metric); }
  std::optional<MetricValue> find_metric(const MetricInfo& metric) const;
  bool has_same_data(const Evaluation& other) const;
  bool operator==(const Evaluation&) const = default;
};

/// Formats one number of `metric`, such as "23.145" or "81.5%".
std::string format_metric(const MetricInfo& metric, double value);
/// The value with its reference and tail, such as "0.0421 (99th pct. 0.3150)".
std::string format_metric(const MetricInfo& metric, const MetricValue& value);
/// The label and value of the first measured metric, such as "perplexity 23.14" or "box IoU 0.968".
std::string format_headline(const Evaluation& evaluation);

/// Sets every key of the metrics of `kind` in `json`: null for what `evaluation` lacks.
void write_metric_keys(EvaluationKind kind, const Evaluation& evaluation, nlohmann::json& json);
/// A flat object, which also serves as a row of a project's table. Its keys depend on the kind.
void to_json(nlohmann::json& json, const Evaluation& evaluation);
/// A key that is missing, such as that of a metric added since the row was stored, counts as not measured.
void from_json(const nlohmann::json& json, Evaluation& evaluation);

}  // namespace espalier
