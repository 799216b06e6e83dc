#include "views/overview/layer_grid.h"

#include <QMouseEvent>
#include <QPainter>
#include <QToolTip>
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <ranges>
#include <span>

#include "views/common/figure_export.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::views {
namespace {

constexpr int kGap = 8;
constexpr int kLegendWidth = 140;
constexpr double kMaxCellWidth = 72;
constexpr const char* kBlockCaption = "block";
constexpr std::size_t kMaxPaddedRows = 10;
constexpr int kExpertRowsHeight = 224;
constexpr int kMinExpertRowHeight = 3;

struct ColorMode {
  const char* title;
  double (*get_value)(const LayerRecord&);
  QString (*format)(double);
  /// Upper limit of a linear scale if all cells have similar values; 0 selects a logarithmic scale.
  double default_max;
};

template <double LayerRecord::* kMetric>
double get_metric(const LayerRecord& layer) {
  return layer.*kMetric;
}

std::span<const ColorMode> get_color_modes(LayerGrid::Rows rows) {
  static constexpr std::array<ColorMode, 3> kLayerModes{{
      {"Relative error by layer", get_metric<&LayerRecord::relative_error>, format_number, 0},
      {"Sparsity by layer", get_metric<&LayerRecord::sparsity>, format_percent, 1},
      {"Bits by layer", get_metric<&LayerRecord::bits_per_weight>, format_number, 16},
  }};
  static constexpr std::array<ColorMode, 3> kExpertModes{{
      {"Tokens by expert", [](const LayerRecord& layer) { return static_cast<double>(layer.expert_usage.token_count); },
       format_number, 0},
      {"Saliency by expert", [](const LayerRecord& layer) { return layer.expert_usage.saliency; }, format_number, 0},
      {"Relative error by expert", get_metric<&LayerRecord::relative_error>, format_number, 0},
  }};
  return rows == LayerGrid::Rows::experts ? kExpertModes : kLayerModes;
}

// Minimum range, as a fraction of `default_max`. A narrower range would map rounding noise onto the full scale.
constexpr double kMinRangeFraction = 0.02;

}  // namespace

LayerGrid::LayerGrid(Selection& selection, Rows rows) : selection_(selection), rows_(rows) {
  setObjectName(rows == Rows::experts ? "expert_map" : "grid");
  set_color_mode(0);
  setMouseTracking(true);
  setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Fixed);
  connect(&selection, &Selection::run_changed, this, &LayerGrid::show_run);
  connect(&selection, &Selection::layer_changed, this, qOverload<>(&QWidget::update));
}

QStringList LayerGrid::get_color_mode_titles() const {
  QStringList titles;
  for (const ColorMode& color_mode : get_color_modes(rows_)) titles.append(color_mode.title);
  return titles;
}

void LayerGrid::set_color_mode(int index) {
  color_mode_index_ = index;
  enable_figure_export(*this, get_color_modes(rows_)[index].title);
  show_run();
}

void LayerGrid::show_run() {
  row_labels_.clear();
  cells_.clear();
  if (const RunRecord* run = selection_.get_run()) {
    for (int index = 0; index < std::ssize(run->layers); ++index) add_layer(*run, index);
    fit_scale();
  }
  label_width_ = fontMetrics().horizontalAdvance(kBlockCaption);
  for (const std::string& label : row_labels_)
    label_width_ = std::max(label_width_, fontMetrics().horizontalAdvance(to_qstring(label)));
  updateGeometry();
  update();
}

int LayerGrid::find_row(const LayerRecord& layer) const {
  if (rows_ == Rows::experts) return layer.expert_index;
  const auto label = std::ranges::find(row_labels_, layer.projection);
  return label == row_labels_.end() ? -1 : static_cast<int>(label - row_labels_.begin());
}

void LayerGrid::add_layer(const RunRecord& run, int layer_index) {
  const LayerRecord& layer = run.layers[layer_index];
  if (rows_ == Rows::projections && find_row(layer) < 0) row_labels_.push_back(layer.projection);
  // The experts of a block are stored in order.
  if (rows_ == Rows::experts && layer.expert_index == std::ssize(row_labels_))
    row_labels_.push_back("expert " + std::to_string(layer.expert_index));
  const int row = find_row(layer);
  if (row < 0 || row >= std::ssize(row_labels_)) return;

  const auto [entry, is_new] = cells_.try_emplace({layer.block_index, row}, layer, row, 0, layer_index);
  GridCell& cell = entry->second;
  const double new_fraction = 1.0 / ++cell.layer_count;
  if (layer.relative_error > 0) cell.output_second_moment += layer.error / layer.relative_error;
  if (is_new) return;
  LayerRecord& summary = cell.summary;
  summary.error += layer.error;
  summary.relative_error = cell.output_second_moment > 0 ? summary.error / cell.output_second_moment : 0;
  summary.sparsity = std::lerp(summary.sparsity, layer.sparsity, new_fraction);
  summary.bits_per_weight = std::lerp(summary.bits_per_weight, layer.bits_per_weight, new_fraction);
  summary.is_removed &= layer.is_removed;
  if (layer.error > run.layers[cell.worst_layer_index].error) cell.worst_layer_index = layer_index;
}

