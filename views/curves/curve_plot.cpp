#include "views/curves/curve_plot.h"

#include <algorithm>
#include <array>

#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::views {
namespace {

// 5 shapes and 7 colors give 35 distinct styles. The diamond is reserved for N:M points.
constexpr std::array kMarkerShapes{QCPScatterStyle::ssCircle, QCPScatterStyle::ssSquare, QCPScatterStyle::ssTriangle,
                                   QCPScatterStyle::ssTriangleInverted, QCPScatterStyle::ssStar};
constexpr double kHitRadiusPixels = 12;
constexpr double kAxisPaddingFactor = 1.16;
constexpr int kLegendIconWidth = 56;

}  // namespace

CurvePlot::CurvePlot(std::function<void(const std::string&)> on_click)
    : Plot("Curves"), on_click_(std::move(on_click)) {
  setObjectName("curves");
  setAutoAddPlottableToLegend(false);
  axisRect()->insetLayout()->take(legend);
  get_body_layout().addElement(1, 0, legend);
  get_body_layout().setRowSpacing(0);
  get_body_layout().setRowStretchFactor(1, 0.001);
  legend->setRowSpacing(0);
  legend->setMargins({12, 0, 8, 6});
  legend->setVisible(true);
}

void CurvePlot::show_content(Content content) {
  content_ = std::move(content);
  rebuild_plot();
}

void CurvePlot::apply_palette() {
  Plot::apply_palette();
  rebuild_plot();
}

void CurvePlot::rebuild_plot() {
  clearItems();
  clearPlottables();
  const CurveOptions& options = content_.options;
  set_title(QString("%1 vs. %2, on %3")
                .arg(get_axis_title(options.score), get_axis_title(options.cost), content_.protocol_title));
  xAxis->setLabel(get_axis_title(options.cost));
  yAxis->setLabel(get_axis_title(options.score));
  set_logarithmic(*xAxis, options.cost == CostMetric::parameters);
  set_logarithmic(*yAxis, content_.is_logarithmic);

  for (int index = 0; index < std::ssize(content_.curve_set.curves); ++index)
    add_curve(content_.curve_set.curves[index], index);
  if (const RunPoint* selected = find_point(content_.selected_run_id)) {
    QCPGraph* selection_marker = addGraph();
    selection_marker->addData(selected->cost, selected->score);
    selection_marker->setScatterStyle({QCPScatterStyle::ssCircle, get_text_color(), 19});
  }
  add_baselines();
  fit_axes();
  wrap_legend();
  replot(rpQueuedReplot);
}

QCPGraph* CurvePlot::add_points(const std::vector<RunPoint>& points, const QColor& color) {
  QCPGraph* graph = addGraph();
  graph->setPen(QPen(color, 2));
  auto* error_bars = new QCPErrorBars(xAxis, yAxis);
  error_bars->setDataPlottable(graph);
  error_bars->setPen(QPen(color, 1));
  error_bars->setWhiskerWidth(6);
  for (const RunPoint& point : points) {
    graph->addData(point.cost, point.score);
    const bool has_lower_bound = point.low > 0 || !content_.is_logarithmic;
    error_bars->addData(has_lower_bound ? point.score - point.low : 0, point.high - point.score);
  }
  return graph;
}

void CurvePlot::add_curve(const Curve& curve, int index) {
  std::vector<RunPoint> connected_points;
  std::vector<RunPoint> structured_points;
  for (const RunPoint& point : curve.points)
    (point.pattern.isEmpty() ? connected_points : structured_points).push_back(point);

  const QColor color = get_series_color(index);
  QCPGraph* line = add_points(connected_points, color);
  line->setScatterStyle({kMarkerShapes.at(index % kMarkerShapes.size()), color, color, 7});
  line->setName(curve.label);
  line->addToLegend();

  QCPGraph* structured_graph = add_points(structured_points, color);
  structured_graph->setLineStyle(QCPGraph::lsNone);
  structured_graph->setScatterStyle({QCPScatterStyle::ssDiamond, QPen(color, 2), palette().base(), 11});
  for (const RunPoint& point : structured_points) {
    QCPItemText* caption = add_caption(point.pattern, Qt::AlignRight | Qt::AlignVCenter);
    caption->position->setCoords(point.cost, point.score);
    caption->setPadding({0, 0, 12, 0});
    caption->setColor(color);
  }
}

QCPItemText* CurvePlot::add_caption(const QString& text, Qt::Alignment alignment) {
  auto* caption = new QCPItemText(this);
  caption->setText(text);
  caption->setFont(font());
  caption->setColor(get_muted_color());
  caption->setPositionAlignment(alignment);
  return caption;
}

