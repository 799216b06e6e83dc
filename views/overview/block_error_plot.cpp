#include "views/overview/block_error_plot.h"

#include <map>

#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::views {
namespace {

constexpr const char* kHelp =
    "Accumulated: relative squared error of the block's output hidden states against the reference model, on the "
    "evaluation text. Local: mean relative error of the block's layers, on the calibration data.";
constexpr double kHeadroom = 1.5;

void set_points(QCPGraph& graph, const std::map<int, double>& errors_by_block) {
  graph.data()->clear();
  for (const auto& [block, error] : errors_by_block) {
    if (error > 0) graph.addData(block, error);
  }
  graph.removeFromLegend();
  if (graph.dataCount() > 0) graph.addToLegend();
}

}  // namespace

BlockErrorPlot::BlockErrorPlot() : Plot("Error by block"), local_(addGraph()), accumulated_(addGraph()) {
  setObjectName("depth");
  local_->setName("local");
  accumulated_->setName("accumulated");
  const auto ticker = QSharedPointer<QCPAxisTickerFixed>::create();
  ticker->setScaleStrategy(QCPAxisTickerFixed::ssMultiples);
  ticker->setTickCount(10);
  xAxis->setTicker(ticker);
  xAxis->setSubTicks(false);
  xAxis->setLabel("block");
  yAxis->setLabel("relative error");
  set_logarithmic(*yAxis, true);
  yAxis->ticker()->setTickCount(3);
  move_legend_to_header();
}

void BlockErrorPlot::show_run(const RunRecord& run, const RunDetail& detail) {
  std::map<int, double> local_errors;
  std::map<int, double> accumulated_errors;
  std::map<int, int> layer_counts;
  for (const LayerRecord& layer : run.layers) {
    if (layer.is_removed) continue;
    local_errors[layer.block_index] += layer.relative_error;
    ++layer_counts[layer.block_index];
    // The output error of a block's last layer is measured on the hidden states after the residual addition.
    const auto output = detail.output_errors.find(layer.name);
    if (output != detail.output_errors.end()) accumulated_errors[layer.block_index] = output->second;
  }
  for (auto& [block, error] : local_errors) error /= layer_counts[block];
  set_points(*accumulated_, accumulated_errors);
  set_points(*local_, local_errors);

  xAxis->setRange(-0.5, std::max(run.block_count, 1) - 0.5);
  yAxis->setRange(0.001, 1);
  yAxis->rescale();
  yAxis->setRange(yAxis->range().lower / kHeadroom, yAxis->range().upper * kHeadroom);
  replot(rpQueuedReplot);
}

void BlockErrorPlot::apply_palette() {
  Plot::apply_palette();
  local_->setPen(QPen(get_series_color(0), 1));
  local_->setScatterStyle({QCPScatterStyle::ssSquare, get_series_color(0), get_series_color(0), 3});
  accumulated_->setPen(QPen(get_series_color(1), 2));
  accumulated_->setScatterStyle({QCPScatterStyle::ssDisc, 5});
}

void BlockErrorPlot::mouseMoveEvent(QMouseEvent* event) {
  const int block = qRound(xAxis->pixelToCoord(event->position().x()));
  QStringList lines;
  for (const QCPGraph* graph : {accumulated_, local_}) {
    const auto point = graph->data()->findBegin(block, false);
    if (point == graph->data()->constEnd() || qRound(point->key) != block) continue;
    lines.append(QString("Block %1, %2: %3").arg(QString::number(block), graph->name(), format_number(point->value)));
  }
  lines.append(kHelp);
  setToolTip(escape_tooltip(lines.join('\n')));
}

}  // namespace espalier::views
