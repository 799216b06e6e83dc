#include "views/sam/key_plots.h"

#include <QToolTip>
#include <algorithm>
#include <cmath>
#include <utility>

#include "views/common/format.h"
#include "views/sam/attention_plots.h"

namespace espalier::views {
namespace {

constexpr double kHitRadiusPixels = 7;
constexpr double kHeadroom = 1.25;
constexpr double kHeightSteps = 10'000;
// Hides the small local maxima in the tails of a density.
constexpr double kMinVisiblePeakHeight = 0.0005;

void set_markers(QCPGraph& graph, const Density& density, const std::vector<int>& indices) {
  graph.data()->clear();
  for (const int index : indices) graph.addData(density.get_position(index), density.values[index]);
}

constexpr int kMaxLevelLineBits = 8;

std::vector<double> compute_uniform_levels(const std::optional<UniformQuantParams>& params) {
  std::vector<double> levels;
  if (!params || params->bits > kMaxLevelLineBits) return levels;
  for (int code = 0; code < 1 << params->bits; ++code) levels.push_back((code - params->zero_point) * params->scale);
  return levels;
}

int get_channel_count(const ActivationDistribution& distribution) {
  return static_cast<int>(std::min(
      {distribution.channel_mins.size(), distribution.channel_means.size(), distribution.channel_maxes.size()}));
}

}  // namespace

KeyDensityPlot::KeyDensityPlot(DragCallback on_drag) : Plot("Keys"), on_drag_(std::move(on_drag)) {
  setObjectName("key_density");
  xAxis->setLabel("Key activation");
  yAxis->setLabel("Density");
  peaks_->setLineStyle(QCPGraph::lsNone);
  rejected_peaks_->setLineStyle(QCPGraph::lsNone);
  distance_band_->setLayer("grid");
  for (QCPItemPosition* position : {distance_band_->topLeft, distance_band_->bottomRight, distance_label_->position}) {
    position->setTypeY(QCPItemPosition::ptAxisRectRatio);
  }
  distance_label_->setPositionAlignment(Qt::AlignTop | Qt::AlignHCenter);
  height_label_->position->setTypeX(QCPItemPosition::ptAxisRectRatio);
  height_label_->setPositionAlignment(Qt::AlignBottom | Qt::AlignLeft);
  for (QCPItemText* label : {distance_label_, height_label_}) label->setPadding({4, 2, 4, 2});
}

void KeyDensityPlot::apply_palette() {
  Plot::apply_palette();
  curve_->setPen(QPen(get_series_color(0), 1.5));
  curve_->setBrush(make_translucent(get_series_color(0)));
  peaks_->setScatterStyle(QCPScatterStyle(QCPScatterStyle::ssDisc, get_text_color(), 9));
  rejected_peaks_->setScatterStyle(QCPScatterStyle(QCPScatterStyle::ssCircle, get_muted_color(), 8));
  height_line_->setPen(QPen(get_series_color(1), 2));
  height_label_->setColor(get_series_color(1));
  distance_band_->setPen(QPen(get_series_color(2), 2));
  distance_band_->setBrush(make_translucent(get_series_color(2), 0.12F));
  distance_label_->setColor(get_series_color(2));
}

void KeyDensityPlot::show_density(const QString& attention, const Density& density) {
  set_title(attention + ": key density");
  density_ = density;
  curve_->data()->clear();
  for (int i = 0; i < std::ssize(density.values); ++i) curve_->addData(density.get_position(i), density.values[i]);
  update_markers();
}

void KeyDensityPlot::set_thresholds(const PeakThresholds& thresholds) {
  thresholds_ = thresholds;
  update_markers();
}

void KeyDensityPlot::update_markers() {
  if (density_.values.size() < 2) return;
  const std::vector<int> peaks = find_peaks(density_, thresholds_.height, thresholds_.distance);
  set_markers(*peaks_, density_, peaks);
  set_markers(*rejected_peaks_, density_, find_peaks(density_, kMinVisiblePeakHeight, 1));

  const std::vector<int> highest_peak = find_peaks(density_, 0, Density::kPointCount);
  band_center_ = highest_peak.empty() ? density_.low : density_.get_position(highest_peak.front());
  const double half_width = thresholds_.distance * get_sample_spacing();
  // Place the top and bottom edges outside the axis rectangle.
  distance_band_->topLeft->setCoords(band_center_ - half_width, -0.1);
  distance_band_->bottomRight->setCoords(band_center_ + half_width, 1.1);
  distance_label_->position->setCoords(band_center_, 0);
  distance_label_->setText(QString("← distance %1 →").arg(thresholds_.distance));

  const double min_height = compute_peak_threshold(density_, thresholds_.height);
  height_line_->point1->setCoords(0, min_height);
  height_line_->point2->setCoords(1, min_height);
  height_label_->position->setCoords(0, min_height);
  height_label_->setText(QString("↕ height %1").arg(thresholds_.height));

  // Do not rescale during a drag, which would move the handle away from the cursor.
  if (active_handle_ == Handle::none) {
    const double margin = 3 * get_sample_spacing();
    xAxis->setRange(std::min(density_.low, band_center_ - half_width) - margin,
                    std::max(density_.high, band_center_ + half_width) + margin);
    yAxis->setRange(0, kHeadroom * std::max(min_height, std::ranges::max(density_.values)));
  }
  replot(rpQueuedReplot);
}

KeyDensityPlot::Handle KeyDensityPlot::get_handle_at(const QPointF& point) const {
  const QRectF area = QRectF(axisRect()->rect()).adjusted(0, 0, 0, kHitRadiusPixels);
  if (density_.values.size() < 2 || !area.contains(point)) return Handle::none;
  const double line_distance = std::abs(point.y() - height_line_->point1->pixelPosition().y());
  const double edge_distance = std::min(std::abs(point.x() - distance_band_->topLeft->pixelPosition().x()),
                                        std::abs(point.x() - distance_band_->bottomRight->pixelPosition().x()));
  if (std::min(line_distance, edge_distance) > kHitRadiusPixels) return Handle::none;
  return line_distance < edge_distance ? Handle::height : Handle::distance;
}

void KeyDensityPlot::drag_handle(const QPointF& point) {
  PeakThresholds new_thresholds = thresholds_;
  if (active_handle_ == Handle::height) {
    const double level = std::clamp(yAxis->pixelToCoord(point.y()), 0.0, yAxis->range().upper);
    new_thresholds.height =
        std::min(1.0, std::round(level / compute_peak_threshold(density_, 1) * kHeightSteps) / kHeightSteps);
  } else {
    const double steps = std::abs(xAxis->pixelToCoord(point.x()) - band_center_) / get_sample_spacing();
    new_thresholds.distance = static_cast<int>(std::clamp(std::round(steps), 1.0, Density::kPointCount - 1.0));
  }
  if (new_thresholds != thresholds_) on_drag_(new_thresholds, !std::exchange(has_dragged_, true));
}

void KeyDensityPlot::mousePressEvent(QMouseEvent* event) {
  if (event->button() != Qt::LeftButton) return;
  active_handle_ = get_handle_at(event->position());
  has_dragged_ = false;
}

void KeyDensityPlot::mouseMoveEvent(QMouseEvent* event) {
  if (active_handle_ != Handle::none) {
    drag_handle(event->position());
  } else if (const Handle handle = get_handle_at(event->position()); handle != Handle::none) {
    setCursor(handle == Handle::height ? Qt::SplitVCursor : Qt::SplitHCursor);
  } else {
    unsetCursor();
  }
}

void KeyDensityPlot::mouseReleaseEvent(QMouseEvent* event) {
  if (event->button() != Qt::LeftButton) return;
  active_handle_ = Handle::none;
  update_markers();
}

FoldingPlot::FoldingPlot(const QString& tensor_name) : Plot(tensor_name + ": per-channel range") {
  get_body_layout().remove(axisRect());
  get_body_layout().setRowSpacing(0);
  get_body_layout().setColumnSpacing(0);
  auto* margins = new QCPMarginGroup(this);
  panels_ = {add_panel(0, *margins), add_panel(2, *margins)};
  get_body_layout().setColumnStretchFactors({6, 1});
  panels_[1].channels->axis(QCPAxis::atBottom)->setLabel("Channel");
  panels_[1].pooled->axis(QCPAxis::atBottom)->setLabel("All");
  panels_[0].channels->axis(QCPAxis::atBottom)->setTickLabels(false);
}

FoldingPlot::Panel FoldingPlot::add_panel(int row, QCPMarginGroup& margins) {
  Panel panel{.caption = new QCPTextElement(this, {}, font()),
              .channels = new QCPAxisRect(this),
              .pooled = new QCPAxisRect(this)};
  panel.caption->setTextFlags(Qt::AlignLeft | Qt::AlignVCenter);
  panel.caption->setMargins({8, 2, 0, 0});
  get_body_layout().addElement(row, 0, panel.caption);
  get_body_layout().addElement(row + 1, 0, panel.channels);
  get_body_layout().addElement(row + 1, 1, panel.pooled);
  auto* vertical_margins = new QCPMarginGroup(this);
  for (QCPAxisRect* axes : {panel.channels, panel.pooled}) {
    axes->setMarginGroup(QCP::msTop | QCP::msBottom, vertical_margins);
    axes->setMinimumMargins({2, 4, 4, 4});
    axes->setMinimumSize(20, 30);
    for (QCPAxis* axis : axes->axes()) axis->grid()->setVisible(false);
  }
  panel.channels->setMarginGroup(QCP::msLeft, &margins);
  for (QCPAxis* axis : panel.pooled->axes()) axis->setTicks(false);

  QCPAxis* channel_axis = panel.channels->axis(QCPAxis::atBottom);
  QCPAxis* value_axis = panel.channels->axis(QCPAxis::atLeft);
  value_axis->ticker()->setTickCount(3);
  panel.level_lines = new LevelLines(*value_axis);
  for (QCPErrorBars*& ranges : panel.ranges) ranges = new QCPErrorBars(channel_axis, value_axis);
  for (const int sign : {0, 1}) {
    panel.means[sign] = addGraph(channel_axis, value_axis);
    panel.means[sign]->setLineStyle(QCPGraph::lsNone);
    panel.means[sign]->setAdaptiveSampling(false);
    panel.ranges[sign]->setDataPlottable(panel.means[sign]);
    panel.ranges[sign]->setWhiskerWidth(0);
    panel.ranges[sign]->setSymbolGap(0);
  }
  panel.density = addGraph(panel.pooled->axis(QCPAxis::atLeft), panel.pooled->axis(QCPAxis::atBottom));
  return panel;
}

void FoldingPlot::apply_palette() {
  Plot::apply_palette();
  for (const Panel& panel : panels_) {
    panel.caption->setTextColor(get_text_color());
    panel.level_lines->set_color(get_text_color());
    panel.density->setPen(get_muted_color());
    panel.density->setBrush(make_translucent(get_text_color(), 0.2F));
    for (const int sign : {0, 1}) {
      panel.means[sign]->setScatterStyle(QCPScatterStyle(QCPScatterStyle::ssDisc, get_series_color(sign), 2.5));
      panel.ranges[sign]->setPen(make_translucent(get_series_color(sign), 0.5F));
    }
  }
}

void FoldingPlot::show_distributions(const ActivationDistribution& before, const ActivationDistribution& after,
                                     bool is_folded) {
  populate_panel(panels_[0], "Before", before);
  populate_panel(panels_[1], is_folded ? "After folding" : "Not folded", after);
  replot(rpQueuedReplot);
}

void FoldingPlot::populate_panel(Panel& panel, const QString& caption_prefix,
                                 const ActivationDistribution& distribution) {
  panel.distribution = distribution;
  panel.caption->setText(distribution.quant_params ? QString("%1: %2 bits, scale %3")
                                                         .arg(caption_prefix)
                                                         .arg(distribution.quant_params->bits)
                                                         .arg(format_number(distribution.quant_params->scale))
                                                   : QString(caption_prefix + ": not quantized"));
  for (const int sign : {0, 1}) {
    panel.means[sign]->data()->clear();
    panel.ranges[sign]->data()->clear();
  }
  QCPRange value_range(distribution.density.low, distribution.density.high);
  for (int channel = 0; channel < get_channel_count(distribution); ++channel) {
    const double mean = distribution.channel_means[channel];
    const int sign = mean < 0 ? 1 : 0;
    panel.means[sign]->addData(channel, mean);
    panel.ranges[sign]->addData(mean - distribution.channel_mins[channel], distribution.channel_maxes[channel] - mean);
    value_range.expand(QCPRange(distribution.channel_mins[channel], distribution.channel_maxes[channel]));
  }
  const std::vector<double> levels = compute_uniform_levels(distribution.quant_params);
  for (const double level : levels) value_range.expand(level);
  panel.level_lines->set_levels(levels);

  panel.density->data()->clear();
  double max_density = 0;
  for (int i = 0; i < std::ssize(distribution.density.values); ++i) {
    panel.density->addData(distribution.density.get_position(i), distribution.density.values[i]);
    max_density = std::max(max_density, distribution.density.values[i]);
  }
  panel.pooled->axis(QCPAxis::atBottom)->setRange(0, 1.05 * max_density);
  panel.channels->axis(QCPAxis::atBottom)->setRange(-1, get_channel_count(distribution));
  for (QCPAxisRect* axes : {panel.channels, panel.pooled}) {
    axes->axis(QCPAxis::atLeft)->setRange(value_range.center(), 1.06 * value_range.size(), Qt::AlignCenter);
  }
}

void FoldingPlot::mouseMoveEvent(QMouseEvent* event) {
  QString tooltip;
  for (const Panel& panel : panels_) {
    const auto channel = std::lround(panel.channels->axis(QCPAxis::atBottom)->pixelToCoord(event->position().x()));
    if (!panel.channels->rect().contains(event->pos()) || channel < 0 ||
        channel >= get_channel_count(panel.distribution))
      continue;
    tooltip = QString("Channel %1: %2 to %3, mean %4")
                  .arg(channel)
                  .arg(format_number(panel.distribution.channel_mins[channel]),
                       format_number(panel.distribution.channel_maxes[channel]),
                       format_number(panel.distribution.channel_means[channel]));
  }
  QToolTip::showText(event->globalPosition().toPoint(), tooltip, this);
}

}  // namespace espalier::views
