#pragma once

#include <stop_token>
#include <thread>

namespace espalier::cli {

/// Converts SIGINT, SIGTERM and SIGHUP to a stop request. A second SIGINT terminates the process immediately. Create
/// at most one instance per process.
class StopSignalHandler {
 public:
  StopSignalHandler();
  ~StopSignalHandler();

  std::stop_token get_stop_token() const { return stop_source_.get_token(); }
  /// Returns 0 if no signal was received.
  static int get_last_signal();
  /// Returns 128 + the signal number, by shell convention.
  static int get_exit_code();

 private:
  std::stop_source stop_source_;
  std::jthread watcher_thread_;
};

}  // namespace espalier::cli
