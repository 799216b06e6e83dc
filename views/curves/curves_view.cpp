#include "views/curves/curves_view.h"

#include <QBoxLayout>
#include <QCheckBox>
#include <QComboBox>
#include <QSplitter>
#include <algorithm>

#include "views/common/format.h"
#include "views/common/table.h"
#include "views/curves/curve_plot.h"

namespace espalier::views {
namespace {

constexpr int kHashPrefixLength = 6;

QComboBox* make_combo_box(const char* name, const QString& help) {
  auto* combo_box = new QComboBox;
  combo_box->setObjectName(name);
  combo_box->setToolTip(escape_tooltip(help));
  combo_box->setSizeAdjustPolicy(QComboBox::AdjustToContents);
  return combo_box;
}

}  // namespace

CurvesView::CurvesView(const std::vector<RunRecord>& runs, Selection& selection)
    : runs_(runs),
      selection_(selection),
      score_selector_(make_combo_box("curve_score", "Metric on the y axis. Error bars span ±1 standard error.")),
      cost_selector_(
          make_combo_box("curve_cost",
                         "File size is the size of the runtime's export, or of the packed export if no runtime is set. "
                         "Model size is the parameter count in millions, and connects one recipe across models.")),
      protocol_selector_(
          make_combo_box("curve_protocol",
                         "Metrics are comparable only on the same tokens or images, so one evaluation is plotted at "
                         "a time. Models with different tokenizers never share an evaluation.")),
      logarithmic_(new QCheckBox("Log scale")),
      plot_(new CurvePlot([this](const std::string& id) {
        select_run(id);
        emit run_activated();
      })),
      point_table_(new TableView("curve_points", "Curve points")) {
  build_layout();
  for (QComboBox* combo_box : {score_selector_, cost_selector_, protocol_selector_})
    connect(combo_box, &QComboBox::activated, this, &CurvesView::refresh);
  connect(cost_selector_, &QComboBox::activated, this, [this] { is_cost_user_selected_ = true; });
  connect(logarithmic_, &QCheckBox::clicked, this, &CurvesView::refresh);
  connect(&selection, &Selection::run_changed, this, &CurvesView::refresh);
  connect(point_table_, &TableView::row_selected, this, [this](int row) { select_run(row_run_ids_[row]); });
  connect(point_table_, &TableView::row_activated, this, &CurvesView::run_activated);
}

void CurvesView::build_layout() {
  logarithmic_->setObjectName("curve_log");
  protocol_selector_->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
  protocol_selector_->setMaximumWidth(420);
  note_->setObjectName("curve_note");
  note_->setForegroundRole(QPalette::PlaceholderText);
  placeholder_->setObjectName("no_curves");
  placeholder_->setAlignment(Qt::AlignCenter);
  placeholder_->setWordWrap(true);
  plot_->setMinimumHeight(240);

  auto* controls = new QHBoxLayout;
  controls->addWidget(score_selector_);
  controls->addWidget(make_plain_label("vs."));
  controls->addWidget(cost_selector_);
  controls->addWidget(make_plain_label("on"));
  controls->addWidget(protocol_selector_, 1);
  controls->addWidget(logarithmic_);
  controls->addStretch();
  auto* splitter = new QSplitter(Qt::Vertical);
  splitter->setObjectName("curves_split");
  splitter->addWidget(plot_);
  splitter->addWidget(point_table_);
  splitter->setSizes({3000, 1000});

  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins(6, 6, 6, 2);
  layout->addLayout(controls);
  layout->addWidget(note_);
  layout->addWidget(placeholder_, 1);
  layout->addWidget(splitter, 1);
}

std::optional<QPoint> CurvesView::get_pixel_position(const std::string& run_id) const {
  const RunPoint* point = plot_->find_point(run_id);
  return point ? std::optional(plot_->get_pixel_position(*point).toPoint()) : std::nullopt;
}

void CurvesView::select_run(const std::string& id) {
  const auto found = std::ranges::find(runs_, id, &RunRecord::id);
  if (found != runs_.end()) selection_.set_run(*found);
}

void CurvesView::populate_axis_selectors(ModelKind kind) {
  if (std::exchange(kind_, kind) == kind) return;
  score_selector_->clear();
  cost_selector_->clear();
  for (const QualityMetric score : get_quality_metrics(kind)) score_selector_->addItem(get_axis_title(score));
  for (const CostMetric cost : get_cost_metrics(kind))
    cost_selector_->addItem(get_axis_title(cost), static_cast<int>(cost));
  logarithmic_->setChecked(kind == ModelKind::language);
  is_cost_user_selected_ = false;
}

void CurvesView::populate_protocols(const RunRecord& selected) {
  QString selected_key = protocol_selector_->currentData().toString();
  // When the selected run changes, switch to one of its protocols as soon as it has one.
  const std::vector<EvalProtocol> run_protocols = get_protocols(selected);
  if (!run_protocols.empty() && std::exchange(last_run_id_, selected.id) != selected.id &&
      !std::ranges::contains(run_protocols, selected_key, &EvalProtocol::key)) {
    selected_key = run_protocols.front().key;
  }
  protocol_selector_->clear();
  for (const RunRecord& run : runs_) {
    if (run.kind != selected.kind) continue;
    for (const EvalProtocol& protocol : get_protocols(run)) {
      if (protocol_selector_->findData(protocol.key) >= 0) continue;
      const bool has_duplicate_title = protocol_selector_->findText(protocol.title) >= 0;
      protocol_selector_->addItem(
          protocol.title + (has_duplicate_title ? ", " + protocol.key.left(kHashPrefixLength) : QString()),
          protocol.key);
    }
  }
  protocol_selector_->setCurrentIndex(std::max(0, protocol_selector_->findData(selected_key)));
}

void CurvesView::select_default_cost() {
  if (is_cost_user_selected_) return;
  const bool is_any_pruned = std::ranges::any_of(
      runs_, [this](const RunRecord& run) { return run.kind == kind_ && run.recipe.sparsity.has_value(); });
  cost_selector_->setCurrentIndex(
      cost_selector_->findData(static_cast<int>(is_any_pruned ? CostMetric::sparsity : CostMetric::bits)));
}

void CurvesView::show_curves() {
  const RunRecord* selected = selection_.get_run();
  if (!selected) return;
  populate_axis_selectors(selected->kind);
  populate_protocols(*selected);
  select_default_cost();
  const CurveOptions options{protocol_selector_->currentData().toString(),
                             static_cast<CostMetric>(cost_selector_->currentData().toInt()),
                             get_quality_metrics(selected->kind).at(score_selector_->currentIndex())};
  const CurveSet curve_set = collect_curves(runs_, options);
  show_point_table(curve_set, options);
  plot_->show_content(
      {curve_set, options, protocol_selector_->currentText(), "reference", logarithmic_->isChecked(), selected->id});

  const auto omitted_count = std::ssize(runs_) - std::ssize(row_run_ids_);
  QString note = "Click a point to open its run. Run > Sweep adds multiple runs.";
  if (omitted_count > 0) note += " Not plotted (metric missing): " + format_count_with_noun(omitted_count, "run") + '.';
  note_->show_text(note);
  placeholder_->setText(protocol_selector_->count() == 0
                            ? "Each evaluated run is plotted as a point.\nUse Run > Sweep to produce a full curve."
                            : "This metric requires annotations. Pass a COCO file to Run > Evaluate.");
  placeholder_->setVisible(curve_set.curves.empty());
  note_->setVisible(!curve_set.curves.empty());
  plot_->parentWidget()->setVisible(!curve_set.curves.empty());
}

void CurvesView::show_point_table(const CurveSet& curve_set, const CurveOptions& options) {
  constexpr int kScoreColumn = 4;
  const QString error_help = "One standard error from the mean, over sequences or images.";
  Table table{{{"Curve", "Runs whose recipes differ only in the x-axis quantity.", true},
               {"Run", "Double-click a row to open the run.", true},
               {"Model", "The run's source model.", true},
               {get_axis_title(options.cost), "The x coordinate."},
               {get_axis_title(options.score), "The y coordinate."},
               {"Low", error_help},
               {"High", error_help}}};
  row_run_ids_.clear();
  for (const Curve& curve : curve_set.curves) {
    for (const RunPoint& point : curve.points) {
      row_run_ids_.push_back(point.run_id);
      table.rows.push_back({{curve.label},
                            {point.title},
                            {point.model},
                            make_number_cell(point.cost),
                            make_number_cell(point.score),
                            make_number_cell(point.low),
                            make_number_cell(point.high)});
    }
  }
  table.add_bars(kScoreColumn);
  point_table_->show_table(std::move(table));
  point_table_->highlight_row(
      static_cast<int>(std::ranges::find(row_run_ids_, selection_.get_run()->id) - row_run_ids_.begin()));
}

}  // namespace espalier::views
