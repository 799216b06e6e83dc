#include "views/overview/size_curve_plot.h"

#include <algorithm>
#include <cmath>

#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::views {
namespace {

constexpr double kBytesPerMegabyte = 1e6;

void add_size_point(QCPGraph& graph, const SizeCurvePoint& point) {
  if (point.kl > 0) graph.addData(static_cast<double>(point.bytes) / kBytesPerMegabyte, point.kl);
}

}  // namespace

SizeCurvePlot::SizeCurvePlot(std::function<void(std::int64_t)> on_size_selected)
    : Plot("Predicted KL by size"),
      on_size_selected_(std::move(on_size_selected)),
      curve_(addGraph()),
      run_marker_(addGraph()),
      hover_marker_(addGraph()) {
  setObjectName("size_curve");
  setCursor(Qt::PointingHandCursor);
  curve_->setName("click to set the recipe's size");
  run_marker_->setName("this run");
  run_marker_->setLineStyle(QCPGraph::lsNone);
  hover_marker_->removeFromLegend();
  xAxis->setLabel("export size (MB)");
  yAxis->setLabel("predicted KL");
  set_logarithmic(*yAxis, true);
  move_legend_to_header();
}

void SizeCurvePlot::show_curve(std::vector<SizeCurvePoint> curve, std::int64_t size_limit) {
  points_ = std::move(curve);
  for (const QCPGraph* graph : {curve_, run_marker_, hover_marker_}) graph->data()->clear();
  for (const SizeCurvePoint& point : points_) add_size_point(*curve_, point);
  const auto end = std::ranges::upper_bound(points_, size_limit, {}, &SizeCurvePoint::bytes);
  if (end != points_.begin()) add_size_point(*run_marker_, *std::prev(end));
  rescaleAxes();
  xAxis->scaleRange(1.06);
  yAxis->setRange(yAxis->range().lower / 2, yAxis->range().upper * 2);
  replot(rpQueuedReplot);
}

void SizeCurvePlot::apply_palette() {
  Plot::apply_palette();
  curve_->setPen(QPen(get_series_color(0), 2));
  run_marker_->setScatterStyle({QCPScatterStyle::ssDisc, get_series_color(1), 10});
  hover_marker_->setScatterStyle({QCPScatterStyle::ssCircle, get_text_color(), 10});
}

const SizeCurvePoint& SizeCurvePlot::find_nearest_point(const QMouseEvent& event) const {
  const double bytes = xAxis->pixelToCoord(event.position().x()) * kBytesPerMegabyte;
  return *std::ranges::min_element(
      points_, {}, [&](const SizeCurvePoint& point) { return std::abs(static_cast<double>(point.bytes) - bytes); });
}

void SizeCurvePlot::mouseMoveEvent(QMouseEvent* event) {
  if (points_.empty()) return;
  const SizeCurvePoint& point = find_nearest_point(*event);
  hover_marker_->data()->clear();
  add_size_point(*hover_marker_, point);
  setToolTip(escape_tooltip(QString("%1: KL %2, as predicted from the calibration data.")
                                .arg(format_size(point.bytes), format_number(point.kl))));
  replot(rpQueuedReplot);
}

void SizeCurvePlot::mousePressEvent(QMouseEvent* event) {
  if (event->button() == Qt::LeftButton && !points_.empty()) on_size_selected_(find_nearest_point(*event).bytes);
}

}  // namespace espalier::views
