#include "app/gui/workspace/slurm_monitor.h"

#include <algorithm>

#include "app/slurm/slurm_sweep.h"

namespace espalier::gui {
namespace {

constexpr int kPollIntervalStepMs = 1000;
constexpr int kMaxPollIntervalMs = 20'000;

struct PollResult {
  std::size_t queued_count = 0;
  std::size_t finished_count = 0;
  std::vector<RunRecord> closed_sweep_runs;
  bool has_cancelled = false;
};

PollResult query_slurm(const std::filesystem::path& project_path, bool should_cancel) {
  PollResult result;
  for (const tasks::SlurmSweep& sweep : tasks::SlurmSweep::list_active(project_path)) {
    if (should_cancel) {
      sweep.cancel();
      result.has_cancelled = true;
    } else if (const tasks::SlurmSweep::Status status = sweep.get_status(); status.queued_count > 0) {
      result.queued_count += status.queued_count;
      result.finished_count += status.finished_runs.size();
    } else {
      sweep.mark_inactive();
      result.closed_sweep_runs.append_range(status.finished_runs);
    }
  }
  return result;
}

}  // namespace

SlurmMonitor::SlurmMonitor() {
  connect(&timer_, &QTimer::timeout, this, [this] {
    if (!is_polling_) poll_status(false);
  });
}

void SlurmMonitor::watch_project(const QString& project_path) {
  project_path_ = project_path;
  timer_.stop();
  timer_.setInterval(0);
  poll_status(false);
}

void SlurmMonitor::cancel_sweeps() {
  if (!is_active()) return;
  timer_.stop();
  poll_status(true);
}

void SlurmMonitor::poll_status(bool should_cancel) {
  is_polling_ = true;
  const auto on_result = [this](const PollResult& result) {
    is_polling_ = false;
    if (result.queued_count > 0) {
      timer_.start(std::min(timer_.interval() + kPollIntervalStepMs, kMaxPollIntervalMs));
      emit status_changed(QString("On Slurm: %1 of %2 runs have ended.")
                              .arg(result.finished_count)
                              .arg(result.finished_count + result.queued_count));
    } else {
      timer_.stop();
    }
    if (result.has_cancelled) emit status_changed("Cancelled the sweep on Slurm.");
    if (result.closed_sweep_runs.empty()) return;
    const SweepSummary summary(result.closed_sweep_runs);
    emit status_changed(summary.title);
    if (!summary.failures.isEmpty()) emit failed(summary.title, summary.failures);
  };
  const auto on_failure = [this, should_cancel](const Failure& failure) {
    is_polling_ = false;
    timer_.start(kMaxPollIntervalMs);
    emit status_changed(failure.message);
    if (should_cancel) emit failed("The sweep was not cancelled.", failure.message);
  };
  poll_queue_.post(
      "look",
      [project_path = project_path_.toStdString(), should_cancel] { return query_slurm(project_path, should_cancel); },
      on_result, on_failure);
}

}  // namespace espalier::gui
