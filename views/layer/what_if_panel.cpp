#include "views/layer/what_if_panel.h"

#include <QBoxLayout>
#include <QComboBox>
#include <QProgressBar>
#include <QPushButton>

#include "views/common/format.h"
#include "views/common/widgets.h"
#include "views/layer/controls.h"
#include "views/layer/layer_plots.h"

namespace espalier::views {
namespace {

constexpr int kPercent = 100;
constexpr int kMaxSparsityPercent = 95;
constexpr int kStatusLines = 2;

std::optional<Sparsity> make_unstructured_sparsity(double fraction) {
  return fraction > 0 ? std::optional(Sparsity{.fraction = fraction}) : std::nullopt;
}

void show_metrics(const std::array<QLabel*, 3>& labels, const LayerRecord* layer) {
  labels[0]->setText(layer ? format_number(layer->relative_error) : MetricGrid::kPlaceholder);
  labels[1]->setText(layer ? format_percent(layer->sparsity) : MetricGrid::kPlaceholder);
  labels[2]->setText(layer ? format_number(layer->bits_per_weight) : MetricGrid::kPlaceholder);
}

}  // namespace

WhatIfPanel::WhatIfPanel()
    : pattern_selector_(new QComboBox),
      status_(make_muted_label()),
      progress_(new QProgressBar),
      plot_(new ErrorCurvePlot),
      reset_(new QPushButton("Reset")),
      apply_(new QPushButton("Apply to recipe")) {
  pattern_selector_->setObjectName("what_if_pattern");
  pattern_selector_->setAccessibleName("Pattern");
  pattern_selector_->setToolTip(escape_tooltip("N:M prunes N of every M consecutive weights in a row."));
  status_->setObjectName("what_if_status");
  status_->setWordWrap(true);
  status_->setAlignment(Qt::AlignTop);
  status_->setMinimumHeight(kStatusLines * fontMetrics().height());
  progress_->setObjectName("what_if_progress");
  progress_->setTextVisible(false);
  progress_->setFixedHeight(6);
  QSizePolicy size_policy = progress_->sizePolicy();
  size_policy.setRetainSizeWhenHidden(true);
  progress_->setSizePolicy(size_policy);
  reset_->setObjectName("what_if_reset");
  reset_->setToolTip("Restore the settings of the stored run");
  apply_->setObjectName("what_if_apply");
  apply_->setToolTip("Add a rule for this layer to the recipe. The stored run does not change.");

  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins(8, 8, 8, 8);
  sparsity_ = new LabeledSlider(*layout, "what_if_sparsity", "Sparsity", pattern_selector_);
  sparsity_->setRange(0, kMaxSparsityPercent);
  bits_ = new BitsSlider(*layout, "what_if_bits", "Bits", QuantScheme::kMinBits);
  layout->addWidget(status_);
  layout->addWidget(progress_);
  layout->addLayout(make_metric_grid());
  layout->addWidget(plot_, 1);
  auto* buttons = new QHBoxLayout;
  buttons->addWidget(reset_);
  buttons->addWidget(apply_, 1);
  layout->addLayout(buttons);
  layout->addStretch();

  connect(sparsity_, &QSlider::valueChanged, this, [this](int percent) {
    change_setting({make_unstructured_sparsity(percent / double{kPercent}), setting_.bits}, CurveAxis::sparsity);
  });
  connect(pattern_selector_, &QComboBox::activated, this, &WhatIfPanel::apply_sparsity_controls);
  connect(bits_, &QSlider::valueChanged, this,
          [this] { change_setting({setting_.sparsity, bits_->get_bits()}, CurveAxis::bits); });
  for (QSlider* slider : std::initializer_list<QSlider*>{sparsity_, bits_}) {
    connect(slider, &QSlider::sliderReleased, this, &WhatIfPanel::interaction_changed);
  }
  connect(reset_, &QPushButton::clicked, this, [this] { change_setting(run_.setting, axis_); });
  connect(apply_, &QPushButton::clicked, this, &WhatIfPanel::apply_requested);
}

QLayout* WhatIfPanel::make_metric_grid() {
  constexpr std::array kCaptions{"Relative error", "Sparsity", "Bits per weight"};
  constexpr std::array kNames{"error", "pruned", "size"};
  auto* grid = new QGridLayout;
  grid->setVerticalSpacing(1);
  for (const int column : {0, 1}) {
    grid->addWidget(make_heading_label(column == 0 ? "Run" : "What if"), 0, column + 1);
    grid->setColumnStretch(column + 1, 1);
    for (int row = 0; row < std::ssize(kCaptions); ++row) {
      if (column == 0) grid->addWidget(make_muted_label(kCaptions[row]), row + 1, 0);
      QLabel* label = metric_labels_[column][row] = make_plain_label();
      label->setObjectName(QString(column == 0 ? "as_run_" : "what_if_") + kNames[row]);
      label->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Fixed);
      grid->addWidget(label, row + 1, column + 1);
    }
  }
  return grid;
}

