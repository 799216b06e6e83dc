#include "views/layer/heatmap_display.h"

#include <QBoxLayout>
#include <QCheckBox>
#include <QComboBox>
#include <QLineEdit>
#include <cmath>

#include "views/common/format.h"
#include "views/common/widgets.h"
#include "views/layer/heatmap_plot.h"

namespace espalier::views {
namespace {

QLineEdit* make_range_field(const QString& bound_name) {
  auto* field = new QLineEdit;
  field->setAccessibleName(bound_name + " limit of the color scale");
  field->setToolTip(escape_tooltip(field->accessibleName() + ". Leave empty for automatic scaling."));
  field->setFixedWidth(field->fontMetrics().horizontalAdvance("0.000000") + 12);
  return field;
}

/// Clears `field` if it holds no valid magnitude, so that its placeholder shows the automatic limit.
std::optional<double> parse_range_field(QLineEdit& field, bool allow_zero) {
  bool is_number = false;
  const float value = field.text().replace(',', '.').toFloat(&is_number);
  if (is_number && ((std::isnormal(value) && value > 0) || (allow_zero && value == 0))) return value;
  field.clear();
  return std::nullopt;
}

QString make_heatmap_title(heatmaps::HeatmapKind kind, const Selection& selection) {
  const LayerRecord& layer = selection.get_data()->get_record();
  QString title = get_heatmap_style(kind).title;
  const bool depends_on_solver = kind != heatmaps::HeatmapKind::before && kind != heatmaps::HeatmapKind::saliency;
  if (depends_on_solver && !selection.get_preview_label().isEmpty())
    title += QString(" (%1)").arg(selection.get_preview_label());
  return QString("%1: block %2, %3").arg(title).arg(layer.block_index).arg(to_qstring(layer.projection));
}

}  // namespace

HeatmapDisplay::HeatmapDisplay(Selection& selection)
    : selection_(selection), heatmap_(new InteractiveHeatmap(selection)), message_(make_muted_label()) {
  message_->setAlignment(Qt::AlignCenter);
  message_->setWordWrap(true);
  message_->setMargin(16);
  heatmap_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
  addWidget(heatmap_);
  addWidget(message_);

  connect(heatmap_, &InteractiveHeatmap::cell_hovered, this, &HeatmapDisplay::cell_hovered);
  connect(heatmap_, &InteractiveHeatmap::cell_clicked, this, &HeatmapDisplay::cell_clicked);
  connect(heatmap_, &QCustomPlot::afterReplot, this, [this] {
    if (std::exchange(heatmap_size_, get_heatmap_rect().size()) != get_heatmap_rect().size()) emit render_requested();
  });
  for (const auto signal_method : {&Selection::region_changed, &Selection::weight_changed, &Selection::layer_changed}) {
    connect(&selection, signal_method, this, &HeatmapDisplay::sync_with_selection);
  }
}

void HeatmapDisplay::sync_with_selection() {
  if (!isVisible()) return;
  if (heatmap_->matches_selected_layer()) heatmap_->show_region(selection_.get_region());
  heatmap_->set_selected_weight(selection_.get_weight());
  emit render_requested();
}

void HeatmapDisplay::showEvent(QShowEvent* /*event*/) {
  sync_with_selection();
}

void HeatmapDisplay::show_content(HeatmapContent content) {
  content_ = std::make_shared<const HeatmapContent>(std::move(content));
  setCurrentWidget(heatmap_);
  emit render_requested();
}

void HeatmapDisplay::show_loading() {
  content_.reset();
  heatmap_->set_title("Loading…");
  heatmap_->replot(QCustomPlot::rpQueuedReplot);
}

void HeatmapDisplay::show_message(const QString& message) {
  content_.reset();
  heatmap_->show_frame({});
  message_->setText(message);
  setCurrentWidget(message_);
}

void HeatmapDisplay::set_scale(const ColorScaleOptions& scale) {
  scale_ = scale;
  emit render_requested();
}

void HeatmapDisplay::set_hovered_weight(const std::optional<heatmaps::Position>& weight) {
  heatmap_->set_hovered_weight(weight);
}

RenderRequest HeatmapDisplay::make_request() const {
  return {content_, scale_, selection_.get_region(), get_heatmap_rect().size() * devicePixelRatioF()};
}

bool HeatmapDisplay::is_up_to_date() const {
  return content_ && get_frame().request == make_request();
}

std::optional<RenderRequest> HeatmapDisplay::get_pending_request() const {
  if (!content_ || !isVisible() || get_heatmap_rect().isEmpty() || is_up_to_date()) return std::nullopt;
  // Until the layer change signal is delivered, `content_` still belongs to the previous layer.
  if (to_rectangle(content_->source->bounds) != selection_.get_layer_bounds()) return std::nullopt;
  return make_request();
}

void HeatmapDisplay::show_frame(const HeatmapFrame& frame) {
  if (!content_) return;
  heatmap_->show_frame(frame);
  heatmap_->show_region(heatmap_->matches_selected_layer() ? selection_.get_region() : frame.request.region);
  emit frame_shown();
}

const HeatmapFrame& HeatmapDisplay::get_frame() const {
  return heatmap_->get_frame();
}

QRect HeatmapDisplay::get_heatmap_rect() const {
  return heatmap_->get_heatmap_rect();
}

bool HeatmapDisplay::can_zoom() const {
  return heatmap_->isVisible() && width() > 0 && !get_heatmap_rect().isEmpty();
}

void HeatmapDisplay::zoom_by(double factor) {
  heatmap_->zoom_by(factor);
}

void HeatmapDisplay::zoom_to_weight(const heatmaps::Position& weight) {
  heatmap_->zoom_to_weight(weight);
}

HeatmapPane::HeatmapPane(Selection& selection, const QString& name, std::vector<heatmaps::HeatmapKind> default_kinds)
    : selection_(selection),
      default_kinds_(std::move(default_kinds)),
      kind_selector_(new QComboBox),
      logarithmic_(new QCheckBox("Log")),
      low_field_(make_range_field("Low")),
      high_field_(make_range_field("High")),
      display_(new HeatmapDisplay(selection)) {
  kind_selector_->setObjectName(name + "_kind");
  logarithmic_->setObjectName(name + "_log");
  low_field_->setObjectName(name + "_low");
  high_field_->setObjectName(name + "_high");
  display_->setObjectName(name + "_map");
  kind_selector_->setAccessibleName("Heatmap");
  for (const heatmaps::HeatmapKind kind : heatmaps::kHeatmapKinds) {
    kind_selector_->addItem(get_heatmap_style(kind).title);
    kind_selector_->setItemData(kind_selector_->count() - 1, escape_tooltip(get_heatmap_style(kind).help),
                                Qt::ToolTipRole);
  }
  kind_selector_->setCurrentIndex(static_cast<int>(default_kinds_.front()));
  logarithmic_->setChecked(true);
  logarithmic_->setToolTip("Use a logarithmic color scale");

  auto* controls = new QHBoxLayout;
  controls->setSpacing(3);
  controls->addWidget(kind_selector_);
  controls->addStretch();
  for (QWidget* control : std::initializer_list<QWidget*>{logarithmic_, low_field_, high_field_})
    controls->addWidget(control);
  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins({});
  layout->setSpacing(3);
  layout->addLayout(controls);
  layout->addWidget(display_, 1);

  connect(kind_selector_, &QComboBox::activated, this, [this] {
    default_kinds_ = {get_kind()};
    show_selected_data(group_line_period_);
  });
  connect(kind_selector_, &QComboBox::currentIndexChanged, this, &HeatmapPane::reset_range);
  connect(logarithmic_, &QCheckBox::toggled, this, &HeatmapPane::apply_scale);
  for (QLineEdit* field : {low_field_, high_field_})
    connect(field, &QLineEdit::editingFinished, this, &HeatmapPane::apply_scale);
  connect(display_, &HeatmapDisplay::frame_shown, this, &HeatmapPane::show_range);
}

heatmaps::HeatmapKind HeatmapPane::get_kind() const {
  return heatmaps::kHeatmapKinds.at(kind_selector_->currentIndex());
}

void HeatmapPane::show_selected_data(std::int64_t group_line_period) {
  group_line_period_ = group_line_period;
  const Selection::LayerDataPtr& layer = selection_.get_data();
  if (!layer) {
    if (!selection_.get_layer()) {
      display_->show_message("Heatmaps appear when the first block is finished.");
    } else if (selection_.get_load_error().isEmpty()) {
      display_->show_loading();
    } else {
      display_->show_message("This layer cannot be shown: " + selection_.get_load_error());
    }
    return;
  }

  const auto found =
      std::ranges::find_if(default_kinds_, [&](heatmaps::HeatmapKind item) { return !!layer->get_source(item); });
  const heatmaps::HeatmapKind shown_kind = found == default_kinds_.end() ? default_kinds_.front() : *found;
  kind_selector_->setCurrentIndex(static_cast<int>(shown_kind));
  kind_selector_->setToolTip(escape_tooltip(get_heatmap_style(shown_kind).help));
  const bool has_scale = layer->get_source(shown_kind) && get_heatmap_style(shown_kind).categories.empty();
  for (QWidget* control : std::initializer_list<QWidget*>{logarithmic_, low_field_, high_field_})
    control->setVisible(has_scale);
  if (!layer->get_source(shown_kind)) {
    display_->show_message(to_qstring(layer->get_unavailable_reason(shown_kind)));
    return;
  }
  display_->show_content({make_heatmap_title(shown_kind, selection_), &get_heatmap_style(shown_kind),
                          layer->get_source(shown_kind),
                          shown_kind == heatmaps::HeatmapKind::error ? layer->get_error_heatmap() : nullptr,
                          layer->get_input_rms(), group_line_period});
}

void HeatmapPane::reset_range() {
  low_field_->clear();
  high_field_->clear();
  apply_scale();
}

void HeatmapPane::apply_scale() {
  const bool is_logarithmic = logarithmic_->isChecked();
  ColorScaleOptions scale{is_logarithmic, parse_range_field(*low_field_, !is_logarithmic),
                          parse_range_field(*high_field_, false)};
  if (scale.high && scale.low >= scale.high) {
    low_field_->clear();
    scale.low.reset();
  }
  display_->set_scale(scale);
}

void HeatmapPane::show_range() {
  const ColorScale& scale = display_->get_frame().tile.scale;
  low_field_->setPlaceholderText(format_number(scale.get_low()));
  high_field_->setPlaceholderText(format_number(scale.get_high()));
}

}  // namespace espalier::views
