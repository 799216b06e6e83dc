#pragma once

#include <functional>

#include "core/project/run_analysis.h"
#include "views/common/plot.h"

namespace espalier::views {

/// Plots the KL that allocation predicts against the export size.
class SizeCurvePlot : public Plot {
 public:
  /// A click calls `on_size_selected` with the bytes of the nearest point.
  explicit SizeCurvePlot(std::function<void(std::int64_t)> on_size_selected);

  /// Marks the last point within `size_limit`.
  void show_curve(std::vector<SizeCurvePoint> curve, std::int64_t size_limit);

 protected:
  void apply_palette() override;
  void mouseMoveEvent(QMouseEvent* event) override;
  void mousePressEvent(QMouseEvent* event) override;

 private:
  const SizeCurvePoint& find_nearest_point(const QMouseEvent& event) const;

  std::function<void(std::int64_t)> on_size_selected_;
  std::vector<SizeCurvePoint> points_;
  QCPGraph* curve_;
  QCPGraph* run_marker_;
  QCPGraph* hover_marker_;
};

}  // namespace espalier::views
