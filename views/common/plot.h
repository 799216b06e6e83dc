#pragma once

#include <qcustomplot.h>

#include "views/common/colors.h"

namespace espalier::views {

/// Base class of all plots. Tracks the palette and device pixel ratio, and registers itself as an exportable figure.
/// The legend is hidden by default. Headers that app/ includes must not include this header.
class Plot : public QCustomPlot {
 public:
  /// `title` is drawn above the plot and names the exported figure.
  explicit Plot(const QString& title);

  void set_title(const QString& title);
  /// Shows the legend as one row to the right of the title, where it covers no data.
  void move_legend_to_header();
  /// Returns the layout below the title. It initially holds `axisRect()` at (0, 0).
  QCPLayoutGrid& get_body_layout() const { return *body_; }

  QColor get_series_color(int index) const { return get_palette_series_color(index, palette()); }
  /// Color of text and markers that belong to no series.
  QColor get_text_color() const { return palette().text().color(); }
  QColor get_muted_color() const { return palette().placeholderText().color(); }

 protected:
  /// Applies the palette to the title, legend, axes and color bars. Called before the first show and on each palette
  /// change. Override it to color the series, and call it after adding axes.
  virtual void apply_palette();

  bool event(QEvent* event) override;

 private:
  void style_axis(QCPAxis& axis) const;

  QCPTextElement* title_;
  QCPLayoutGrid* header_ = new QCPLayoutGrid;
  QCPLayoutGrid* body_ = new QCPLayoutGrid;
};

/// Sets a logarithmic or linear scale and a matching ticker on `axis`.
void set_logarithmic(QCPAxis& axis, bool is_logarithmic);

}  // namespace espalier::views
