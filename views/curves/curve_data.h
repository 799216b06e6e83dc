#pragma once

#include <QString>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/config/run_record.h"

/// Groups a project's runs into quality-versus-cost curves.
namespace espalier::views {

enum class CostMetric { sparsity, bits, file_size, parameters };
struct QualityMetric {
  const MetricInfo* info = &metrics::kPerplexity;
  bool is_tail = false;  ///< Selects `MetricValue::tail`.
};

/// Returns the metrics that apply to `kind`, the default first.
std::vector<CostMetric> get_cost_metrics(ModelKind kind);
std::vector<QualityMetric> get_quality_metrics(ModelKind kind);
QString get_axis_title(CostMetric cost);
QString get_axis_title(QualityMetric score);

struct CurveOptions {
  QString protocol;  ///< An `EvalProtocol::key`. Runs without such an evaluation are omitted.
  CostMetric cost = CostMetric::sparsity;
  QualityMetric score;
};

struct RunPoint {
  std::string run_id;
  QString title;
  QString model;
  QString pattern;  ///< N:M pattern such as "2:4" if the point is drawn unconnected to its curve, else empty.
  double cost = 0;
  double score = 0;
  double low = 0;  ///< `low` and `high` are one standard error from `score`.
  double high = 0;
};

/// Runs whose recipes differ only in the quantity on the cost axis.
struct Curve {
  QString label;
  std::vector<RunPoint> points;  ///< Sorted by ascending `cost`.
};

/// The score of a reference model.
struct Baseline {
  QString model;
  double parameters = 0;  ///< In millions.
  double score = 0;
};

struct CurveSet {
  std::vector<Curve> curves;  ///< Ordered by first run, so colors are stable when runs are added.
  std::vector<Baseline> baselines;
};

CurveSet collect_curves(std::span<const RunRecord> runs, const CurveOptions& options);

}  // namespace espalier::views
