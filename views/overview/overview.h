#pragma once

#include <QScrollArea>

#include "core/config/run_record.h"
#include "views/common/selection.h"
#include "views/common/table.h"
#include "views/common/widgets.h"
#include "views/overview/layer_grid.h"
#include "views/overview/run_summary.h"

class QAction;
class QTabWidget;

namespace espalier::views {

/// One row per layer of `run`, in compression order.
Table make_layer_table(const RunRecord& run);
/// One row per ablation result of `run`.
Table make_ablation_table(const RunRecord& run);

/// Returns the index of the layer with the largest relative error among those that `ablation` restores, or -1.
int find_worst_layer(const RunRecord& run, const Ablation& ablation);

class BlockErrorPlot;
class RunSummary;
class SizeCurvePlot;
class TableView;

/// The Overview tab: the selected run's summary metrics and its per-block and per-layer errors.
class Overview : public QScrollArea {
  Q_OBJECT

 public:
  /// For Segment Anything, `quantizers` is shown instead of the ablation table.
  Overview(Selection& selection, QAction& run_ablation, QWidget* quantizers);

  /// Returns the index of the displayed protocol in the run's protocols, or -1.
  int get_protocol_index() const;
  void show_detail(const RunDetail& detail);

 signals:
  /// The owner responds by calling `show_detail`.
  void detail_requested();
  /// Requests opening the selected layer.
  void layer_activated();
  /// The user clicked this export size on the selected run's size curve.
  void size_selected(std::int64_t bytes);

 private:
  QLayout* make_layer_grid(LayerGrid::Rows rows);
  void add_expert_map();
  void add_layer_table();
  void add_ablation_table(QAction& run_ablation);
  void show_run();

  Selection& selection_;
  RunSummary* summary_;
  BlockErrorPlot* block_errors_;
  SizeCurvePlot* size_curve_;
  QTabWidget* tables_;
  TableView* layer_table_;
  TableView* ablation_table_;
  LazyRefresh refresh_{*this, [this] { show_run(); }};
  std::string shown_run_id_;
};

}  // namespace espalier::views