void LayerGrid::fit_scale() {
  const ColorMode& color_mode = get_color_modes(rows_)[color_mode_index_];
  const bool is_logarithmic = color_mode.default_max == 0;
  std::vector<double> values;
  for (const GridCell& cell : cells_ | std::views::values) {
    if (const double value = color_mode.get_value(cell.summary); value > 0 || !is_logarithmic) values.push_back(value);
  }
  low_ = values.empty() ? 0 : std::ranges::min(values);
  high_ = values.empty() ? 0 : std::ranges::max(values);
  scale_ = is_logarithmic ? ColorScale::make_error_scale(low_, high_) : ColorScale::make_fraction_scale();
  if (is_logarithmic) {
    low_ = scale_.get_low();
    high_ = scale_.get_high();
  } else if (high_ - low_ < kMinRangeFraction * color_mode.default_max) {
    low_ = 0;
    high_ = std::max(high_, color_mode.default_max);
  }
}

QColor LayerGrid::get_layer_color(const LayerRecord& layer) const {
  const double value = get_color_modes(rows_)[color_mode_index_].get_value(layer);
  return scale_.get_color(scale_.is_logarithmic() ? value : (value - low_) / (high_ - low_));
}

int LayerGrid::get_row_height() const {
  if (rows_ == Rows::experts)
    return std::clamp(kExpertRowsHeight / std::max(1, static_cast<int>(row_labels_.size())), kMinExpertRowHeight,
                      fontMetrics().height());
  return fontMetrics().height() + (row_labels_.size() > kMaxPaddedRows ? -1 : 3);
}

int LayerGrid::get_header_height() const {
  return fontMetrics().height() + 2 * kGap - 1;
}

QSize LayerGrid::sizeHint() const {
  return {label_width_ + kLegendWidth, get_header_height() + static_cast<int>(row_labels_.size()) * get_row_height() +
                                           std::max(get_row_height(), fontMetrics().height() - 1)};
}

QRectF LayerGrid::get_cell_rect(int block, int row) const {
  const double left = label_width_ + kGap;
  const double cell_width =
      std::min(kMaxCellWidth, (width() - left - 1) / std::max(1, selection_.get_run()->block_count));
  return {QPointF(std::round(left + block * cell_width), get_header_height() + row * get_row_height()),
          QPointF(std::round(left + (block + 1) * cell_width), get_header_height() + (row + 1) * get_row_height())};
}

QRectF LayerGrid::get_layer_rect(const LayerRecord& layer) const {
  return get_cell_rect(layer.block_index, find_row(layer));
}

const LayerGrid::GridCell* LayerGrid::find_cell_at(const QPointF& position) const {
  for (const GridCell& cell : cells_ | std::views::values) {
    if (get_cell_rect(cell.summary.block_index, cell.row).contains(position)) return &cell;
  }
  return nullptr;
}

void LayerGrid::paintEvent(QPaintEvent* /*event*/) {
  if (row_labels_.empty()) {
    paint_placeholder(*this, "Layers appear here as they finish.");
    return;
  }
  QPainter painter(this);
  const RunRecord* run = selection_.get_run();
  paint_legend(painter);
  paint_axes(painter);

  const QMarginsF cell_spacing(0, 0, 1, 1);
  for (int block = run->get_finished_block_count(); block < run->block_count; ++block) {
    for (int row = 0; row < std::ssize(row_labels_); ++row)
      painter.fillRect(get_cell_rect(block, row) - cell_spacing, palette().base());
  }
  for (const GridCell& cell : cells_ | std::views::values) {
    const QRectF rect = get_cell_rect(cell.summary.block_index, cell.row) - cell_spacing;
    painter.fillRect(rect, get_layer_color(cell.summary));
    if (cell.summary.is_removed) painter.fillRect(rect, QBrush(palette().window().color(), Qt::Dense4Pattern));
  }
  if (find_row(*selection_.get_layer()) < 0) return;
  const QRectF selected = get_layer_rect(*selection_.get_layer()) - cell_spacing;
  painter.setPen(QPen(palette().window(), 1));
  painter.drawRect(selected.adjusted(1, 1, -2, -2));
  painter.setPen(QPen(palette().windowText(), 2, Qt::SolidLine, Qt::SquareCap, Qt::MiterJoin));
  painter.drawRect(selected);
}

