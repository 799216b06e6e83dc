#pragma once

#include <QTimer>
#include <QTreeWidget>
#include <QWidget>
#include <map>

#include "core/heatmap/heatmap.h"
#include "core/heatmap/layer_data.h"
#include "views/common/selection.h"
#include "views/common/widgets.h"

class QComboBox;
class QToolButton;

namespace espalier::views {

/// Sets the region to the full length of `channel` plus its neighbors, and selects its largest-error weight.
void zoom_to_channel(Selection& selection, const heatmaps::Channel& channel);

/// Lists the selected layer's channels with the largest error. Selecting a row zooms to that channel.
class ChannelList : public QTreeWidget {
  Q_OBJECT

 public:
  explicit ChannelList(Selection& selection);

  QSize sizeHint() const override;
  QSize minimumSizeHint() const override { return sizeHint(); }

 signals:
  void channel_selected();

 private:
  void populate_channels();
  void select_channel(QTreeWidgetItem* item);

  Selection& selection_;
  std::vector<heatmaps::Channel> channels_;
};

class HistogramPlot;

/// Statistics of the selected layer, weight and region. The owner computes the region summary.
class SelectionPanel : public QWidget {
  Q_OBJECT

 public:
  explicit SelectionPanel(Selection& selection);

  void show_summary(const heatmaps::RegionSummary& summary);

 signals:
  /// The region or its data changed, so any summary in progress is stale.
  void summary_invalidated();
  /// Emitted once the region has not changed for the debounce interval.
  void summary_requested();
  /// A user action requires the Layer view to be shown.
  void layer_view_requested();

 protected:
  void showEvent(QShowEvent* event) override;

 private:
  QLayout* make_layer_section();
  QLayout* make_weight_section();
  QLayout* make_region_section();
  void show_layer();
  void show_weight();
  void sync_region();
  void show_histogram();

  Selection& selection_;
  ElidedLabel* name_ = new ElidedLabel;
  QLabel* shape_ = nullptr;
  QLabel* sparsity_ = nullptr;
  QLabel* bits_ = nullptr;
  QLabel* relative_error_ = nullptr;

  QLabel* position_ = make_heading_label();
  QToolButton* zoom_button_;
  std::map<heatmaps::HeatmapKind, QLabel*> value_labels_;
  QLabel* input_rms_ = nullptr;
  QLabel* quant_scale_ = nullptr;

  ElidedLabel* extent_ = new ElidedLabel;
  QLabel* region_sparsity_ = nullptr;
  QLabel* region_error_ = nullptr;
  QComboBox* histogram_kinds_;
  HistogramPlot* histogram_;
  heatmaps::RegionSummary summary_;
  QTimer debounce_timer_;
};

}  // namespace espalier::views
