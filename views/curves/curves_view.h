#pragma once

#include <QWidget>
#include <span>

#include "views/common/selection.h"
#include "views/common/widgets.h"
#include "views/curves/curve_data.h"

class QCheckBox;
class QComboBox;

namespace espalier::views {

class CurvePlot;
class TableView;

/// The Curves tab: quality versus cost for each method, over runs with the same evaluation protocol.
class CurvesView : public QWidget {
  Q_OBJECT

 public:
  /// `runs` must outlive the view. Call `refresh` after it changes.
  CurvesView(const std::vector<RunRecord>& runs, Selection& selection);

  void refresh() { refresh_.request_refresh(); }
  /// Returns the run's point in plot widget coordinates, or nullopt if the run is not plotted.
  std::optional<QPoint> get_pixel_position(const std::string& run_id) const;

 signals:
  /// Requests opening the selected run.
  void run_activated();

 private:
  void build_layout();
  void select_run(const std::string& id);
  void populate_axis_selectors(ModelKind kind);
  void populate_protocols(const RunRecord& selected);
  void select_default_cost();
  void show_curves();
  void show_point_table(const CurveSet& curve_set, const CurveOptions& options);

  const std::vector<RunRecord>& runs_;
  Selection& selection_;
  std::optional<ModelKind> kind_;
  std::string last_run_id_;
  bool is_cost_user_selected_ = false;
  QComboBox* score_selector_;
  QComboBox* cost_selector_;
  QComboBox* protocol_selector_;
  QCheckBox* logarithmic_;
  CurvePlot* plot_;
  QLabel* placeholder_ = make_muted_label();
  ElidedLabel* note_ = new ElidedLabel;
  TableView* point_table_;
  std::vector<std::string> row_run_ids_;
  LazyRefresh refresh_{*this, [this] { show_curves(); }};
};

}  // namespace espalier::views
