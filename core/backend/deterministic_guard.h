#pragma once

#include <ATen/Context.h>

namespace espalier {

/// Enables Torch's deterministic algorithms. If `is_strict`, an operation without one throws instead of warning.
class DeterministicGuard {
 public:
  explicit DeterministicGuard(bool is_strict) {
    at::globalContext().setDeterministicFillUninitializedMemory(false);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/!is_strict);
  }
  DeterministicGuard(const DeterministicGuard&) = delete;
  DeterministicGuard& operator=(const DeterministicGuard&) = delete;
  ~DeterministicGuard() { at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false); }
};

}  // namespace espalier
