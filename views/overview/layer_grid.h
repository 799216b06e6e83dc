#pragma once

#include <QWidget>
#include <map>
#include <string>
#include <vector>

#include "views/common/colors.h"
#include "views/common/selection.h"

namespace espalier::views {

/// A run's finished layers, with blocks as columns, colored by a selectable metric. A cell summarizes the layers of
/// one block that share a row.
class LayerGrid : public QWidget {
  Q_OBJECT

 public:
  /// What a row is. With `projections`, all experts share the row of their projection.
  enum class Rows { projections, experts };

  explicit LayerGrid(Selection& selection, Rows rows = Rows::projections);

  /// The titles are indexed like the argument of `set_color_mode`.
  QStringList get_color_mode_titles() const;
  void set_color_mode(int index);

  QColor get_layer_color(const LayerRecord& layer) const;
  QRectF get_layer_rect(const LayerRecord& layer) const;
  QSize sizeHint() const override;

 signals:
  void layer_activated();
  /// A cell of several experts was clicked, and its layer with the largest error is selected.
  void experts_activated();

 protected:
  bool event(QEvent* event) override;
  void paintEvent(QPaintEvent* event) override;
  void mouseMoveEvent(QMouseEvent* event) override;
  void mousePressEvent(QMouseEvent* event) override;

 private:
  struct GridCell {
    LayerRecord summary;  ///< Sums of the errors, and means of the sparsities and bits.
    int row = 0;
    int layer_count = 0;
    int worst_layer_index = 0;
    double output_second_moment = 0;
  };

  void show_run();
  void add_layer(const RunRecord& run, int layer_index);
  void fit_scale();
  /// Returns -1 if the grid does not show `layer`.
  int find_row(const LayerRecord& layer) const;
  QString describe_cell(const GridCell& cell) const;
  int get_row_height() const;
  int get_header_height() const;
  QRectF get_cell_rect(int block, int row) const;
  const GridCell* find_cell_at(const QPointF& position) const;
  void paint_legend(QPainter& painter) const;
  void paint_axes(QPainter& painter) const;

  Selection& selection_;
  Rows rows_;
  std::vector<std::string> row_labels_;
  std::map<std::pair<int, int>, GridCell> cells_;  ///< By block and row.
  int label_width_ = 0;
  int color_mode_index_ = 0;
  double low_ = 0;
  double high_ = 0;
  ColorScale scale_ = ColorScale::make_fraction_scale();
};

}  // namespace espalier::views
