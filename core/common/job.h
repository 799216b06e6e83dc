#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include "core/common/errors.h"

namespace espalier {

struct Progress {
  std::string message;  ///< For example "block 12 of 30, down_proj".
  double fraction = 0;  ///< Of the current phase: a download, compressing, evaluating or exporting.
  std::optional<double> remaining_seconds;
};

/// Cancellation and progress reporting for a long operation. The operation throws Cancelled when stopped, InputError
/// for invalid input, and any other exception on failure.
struct Job {
  std::stop_token stop_token;
  std::function<void(const Progress&)> on_progress;  ///< Optional. Called on the worker thread.

  void throw_if_stopped() const {
    if (stop_token.stop_requested()) throw Cancelled();
  }
};

class Stopwatch {
 public:
  double get_elapsed_seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Converts the work units completed in one phase of a job into progress reports with the remaining time.
class ProgressMeter {
 public:
  ProgressMeter(const Job& job, double total_work) : job_(job), total_work_(total_work) {}

  void begin_step(std::string message) {
    message_ = std::move(message);
    report_progress();
    job_.throw_if_stopped();
  }

  /// Throws Cancelled if a stop was requested, so every loop that reports progress is cancellable.
  void advance_progress(double work) {
    completed_work_ += work;
    if (stopwatch_.get_elapsed_seconds() - last_report_seconds_ >= kReportIntervalSeconds) report_progress();
    job_.throw_if_stopped();
  }

  const Job& get_job() const { return job_; }

 private:
  static constexpr double kReportIntervalSeconds = 0.1;
  static constexpr double kEstimateDelaySeconds = 0.5;

  void report_progress() {
    last_report_seconds_ = stopwatch_.get_elapsed_seconds();
    if (!job_.on_progress) return;
    Progress progress{.message = message_,
                      .fraction = completed_work_ < total_work_ ? completed_work_ / total_work_ : 1};
    if (completed_work_ > 0 && last_report_seconds_ >= kEstimateDelaySeconds) {
      progress.remaining_seconds = last_report_seconds_ * (1 - progress.fraction) / progress.fraction;
    }
    job_.on_progress(progress);
  }

  const Job& job_;
  double total_work_;
  double completed_work_ = 0;
  double last_report_seconds_ = 0;
  std::string message_;
  Stopwatch stopwatch_;
};

}  // namespace espalier
