#include "core/config/evaluation.h"

#include <fmt/format.h>

#include <cctype>
#include <nlohmann/json.hpp>
#include <ranges>

#include "core/common/json.h"

namespace espalier {
namespace {

using Json = nlohmann::json;

constexpr const char* kImageHashKey = "photos_hash";

void for_each_data_field(auto& evaluation, const auto& visit) {
  if (evaluation.kind == EvaluationKind::text) {
    visit("text", evaluation.data_name);
    visit("text_hash", evaluation.data_hash);
    visit("is_sample_text", evaluation.is_sample_text);
    visit("tokens", evaluation.token_count);
    visit("window_length", evaluation.sequence_length);
    visit("window_count", evaluation.sample_count);
  } else {
    visit("photos", evaluation.data_name);
    visit(kImageHashKey, evaluation.data_hash);
    visit("photo_count", evaluation.sample_count);
    visit("prompts", evaluation.box_prompt_count);
    visit("click_prompts", evaluation.click_prompt_count);
    visit("skipped_files", evaluation.skipped_file_count);
    visit("annotations_without_mask", evaluation.maskless_annotation_count);
  }
  visit("seconds", evaluation.seconds);
}

std::optional<double> read_number(const Json& json, std::string_view key) {
  std::optional<double> number;
  if (json.contains(key)) make_row_reader(json)(std::string(key), number);
  return number;
}

}  // namespace

std::vector<const MetricInfo*> get_metrics(EvaluationKind kind) {
  return metrics::kMetrics | std::views::filter([&](const MetricInfo* metric) { return metric->kind == kind; }) |
         std::ranges::to<std::vector>();
}

std::optional<MetricValue> Evaluation::find_metric(const MetricInfo& metric) const {
  return metrics.contains(&metric) ? std::optional(at(metric)) : std::nullopt;
}

bool Evaluation::has_same_data(const Evaluation& other) const {
  return kind == other.kind && data_hash == other.data_hash && sequence_length == other.sequence_length;
}

std::string format_metric(const MetricInfo& metric, double value) {
  if (metric.unit == MetricUnit::fraction) return fmt::format("{:.1f}%", 100 * value);
  return fmt::format("{:.{}f}", value, metric.unit == MetricUnit::nats_per_token ? 4 : 3);
}

std::string format_metric(const MetricInfo& metric, const MetricValue& value) {
  std::string text = format_metric(metric, value.value);
  if (metric.unit == MetricUnit::nats_per_token) text += " nats/token";
  if (value.reference) text += fmt::format(" (reference {})", format_metric(metric, *value.reference));
  if (value.tail) text += fmt::format(" ({} {})", metric.tail_label, format_metric(metric, *value.tail));
  return text;
}

std::string format_headline(const Evaluation& evaluation) {
  for (const MetricInfo* metric : get_metrics(evaluation.kind)) {
    const std::optional<MetricValue> value = evaluation.find_metric(*metric);
    if (!value) continue;
    std::string label(metric->label);
    label.front() = static_cast<char>(std::tolower(label.front()));
    if (metric->unit == MetricUnit::perplexity)
      return fmt::format(fmt::runtime(value->value < 1e4 ? "{} {:.2f}" : "{} {:.2e}"), label, value->value);
    return label + ' ' + format_metric(*metric, value->value);
  }
  return "no metrics";
}

void write_metric_keys(EvaluationKind kind, const Evaluation& evaluation, Json& json) {
  const auto write_number = [&](std::string_view key, std::optional<double> number) {
    if (!key.empty()) make_row_writer(json)(std::string(key), number);
  };
  for (const MetricInfo* metric : get_metrics(kind)) {
    const std::optional<MetricValue> measured = evaluation.find_metric(*metric);
    const MetricValue value = measured.value_or(MetricValue{});
    write_number(metric->key, measured ? std::optional(value.value) : std::nullopt);
    write_number(metric->error_key, value.standard_error);
    write_number(metric->reference_key, value.reference);
    write_number(metric->tail_key, value.tail);
  }
}

void to_json(Json& json, const Evaluation& evaluation) {
  for_each_data_field(evaluation, make_row_writer(json));
  write_metric_keys(evaluation.kind, evaluation, json);
}

void from_json(const Json& json, Evaluation& evaluation) {
  evaluation = {.kind = json.contains(kImageHashKey) ? EvaluationKind::images : EvaluationKind::text};
  for_each_data_field(evaluation, [&](const char* key, auto& field) {
    if (json.contains(key)) make_row_reader(json)(key, field);
  });
  for (const MetricInfo* metric : get_metrics(evaluation.kind)) {
    if (const std::optional<double> value = read_number(json, metric->key)) {
      evaluation.metrics[metric] = {*value, read_number(json, metric->error_key),
                                    read_number(json, metric->reference_key), read_number(json, metric->tail_key)};
    }
  }
}

}  // namespace espalier
