#include "views/layer/heatmap_plot.h"

#include <QApplication>
#include <QKeyEvent>
#include <QMouseEvent>
#include <QWheelEvent>
#include <QtMath>

#include "views/common/format.h"

namespace espalier::views {
namespace {

constexpr int kThickness = 12;

/// Replaces QCPAxisTickerLog, which falls back to linear ticks with overlapping labels on a narrow range.
QSharedPointer<QCPAxisTicker> make_log_ticker(const ColorScale& scale) {
  constexpr int kMaxLabeledDecades = 5;
  const double decades = std::log10(scale.get_high() / scale.get_low());
  const QList<int> multiples = decades < 2 ? QList{1, 2, 5} : QList{1};
  const auto ticker = QSharedPointer<QCPAxisTickerText>::create();
  for (int exponent = qFloor(std::log10(scale.get_low())); exponent <= std::log10(scale.get_high());
       exponent += std::max(qCeil(decades / kMaxLabeledDecades), 1)) {
    for (const int multiple : multiples) {
      const double tick = multiple * std::pow(10, exponent);
      ticker->addTick(tick, QString::number(tick, 'g', 3));
    }
  }
  return ticker;
}

QSharedPointer<QCPAxisTicker> make_category_ticker(std::span<const HeatmapCategory> categories) {
  const auto ticker = QSharedPointer<QCPAxisTickerText>::create();
  for (std::size_t index = 0; index < categories.size(); ++index) {
    ticker->addTick((static_cast<double>(index) + 0.5) / static_cast<double>(categories.size()),
                    categories[index].name);
  }
  return ticker;
}

void fill_with_gradient(QPainter& painter, const QRectF& area, std::span<const QRgb> stops) {
  QLinearGradient gradient(area.topLeft(), area.topRight());
  for (std::size_t stop_index = 0; stop_index < stops.size(); ++stop_index) {
    gradient.setColorAt(static_cast<double>(stop_index) / static_cast<double>(stops.size() - 1), stops[stop_index]);
  }
  painter.fillRect(area, gradient);
}

constexpr double kMinPixelsForCellBorders = 10;
constexpr double kMinGroupLineSpacing = 14;
constexpr double kTextScale = 0.85;
constexpr int kMinGrayForBlackText = 135;
constexpr int kMaxCachedLabels = 8000;

/// Draws `color` over a wider black line, so that the outline is visible on any background.
void draw_outline(QPainter& painter, const QRectF& pixels, const QColor& color, int width) {
  const QRectF outline_rect = pixels.adjusted(-width, -width, width, width);
  painter.setBrush(Qt::NoBrush);
  painter.setPen(QPen(Qt::black, width + 2));
  painter.drawRect(outline_rect);
  painter.setPen(QPen(color, width));
  painter.drawRect(outline_rect);
}

constexpr int kMarginalSize = 28;
constexpr int kGap = 5;

void configure_index_axis(QCPAxis* axis, const QString& caption) {
  const auto ticker = QSharedPointer<QCPAxisTickerFixed>::create();
  ticker->setTickStep(1);
  ticker->setScaleStrategy(QCPAxisTickerFixed::ssMultiples);
  ticker->setTickStepStrategy(QCPAxisTicker::tssReadability);
  ticker->setTickCount(4);
  axis->setTicker(ticker);
  axis->setSubTicks(false);
  axis->setNumberFormat("f");
  axis->setNumberPrecision(0);
  axis->setLabel(caption);
}

/// The key axis is on the side opposite the heatmap and shows only its label.
QCPGraph* add_marginal_plot(QCustomPlot* plot, QCPAxis::AxisType key_side, QCPAxis::AxisType value_side) {
  auto* marginal = new QCPAxisRect(plot, false);
  QCPAxis* key_axis = marginal->addAxis(key_side);
  key_axis->setTicks(false);
  key_axis->setTickLabels(false);
  QCPAxis* value_axis = marginal->addAxis(value_side);
  value_axis->setSubTicks(false);
  QCPGraph* graph = plot->addGraph(key_axis, value_axis);
  graph->setLineStyle(QCPGraph::lsStepCenter);
  graph->setAntialiased(false);
  return graph;
}

void set_marginal_data(QCPGraph* graph, const QString& caption, const std::vector<double>& values, double divisor = 1,
                       double min_peak = 0) {
  QVector<QCPGraphData> points;
  double peak = min_peak;
  for (const double value : values) {
    points.append({static_cast<double>(points.size()), value / divisor});
    peak = std::max(peak, value / divisor);
  }
  // Pad both ends; otherwise the steps end at the centers of the first and last weights.
  if (!points.isEmpty()) {
    points.append({points.last().key + 1, points.last().value});
    points.prepend({-1, points.first().value});
  }
  graph->data()->set(points, true);
  graph->keyAxis()->setLabel(caption);

  const auto ticker = QSharedPointer<QCPAxisTickerText>::create();
  if (peak > 0) ticker->addTick(peak, format_number(peak));
  graph->valueAxis()->setTicker(ticker);
  graph->valueAxis()->setRange(0, peak > 0 ? peak * 1.1 : 1);
}

QCPAxisRect* get_axis_rect(const QCPGraph* marginal) {
  return marginal->keyAxis()->axisRect();
}

// On-screen size of one weight, in multiples of the width and height of its value label.
constexpr QSizeF kDetailCellSize(1.1, 1.8);
constexpr QSizeF kMaxCellSize(1.6, 2.6);
constexpr double kZoomPerNotch = 1.4;
constexpr double kPanPerKey = 0.2;

/// Returns the columns and rows visible in `plot` if each weight occupies `cell_size` times the label size.
QSizeF compute_visible_size(const HeatmapPlot& plot, const QSizeF& cell_size) {
  return {plot.get_heatmap_rect().width() / (cell_size.width() * plot.get_text_size().width()),
          plot.get_heatmap_rect().height() / (cell_size.height() * plot.get_text_size().height())};
}

}  // namespace

ColorBar::ColorBar(QCustomPlot* plot) : QCPAxisRect(plot, false) {
  addAxis(QCPAxis::atBottom)->setSubTicks(false);
  setMinimumSize(0, kThickness);
  setMaximumSize(QWIDGETSIZE_MAX, kThickness);
}

void ColorBar::set_scale(const TileImage& tile, const HeatmapStyle& style) {
  const bool is_per_weight = tile.is_full_resolution();
  scale_ = tile.scale;
  categories_ = is_per_weight ? style.categories : std::span<const HeatmapCategory>();
  is_diverging_ = is_per_weight && scale_.is_diverging();

  QCPAxis* value_axis = axis(QCPAxis::atBottom);
  value_axis->setLabel(is_per_weight ? style.weight_caption : style.cell_caption);
  value_axis->setScaleType(scale_.is_logarithmic() ? QCPAxis::stLogarithmic : QCPAxis::stLinear);
  value_axis->setRange(scale_.get_low(), scale_.get_high());
  if (!categories_.empty()) {
    value_axis->setTicker(make_category_ticker(categories_));
  } else {
    value_axis->setTicker(scale_.is_logarithmic() ? make_log_ticker(scale_) : QSharedPointer<QCPAxisTicker>::create());
    value_axis->ticker()->setTickCount(4);
  }
}

void ColorBar::draw(QCPPainter* painter) {
  const QRectF area = rect();
  if (categories_.empty()) fill_with_gradient(*painter, area, scale_.get_stops());
  if (is_diverging_) fill_with_gradient(*painter, area.adjusted(0, area.height() / 2, 0, 0), scale_.get_stops(true));
  QRectF swatch = area;
  for (const HeatmapCategory& category : categories_) {
    swatch.setWidth(area.width() / static_cast<double>(categories_.size()));
    painter->fillRect(swatch, QColor(category.color));
    swatch.moveLeft(swatch.right());
  }
  painter->setPen(axis(QCPAxis::atBottom)->basePen());
  painter->drawRect(area.adjusted(0, 0, 0, -1));
}

TileLayer::TileLayer(QCPAxisRect* area)
    : QCPLayerable(area->parentPlot(), "main"), area_(area), font_(parentPlot()->font()) {
  font_.setPointSizeF(font_.pointSizeF() * kTextScale);
}

QSize TileLayer::get_text_size() const {
  return QFontMetrics(font_).size(0, "-0.000000");
}

void TileLayer::draw(QCPPainter* painter) {
  if (!frame.map || region.isEmpty()) return;
  const QRectF area = area_->rect();
  const QTransform to_pixels = QTransform::fromTranslate(area.x(), area.y())
                                   .scale(area.width() / region.width(), area.height() / region.height())
                                   .translate(-region.x(), -region.y());
  if (!frame.tile.extent.contains(region)) draw_tile(*painter, frame.background, to_pixels);
  draw_tile(*painter, frame.tile, to_pixels);
  if (std::min(to_pixels.m11(), to_pixels.m22()) >= kMinPixelsForCellBorders) draw_cell_borders(*painter, to_pixels);
  draw_group_lines(*painter, to_pixels);
  draw_value_labels(*painter, to_pixels);

  const auto get_pixel_rect = [&](const heatmaps::Position& weight) {
    return to_pixels.mapRect(to_rectangle(heatmaps::Region::from_position(weight)));
  };
  if (hovered_weight) draw_outline(*painter, get_pixel_rect(*hovered_weight), Qt::white, 1);
  if (selected_weight) draw_outline(*painter, get_pixel_rect(*selected_weight), 0xff8c1a, 2);
}

void TileLayer::draw_tile(QPainter& painter, const TileImage& tile, const QTransform& to_pixels) const {
  const QTransform to_weights = QTransform::fromTranslate(tile.extent.x(), tile.extent.y())
                                    .scale(tile.get_cell_size().width(), tile.get_cell_size().height());
  const QRectF cells = to_weights.inverted().mapRect(region).toAlignedRect() & tile.image.rect();
  if (!cells.isEmpty()) painter.drawImage((to_weights * to_pixels).mapRect(cells), tile.image, cells);
}

void TileLayer::draw_cell_borders(QPainter& painter, const QTransform& to_pixels) const {
  const QRect area = area_->rect();
  const QColor border_color(128, 128, 128, 90);
  for (int column = qCeil(region.left()); column < region.right(); ++column) {
    painter.fillRect(qRound(to_pixels.map(QPointF(column, 0)).x()), area.top(), 1, area.height(), border_color);
  }
  for (int row = qCeil(region.top()); row < region.bottom(); ++row) {
    painter.fillRect(area.left(), qRound(to_pixels.map(QPointF(0, row)).y()), area.width(), 1, border_color);
  }
}

void TileLayer::draw_group_lines(QPainter& painter, const QTransform& to_pixels) const {
  const auto period = static_cast<double>(frame.request.content->group_line_period);
  if (period * to_pixels.m11() < kMinGroupLineSpacing) return;
  const QRect area = area_->rect();
  const int width = to_pixels.m11() >= kMinPixelsForCellBorders ? 2 : 1;
  for (int line_index = qFloor(region.left() / period) + 1; line_index * period < region.right(); ++line_index) {
    const int x = qRound(to_pixels.map(QPointF(line_index * period, 0)).x());
    painter.fillRect(x - width / 2, area.top(), width, area.height(), QColor(0xff2fb0));
  }
}

const QStaticText& TileLayer::get_cached_label(const QString& text) {
  if (label_cache_.size() > kMaxCachedLabels) label_cache_.clear();
  QStaticText& label = label_cache_[text];
  if (label.text().isEmpty()) {
    label.setTextFormat(Qt::PlainText);
    label.setText(text);
    label.prepare({}, font_);
  }
  return label;
}

void TileLayer::draw_value_labels(QPainter& painter, const QTransform& to_pixels) {
  const TileImage& tile = frame.tile;
  if (tile.value_labels.isEmpty() || to_pixels.m11() < get_text_size().width() ||
      to_pixels.m22() < get_text_size().height())
    return;
  painter.setFont(font_);
  const QRect cells = region.translated(-tile.extent.topLeft()).toAlignedRect() & tile.image.rect();
  for (const bool is_black : {true, false}) {
    painter.setPen(is_black ? Qt::black : Qt::white);
    for (int y = cells.top(); y <= cells.bottom(); ++y) {
      for (int x = cells.left(); x <= cells.right(); ++x) {
        if ((qGray(tile.image.pixel(x, y)) >= kMinGrayForBlackText) != is_black) continue;
        const QStaticText& text = get_cached_label(tile.value_labels[qsizetype{y} * tile.image.width() + x]);
        const QPointF center = to_pixels.map(tile.extent.topLeft() + QPointF(x + 0.5, y + 0.5));
        painter.drawStaticText((center - QPointF(text.size().width(), text.size().height()) / 2).toPoint(), text);
      }
    }
  }
}

HeatmapPlot::HeatmapPlot()
    : Plot({}),
      color_bar_(new ColorBar(this)),
      heatmap_rect_(axisRect()),
      tiles_(new TileLayer(heatmap_rect_)),
      input_magnitudes_(add_marginal_plot(this, QCPAxis::atTop, QCPAxis::atLeft)),
      column_profile_(add_marginal_plot(this, QCPAxis::atTop, QCPAxis::atLeft)),
      row_profile_(add_marginal_plot(this, QCPAxis::atRight, QCPAxis::atTop)) {
  // A buffered layer would add one copy of the whole widget per frame.
  layer("overlay")->setMode(QCPLayer::lmLogical);
  configure_index_axis(xAxis, "Column (input channel)");
  configure_index_axis(yAxis, "Row (output channel)");
  yAxis->setRangeReversed(true);
  row_profile_->keyAxis()->setRangeReversed(true);
  build_layout();
}

void HeatmapPlot::build_layout() {
  QCPLayoutGrid& grid = get_body_layout();
  grid.take(heatmap_rect_);
  grid.addElement(0, 0, get_axis_rect(input_magnitudes_));
  grid.addElement(1, 0, get_axis_rect(column_profile_));
  grid.addElement(2, 0, heatmap_rect_);
  grid.addElement(2, 1, get_axis_rect(row_profile_));
  grid.addElement(3, 0, color_bar_);
  grid.setRowSpacing(0);
  grid.setColumnSpacing(0);

  // Fixed margins prevent the heatmap from shifting under the cursor when tick labels change.
  const int line_height = fontMetrics().height();
  const int left_margin = fontMetrics().horizontalAdvance("00000") + line_height + 2 * kGap;
  const int bottom_margin = 2 * line_height + 3 * kGap;
  const auto set_fixed_margins = [](QCPLayoutElement* element, const QMargins& margins) {
    element->setAutoMargins(QCP::msNone);
    element->setMargins(margins);
  };
  for (QCPAxisRect* marginal : {get_axis_rect(input_magnitudes_), get_axis_rect(column_profile_)}) {
    set_fixed_margins(marginal, {left_margin, line_height + kGap + 2, 0, 1});
    marginal->setMinimumSize(0, kMarginalSize);
    marginal->setMaximumSize(QWIDGETSIZE_MAX, kMarginalSize);
  }
  set_fixed_margins(heatmap_rect_, {left_margin, kGap, 0, bottom_margin});
  set_fixed_margins(get_axis_rect(row_profile_), {kGap, kGap, line_height + 2 * kGap, bottom_margin});
  get_axis_rect(row_profile_)->setMinimumSize(kMarginalSize, 0);
  get_axis_rect(row_profile_)->setMaximumSize(kMarginalSize, QWIDGETSIZE_MAX);
  set_fixed_margins(color_bar_, {left_margin, 0, 0, bottom_margin});
}

void HeatmapPlot::apply_palette() {
  Plot::apply_palette();
  for (QCPAxis* axis : heatmap_rect_->axes()) axis->grid()->setVisible(false);
  for (QCPGraph* marginal : {input_magnitudes_, column_profile_, row_profile_}) {
    marginal->setPen(QPen(get_series_color(marginal == input_magnitudes_ ? 1 : 0), 0));
    marginal->keyAxis()->setBasePen(Qt::NoPen);
    marginal->keyAxis()->setLabelPadding(marginal == row_profile_ ? kGap : 0);
    marginal->keyAxis()->setLabelColor(get_muted_color());
  }
}

void HeatmapPlot::show_profiles(const HeatmapFrame& frame) {
  const HeatmapContent& content = *frame.request.content;
  const auto& [rows, columns] = frame.map->get_axis_sums();
  const auto divisor = [&](std::size_t count) {
    return content.style->profile_is_sum ? 1 : static_cast<double>(count);
  };
  const double min_peak = content.style->categories.empty() ? 0 : 1;
  set_title(content.title);
  set_marginal_data(input_magnitudes_, content.input_magnitudes.empty() ? "" : "Input magnitude (RMS)",
                    content.input_magnitudes);
  set_marginal_data(column_profile_, content.style->profile_caption, columns, divisor(rows.size()), min_peak);
  set_marginal_data(row_profile_, content.style->profile_caption, rows, divisor(columns.size()), min_peak);
}

void HeatmapPlot::show_frame(const HeatmapFrame& frame) {
  if (frame.map) {
    if (frame.request.content != tiles_->frame.request.content) show_profiles(frame);
    color_bar_->set_scale(frame.tile, *frame.request.content->style);
  }
  const HeatmapFrame previous = std::exchange(tiles_->frame, frame);
  // When zoomed in, the previous tile extends past the viewport, so a short pan needs no replot.
  const bool is_drawn =
      previous.request.content == frame.request.content && previous.request.scale == frame.request.scale &&
      previous.tile.extent.contains(tiles_->region) && previous.tile.get_cell_size() == frame.tile.get_cell_size() &&
      previous.tile.value_labels.isEmpty() == frame.tile.value_labels.isEmpty();
  if (!is_drawn) replot(rpQueuedReplot);
}

void HeatmapPlot::show_region(const QRectF& region) {
  if (std::exchange(tiles_->region, region) == region) return;
  // Place each index tick at the center of its weight.
  const QRectF axis_range = region.translated(-0.5, -0.5);
  for (QCPAxis* axis : {xAxis, input_magnitudes_->keyAxis(), column_profile_->keyAxis()}) {
    axis->setRange(axis_range.left(), axis_range.right());
  }
  for (QCPAxis* axis : {yAxis, row_profile_->keyAxis()}) axis->setRange(axis_range.top(), axis_range.bottom());
  replot(rpQueuedReplot);
}

void HeatmapPlot::set_selected_weight(const std::optional<heatmaps::Position>& weight) {
  if (std::exchange(tiles_->selected_weight, weight) != weight) replot(rpQueuedReplot);
}

void HeatmapPlot::set_hovered_weight(const std::optional<heatmaps::Position>& weight) {
  if (std::exchange(tiles_->hovered_weight, weight) != weight) replot(rpQueuedReplot);
}

const HeatmapFrame& HeatmapPlot::get_frame() const {
  return tiles_->frame;
}

QRect HeatmapPlot::get_heatmap_rect() const {
  return heatmap_rect_->rect();
}

QSize HeatmapPlot::get_text_size() const {
  return tiles_->get_text_size();
}

InteractiveHeatmap::InteractiveHeatmap(Selection& selection) : selection_(selection) {
  setFocusPolicy(Qt::WheelFocus);
  setCursor(Qt::CrossCursor);
}

bool InteractiveHeatmap::matches_selected_layer() const {
  return get_frame().map && to_rectangle(get_frame().map->get_bounds()) == selection_.get_layer_bounds();
}

QPointF InteractiveHeatmap::to_weight_coordinates(const QPointF& pixel) const {
  const QRectF& region = selection_.get_region();
  const QRectF area = get_heatmap_rect();
  return {region.x() + (pixel.x() + 0.5 - area.x()) / area.width() * region.width(),
          region.y() + (pixel.y() + 0.5 - area.y()) / area.height() * region.height()};
}

heatmaps::Region InteractiveHeatmap::get_cell_at(const QPointF& pixel) const {
  if (!matches_selected_layer() || !get_heatmap_rect().contains(pixel.toPoint())) return {};
  const QPointF weight = to_weight_coordinates(pixel);
  const QSize cell = get_frame().tile.get_cell_size().toSize();
  const int top = qFloor(weight.y() / cell.height()) * cell.height();
  const int left = qFloor(weight.x() / cell.width()) * cell.width();
  return get_frame().map->get_bounds().intersect({top, left, top + cell.height(), left + cell.width()});
}

void InteractiveHeatmap::zoom_by(double factor) {
  zoom_around(selection_.get_region().center(), factor);
}

void InteractiveHeatmap::zoom_to_weight(const heatmaps::Position& weight) {
  QRectF region({}, compute_visible_size(*this, kDetailCellSize));
  region.moveCenter(to_rectangle(heatmaps::Region::from_position(weight)).center());
  selection_.set_region(region);
}

void InteractiveHeatmap::zoom_around(const QPointF& weight, double factor) {
  const QRectF region = selection_.get_region();
  if (region.isEmpty()) return;
  // Each axis is clamped separately, so at maximum zoom a cell has its label's aspect ratio for any initial region.
  const QSizeF size = (region.size() / factor)
                          .expandedTo(compute_visible_size(*this, kMaxCellSize))
                          .boundedTo(selection_.get_layer_bounds().size());
  const QPointF offset = weight - region.topLeft();
  selection_.set_region(
      {weight - QPointF(offset.x() * size.width() / region.width(), offset.y() * size.height() / region.height()),
       size});
}

void InteractiveHeatmap::move_selected_weight(const QPoint& step) {
  QRectF region = selection_.get_region();
  const auto& selected_weight = selection_.get_weight();
  const bool is_in_view =
      selected_weight && region.intersects(to_rectangle(heatmaps::Region::from_position(*selected_weight)));
  selection_.set_weight(is_in_view
                            ? heatmaps::Position{selected_weight->row + step.y(), selected_weight->column + step.x()}
                            : heatmaps::Position{qFloor(region.center().y()), qFloor(region.center().x())});
  if (!selected_weight) return;
  const QRectF weight = to_rectangle(heatmaps::Region::from_position(*selected_weight));
  region.moveTo(std::min(std::max(region.x(), weight.right() - region.width()), weight.left()),
                std::min(std::max(region.y(), weight.bottom() - region.height()), weight.top()));
  selection_.set_region(region);
}

void InteractiveHeatmap::mousePressEvent(QMouseEvent* event) {
  if (event->button() == Qt::LeftButton) drag_ = {event->position(), to_weight_coordinates(event->position())};
}

void InteractiveHeatmap::mouseMoveEvent(QMouseEvent* event) {
  if (!drag_) {
    emit cell_hovered(get_cell_at(event->position()));
    return;
  }
  drag_->has_moved |= (event->position() - drag_->pixel).manhattanLength() >= QApplication::startDragDistance() / 2.0;
  if (!drag_->has_moved) return;
  setCursor(Qt::ClosedHandCursor);
  selection_.set_region(selection_.get_region().translated(drag_->weight - to_weight_coordinates(event->position())));
}

void InteractiveHeatmap::mouseReleaseEvent(QMouseEvent* event) {
  if (drag_ && !drag_->has_moved) emit cell_clicked(get_cell_at(event->position()));
  drag_.reset();
  setCursor(Qt::CrossCursor);
}

void InteractiveHeatmap::mouseDoubleClickEvent(QMouseEvent* /*event*/) {
  selection_.set_region(selection_.get_layer_bounds());
}

void InteractiveHeatmap::wheelEvent(QWheelEvent* event) {
  const double notches = event->angleDelta().y() / double{QWheelEvent::DefaultDeltasPerStep};
  zoom_around(to_weight_coordinates(event->position()), std::pow(kZoomPerNotch, notches));
}

void InteractiveHeatmap::keyPressEvent(QKeyEvent* event) {
  const QPoint step((event->key() == Qt::Key_Right) - (event->key() == Qt::Key_Left),
                    (event->key() == Qt::Key_Down) - (event->key() == Qt::Key_Up));
  const QRectF& region = selection_.get_region();
  if (event->key() == Qt::Key_Return || event->key() == Qt::Key_Enter) {
    move_selected_weight({});
    emit selection_.zoom_to_weight_requested();
  } else if (step.isNull()) {
    event->ignore();
  } else if (event->modifiers().testFlag(Qt::ShiftModifier)) {
    move_selected_weight(step);
  } else {
    selection_.set_region(
        region.translated(QPointF(step.x() * region.width(), step.y() * region.height()) * kPanPerKey));
  }
}

void InteractiveHeatmap::leaveEvent(QEvent* /*event*/) {
  emit cell_hovered({});
}

}  // namespace espalier::views
