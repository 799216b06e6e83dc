#pragma once

#include <QStackedWidget>
#include <QWidget>

#include "views/common/selection.h"
#include "views/layer/heatmap_renderer.h"

class QCheckBox;
class QComboBox;
class QLabel;
class QLineEdit;

namespace espalier::views {

class InteractiveHeatmap;

/// Shows a heatmap of the selected region, or a message. The owner renders frames on `render_requested`.
class HeatmapDisplay : public QStackedWidget {
  Q_OBJECT

 public:
  explicit HeatmapDisplay(Selection& selection);

  void show_content(HeatmapContent content);
  /// Keeps the previous frame, titled "Loading…", until the next `show_content`.
  void show_loading();
  void show_message(const QString& message);
  void set_scale(const ColorScaleOptions& scale);
  void set_hovered_weight(const std::optional<heatmaps::Position>& weight);

  /// Returns nullopt if the frame is up to date or the widget is not visible.
  std::optional<RenderRequest> get_pending_request() const;
  void show_frame(const HeatmapFrame& frame);
  const HeatmapFrame& get_frame() const;
  /// Whether the frame matches the current content, region and size.
  bool is_up_to_date() const;

  /// Returns the widget rectangle in which the region is drawn.
  QRect get_heatmap_rect() const;
  /// Whether a heatmap is visible. Precondition of `zoom_by` and `zoom_to_weight`.
  bool can_zoom() const;
  void zoom_by(double factor);
  void zoom_to_weight(const heatmaps::Position& weight);

 signals:
  void render_requested();
  void frame_shown();
  /// Forwarded from `InteractiveHeatmap`.
  void cell_hovered(const espalier::heatmaps::Region& cell);
  void cell_clicked(const espalier::heatmaps::Region& cell);

 protected:
  void showEvent(QShowEvent* event) override;

 private:
  RenderRequest make_request() const;
  void sync_with_selection();

  Selection& selection_;
  InteractiveHeatmap* heatmap_;
  QLabel* message_;
  std::shared_ptr<const HeatmapContent> content_;
  ColorScaleOptions scale_;
  QSize heatmap_size_;
};

/// One pane of the Layer view: a selectable heatmap with its color scale controls.
class HeatmapPane : public QWidget {
 public:
  /// Until the user selects a kind, shows the first of `default_kinds` that the layer has. `name` is the prefix of the
  /// controls' object names.
  HeatmapPane(Selection& selection, const QString& name, std::vector<heatmaps::HeatmapKind> default_kinds);

  HeatmapDisplay& get_display() const { return *display_; }
  /// Draws a line every `group_line_period` columns; 0 disables the lines.
  void show_selected_data(std::int64_t group_line_period);

 private:
  heatmaps::HeatmapKind get_kind() const;
  void reset_range();
  void apply_scale();
  void show_range();

  Selection& selection_;
  std::vector<heatmaps::HeatmapKind> default_kinds_;
  std::int64_t group_line_period_ = 0;
  QComboBox* kind_selector_;
  QCheckBox* logarithmic_;
  QLineEdit* low_field_;
  QLineEdit* high_field_;
  HeatmapDisplay* display_;
};

}  // namespace espalier::views
