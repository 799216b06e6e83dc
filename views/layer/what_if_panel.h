#pragma once

#include <QWidget>
#include <array>

#include "core/api/layer_preview.h"
#include "core/heatmap/layer_data.h"

class QComboBox;
class QLabel;
class QProgressBar;
class QPushButton;

namespace espalier::views {

class BitsSlider;
class ErrorCurvePlot;
class LabeledSlider;

enum class CurveAxis { sparsity, bits };

/// The What if sliders and their results. The owner runs the solver.
class WhatIfPanel : public QWidget {
  Q_OBJECT

 public:
  WhatIfPanel();

  /// Resets the controls to this layer's settings in the run.
  void show_layer(const LayerRecord& layer, const LayerConfig& layer_config, const MethodInfo& method);
  /// Also shows a progress bar if `fraction` is set.
  void show_status(const QString& status, std::optional<double> fraction = {});
  void show_preview(const std::optional<engine::CurvePoint>& preview);
  void show_curve(const std::vector<engine::CurvePoint>& curve);

  const engine::LayerSetting& get_setting() const { return setting_; }
  bool is_unmodified() const { return setting_ == run_.setting; }
  /// Returns the axis of the most recently moved slider.
  CurveAxis get_axis() const { return axis_; }
  bool is_dragging() const;

 signals:
  void setting_changed();
  /// A slider was released, or the panel was shown or hidden.
  void interaction_changed();
  void apply_requested();

 protected:
  void showEvent(QShowEvent* event) override;
  void hideEvent(QHideEvent* event) override;

 private:
  QLayout* make_metric_grid();
  void change_setting(const engine::LayerSetting& setting, CurveAxis axis);
  void apply_sparsity_controls();
  void show_setting();
  void show_points();

  QComboBox* pattern_selector_;
  LabeledSlider* sparsity_ = nullptr;
  BitsSlider* bits_ = nullptr;
  QLabel* status_;
  QProgressBar* progress_;
  std::array<std::array<QLabel*, 3>, 2> metric_labels_{};  ///< [0] is the run, [1] is the preview.
  ErrorCurvePlot* plot_;
  QPushButton* reset_;
  QPushButton* apply_;

  engine::CurvePoint run_;
  engine::LayerSetting setting_;
  CurveAxis axis_ = CurveAxis::sparsity;
  std::optional<engine::CurvePoint> preview_;
  std::vector<engine::CurvePoint> curve_;
};

}  // namespace espalier::views
