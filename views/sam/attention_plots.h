#pragma once

#include <qcustomplot.h>

#include <utility>
#include <vector>

#include "core/project/sam_statistics.h"
#include "views/common/plot.h"

namespace espalier::views {

/// Draws a line across the plot at each quantization level. Owned by the plot.
class LevelLines : public QCPLayerable {
 public:
  explicit LevelLines(QCPAxis& axis);

  /// `levels` must be sorted, ascending or descending.
  void set_levels(std::vector<double> levels) { levels_ = std::move(levels); }
  void set_color(const QColor& color) { color_ = color; }

 protected:
  QRect clipRect() const override { return axis_.axisRect()->rect(); }
  void applyDefaultAntialiasingHint(QCPPainter* painter) const override { painter->setAntialiasing(false); }
  void draw(QCPPainter* painter) override;

 private:
  QCPAxis& axis_;
  std::vector<double> levels_;
  QColor color_;
};

class LevelLines;

/// Histograms of the softmax output on a log axis, one per `AttentionKind`.
class SoftmaxDistributionPlot : public Plot {
 public:
  SoftmaxDistributionPlot();

  void show_attentions(const std::vector<AttentionRecord>& attentions);

 protected:
  void apply_palette() override;
};

/// Histogram of one attention's softmax output, with its quantization levels.
class SoftmaxLevelsPlot : public Plot {
 public:
  SoftmaxLevelsPlot();

  void show_attention(const AttentionRecord& attention);

 protected:
  void apply_palette() override;

 private:
  AttentionKind kind_ = AttentionKind::encoder;
  LevelLines* level_lines_;
  QCPTextElement* caption_;
};

/// Plots an attention's output error for each AGQ tau candidate, and highlights the selected tau.
class TauErrorPlot : public Plot {
 public:
  TauErrorPlot();

  void show_attention(const AttentionRecord& attention);

 protected:
  void apply_palette() override;

 private:
  QCPBars* candidate_bars_ = new QCPBars(xAxis, yAxis);
  QCPBars* selected_bar_ = new QCPBars(xAxis, yAxis);
};

}  // namespace espalier::views
