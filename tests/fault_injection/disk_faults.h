#pragma once

#include <functional>

namespace espalier::test {

enum class Fault {
  none,
  kill,       ///< SIGKILL, just before the step.
  full_disk,  ///< Calls that allocate space fail with ENOSPC from the step on.
  read_only   ///< All calls fail with EROFS from the step on, as after a read-only remount.
};

struct FaultOutcome {
  int step_count = 0;  ///< Number of attempted calls that modify the file system.
  bool was_killed = false;
  bool has_thrown = false;
};

/// Runs `operation` in a child process, and injects `fault` at the intercepted call with index `step`.
FaultOutcome run_with_fault(const std::function<void()>& operation, Fault fault = Fault::none, int step = 0);

}  // namespace espalier::test
