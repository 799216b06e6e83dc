#include "app/gui/workspace/run_list.h"

#include <QGridLayout>
#include <QIcon>
#include <QListWidget>
#include <QToolButton>
#include <algorithm>

#include "app/gui/workspace/job_runner.h"
#include "app/gui/workspace/workspace.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::gui {
namespace {

using views::to_qstring;

struct RunStatusDisplay {
  const char* icon;
  QString text;
};

RunStatusDisplay get_status_display(const RunRecord& run, bool is_running) {
  const QString block_progress = QString("%1 of %2 blocks").arg(run.get_finished_block_count()).arg(run.block_count);
  if (is_running)
    return {":/icons/running.svg", run.state == RunState::done ? "Evaluating" : "Running, " + block_progress};
  // A partial run was either stopped or is being written by another process.
  if (run.state == RunState::partial) return {":/icons/stopped.svg", "Unfinished, " + block_progress};
  if (run.state == RunState::failed) return {":/icons/failed.svg", "Failed"};

  if (run.evaluations.empty()) return {":/icons/done.svg", "Done, not evaluated"};
  return {":/icons/done.svg", "Done, " + to_qstring(format_headline(run.evaluations.front()))};
}

QString format_run_details(const RunRecord& run) {
  QStringList lines{"Run " + to_qstring(run.id) + ", " + views::format_creation_time(run),
                    to_qstring(format_recipe(run.recipe)), to_qstring(run.model.name), to_qstring(run.failure_reason)};
  if (const auto protocols = views::get_protocols(run); !protocols.empty())
    lines.append("Evaluated on " + protocols[0].title);
  lines.append(to_qstring(run.notes));
  lines.removeAll(QString());
  return lines.join('\n');
}

constexpr int kJobIndexRole = Qt::UserRole;
constexpr int kMaxVisibleRows = 4;

void populate_job_list(QListWidget& list, const JobRunner& jobs) {
  list.clear();
  for (int index = 0; index < std::ssize(jobs.get_queue()); ++index) {
    const JobRunner::JobEntry& job = jobs.get_queue()[index];
    auto* item = new QListWidgetItem((index == 0 ? "Running: " : "Queued: ") + job.title, &list);
    item->setData(kJobIndexRole, index);
    item->setToolTip(views::escape_tooltip(job.title));
    for (const QString& step : job.pending_steps)
      (new QListWidgetItem("    " + step, &list))->setFlags(Qt::NoItemFlags);
  }
  list.setFixedHeight(std::min(list.count(), kMaxVisibleRows) * list.sizeHintForRow(0) + 4);
}

}  // namespace

int RunListModel::find_row(const std::string& id) const {
  const auto found = std::ranges::find(runs_, id, &RunRecord::id);
  return found == runs_.end() ? -1 : static_cast<int>(found - runs_.begin());
}

const RunRecord* RunListModel::find_run(const std::string& id) const {
  const int row = find_row(id);
  return row < 0 ? nullptr : &runs_[row];
}

void RunListModel::set_runs(std::vector<RunRecord> runs) {
  beginResetModel();
  runs_ = std::move(runs);
  endResetModel();
}

void RunListModel::upsert_run(const RunRecord& run) {
  if (const int row = find_row(run.id); row >= 0) {
    runs_[row] = run;
    emit dataChanged(index(row), index(row));
    return;
  }
  beginInsertRows({}, rowCount(), rowCount());
  runs_.push_back(run);
  endInsertRows();
}

void RunListModel::remove_run(const std::string& id) {
  const int row = find_row(id);
  if (row < 0) return;
  beginRemoveRows({}, row, row);
  runs_.erase(runs_.begin() + row);
  endRemoveRows();
}

void RunListModel::set_running_id(const std::string& id) {
  running_id_ = id;
  if (!runs_.empty()) emit dataChanged(index(0), index(rowCount() - 1));
}

int RunListModel::rowCount(const QModelIndex& parent) const {
  return parent.isValid() ? 0 : static_cast<int>(runs_.size());
}

QVariant RunListModel::data(const QModelIndex& index, int role) const {
  if (!index.isValid()) return {};
  const RunRecord& run = runs_[index.row()];
  const RunStatusDisplay status = get_status_display(run, run.id == running_id_);
  if (role == Qt::DisplayRole) {
    const bool has_several_models = std::ranges::any_of(runs_, [&](const RunRecord& other) {
      return other.model.name != run.model.name && !other.model.name.empty() && !run.model.name.empty();
    });
    return QString(views::format_run_title(run) +
                   (has_several_models ? ", " + views::get_model_title(run) : QString()) + '\n' + status.text);
  }
  if (role == Qt::DecorationRole) return QIcon(status.icon);
  if (role == Qt::ToolTipRole) return views::escape_tooltip(format_run_details(run));
  return {};
}

RunList::RunList(Workspace& workspace) {
  RunListModel& runs = workspace.get_run_list();
  views::Selection& selection = workspace.get_selection();
  setModel(&runs);
  setObjectName("runs");
  setAccessibleName("Runs");
  setSpacing(1);
  setIconSize({18, 18});
  setHorizontalScrollBarPolicy(Qt::ScrollBarAlwaysOff);
  setContextMenuPolicy(Qt::ActionsContextMenu);

  connect(selectionModel(), &QItemSelectionModel::currentChanged, this, [&](const QModelIndex& current) {
    if (current.isValid()) selection.set_run(runs.get_runs()[current.row()]);
  });
  connect(&selection, &views::Selection::run_changed, this, [&, this] {
    if (selection.get_run()) setCurrentIndex(runs.index(runs.find_row(selection.get_run()->id)));
  });
}

void RunList::paintEvent(QPaintEvent* event) {
  QListView::paintEvent(event);
  if (model()->rowCount() == 0) views::paint_placeholder(*viewport(), "No runs yet");
}

QWidget* make_queue_list(JobRunner& jobs) {
  auto* list = new QListWidget;
  list->setObjectName("queue");
  list->setAccessibleName("Queue");
  list->setHorizontalScrollBarPolicy(Qt::ScrollBarAlwaysOff);
  auto* cancel_button = new QToolButton;
  cancel_button->setObjectName("cancel_job");
  cancel_button->setText("Cancel");
  cancel_button->setToolTip("Remove the selected job from the queue");
  cancel_button->setAutoRaise(true);

  auto* panel = new QWidget;
  auto* layout = new QGridLayout(panel);
  layout->setContentsMargins({});
  layout->setSpacing(0);
  layout->addWidget(views::make_plain_label(" Queue"), 0, 0);
  layout->addWidget(cancel_button, 0, 1, Qt::AlignRight);
  layout->addWidget(list, 1, 0, 1, 2);
  panel->hide();

  const auto update_cancel_button = [=] { cancel_button->setEnabled(!list->selectedItems().isEmpty()); };
  QObject::connect(&jobs, &JobRunner::queue_changed, panel, [=, &jobs] {
    populate_job_list(*list, jobs);
    update_cancel_button();
    panel->setVisible(list->count() > 1);
  });
  QObject::connect(list, &QListWidget::itemSelectionChanged, cancel_button, update_cancel_button);
  QObject::connect(cancel_button, &QToolButton::clicked, &jobs,
                   [list, &jobs] { jobs.cancel_job(list->selectedItems().front()->data(kJobIndexRole).toInt()); });
  return panel;
}

}  // namespace espalier::gui
