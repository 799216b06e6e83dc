#pragma once

#include <QWidget>

#include "core/project/sam_statistics.h"
#include "views/common/selection.h"

class QDoubleSpinBox;
class QLabel;
class QLayout;
class QSpinBox;

namespace espalier::views {

/// BIG's thresholds: the height and distance arguments of `find_peaks`.
struct PeakThresholds {
  double height = 0;
  int distance = 1;

  bool operator==(const PeakThresholds&) const = default;
};

class AttentionList;
class SoftmaxDistributionPlot;

/// Shows the distribution of the softmax output and its AGQ quantization.
class AttentionView : public QWidget {
 public:
  enum ColumnIndex { name, bits, tau, error };

  explicit AttentionView(Selection& selection);

  void show_statistics(const QuantizerStatistics& statistics);

 private:
  SoftmaxDistributionPlot* kinds_plot_;
  AttentionList* list_ = nullptr;
};

class KeyDensityPlot;
class FoldingPlot;

/// Shows which attentions have bimodal keys under BIG's thresholds, and the effect of folding on keys and queries.
class KeysView : public QWidget {
  Q_OBJECT

 public:
  enum ColumnIndex { name, peaks, bimodal, folded };

  explicit KeysView(Selection& selection);

  void show_statistics(const QuantizerStatistics& statistics);
  void set_thresholds(const PeakThresholds& thresholds);

 signals:
  /// `is_new_undo_step` is false while a drag or typing continues.
  void thresholds_edited(const espalier::views::PeakThresholds& thresholds, bool is_new_undo_step);

 private:
  QLayout* make_controls();
  void show_attention(const AttentionRecord& attention);
  void edit_thresholds(const PeakThresholds& thresholds, bool is_new_undo_step);
  void classify_keys();

  PeakThresholds thresholds_;
  AttentionList* list_;
  KeyDensityPlot* density_plot_;
  FoldingPlot* keys_plot_;
  FoldingPlot* queries_plot_;
  QLabel* bimodal_count_label_;
  QDoubleSpinBox* height_;
  QSpinBox* distance_;
};

}  // namespace espalier::views
