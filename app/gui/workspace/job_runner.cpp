#include "app/gui/workspace/job_runner.h"

#include <condition_variable>
#include <mutex>

#include "core/common/errors.h"

namespace espalier::gui {

WorkQueue::WorkQueue() : thread_([this](const std::stop_token& stop_token) { run_worker_loop(stop_token); }) {}

void WorkQueue::discard(const QString& tag) {
  ++generations_[tag];
  const std::scoped_lock lock(mutex_);
  std::erase_if(pending_, [&](const Request& request) { return request.tag == tag; });
}

void WorkQueue::enqueue(const QString& tag, std::function<Completion()> work, OnFailure on_failure) {
  if (!tag.isEmpty()) discard(tag);
  const std::scoped_lock lock(mutex_);
  pending_.push_back({tag, generations_[tag], std::move(work), std::move(on_failure)});
  request_available_.notify_one();
}

void WorkQueue::run_worker_loop(const std::stop_token& stop_token) {
  while (true) {
    std::unique_lock lock(mutex_);
    request_available_.wait(lock, stop_token, [this] { return !pending_.empty(); });
    if (stop_token.stop_requested()) return;
    const Request request = std::move(pending_.front());
    pending_.pop_front();
    lock.unlock();

    QMetaObject::invokeMethod(
        this, [this, tag = request.tag, generation = request.generation, completion = execute_request(request)] {
          if (generations_[tag] == generation) completion();
        });
  }
}

WorkQueue::Completion WorkQueue::execute_request(const Request& request) {
  try {
    return request.work();
  } catch (const std::exception& error) {
    const Failure failure{.message = error.what(), .was_cancelled = dynamic_cast<const Cancelled*>(&error) != nullptr};
    return [on_failure = request.on_failure, failure] { on_failure(failure); };
  }
}

JobRunner::~JobRunner() {
  for (JobEntry& entry : queue_) entry.stop_source.request_stop();
}

Job JobRunner::register_job(const JobEntry& entry) {
  queue_.push_back(entry);
  emit queue_changed();
  emit job_submitted();
  if (queue_.size() == 1) report_next_job();

  const std::stop_token token = entry.stop_source.get_token();
  return {.stop_token = token, .on_progress = [this, token](const Progress& progress) {
            QMetaObject::invokeMethod(this, [this, token, progress] {
              if (!token.stop_requested()) emit progress_changed(progress);
            });
          }};
}

void JobRunner::report_next_job() {
  if (!is_busy()) {
    is_paused_ = false;
  } else if (is_paused_) {
    emit progress_changed({.message = "Paused after a GPU error. Restart Espalier, or press Stop."});
  } else {
    emit progress_changed({.message = queue_.front().title.toStdString() + "…"});
  }
}

void JobRunner::wait_while_paused(const Job& job) const {
  if (is_paused_) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait(lock, job.stop_token, [] { return false; });
  }
  job.throw_if_stopped();
}

void JobRunner::pause_on_device_error(const std::exception& error) {
  if (is_sticky_cuda_error(error)) is_paused_ = true;
}

void JobRunner::advance_step() {
  queue_.front().pending_steps.removeFirst();
  emit queue_changed();
}

void JobRunner::cancel_all() {
  for (int index = static_cast<int>(queue_.size()) - 1; index >= 0; --index) cancel_job(index);
}

void JobRunner::cancel_job(int index) {
  queue_.at(index).stop_source.request_stop();
  if (index == 0) {
    emit progress_changed({.message = "Stopping…"});
    return;
  }
  queue_.erase(queue_.begin() + index);
  emit queue_changed();
}

void JobRunner::finish_job(const JobEntry& entry, const QString& status_message) {
  // A job cancelled while pending has already been removed from `queue_`.
  if (std::erase_if(queue_, [&](const JobEntry& other) { return other.stop_source == entry.stop_source; }) == 0) return;
  emit queue_changed();
  emit job_finished(status_message);
  report_next_job();
}

void JobRunner::handle_failure(const JobEntry& entry, const Failure& failure) {
  if (failure.was_cancelled) {
    finish_job(entry, "Stopped.");
    return;
  }
  const QString title = entry.title + " failed.";
  const bool is_device_lost = is_paused_;
  finish_job(entry, title);
  if (is_device_lost) {
    emit device_lost(title, failure.message);
  } else {
    emit failed(title, failure.message);
  }
}

}  // namespace espalier::gui
