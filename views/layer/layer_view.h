#pragma once

#include <QWidget>
#include <array>

#include "core/heatmap/heatmap.h"
#include "views/common/widgets.h"
#include "views/layer/heatmap_display.h"

class QCheckBox;
class QLabel;

namespace espalier::views {

/// The Layer tab: two selectable heatmaps of the selected layer, side by side.
class LayerView : public QWidget {
 public:
  explicit LayerView(Selection& selection);

  std::array<HeatmapDisplay*, 2> get_displays() const { return {&panes_[0]->get_display(), &panes_[1]->get_display()}; }

 protected:
  void showEvent(QShowEvent* event) override;

 private:
  QLayout* make_controls();
  void show_selected_data();
  /// Returns the weight in `cell` with the largest value, or with the largest error if the heatmap is mean-pooled.
  std::optional<heatmaps::Position> get_representative_weight(const HeatmapDisplay& display,
                                                              const heatmaps::Region& cell) const;
  /// Shows the values of the `hovered` weight, or of the selected weight if it is unset.
  void show_readout(const std::optional<heatmaps::Position>& hovered);

  /// Returns null if neither pane shows a heatmap.
  HeatmapDisplay* find_zoomable_display() const;
  void zoom_to_selected_weight();
  void zoom_to_worst_weight();
  void zoom_to_next_worst_channel();

  Selection& selection_;
  std::array<HeatmapPane*, 2> panes_;
  QCheckBox* group_lines_;
  ElidedLabel* readout_ = new ElidedLabel;
  std::size_t next_channel_index_ = 0;
};

/// Shows where the selected layer's masks in two runs differ, as a heatmap and as fractions. The owner compares them.
class MaskDifferenceView : public QWidget {
 public:
  explicit MaskDifferenceView(Selection& selection);

 protected:
  HeatmapDisplay& get_display() const { return *display_; }
  void show_difference(const heatmaps::MaskDifference& difference, const LayerRecord& layer);
  void show_message(const QString& message);

 private:
  HeatmapDisplay* display_;
  std::vector<QLabel*> fraction_labels_;  ///< One per category of the heatmap style.
};

}  // namespace espalier::views
