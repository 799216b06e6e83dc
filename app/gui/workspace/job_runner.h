#pragma once

#include <QObject>
#include <QStringList>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

#include "core/common/job.h"

namespace espalier::gui {

struct Failure {
  QString message;
  bool was_cancelled = false;
};

/// A worker thread that executes requests in FIFO order and posts each result to the UI thread.
class WorkQueue : public QObject {
 public:
  using OnFailure = std::function<void(const Failure&)>;

  WorkQueue();

  /// Calls `work()` on the worker thread, then `on_result(result)` or `on_failure` on the UI thread. A non-empty `tag`
  /// supersedes earlier requests with that tag: pending ones are removed and the results of the others are discarded.
  template <typename Work, typename OnResult>
  void post(const QString& tag, const Work& work, const OnResult& on_result, OnFailure on_failure) {
    enqueue(
        tag, [=]() -> Completion { return [on_result, result = work()] { on_result(result); }; },
        std::move(on_failure));
  }

  void discard(const QString& tag);

 private:
  using Completion = std::function<void()>;

  struct Request {
    QString tag;
    quint64 generation = 0;
    std::function<Completion()> work;
    OnFailure on_failure;
  };

  void enqueue(const QString& tag, std::function<Completion()> work, OnFailure on_failure);
  void run_worker_loop(const std::stop_token& stop_token);
  static Completion execute_request(const Request& request);

  std::map<QString, quint64> generations_;  ///< Accessed only on the UI thread.
  std::mutex mutex_;
  std::condition_variable_any request_available_;
  std::deque<Request> pending_;
  std::jthread thread_;
};

/// A worker thread that runs one job at a time. Starting a job cancels the previous one and discards its result.
class LatestJobRunner {
 public:
  ~LatestJobRunner() { stop_source_.request_stop(); }

  /// `work(job)` runs on the worker thread, then `on_result(result)` or `on_failure` runs on the UI thread.
  template <typename Work, typename OnResult>
  void start(const Work& work, const OnResult& on_result, const WorkQueue::OnFailure& on_failure) {
    cancel();
    is_busy_ = true;
    queue_.post(
        kTag, [work, job = Job{stop_source_.get_token()}] { return work(job); },
        [this, on_result](const auto& result) {
          is_busy_ = false;
          on_result(result);
        },
        [this, on_failure](const Failure& failure) {
          is_busy_ = false;
          on_failure(failure);
        });
  }

  /// Called from `work`: runs `callback()` on the UI thread, unless `job` has been cancelled by then.
  template <typename Callback>
  void post_to_ui(const Job& job, const Callback& callback) {
    QMetaObject::invokeMethod(&queue_, [stop_token = job.stop_token, callback] {
      if (!stop_token.stop_requested()) callback();
    });
  }

  void cancel() {
    std::exchange(stop_source_, {}).request_stop();
    queue_.discard(kTag);
    is_busy_ = false;
  }

  bool is_busy() const { return is_busy_; }

 private:
  static constexpr const char* kTag = "job";

  std::stop_source stop_source_;
  bool is_busy_ = false;
  WorkQueue queue_;
};

/// Runs long jobs sequentially on a worker thread, with progress reporting and cancellation.
class JobRunner : public QObject {
  Q_OBJECT

 public:
  struct JobEntry {
    QString title;
    QStringList pending_steps;  ///< Titles of the remaining steps of a multi-step job.
    std::stop_source stop_source;
  };

  ~JobRunner() override;

  /// `work(job)` runs on the worker thread. `on_complete(result)` runs on the UI thread and returns a status message.
  template <typename Work, typename OnComplete>
  void submit(const QString& title, const Work& work, const OnComplete& on_complete,
              const QStringList& pending_steps = {}) {
    const JobEntry entry{title, pending_steps};
    worker_.post(
        {},
        [this, work, job = register_job(entry)] {
          wait_while_paused(job);
          try {
            return work(job);
          } catch (const std::exception& error) {
            pause_on_device_error(error);
            throw;
          }
        },
        [this, entry, on_complete](const auto& result) { finish_job(entry, on_complete(result)); },
        [this, entry](const Failure& failure) { handle_failure(entry, failure); });
  }

  /// Removes the first of the running job's `pending_steps`.
  void advance_step();
  /// Cancels the running job and all pending jobs.
  void cancel_all();
  /// Cancels the job at `index` in the queue.
  void cancel_job(int index);
  /// The running job, followed by the pending jobs.
  const std::vector<JobEntry>& get_queue() const { return queue_; }
  bool is_busy() const { return !queue_.empty(); }

 signals:
  void queue_changed();
  void job_submitted();
  void progress_changed(const espalier::Progress& progress);
  /// Emitted on success, cancellation and failure.
  void job_finished(const QString& status_message);
  void failed(const QString& title, const QString& error_message);
  /// Emitted instead of `failed` after a fatal GPU error. Pending jobs would also fail, so they stay queued until
  /// cancelled.
  void device_lost(const QString& title, const QString& error_message);

 private:
  Job register_job(const JobEntry& entry);
  void finish_job(const JobEntry& entry, const QString& status_message);
  void handle_failure(const JobEntry& entry, const Failure& failure);
  void report_next_job();
  // These two run on the worker thread.
  void wait_while_paused(const Job& job) const;
  void pause_on_device_error(const std::exception& error);

  std::atomic<bool> is_paused_ = false;
  std::vector<JobEntry> queue_;
  WorkQueue worker_;
};

}  // namespace espalier::gui