void CurvePlot::add_baselines() {
  const QPen dashed_pen(get_muted_color(), 1.5, Qt::DashLine);
  const std::vector<Baseline>& baselines = content_.curve_set.baselines;
  if (content_.options.cost == CostMetric::parameters && !baselines.empty()) {
    QCPGraph* line = addGraph();
    for (const Baseline& baseline : baselines) line->addData(baseline.parameters, baseline.score);
    line->setPen(dashed_pen);
    line->setScatterStyle({QCPScatterStyle::ssCircle, get_muted_color(), get_muted_color(), 6});
    line->setName(content_.baseline_title);
    line->addToLegend();
    return;
  }
  for (const Baseline& baseline : baselines) {
    auto* baseline_line = new QCPItemStraightLine(this);
    baseline_line->setPen(dashed_pen);
    baseline_line->point1->setCoords(0, baseline.score);
    baseline_line->point2->setCoords(1, baseline.score);
    QCPItemText* caption =
        add_caption(QString("%1 %2: %3")
                        .arg(content_.baseline_title, baseline.model,
                             (baseline.score < 1 ? format_score : format_perplexity)(baseline.score)),
                    Qt::AlignRight | Qt::AlignBottom);
    caption->position->setTypeX(QCPItemPosition::ptAxisRectRatio);
    caption->position->setCoords(0.99, baseline.score);
  }
}

void CurvePlot::fit_axes() {
  for (QCPAxis* axis : {xAxis, yAxis}) axis->setRange(1, 2);
  rescaleAxes();
  bool has_distinct_costs = false;
  for (const Curve& curve : content_.curve_set.curves) {
    for (const RunPoint& point : curve.points)
      has_distinct_costs |= point.cost != content_.curve_set.curves[0].points[0].cost;
  }
  if (!has_distinct_costs) xAxis->scaleRange(4);
  QCPRange score_range = yAxis->range();
  for (const Baseline& baseline : content_.curve_set.baselines) score_range.expand(baseline.score);
  yAxis->setRange(score_range);
  for (QCPAxis* axis : {xAxis, yAxis}) axis->scaleRange(kAxisPaddingFactor);
}

void CurvePlot::wrap_legend() {
  int max_label_width = 0;
  for (const Curve& curve : content_.curve_set.curves)
    max_label_width = std::max(max_label_width, fontMetrics().horizontalAdvance(curve.label));
  legend->setWrap(std::max(1, width() / (max_label_width + kLegendIconWidth)));
  legend->setFillOrder(QCPLayoutGrid::foColumnsFirst);
}

void CurvePlot::resizeEvent(QResizeEvent* event) {
  wrap_legend();
  Plot::resizeEvent(event);
}

const RunPoint* CurvePlot::find_point(const std::string& run_id) const {
  for (const Curve& curve : content_.curve_set.curves) {
    const auto found = std::ranges::find(curve.points, run_id, &RunPoint::run_id);
    if (found != curve.points.end()) return &*found;
  }
  return nullptr;
}

QPointF CurvePlot::get_pixel_position(const RunPoint& point) const {
  return {xAxis->coordToPixel(point.cost), yAxis->coordToPixel(point.score)};
}

const RunPoint* CurvePlot::find_nearest_point(const QPointF& position) const {
  const RunPoint* nearest = nullptr;
  double min_distance = kHitRadiusPixels;
  for (const Curve& curve : content_.curve_set.curves) {
    for (const RunPoint& point : curve.points) {
      const double distance = QLineF(position, get_pixel_position(point)).length();
      if (distance > min_distance) continue;
      min_distance = distance;
      nearest = &point;
    }
  }
  return nearest;
}

void CurvePlot::mouseMoveEvent(QMouseEvent* event) {
  const RunPoint* point = find_nearest_point(event->position());
  setCursor(point ? Qt::PointingHandCursor : Qt::ArrowCursor);
  setToolTip(point ? escape_tooltip(QString("%1, %2\n%3 %4\nClick to open this run.")
                                        .arg(point->title, point->model, get_axis_title(content_.options.score),
                                             format_number(point->score)))
                   : QString());
}

void CurvePlot::mousePressEvent(QMouseEvent* event) {
  const RunPoint* point = find_nearest_point(event->position());
  if (point && event->button() == Qt::LeftButton) on_click_(std::string(point->run_id));
}

}  // namespace espalier::views
