#pragma once

#include <QAbstractListModel>
#include <QListView>
#include <string>
#include <vector>

#include "core/config/run_record.h"

class QWidget;

namespace espalier::gui {

/// A project's runs, oldest first.
class RunListModel : public QAbstractListModel {
 public:
  const std::vector<RunRecord>& get_runs() const { return runs_; }
  /// Returns -1 for an unknown `id`.
  int find_row(const std::string& id) const;
  /// Returns null for an unknown `id`.
  const RunRecord* find_run(const std::string& id) const;

  void set_runs(std::vector<RunRecord> runs);
  /// Appends `run`, or replaces the run with the same id.
  void upsert_run(const RunRecord& run);
  void remove_run(const std::string& id);
  /// Marks the run that this process is writing, which on disk is identical to a stopped run. Empty `id` for none.
  void set_running_id(const std::string& id);
  const std::string& get_running_id() const { return running_id_; }

  int rowCount(const QModelIndex& parent = {}) const override;
  QVariant data(const QModelIndex& index, int role) const override;

 private:
  std::vector<RunRecord> runs_;
  std::string running_id_;
};

class Workspace;

/// Lists the project's runs. The current row is synchronized with the selected run.
class RunList : public QListView {
 public:
  explicit RunList(Workspace& workspace);

 protected:
  void paintEvent(QPaintEvent* event) override;
};

class JobRunner;

/// Lists the running and pending jobs, with a Cancel button. Visible only while a job or step is pending.
QWidget* make_queue_list(JobRunner& jobs);

}  // namespace espalier::gui