void LayerGrid::paint_legend(QPainter& painter) const {
  const ColorMode& color_mode = get_color_modes(rows_)[color_mode_index_];
  QRect legend_rect(kGap / 2, 0, width() - kGap, get_header_height() - kGap / 2);
  painter.setFont(make_heading_font());
  painter.drawText(legend_rect, Qt::AlignVCenter, color_mode.title);
  painter.setFont(font());

  const auto draw_right_aligned = [&](const QString& text) {
    painter.drawText(legend_rect, Qt::AlignVCenter | Qt::AlignRight, text);
    legend_rect.setRight(legend_rect.right() - fontMetrics().horizontalAdvance(text) - kGap);
  };
  draw_right_aligned(color_mode.format(high_));
  const QRect bar(legend_rect.right() - kLegendWidth, legend_rect.center().y() - 4, kLegendWidth, 10);
  QLinearGradient gradient(bar.topLeft(), bar.topRight());
  const auto stops = scale_.get_stops();
  for (int stop = 0; stop < std::ssize(stops); ++stop) {
    gradient.setColorAt(stop / static_cast<double>(stops.size() - 1), stops[stop]);
  }
  painter.fillRect(bar, gradient);
  legend_rect.setRight(bar.left() - kGap);
  draw_right_aligned(color_mode.format(low_));
  painter.setPen(palette().placeholderText().color());
  if (scale_.is_logarithmic()) draw_right_aligned("log scale");
}

void LayerGrid::paint_axes(QPainter& painter) const {
  const int row_count = static_cast<int>(row_labels_.size());
  const int text_height = std::max(get_row_height(), fontMetrics().height() - 1);
  const auto get_label_rect = [&](int block, int row) {
    QRectF rect = get_cell_rect(block, row);
    rect.setHeight(text_height);
    return rect;
  };
  const auto draw_label = [&](int row, const QString& text) {
    const double center = (row < row_count ? get_cell_rect(0, row) : get_label_rect(0, row)).center().y();
    painter.drawText(QRectF(0, center - text_height / 2.0, label_width_, text_height),
                     Qt::AlignVCenter | Qt::AlignRight | Qt::TextDontClip, text);
  };
  painter.setPen(palette().windowText().color());
  const auto row_stride =
      static_cast<int>(std::bit_ceil(static_cast<unsigned>((text_height - 1) / get_row_height() + 1)));
  for (int row = 0; row < row_count; row += row_stride) draw_label(row, to_qstring(row_labels_[row]));

  painter.setPen(palette().placeholderText().color());
  draw_label(row_count, kBlockCaption);
  const int block_count = selection_.get_run()->block_count;
  const double number_width = fontMetrics().horizontalAdvance(QString::number(block_count)) + kGap;
  const int stride = static_cast<int>(std::ceil(number_width / std::max(1.0, get_cell_rect(0, 0).width())));
  for (int block = 0; block < block_count; block += stride) {
    painter.drawText(get_label_rect(block, row_count), Qt::AlignCenter | Qt::TextDontClip, QString::number(block));
  }
}

QString LayerGrid::describe_cell(const GridCell& cell) const {
  const LayerRecord& layer = cell.summary;
  const QString metrics = QString("Relative error %1, sparsity %2, %3 bits per weight")
                              .arg(format_number(layer.relative_error), format_percent(layer.sparsity),
                                   format_number(layer.bits_per_weight));
  if (rows_ == Rows::experts) {
    return QString("Block %1, expert %2\n%3 calibration tokens, saliency %4\n%5")
        .arg(QString::number(layer.block_index), QString::number(layer.expert_index),
             QString::number(layer.expert_usage.token_count), format_number(layer.expert_usage.saliency),
             layer.is_removed ? QString("Removed.")
                              : metrics + "\nClick to open the heatmaps of its layer with the largest error.");
  }
  if (cell.layer_count == 1) return QString("%1\n%2\nClick to open its heatmaps.").arg(to_qstring(layer.name), metrics);
  return QString("Block %1, %2 of %3 experts\n%4\nClick to open the map of experts.")
      .arg(QString::number(layer.block_index), to_qstring(layer.projection), QString::number(cell.layer_count),
           metrics);
}

bool LayerGrid::event(QEvent* event) {
  if (event->type() != QEvent::ToolTip) return QWidget::event(event);
  const auto* help_event = static_cast<QHelpEvent*>(event);
  const GridCell* cell = find_cell_at(help_event->pos());
  if (cell == nullptr) {
    QToolTip::hideText();
    return true;
  }
  QToolTip::showText(help_event->globalPos(), escape_tooltip(describe_cell(*cell)), this,
                     get_layer_rect(cell->summary).toRect());
  return true;
}

void LayerGrid::mouseMoveEvent(QMouseEvent* event) {
  setCursor(find_cell_at(event->position()) == nullptr ? Qt::ArrowCursor : Qt::PointingHandCursor);
}

void LayerGrid::mousePressEvent(QMouseEvent* event) {
  const GridCell* cell = find_cell_at(event->position());
  if (cell == nullptr || event->button() != Qt::LeftButton) return;
  const bool opens_experts = rows_ == Rows::projections && cell->layer_count > 1;
  selection_.set_layer(cell->worst_layer_index);
  if (opens_experts) {
    emit experts_activated();
  } else {
    emit layer_activated();
  }
}

}  // namespace espalier::views
