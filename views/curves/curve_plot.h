#pragma once

#include <functional>

#include "views/common/plot.h"
#include "views/curves/curve_data.h"

namespace espalier::views {

/// Plots a `CurveSet` and circles the selected run's point.
class CurvePlot : public Plot {
 public:
  struct Content {
    CurveSet curve_set;
    CurveOptions options;
    QString protocol_title;
    QString baseline_title;  ///< Label of the reference model's line.
    bool is_logarithmic = false;
    std::string selected_run_id;
  };

  explicit CurvePlot(std::function<void(const std::string& run_id)> on_click);

  void show_content(Content content);
  /// Returns null if the run is not plotted.
  const RunPoint* find_point(const std::string& run_id) const;
  QPointF get_pixel_position(const RunPoint& point) const;

 protected:
  void apply_palette() override;
  void resizeEvent(QResizeEvent* event) override;
  void mouseMoveEvent(QMouseEvent* event) override;
  void mousePressEvent(QMouseEvent* event) override;

 private:
  void rebuild_plot();
  void add_curve(const Curve& curve, int index);
  QCPGraph* add_points(const std::vector<RunPoint>& points, const QColor& color);
  void add_baselines();
  QCPItemText* add_caption(const QString& text, Qt::Alignment alignment);
  void fit_axes();
  void wrap_legend();
  const RunPoint* find_nearest_point(const QPointF& position) const;

  std::function<void(const std::string&)> on_click_;
  Content content_;
};

}  // namespace espalier::views
