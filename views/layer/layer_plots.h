#pragma once

#include "core/heatmap/layer_data.h"
#include "views/common/plot.h"
#include "views/layer/what_if_panel.h"

namespace espalier::views {

/// Histogram of a region's weights before and after compression, with the quantization levels, or of their errors.
class HistogramPlot : public Plot {
 public:
  HistogramPlot();

  void show_weights(const heatmaps::RegionSummary& summary);
  void show_errors(const heatmaps::RegionSummary& summary);

 protected:
  void apply_palette() override;

 private:
  void finalize_plot(const QString& title, const heatmaps::RegionSummary& summary);

  QCPGraph* level_lines_;
  QCPGraph* filled_;
  QCPGraph* outlined_;
};

/// Plots one layer's relative error against sparsity or bit width, with markers for the run and the preview.
class ErrorCurvePlot : public Plot {
 public:
  ErrorCurvePlot();

  void show_points(CurveAxis axis, const std::vector<engine::CurvePoint>& curve, const engine::CurvePoint& run,
                   const std::optional<engine::CurvePoint>& preview);

 protected:
  void apply_palette() override;

 private:
  QCPGraph* curve_;
  QCPGraph* run_;
  QCPGraph* preview_;
};

}  // namespace espalier::views
