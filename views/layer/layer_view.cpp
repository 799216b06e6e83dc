#include "views/layer/layer_view.h"

#include <QBoxLayout>
#include <QCheckBox>
#include <QSplitter>
#include <array>

#include "views/common/format.h"
#include "views/common/widgets.h"
#include "views/layer/controls.h"
#include "views/layer/selection_panel.h"

namespace espalier::views {
namespace {

using heatmaps::HeatmapKind;

/// The column grouping that the solver used: N:M groups, mask blocks or quantization groups.
struct ColumnGroups {
  std::int64_t period = 0;
  QString name;
};

ColumnGroups get_column_groups(const heatmaps::LayerData& layer) {
  const LayerConfig& layer_config = layer.get_config();
  if (layer_config.sparsity && layer_config.sparsity->is_structured()) {
    return {layer_config.sparsity->group_size, to_qstring(to_string(*layer_config.sparsity)) + " groups"};
  }
  if (layer_config.mask_block_size)
    return {*layer_config.mask_block_size, QString("mask blocks of %1").arg(*layer_config.mask_block_size)};
  if (layer.get_quant_params() && layer.get_quant_params()->group_count > 1) {
    return {layer.get_quant_params()->group_size,
            QString("quantization groups of %1").arg(layer.get_quant_params()->group_size)};
  }
  return {};
}

QLabel* make_swatch(QRgb color) {
  auto* label = new QLabel;
  label->setFixedSize(12, 12);
  label->setStyleSheet(QString("QLabel { background: %1; border: 1px solid gray }").arg(QColor(color).name()));
  return label;
}

}  // namespace

LayerView::LayerView(Selection& selection)
    : selection_(selection),
      panes_{new HeatmapPane(selection, "left", {HeatmapKind::mask, HeatmapKind::after}),
             new HeatmapPane(selection, "right", {HeatmapKind::error})},
      group_lines_(new QCheckBox) {
  readout_->setObjectName("readout");
  group_lines_->setObjectName("marks");
  group_lines_->setChecked(true);
  group_lines_->setToolTip(
      escape_tooltip("Draw lines between N:M groups, mask blocks or quantization groups. The lines are visible only "
                     "when zoomed in."));

  auto* splitter = new QSplitter;
  splitter->setObjectName("layer_split");
  for (HeatmapPane* pane : panes_) splitter->addWidget(pane);
  splitter->setHandleWidth(8);
  splitter->setSizes({QWIDGETSIZE_MAX / 2, QWIDGETSIZE_MAX / 2});
  auto* footer = new QHBoxLayout;
  footer->addWidget(readout_, 1);
  footer->addWidget(group_lines_);
  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins(6, 6, 6, 2);
  layout->setSpacing(4);
  layout->addLayout(make_controls());
  layout->addWidget(splitter, 1);
  layout->addLayout(footer);

  for (HeatmapDisplay* display : get_displays()) {
    connect(display, &HeatmapDisplay::cell_hovered, this,
            [this, display](const heatmaps::Region& cell) { show_readout(get_representative_weight(*display, cell)); });
    connect(display, &HeatmapDisplay::cell_clicked, this, [this, display](const heatmaps::Region& cell) {
      if (const auto weight = get_representative_weight(*display, cell)) selection_.set_weight(*weight);
    });
  }
  connect(group_lines_, &QCheckBox::toggled, this, &LayerView::show_selected_data);
  connect(&selection, &Selection::layer_changed, this, &LayerView::show_selected_data);
  connect(&selection, &Selection::data_changed, this, &LayerView::show_selected_data);
  connect(&selection, &Selection::weight_changed, this, [this] { show_readout({}); });
  connect(&selection, &Selection::zoom_to_weight_requested, this, &LayerView::zoom_to_selected_weight);
  show_selected_data();
}

QLayout* LayerView::make_controls() {
  auto* controls = new QHBoxLayout;
  controls->setSpacing(3);
  controls->addWidget(new LayerSelector(selection_));
  controls->addStretch();
  add_zoom_buttons(*controls, selection_, [this](double factor) {
    if (HeatmapDisplay* display = find_zoomable_display()) display->zoom_by(factor);
  });
  add_tool_button(*controls, "worst_channel", "Worst channel",
                  "Zoom to the channel with the largest error; repeat for the next one", Qt::Key_W,
                  [this] { zoom_to_next_worst_channel(); });
  add_tool_button(*controls, "worst_weight", "Worst weight", "Zoom to the visible weight with the largest error",
                  Qt::Key_End, [this] { zoom_to_worst_weight(); });
  return controls;
}

void LayerView::showEvent(QShowEvent* /*event*/) {
  emit selection_.model_load_requested();
}

void LayerView::show_selected_data() {
  const ColumnGroups groups = selection_.get_data() ? get_column_groups(*selection_.get_data()) : ColumnGroups();
  group_lines_->setText("Mark " + groups.name);
  group_lines_->setVisible(groups.period > 0);
  for (HeatmapPane* pane : panes_) pane->show_selected_data(group_lines_->isChecked() ? groups.period : 0);
  next_channel_index_ = 0;
  show_readout({});
  if (isVisible()) emit selection_.model_load_requested();
}

std::optional<heatmaps::Position> LayerView::get_representative_weight(const HeatmapDisplay& display,
                                                                       const heatmaps::Region& cell) const {
  if (cell.is_empty() || !selection_.get_data()) return std::nullopt;
  const heatmaps::Heatmap& displayed_map = *display.get_frame().map;
  const bool is_mean_pooled =
      displayed_map.get_source()->pooling == heatmaps::Pooling::mean && selection_.get_data()->get_error_heatmap();
  return (is_mean_pooled ? *selection_.get_data()->get_error_heatmap() : displayed_map).find_argmax(cell);
}

void LayerView::show_readout(const std::optional<heatmaps::Position>& hovered) {
  for (HeatmapDisplay* display : get_displays()) display->set_hovered_weight(hovered);
  const std::optional<heatmaps::Position>& weight = hovered ? hovered : selection_.get_weight();
  if (!weight || !selection_.get_data()) {
    readout_->setForegroundRole(QPalette::PlaceholderText);
    readout_->show_text("Scroll to zoom, drag to pan, and click a weight to inspect it.");
    return;
  }
  QStringList values;
  for (const HeatmapKind kind :
       {HeatmapKind::mask, HeatmapKind::error, HeatmapKind::saliency, HeatmapKind::before, HeatmapKind::after}) {
    const heatmaps::SharedSource& source = selection_.get_data()->get_source(kind);
    if (!source) continue;
    const HeatmapStyle& style = get_heatmap_style(kind);
    const QString value = style.format_value(source->get_value(*weight));
    values.append(style.categories.empty() ? QString(style.short_title).toLower() + ' ' + value : value);
    source->release_pages();
  }
  readout_->setForegroundRole(QPalette::WindowText);
  readout_->show_text(QString("Row %1, column %2: %3").arg(weight->row).arg(weight->column).arg(values.join(", ")));
}

HeatmapDisplay* LayerView::find_zoomable_display() const {
  for (HeatmapDisplay* display : get_displays()) {
    if (display->can_zoom()) return display;
  }
  return nullptr;
}

void LayerView::zoom_to_selected_weight() {
  HeatmapDisplay* display = find_zoomable_display();
  if (display && selection_.get_weight()) display->zoom_to_weight(*selection_.get_weight());
}

void LayerView::zoom_to_worst_weight() {
  const Selection::LayerDataPtr layer = selection_.get_data();
  if (!layer || !layer->get_error_heatmap()) return;
  selection_.set_weight(
      layer->get_error_heatmap()->find_argmax(to_region(selection_.get_region()).intersect(layer->get_bounds())));
  zoom_to_selected_weight();
}

void LayerView::zoom_to_next_worst_channel() {
  const Selection::LayerDataPtr layer = selection_.get_data();
  if (!layer || !layer->get_error_heatmap()) return;
  const std::vector<heatmaps::Channel> channels = heatmaps::find_top_error_channels(*layer->get_error_heatmap());
  if (!channels.empty()) zoom_to_channel(selection_, channels[next_channel_index_++ % channels.size()]);
}

MaskDifferenceView::MaskDifferenceView(Selection& selection) : display_(new HeatmapDisplay(selection)) {
  display_->setObjectName("difference_map");
  auto* controls = new QHBoxLayout;
  controls->setSpacing(3);
  controls->addWidget(new LayerSelector(selection));
  controls->addStretch();
  add_zoom_buttons(*controls, selection, [this](double factor) {
    if (display_->can_zoom()) display_->zoom_by(factor);
  });
  // Prefix the object names, which would otherwise duplicate those of the Layer tab.
  auto* layout = new QVBoxLayout(this);
  layout->addLayout(controls);
  for (QWidget* control : findChildren<QWidget*>()) control->setObjectName("difference_" + control->objectName());

  auto* legend = new QHBoxLayout;
  legend->addWidget(make_plain_label("Kept in"));
  for (const HeatmapCategory& category : get_mask_difference_style().categories) {
    legend->addSpacing(8);
    legend->addWidget(make_swatch(category.color));
    legend->addWidget(fraction_labels_.emplace_back(make_plain_label(category.name)));
    fraction_labels_.back()->setObjectName("kept_in_" + QString(category.name).toLower().replace(' ', '_'));
  }
  legend->addStretch();
  layout->addWidget(display_, 1);
  layout->addLayout(legend);

  connect(&selection, &Selection::zoom_to_weight_requested, this, [this, &selection] {
    if (display_->can_zoom() && selection.get_weight()) display_->zoom_to_weight(*selection.get_weight());
  });
}

void MaskDifferenceView::show_difference(const heatmaps::MaskDifference& difference, const LayerRecord& layer) {
  const HeatmapStyle& style = get_mask_difference_style();
  const std::array fractions{difference.in_both, difference.in_neither, difference.only_in_a, difference.only_in_b};
  for (std::size_t category = 0; category < fractions.size(); ++category) {
    fraction_labels_[category]->setText(
        QString("%1: %2").arg(style.categories[category].name, format_percent(fractions[category])));
  }
  display_->show_content(
      {QString("%1: block %2, %3").arg(style.title).arg(layer.block_index).arg(to_qstring(layer.projection)), &style,
       difference.source});
}

void MaskDifferenceView::show_message(const QString& message) {
  for (std::size_t category = 0; category < fraction_labels_.size(); ++category)
    fraction_labels_[category]->setText(get_mask_difference_style().categories[category].name);
  display_->show_message(message);
}

}  // namespace espalier::views
