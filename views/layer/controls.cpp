#include "views/layer/controls.h"

#include <QBoxLayout>
#include <QComboBox>
#include <QToolButton>

#include "core/config/recipe.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::views {
namespace {

constexpr double kZoomPerClick = 2;

constexpr int kLabelsPerRow = 4;

constexpr int kUnquantizedPosition = QuantScheme::kMaxBits + 1;

}  // namespace

QToolButton* add_tool_button(QBoxLayout& layout, const char* name, const QString& text, const QString& help,
                             const QKeySequence& shortcut, const std::function<void()>& on_click) {
  auto* button = new QToolButton;
  button->setObjectName(name);
  button->setText(text);
  button->setAccessibleName(help);
  button->setShortcut(shortcut);
  button->setToolTip(QString("%1 (%2)").arg(help, shortcut.toString(QKeySequence::NativeText)));
  QObject::connect(button, &QToolButton::clicked, button, on_click);
  layout.addWidget(button);
  return button;
}

void add_zoom_buttons(QBoxLayout& layout, Selection& selection, const std::function<void(double)>& on_zoom) {
  add_tool_button(layout, "zoom_out", "−", "Zoom out", Qt::Key_Minus, [on_zoom] { on_zoom(1 / kZoomPerClick); });
  add_tool_button(layout, "zoom_in", "+", "Zoom in", Qt::Key_Plus, [on_zoom] { on_zoom(kZoomPerClick); });
  add_tool_button(layout, "whole_layer", "Whole layer", "Show the whole layer", Qt::Key_Home,
                  [&selection] { selection.set_region(selection.get_layer_bounds()); });
}

LayerSelector::LayerSelector(Selection& selection) : selection_(selection), layers_(new QComboBox) {
  layers_->setObjectName("layer_chooser");
  layers_->setAccessibleName("Layer");
  layers_->setSizeAdjustPolicy(QComboBox::AdjustToContents);
  // Allows long names to be truncated in a narrow main window.
  layers_->setMinimumWidth(layers_->fontMetrics().averageCharWidth() * 20);

  auto* layout = new QHBoxLayout(this);
  layout->setContentsMargins({});
  layout->setSpacing(2);
  previous_ = add_tool_button(*layout, "previous_layer", {}, "Previous layer", Qt::Key_PageUp,
                              [this] { selection_.set_layer(selection_.get_layer_index() - 1); });
  previous_->setArrowType(Qt::LeftArrow);
  layout->addWidget(layers_);
  next_ = add_tool_button(*layout, "next_layer", {}, "Next layer", Qt::Key_PageDown,
                          [this] { selection_.set_layer(selection_.get_layer_index() + 1); });
  next_->setArrowType(Qt::RightArrow);

  connect(layers_, &QComboBox::activated, &selection, &Selection::set_layer);
  connect(&selection, &Selection::run_changed, this, &LayerSelector::populate_layers);
  connect(&selection, &Selection::layer_changed, this, &LayerSelector::show_selected_layer);
  populate_layers();
}

void LayerSelector::populate_layers() {
  QStringList names;
  if (const RunRecord* run = selection_.get_run()) {
    for (const LayerRecord& layer : run->layers) names.append(to_qstring(layer.name));
  }
  // Keep the unchanged prefix, so that an open popup keeps its scroll position as layers are added.
  int common_prefix_count = 0;
  while (common_prefix_count < names.size() && names[common_prefix_count] == layers_->itemText(common_prefix_count))
    ++common_prefix_count;
  layers_->model()->removeRows(common_prefix_count, layers_->count() - common_prefix_count);
  layers_->addItems(names.mid(common_prefix_count));
  show_selected_layer();
}

void LayerSelector::show_selected_layer() {
  const int index = selection_.get_layer_index();
  layers_->setCurrentIndex(index);
  previous_->setEnabled(index > 0);
  next_->setEnabled(index + 1 < layers_->count());
}

MetricGrid::MetricGrid() {
  setVerticalSpacing(1);
  setHorizontalSpacing(4);
  for (int column = 0; column < kLabelsPerRow; ++column) setColumnStretch(column, 1);
}

QLabel* MetricGrid::add_metric(const QString& name, const QString& caption, const QString& help) {
  QLabel* value_label = make_plain_label(kPlaceholder);
  value_label->setObjectName(name);
  value_label->setTextInteractionFlags(Qt::TextSelectableByMouse);
  for (QLabel* label : {make_muted_label(caption), value_label}) {
    label->setToolTip(escape_tooltip(help));
    // Keeps column widths independent of the values.
    label->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Fixed);
    addWidget(label, count() / kLabelsPerRow, count() % kLabelsPerRow);
  }
  return value_label;
}

LabeledSlider::LabeledSlider(QBoxLayout& layout, const char* name, const QString& title, QWidget* extra_widget)
    : QSlider(Qt::Horizontal), value_label_(make_plain_label()) {
  setObjectName(name);
  setAccessibleName(title);
  value_label_->setObjectName(objectName() + "_text");
  auto* header_row = new QHBoxLayout;
  header_row->addWidget(make_heading_label(title));
  header_row->addWidget(value_label_, 1);
  if (extra_widget) header_row->addWidget(extra_widget);
  layout.addLayout(header_row);
  layout.addWidget(this);
}

void LabeledSlider::show_text(const QString& text) {
  value_label_->setText(text);
}

BitsSlider::BitsSlider(QBoxLayout& layout, const char* name, const QString& title, int min_bits)
    : LabeledSlider(layout, name, title) {
  setRange(min_bits, kUnquantizedPosition);
  setPageStep(1);
  setTickPosition(TicksBelow);
  connect(this, &QSlider::valueChanged, this, &BitsSlider::update_value_label);
  set_bits(std::nullopt);
}

std::optional<int> BitsSlider::get_bits() const {
  return value() == kUnquantizedPosition ? std::nullopt : std::optional(value());
}

void BitsSlider::set_bits(std::optional<int> bits) {
  const QSignalBlocker blocker(this);
  setValue(bits.value_or(kUnquantizedPosition));
  update_value_label();
}

void BitsSlider::update_value_label() {
  show_text(get_bits() ? QString::number(value()) : "not quantized");
}

}  // namespace espalier::views
