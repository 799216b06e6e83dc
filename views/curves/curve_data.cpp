#include "views/curves/curve_data.h"

#include <QStringList>
#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "views/common/format.h"

namespace espalier::views {
namespace {

constexpr double kMillion = 1e6;

struct Measurement {
  double score = 0;
  double low = score;
  double high = score;
  std::optional<double> baseline;
};

std::optional<Measurement> get_measurement(const Evaluation& evaluation, QualityMetric score) {
  const std::optional<MetricValue> measured = evaluation.find_metric(*score.info);
  if (!measured || (score.is_tail && !measured->tail)) return std::nullopt;
  if (score.is_tail) return Measurement{.score = *measured->tail, .baseline = score.info->baseline};

  const double value = measured->value;
  const double error = measured->standard_error.value_or(0);
  const std::optional<double> baseline = measured->reference ? measured->reference : score.info->baseline;
  if (score.info->unit == MetricUnit::perplexity)
    return Measurement{value, value / std::exp(error), value * std::exp(error), baseline};
  return Measurement{value, value - error, value + error, baseline};
}

std::optional<Measurement> get_measurement(const RunRecord& run, const CurveOptions& options) {
  if (options.cost == CostMetric::file_size && run.export_bytes == 0) return std::nullopt;
  const std::vector<EvalProtocol> protocols = get_protocols(run);
  const auto found = std::ranges::find(protocols, options.protocol, &EvalProtocol::key);
  if (found == protocols.end()) return std::nullopt;
  const auto index = found - protocols.begin();
  const auto measurement = get_measurement(run.evaluations[index], options.score);
  return measurement && std::isfinite(measurement->high) ? measurement : std::nullopt;
}

double get_cost(const RunRecord& run, CostMetric cost) {
  if (cost == CostMetric::sparsity) return 100 * run.get_mean_sparsity();
  if (cost == CostMetric::file_size) return static_cast<double>(run.export_bytes) / kMillion;
  if (cost == CostMetric::parameters) return static_cast<double>(run.parameter_count) / kMillion;
  const auto& scheme = run.recipe.quantization;
  return run.kind == ModelKind::sam && scheme ? scheme->bits : run.get_mean_bits_per_weight();
}

/// Runs with equal keys are plotted on the same curve.
struct CurveKey {
  std::string model;
  Recipe recipe;
  bool varies_bits = false;

  bool operator==(const CurveKey&) const = default;
};

CurveKey make_curve_key(const RunRecord& run, CostMetric cost) {
  CurveKey key{cost == CostMetric::parameters ? "" : run.model.name, run.recipe};
  Recipe& recipe = key.recipe;
  recipe.evaluation = {};
  // Size varies with sparsity if the run is pruned, otherwise with bit width.
  const bool varies_sparsity = cost == CostMetric::sparsity ||
                               (cost != CostMetric::parameters && !recipe.quantization) ||
                               (cost == CostMetric::file_size && recipe.sparsity);
  if (varies_sparsity) {
    recipe.sparsity.reset();
    recipe.file_size_limit.reset();
  } else if (cost == CostMetric::parameters) {
    if (recipe.quantization) recipe.quantization->group_size.reset();
  } else {
    key.varies_bits = true;
    if (recipe.sam.activation_bits == recipe.quantization->bits) recipe.sam.activation_bits.reset();
    if (!recipe.allocates_formats()) recipe.quantization->bits = 0;
    recipe.file_size_limit.reset();
    recipe.weight_format = nullptr;
  }
  return key;
}

QString make_label(const CurveKey& key) {
  Recipe label_recipe = key.recipe;
  if (!key.varies_bits) return to_qstring(format_recipe(label_recipe));
  if (!label_recipe.allocates_formats()) label_recipe.quantization.reset();
  QStringList parts{to_qstring(format_recipe(label_recipe))};
  if (label_recipe.sam.activation_bits) parts.append(QString("A%1").arg(*label_recipe.sam.activation_bits));
  if (label_recipe.method == Method::refined && label_recipe.sam.static_scales) parts.append("static");
  return parts.join(", ");
}

void label_curves(const std::vector<CurveKey>& keys, std::vector<Curve>& curves) {
  std::set<std::string> models;
  for (const CurveKey& key : keys) models.insert(key.model);
  std::map<QString, int> label_counts;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    QString label = make_label(keys[index]);
    if (models.size() > 1) label += ", " + curves[index].points.front().model;
    if (const int occurrence = ++label_counts[label]; occurrence > 1)
      label += QString(" (other settings, %1)").arg(occurrence);
    curves[index].label = label;
  }
}

}  // namespace

std::vector<CostMetric> get_cost_metrics(ModelKind kind) {
  if (kind == ModelKind::sam) return {CostMetric::bits, CostMetric::file_size, CostMetric::parameters};
  return {CostMetric::sparsity, CostMetric::bits, CostMetric::file_size, CostMetric::parameters};
}

std::vector<QualityMetric> get_quality_metrics(ModelKind kind) {
  std::vector<QualityMetric> scores;
  for (const MetricInfo* metric : get_metrics(get_evaluation_kind(kind))) {
    scores.push_back({metric});
    if (!metric->tail_key.empty()) scores.push_back({metric, /*is_tail=*/true});
  }
  return scores;
}

QString get_axis_title(CostMetric cost) {
  constexpr std::array kTitles{"sparsity (%)", "bits per weight", "file size (MB)", "model size (M)"};
  return kTitles.at(static_cast<std::size_t>(cost));
}

QString get_axis_title(QualityMetric score) {
  const QString label = to_qstring(score.info->label);
  return score.is_tail ? label + ", " + to_qstring(score.info->tail_label) : label;
}

CurveSet collect_curves(std::span<const RunRecord> runs, const CurveOptions& options) {
  CurveSet curve_set;
  std::vector<CurveKey> keys;
  std::set<std::string> models;
  for (const RunRecord& run : runs) {
    const std::optional<Measurement> measurement = get_measurement(run, options);
    if (!measurement) continue;
    const CurveKey key = make_curve_key(run, options.cost);
    const auto index = std::ranges::find(keys, key) - keys.begin();
    if (index == std::ssize(keys)) {
      keys.push_back(key);
      curve_set.curves.emplace_back();
    }
    const bool is_structured_point =
        run.recipe.sparsity && run.recipe.sparsity->is_structured() && !key.recipe.sparsity;
    curve_set.curves[index].points.push_back(
        {run.id, format_run_title(run), get_model_title(run),
         is_structured_point ? to_qstring(to_string(*run.recipe.sparsity)) : QString(), get_cost(run, options.cost),
         measurement->score, measurement->low, measurement->high});
    if (measurement->baseline && models.insert(run.model.name).second) {
      curve_set.baselines.push_back(
          {get_model_title(run), get_cost(run, CostMetric::parameters), *measurement->baseline});
    }
  }
  for (Curve& curve : curve_set.curves) std::ranges::stable_sort(curve.points, {}, &RunPoint::cost);
  label_curves(keys, curve_set.curves);
  return curve_set;
}

}  // namespace espalier::views
