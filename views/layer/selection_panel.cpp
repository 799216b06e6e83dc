#include "views/layer/selection_panel.h"

#include <QBoxLayout>
#include <QComboBox>
#include <QHeaderView>
#include <QToolButton>
#include <chrono>

#include "views/common/figure_export.h"
#include "views/common/format.h"
#include "views/layer/controls.h"
#include "views/layer/heatmap_renderer.h"
#include "views/layer/layer_plots.h"

namespace espalier::views {
namespace {

constexpr double kNeighborCount = 16;

enum ColumnIndex { kChannel, kError, kInput };

void set_number_cell(QTreeWidgetItem& item, ColumnIndex column, double number, const QString& text) {
  item.setText(column, text);
  item.setData(column, kNumberRole, number);
  item.setTextAlignment(column, Qt::AlignRight | Qt::AlignVCenter);
}

constexpr std::chrono::milliseconds kDebounceInterval(120);

QLayout* make_section(QWidget* heading, QWidget* control, std::initializer_list<QLayout*> child_layouts) {
  auto* header_row = new QHBoxLayout;
  header_row->addWidget(heading, 1);
  if (control) header_row->addWidget(control);
  auto* layout = new QVBoxLayout;
  layout->setSpacing(2);
  layout->addLayout(header_row);
  for (QLayout* child_layout : child_layouts) layout->addLayout(child_layout);
  return layout;
}

}  // namespace

void zoom_to_channel(Selection& selection, const heatmaps::Channel& channel) {
  selection.set_weight(selection.get_data()->get_error_heatmap()->find_argmax(channel.region));
  const QPointF margin = channel.is_input ? QPointF(kNeighborCount, 0) : QPointF(0, kNeighborCount);
  selection.set_region(to_rectangle(channel.region).adjusted(-margin.x(), -margin.y(), margin.x(), margin.y()));
}

ChannelList::ChannelList(Selection& selection) : selection_(selection) {
  setObjectName("worst_channels");
  enable_csv_export(*this, "Worst channels");
  setHeaderLabels({"Channel", "Error %", "Input"});
  headerItem()->setToolTip(kChannel, "A column is an input channel, and a row is an output channel.");
  headerItem()->setToolTip(kError, "Fraction of the layer's error in this channel.");
  headerItem()->setToolTip(kInput, "RMS of this input channel on the calibration data.");
  header()->setStretchLastSection(false);
  header()->setSectionResizeMode(QHeaderView::ResizeToContents);
  header()->setSectionResizeMode(kChannel, QHeaderView::Stretch);
  setRootIsDecorated(false);
  setVerticalScrollBarPolicy(Qt::ScrollBarAlwaysOff);
  setSizePolicy(QSizePolicy::Preferred, QSizePolicy::Fixed);

  connect(this, &QTreeWidget::itemClicked, this, &ChannelList::select_channel);
  connect(this, &QTreeWidget::itemActivated, this, &ChannelList::select_channel);
  connect(&selection, &Selection::layer_changed, this, &ChannelList::populate_channels);
  connect(&selection, &Selection::data_changed, this, &ChannelList::populate_channels);
}

QSize ChannelList::sizeHint() const {
  const int rows_height = topLevelItemCount() > 0 ? topLevelItemCount() * sizeHintForRow(0) : 0;
  return {0, header()->sizeHint().height() + rows_height + 2 * frameWidth()};
}

void ChannelList::populate_channels() {
  const Selection::LayerDataPtr& layer = selection_.get_data();
  clear();
  channels_ = layer && layer->get_error_heatmap() ? heatmaps::find_top_error_channels(*layer->get_error_heatmap())
                                                  : std::vector<heatmaps::Channel>();
  for (const heatmaps::Channel& channel : channels_) {
    auto* item = new QTreeWidgetItem(this, {QString(channel.is_input ? "Column %1" : "Row %1").arg(channel.index)});
    set_number_cell(*item, kError, channel.error_fraction, format_percent(channel.error_fraction));
    if (!channel.is_input || layer->get_input_rms().empty()) continue;
    const double magnitude = layer->get_input_rms()[channel.index];
    set_number_cell(*item, kInput, magnitude, format_number(magnitude));
  }
  // Keep the current height while the next layer loads.
  if (layer) updateGeometry();
}

void ChannelList::select_channel(QTreeWidgetItem* item) {
  const heatmaps::Channel channel = channels_[indexOfTopLevelItem(item)];
  emit channel_selected();
  zoom_to_channel(selection_, channel);
}

SelectionPanel::SelectionPanel(Selection& selection)
    : selection_(selection),
      zoom_button_(new QToolButton),
      histogram_kinds_(new QComboBox),
      histogram_(new HistogramPlot) {
  auto* channels = new ChannelList(selection);
  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins(6, 6, 6, 4);
  layout->addLayout(make_layer_section());
  layout->addWidget(make_heading_label("Worst channels"));
  layout->addWidget(channels);
  layout->addLayout(make_weight_section());
  layout->addLayout(make_region_section());
  layout->addWidget(histogram_, 1);
  layout->addStretch();
  histogram_->setMaximumHeight(2 * histogram_->minimumHeight());

  debounce_timer_.setSingleShot(true);
  debounce_timer_.setInterval(kDebounceInterval);
  connect(&debounce_timer_, &QTimer::timeout, this, &SelectionPanel::summary_requested);
  connect(channels, &ChannelList::channel_selected, this, &SelectionPanel::layer_view_requested);
  connect(&selection, &Selection::layer_changed, this, &SelectionPanel::show_layer);
  connect(&selection, &Selection::data_changed, this, &SelectionPanel::show_layer);
  connect(&selection, &Selection::weight_changed, this, &SelectionPanel::show_weight);
  connect(&selection, &Selection::region_changed, this, &SelectionPanel::sync_region);
  show_layer();
}

QLayout* SelectionPanel::make_layer_section() {
  name_->setObjectName("inspected_layer");
  name_->setFont(position_->font());
  shape_ = make_muted_label();
  auto* shape = new QHBoxLayout;
  shape->addWidget(shape_);
  auto* metrics = new MetricGrid;
  sparsity_ = metrics->add_metric("layer_pruned", "Sparsity", "Fraction of the layer's weights that are pruned.");
  bits_ = metrics->add_metric("layer_bits", "Bits",
                              "Bits per weight in the packed export, including the mask, scales and zero points.");
  relative_error_ = metrics->add_metric("layer_error", "Error",
                                        "Squared error of the layer's output divided by the squared reference output.");
  return make_section(name_, nullptr, {shape, metrics});
}

QLayout* SelectionPanel::make_weight_section() {
  position_->setObjectName("inspected_weight");
  zoom_button_->setObjectName("close_up");
  zoom_button_->setText("Zoom in");
  zoom_button_->setToolTip("Zoom in until this weight's value and its neighbors are readable (Enter in a heatmap)");
  connect(zoom_button_, &QToolButton::clicked, this, [this] {
    emit layer_view_requested();
    emit selection_.zoom_to_weight_requested();
  });
  auto* metrics = new MetricGrid;
  for (const heatmaps::HeatmapKind kind :
       {heatmaps::HeatmapKind::mask, heatmaps::HeatmapKind::error, heatmaps::HeatmapKind::before,
        heatmaps::HeatmapKind::after, heatmaps::HeatmapKind::change, heatmaps::HeatmapKind::saliency}) {
    const HeatmapStyle& style = get_heatmap_style(kind);
    value_labels_[kind] =
        metrics->add_metric("weight_" + QString(style.short_title).toLower(), style.short_title, style.help);
  }
  input_rms_ =
      metrics->add_metric("weight_input", "Input", "RMS of this weight's input channel on the calibration data.");
  quant_scale_ = metrics->add_metric("weight_step", "Scale", "Quantization scale (step size) of this weight's group.");
  return make_section(position_, zoom_button_, {metrics});
}

QLayout* SelectionPanel::make_region_section() {
  extent_->setObjectName("inspected_region");
  extent_->setForegroundRole(QPalette::PlaceholderText);
  histogram_kinds_->setObjectName("histogram_kind");
  histogram_kinds_->setAccessibleName("Histogram");
  histogram_kinds_->addItems({"Weights", "Errors"});
  connect(histogram_kinds_, &QComboBox::currentIndexChanged, this, &SelectionPanel::show_histogram);
  auto* extent = new QHBoxLayout;
  extent->addWidget(extent_);
  auto* metrics = new MetricGrid;
  region_sparsity_ =
      metrics->add_metric("region_pruned", "Sparsity", "Fraction of the visible weights that are pruned.");
  region_error_ =
      metrics->add_metric("region_error", "Error %", "Fraction of the layer's error in the visible region.");
  return make_section(make_heading_label("Visible region"), histogram_kinds_, {extent, metrics});
}

void SelectionPanel::showEvent(QShowEvent* /*event*/) {
  sync_region();
}

void SelectionPanel::show_layer() {
  const LayerRecord* layer = selection_.get_data() ? &selection_.get_data()->get_record() : selection_.get_layer();
  name_->show_text(layer ? to_qstring(layer->name) : "No layer is selected");
  QString shape = layer ? format_shape(layer->row_count, layer->column_count) + " weights" : "";
  if (!selection_.get_preview_label().isEmpty()) shape += QString(" (%1)").arg(selection_.get_preview_label());
  shape_->setText(shape);
  sparsity_->setText(layer ? format_percent(layer->sparsity) : MetricGrid::kPlaceholder);
  bits_->setText(layer ? format_number(layer->bits_per_weight) : MetricGrid::kPlaceholder);
  relative_error_->setText(layer ? format_number(layer->relative_error) : MetricGrid::kPlaceholder);
  if (!layer || !selection_.get_load_error().isEmpty()) show_summary({});
  show_weight();
  sync_region();
}

void SelectionPanel::show_weight() {
  const std::optional<heatmaps::Position>& weight = selection_.get_weight();
  const heatmaps::LayerData* layer = weight ? selection_.get_data().get() : nullptr;
  position_->setText(weight ? QString("Row %1, column %2").arg(weight->row).arg(weight->column) : "No weight selected");
  zoom_button_->setEnabled(weight.has_value());
  for (const auto& [kind, label] : value_labels_) {
    const heatmaps::HeatmapSource* source = layer ? layer->get_source(kind).get() : nullptr;
    label->setText(source ? get_heatmap_style(kind).format_value(source->get_value(*weight))
                          : MetricGrid::kPlaceholder);
  }
  const bool has_inputs = layer && !layer->get_input_rms().empty();
  input_rms_->setText(has_inputs ? format_number(layer->get_input_rms()[weight->column]) : MetricGrid::kPlaceholder);
  quant_scale_->setText(layer && layer->get_quant_params()
                            ? format_number(std::abs(layer->get_quant_params()->get_scale(*weight)))
                            : MetricGrid::kPlaceholder);
}

void SelectionPanel::sync_region() {
  emit summary_invalidated();
  if (!isVisible()) return;
  const heatmaps::Region region = to_region(selection_.get_region());
  extent_->show_text(region.is_empty() ? ""
                                       : QString("Rows %1–%2, columns %3–%4")
                                             .arg(region.top)
                                             .arg(region.bottom - 1)
                                             .arg(region.left)
                                             .arg(region.right - 1));
  for (QLabel* label : {region_sparsity_, region_error_}) label->setText(MetricGrid::kPlaceholder);
  debounce_timer_.start();
}

void SelectionPanel::show_summary(const heatmaps::RegionSummary& summary) {
  summary_ = summary;
  region_sparsity_->setText(format_percent(summary.pruned_fraction));
  region_error_->setText(format_percent(summary.error_fraction));
  show_histogram();
}

void SelectionPanel::show_histogram() {
  if (histogram_kinds_->currentIndex() == 0) {
    histogram_->show_weights(summary_);
  } else {
    histogram_->show_errors(summary_);
  }
}

}  // namespace espalier::views