void WhatIfPanel::show_layer(const LayerRecord& layer, const LayerConfig& layer_config, const MethodInfo& method) {
  const bool is_structured = layer_config.sparsity && layer_config.sparsity->is_structured();
  // Sparsity allocation may have given this layer a sparsity other than the recipe's.
  const auto achieved_sparsity = make_unstructured_sparsity(std::round(layer.sparsity * 1000) / 1000);
  run_ = {{is_structured ? layer_config.sparsity : achieved_sparsity, layer_config.get_bits()}, layer};
  setting_ = run_.setting;
  axis_ = method.can_prune && (setting_.sparsity || !setting_.bits) ? CurveAxis::sparsity : CurveAxis::bits;
  preview_.reset();
  curve_.clear();

  QStringList patterns{"Unstructured", "2:4", "4:8"};
  if (is_structured) patterns.append(to_qstring(to_string(*layer_config.sparsity)));
  patterns.removeDuplicates();
  pattern_selector_->clear();
  pattern_selector_->addItems(patterns);
  const auto configure_control = [&](QWidget* control, bool is_supported, const QString& verb) {
    control->setEnabled(is_supported);
    control->setToolTip(is_supported || layer.name.empty()
                            ? QString("Drag to %1 this layer with a different setting").arg(verb)
                            : QString("%1 does not %2").arg(to_qstring(method.display_name), verb));
  };
  pattern_selector_->setEnabled(method.can_prune);
  configure_control(sparsity_, method.can_prune, "prune");
  configure_control(bits_, method.can_quantize, "quantize");
  show_setting();
  show_points();
}

void WhatIfPanel::apply_sparsity_controls() {
  const std::optional<Sparsity> sparsity = pattern_selector_->currentIndex() == 0
                                               ? make_unstructured_sparsity(sparsity_->value() / double{kPercent})
                                               : parse_sparsity(pattern_selector_->currentText().toStdString());
  change_setting({sparsity, setting_.bits}, CurveAxis::sparsity);
}

void WhatIfPanel::change_setting(const engine::LayerSetting& setting, CurveAxis axis) {
  if (setting == setting_) return;
  setting_ = setting;
  axis_ = axis;
  show_setting();
  emit setting_changed();
}

void WhatIfPanel::show_setting() {
  const Sparsity sparsity = setting_.sparsity.value_or(Sparsity());
  const QSignalBlocker blocker(sparsity_);
  sparsity_->setValue(qRound(sparsity.fraction * kPercent));
  sparsity_->show_text(format_percent(sparsity.fraction));
  pattern_selector_->setCurrentIndex(
      sparsity.is_structured() ? pattern_selector_->findText(to_qstring(to_string(sparsity))) : 0);
  bits_->set_bits(setting_.bits);
  for (QPushButton* button : {reset_, apply_}) button->setEnabled(!is_unmodified());
}

void WhatIfPanel::show_status(const QString& status, std::optional<double> fraction) {
  status_->setText(status);
  progress_->setVisible(fraction.has_value());
  progress_->setValue(qRound(fraction.value_or(0) * kPercent));
}

void WhatIfPanel::show_preview(const std::optional<engine::CurvePoint>& preview) {
  preview_ = preview;
  show_points();
}

void WhatIfPanel::show_curve(const std::vector<engine::CurvePoint>& curve) {
  curve_ = curve;
  show_points();
}

void WhatIfPanel::show_points() {
  show_metrics(metric_labels_[0], &run_.record);
  show_metrics(metric_labels_[1], preview_ ? &preview_->record : nullptr);
  plot_->show_points(axis_, curve_, run_, preview_);
}

bool WhatIfPanel::is_dragging() const {
  return sparsity_->isSliderDown() || bits_->isSliderDown();
}

void WhatIfPanel::showEvent(QShowEvent* /*event*/) {
  emit interaction_changed();
}

void WhatIfPanel::hideEvent(QHideEvent* /*event*/) {
  emit interaction_changed();
}

}  // namespace espalier::views
