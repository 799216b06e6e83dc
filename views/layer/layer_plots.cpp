#include "views/layer/layer_plots.h"

namespace espalier::views {
namespace {

/// More quantization level lines would obscure the histogram.
constexpr int kMaxLevelLines = 64;
/// Scales the y range to leave space for the legend.
constexpr double kHeadroom = 1.4;

/// Plots a density, so that histograms with different bin widths are comparable.
void show_histogram(QCPGraph& graph, const QString& name, const heatmaps::Histogram& histogram, bool is_log10 = false) {
  graph.data()->clear();
  for (std::size_t bin = 0; bin < histogram.fractions.size(); ++bin) {
    const double center = histogram.get_bin_center(bin);
    graph.addData(is_log10 ? std::pow(10, center) : center, histogram.fractions[bin] / histogram.get_bin_width());
  }
  graph.setName(name);
}

/// Skips points that cannot be plotted: error <= 0 (log axis), or unquantized on the bits axis.
void add_point(QCPGraph& graph, CurveAxis axis, const engine::CurvePoint& point) {
  if (point.record.relative_error <= 0) return;
  if (axis == CurveAxis::sparsity) {
    graph.addData(100 * point.record.sparsity, point.record.relative_error);
  } else if (point.setting.bits) {
    graph.addData(*point.setting.bits, point.record.relative_error);
  }
}

}  // namespace

HistogramPlot::HistogramPlot() : Plot("Weights"), level_lines_(addGraph()), filled_(addGraph()), outlined_(addGraph()) {
  setObjectName("histogram");
  setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Expanding);
  setMinimumHeight(10 * fontMetrics().height());
  level_lines_->setName("levels");
  level_lines_->setLineStyle(QCPGraph::lsImpulse);
  level_lines_->setAntialiased(false);
  filled_->setLineStyle(QCPGraph::lsStepCenter);
  yAxis->setTicks(false);
  yAxis->setTickLabels(false);
  yAxis->setLabel("Density");
  xAxis->grid()->setVisible(false);
  xAxis->setSubTicks(false);
  legend->setVisible(true);
  legend->setFillOrder(QCPLegend::foColumnsFirst);
  legend->setMargins({2, 0, 2, 0});
  legend->setIconSize(12, 8);
  legend->setIconTextPadding(3);
  axisRect()->insetLayout()->setMargins({});
}

void HistogramPlot::apply_palette() {
  Plot::apply_palette();
  QColor fill = get_series_color(0);
  fill.setAlpha(70);
  level_lines_->setPen(QPen(get_muted_color(), 0, Qt::DotLine));
  filled_->setPen(get_series_color(0));
  filled_->setBrush(fill);
  outlined_->setPen(QPen(get_series_color(1), 2, Qt::SolidLine, Qt::FlatCap));
}

void HistogramPlot::show_weights(const heatmaps::RegionSummary& summary) {
  const bool is_quantized = summary.quant_levels > 0;
  show_histogram(*filled_, "before", summary.before);
  show_histogram(*outlined_, summary.pruned_fraction > 0 ? "kept" : "after", summary.after);
  outlined_->setLineStyle(is_quantized ? QCPGraph::lsImpulse : QCPGraph::lsStepCenter);
  set_logarithmic(*xAxis, false);
  xAxis->setNumberFormat("g");
  xAxis->setNumberPrecision(3);
  xAxis->setLabel(is_quantized ? "Weight, in quantized units" : "Weight");
  level_lines_->data()->clear();
  finalize_plot("Weights", summary);
  if (summary.quant_levels > kMaxLevelLines || !is_quantized) return;
  for (int level = 0; level < summary.quant_levels; ++level) level_lines_->addData(level, yAxis->range().upper);
  level_lines_->addToLegend();
}

void HistogramPlot::show_errors(const heatmaps::RegionSummary& summary) {
  show_histogram(*filled_, "error", summary.log_errors, true);
  outlined_->data()->clear();
  level_lines_->data()->clear();
  set_logarithmic(*xAxis, true);
  xAxis->setNumberFormat("eb");
  xAxis->setNumberPrecision(0);
  xAxis->setLabel("OBS error per weight");
  finalize_plot("Errors", summary);
}

void HistogramPlot::finalize_plot(const QString& title, const heatmaps::RegionSummary& summary) {
  set_title(summary.row_stride > 1 ? QString("%1 (row stride %2)").arg(title).arg(summary.row_stride) : title);
  legend->clearItems();
  for (QCPGraph* graph : {filled_, outlined_}) {
    if (graph->dataCount() > 0) graph->addToLegend();
  }
  xAxis->ticker()->setTickCount(4);
  rescaleAxes();
  yAxis->setRange(0, kHeadroom * yAxis->range().upper);
  replot(rpQueuedReplot);
}

ErrorCurvePlot::ErrorCurvePlot() : Plot({}), curve_(addGraph()), run_(addGraph()), preview_(addGraph()) {
  setObjectName("error_curve");
  setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Expanding);
  setMinimumHeight(12 * fontMetrics().height());
  setMaximumHeight(2 * minimumHeight());
  curve_->setName("previews");
  run_->setName("run");
  preview_->setName("what if");
  for (QCPGraph* point : {run_, preview_}) point->setLineStyle(QCPGraph::lsNone);
  set_logarithmic(*yAxis, true);
  yAxis->setNumberFormat("eb");
  yAxis->setNumberPrecision(0);
  yAxis->setLabel("Relative error");
  legend->setVisible(true);
  legend->setMargins({2, 0, 2, 0});
  legend->setRowSpacing(0);
  legend->setIconSize(14, 12);
  axisRect()->insetLayout()->setMargins({2, 2, 2, 2});
}

void ErrorCurvePlot::apply_palette() {
  Plot::apply_palette();
  curve_->setPen(QPen(get_series_color(0), 1.5));
  curve_->setScatterStyle({QCPScatterStyle::ssDisc, 4});
  run_->setScatterStyle({QCPScatterStyle::ssCircle, QPen(get_text_color(), 1.5), Qt::NoBrush, 10});
  preview_->setScatterStyle({QCPScatterStyle::ssDiamond, get_series_color(1), get_series_color(1), 11});
}

void ErrorCurvePlot::show_points(CurveAxis axis, const std::vector<engine::CurvePoint>& curve,
                                 const engine::CurvePoint& run, const std::optional<engine::CurvePoint>& preview) {
  for (QCPGraph* graph : {curve_, run_, preview_}) graph->data()->clear();
  for (const engine::CurvePoint& point : curve) add_point(*curve_, axis, point);
  add_point(*run_, axis, run);
  if (preview) add_point(*preview_, axis, *preview);

  const bool is_sparsity = axis == CurveAxis::sparsity;
  set_title(is_sparsity ? "Error vs. sparsity" : "Error vs. bits");
  xAxis->setLabel(is_sparsity ? "Sparsity (%)" : "Bits");
  xAxis->setRange(is_sparsity ? QCPRange(0, 100) : QCPRange(1.5, 8.5));
  xAxis->setSubTicks(false);
  axisRect()->insetLayout()->setInsetAlignment(0, Qt::AlignBottom | (is_sparsity ? Qt::AlignRight : Qt::AlignLeft));

  // Round the range to whole decades, so that the axis is stable while the preview point moves.
  yAxis->setRange(0.01, 1);
  yAxis->rescale();
  const QCPRange error_range = yAxis->range();
  yAxis->setRange(std::pow(10, std::floor(std::log10(error_range.lower))),
                  std::pow(10, std::ceil(std::log10(error_range.upper))));
  replot(rpQueuedReplot);
}

}  // namespace espalier::views
