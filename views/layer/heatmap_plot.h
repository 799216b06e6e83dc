#pragma once

#include <qcustomplot.h>

#include <QStaticText>
#include <optional>

#include "views/common/plot.h"
#include "views/common/selection.h"
#include "views/layer/heatmap_renderer.h"

namespace espalier::views {

/// Legend for a tile's colors: one gradient, one gradient per sign, or one swatch per category.
class ColorBar : public QCPAxisRect {
 public:
  explicit ColorBar(QCustomPlot* plot);

  void set_scale(const TileImage& tile, const HeatmapStyle& style);

 protected:
  void draw(QCPPainter* painter) override;

 private:
  ColorScale scale_ = ColorScale::make_fraction_scale();
  std::span<const HeatmapCategory> categories_;
  bool is_diverging_ = false;
};

/// Draws a `HeatmapFrame` in an axis rectangle. Replaces QCPColorMap, which stores a double and a pixel per weight.
class TileLayer : public QCPLayerable {
 public:
  explicit TileLayer(QCPAxisRect* area);

  /// Returns the minimum cell size, in pixels, at which value labels are drawn.
  QSize get_text_size() const;

  HeatmapFrame frame;
  QRectF region;
  std::optional<heatmaps::Position> selected_weight;
  std::optional<heatmaps::Position> hovered_weight;

 protected:
  QRect clipRect() const override { return area_->rect(); }
  void applyDefaultAntialiasingHint(QCPPainter* painter) const override { painter->setAntialiasing(false); }
  void draw(QCPPainter* painter) override;

 private:
  void draw_tile(QPainter& painter, const TileImage& tile, const QTransform& to_pixels) const;
  void draw_cell_borders(QPainter& painter, const QTransform& to_pixels) const;
  void draw_group_lines(QPainter& painter, const QTransform& to_pixels) const;
  void draw_value_labels(QPainter& painter, const QTransform& to_pixels);
  const QStaticText& get_cached_label(const QString& text);

  QCPAxisRect* area_;
  QFont font_;
  /// Text layout is much slower than drawing, and panning redraws the same labels.
  QHash<QString, QStaticText> label_cache_;
};

class ColorBar;
class TileLayer;

/// Draws one heatmap of a layer with a color bar and marginal plots (input magnitudes, row and column profiles).
/// Does not handle user input.
class HeatmapPlot : public Plot {
 public:
  HeatmapPlot();

  void show_frame(const HeatmapFrame& frame);
  void show_region(const QRectF& region);
  /// The selected and hovered weights are outlined.
  void set_selected_weight(const std::optional<heatmaps::Position>& weight);
  void set_hovered_weight(const std::optional<heatmaps::Position>& weight);

  const HeatmapFrame& get_frame() const;
  /// Returns the widget rectangle in which the region is drawn.
  QRect get_heatmap_rect() const;
  /// Returns the minimum cell size, in pixels, at which value labels are drawn.
  QSize get_text_size() const;

 protected:
  void apply_palette() override;

 private:
  void build_layout();
  void show_profiles(const HeatmapFrame& frame);

  ColorBar* color_bar_;
  QCPAxisRect* heatmap_rect_;
  TileLayer* tiles_;
  QCPGraph* input_magnitudes_;
  QCPGraph* column_profile_;
  QCPGraph* row_profile_;
};

/// Adds pan and zoom. They modify the `Selection` region, which keeps all heatmaps synchronized.
class InteractiveHeatmap : public HeatmapPlot {
  Q_OBJECT

 public:
  explicit InteractiveHeatmap(Selection& selection);

  /// Whether the frame has the selected layer's shape. May be false while another layer loads.
  bool matches_selected_layer() const;
  /// Zooms around the center. `factor` > 1 zooms in.
  void zoom_by(double factor);
  /// Centers on `weight` at a zoom level at which value labels are drawn.
  void zoom_to_weight(const heatmaps::Position& weight);

 signals:
  /// `cell` is the weights under the cursor: several if downsampled, one if zoomed in, empty outside the heatmap.
  void cell_hovered(const espalier::heatmaps::Region& cell);
  void cell_clicked(const espalier::heatmaps::Region& cell);

 protected:
  void mousePressEvent(QMouseEvent* event) override;
  void mouseMoveEvent(QMouseEvent* event) override;
  void mouseReleaseEvent(QMouseEvent* event) override;
  void mouseDoubleClickEvent(QMouseEvent* event) override;
  void wheelEvent(QWheelEvent* event) override;
  void keyPressEvent(QKeyEvent* event) override;
  void leaveEvent(QEvent* event) override;

 private:
  struct DragState {
    QPointF pixel;
    QPointF weight;
    bool has_moved = false;
  };

  QPointF to_weight_coordinates(const QPointF& pixel) const;
  heatmaps::Region get_cell_at(const QPointF& pixel) const;
  void zoom_around(const QPointF& weight, double factor);
  void move_selected_weight(const QPoint& step);

  Selection& selection_;
  std::optional<DragState> drag_;
};

}  // namespace espalier::views
