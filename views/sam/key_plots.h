#pragma once

#include <array>
#include <functional>

#include "core/common/kernel_density.h"
#include "core/project/sam_statistics.h"
#include "views/common/plot.h"
#include "views/sam/attention_views.h"

namespace espalier::views {

/// Plots the density of an attention's key activations and its peaks. The height threshold is a draggable line, and
/// the distance threshold is a draggable band around the highest peak.
class KeyDensityPlot : public Plot {
 public:
  /// `is_new_drag` is true for the first change after the mouse press.
  using DragCallback = std::function<void(const PeakThresholds& thresholds, bool is_new_drag)>;

  explicit KeyDensityPlot(DragCallback on_drag);

  void show_density(const QString& attention, const Density& density);
  void set_thresholds(const PeakThresholds& thresholds);

 protected:
  void apply_palette() override;
  void mousePressEvent(QMouseEvent* event) override;
  void mouseMoveEvent(QMouseEvent* event) override;
  void mouseReleaseEvent(QMouseEvent* event) override;

 private:
  enum class Handle { none, height, distance };

  Handle get_handle_at(const QPointF& point) const;
  double get_sample_spacing() const { return density_.get_position(1) - density_.get_position(0); }
  void drag_handle(const QPointF& point);
  void update_markers();

  DragCallback on_drag_;
  Density density_;
  PeakThresholds thresholds_;
  double band_center_ = 0;
  Handle active_handle_ = Handle::none;
  bool has_dragged_ = false;

  QCPGraph* curve_ = addGraph();
  QCPGraph* rejected_peaks_ = addGraph();
  QCPGraph* peaks_ = addGraph();
  QCPItemRect* distance_band_ = new QCPItemRect(this);
  QCPItemStraightLine* height_line_ = new QCPItemStraightLine(this);
  QCPItemText* distance_label_ = new QCPItemText(this);
  QCPItemText* height_label_ = new QCPItemText(this);
};

class LevelLines;

/// Plots keys or queries before and after folding: per-channel ranges colored by the sign of the mean, the
/// quantization levels, and the density over all channels.
class FoldingPlot : public Plot {
 public:
  explicit FoldingPlot(const QString& tensor_name);

  void show_distributions(const ActivationDistribution& before, const ActivationDistribution& after, bool is_folded);

 protected:
  void apply_palette() override;
  /// Shows the range and mean of the hovered channel in a tooltip.
  void mouseMoveEvent(QMouseEvent* event) override;

 private:
  struct Panel {
    QCPTextElement* caption = nullptr;
    QCPAxisRect* channels = nullptr;
    QCPAxisRect* pooled = nullptr;
    LevelLines* level_lines = nullptr;
    QCPGraph* density = nullptr;
    std::array<QCPGraph*, 2> means{};  ///< [0] is channels with mean >= 0, [1] is channels with mean < 0.
    std::array<QCPErrorBars*, 2> ranges{};
    ActivationDistribution distribution;
  };

  Panel add_panel(int row, QCPMarginGroup& margins);
  static void populate_panel(Panel& panel, const QString& caption_prefix, const ActivationDistribution& distribution);

  std::array<Panel, 2> panels_;
};

}  // namespace espalier::views
