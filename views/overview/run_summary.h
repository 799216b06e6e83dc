#pragma once

#include <QString>
#include <QWidget>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/config/run_record.h"
#include "core/project/run_analysis.h"
#include "views/common/selection.h"
#include "views/common/widgets.h"

class QComboBox;

namespace espalier::views {

/// Data that the Overview needs in addition to the `RunRecord`.
struct RunDetail {
  std::map<std::string, double> output_errors;  ///< See EvaluationDetail.
  double bit_operation_ratio = 0;               ///< See `QuantizerStatistics`.
  std::vector<SizeCurvePoint> size_curve;
};

/// One summary metric of a run.
struct MetricCard {
  QString name;
  QString title;
  QString help;
  std::optional<double> number;  ///< Unset if not measured.
  QString value_text = "–";
  QString detail;
};

/// Returns the cards that apply to the run's model. `protocol_index` indexes `get_protocols(run)`, or is -1 for none.
std::vector<MetricCard> make_metric_cards(const RunRecord& run, int protocol_index, const RunDetail& detail);

/// Returns one sentence each on exportability, weight formats, measured speeds and discarded weights.
QStringList get_run_remarks(const RunRecord& run);

class MetricCardWidget;

/// Shows the selected run's main metrics against the reference model, and their evaluation protocol.
class RunSummary : public QWidget {
  Q_OBJECT

 public:
  explicit RunSummary(const Selection& selection);

  /// Returns an index into the run's protocols, or -1.
  int get_protocol_index() const;
  void show_detail(const RunDetail& detail);

 signals:
  void protocol_changed();

 private:
  void show_run();
  void populate_protocols(const RunRecord& run);
  void show_metrics();

  const Selection& selection_;
  RunDetail detail_;
  std::string last_run_id_;
  ElidedLabel* title_ = new ElidedLabel;
  ElidedLabel* subtitle_ = new ElidedLabel;
  ElidedLabel* notes_ = new ElidedLabel;
  QLabel* failure_ = make_warning_label();
  std::vector<MetricCardWidget*> cards_;
  QLabel* protocol_label_ = make_plain_label("Evaluated on");
  QComboBox* protocol_selector_;
  ElidedLabel* caveat_ = new ElidedLabel;
  QLabel* remarks_ = make_plain_label();
};

}  // namespace espalier::views
