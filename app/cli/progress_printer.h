#pragma once

#include <optional>
#include <string>

#include "core/common/job.h"

namespace espalier::cli {

/// Prints progress to stderr. On a terminal it rewrites one line, which the destructor erases. Otherwise it logs a
/// line every `kLogIntervalSeconds`.
class ProgressPrinter {
 public:
  ProgressPrinter();
  ~ProgressPrinter();

  void print_progress(const Progress& progress);

 private:
  bool is_terminal_;
  std::optional<Stopwatch> log_timer_;
};

/// Erases the progress line and prints `lines`, which must end in a newline, to stderr.
void print_message(const std::string& lines);

/// For example, "41 s" or "2 h 5 min".
std::string format_duration(double seconds);

}  // namespace espalier::cli
