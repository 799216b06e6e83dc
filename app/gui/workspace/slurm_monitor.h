#pragma once

#include <QStringList>
#include <QTimer>
#include <vector>

#include "app/gui/workspace/job_runner.h"
#include "core/config/run_record.h"
#include "views/common/format.h"

namespace espalier::gui {

struct SweepSummary {
  static constexpr int kMaxReportedFailures = 5;

  explicit SweepSummary(const std::vector<RunRecord>& runs) {
    QStringList error_messages;
    for (const RunRecord& run : runs) {
      if (run.state == RunState::failed)
        error_messages.append(views::to_qstring(format_recipe(run.recipe) + ": " + run.failure_reason));
    }
    title = QString("The sweep finished %1 of its %2.")
                .arg(std::ssize(runs) - error_messages.size())
                .arg(views::format_count_with_noun(std::ssize(runs), "run"));
    failures = error_messages.mid(0, kMaxReportedFailures).join("\n\n");
  }

  QString title;
  QString failures;  ///< Empty if no run failed.
};

/// Polls Slurm for the open project's sweeps, whichever process submitted them. They continue after the GUI exits.
class SlurmMonitor : public QObject {
  Q_OBJECT

 public:
  SlurmMonitor();

  /// Polls immediately, then at increasing intervals while any task is queued.
  void watch_project(const QString& project_path);
  bool is_active() const { return timer_.isActive(); }
  void cancel_sweeps();

 signals:
  /// Emitted after each poll of a sweep, whose runs may have changed.
  void status_changed(const QString& message);
  void failed(const QString& title, const QString& error_message);

 private:
  void poll_status(bool should_cancel);

  QString project_path_;
  QTimer timer_;
  bool is_polling_ = false;  ///< A second concurrent poll would discard the result of the first.
  WorkQueue poll_queue_;     ///< Dedicated, because Slurm commands can be slow.
};

}  // namespace espalier::gui
