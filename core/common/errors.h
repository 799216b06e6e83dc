#pragma once

#include <fmt/format.h>

#include <exception>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace espalier {

/// Invalid user input. The message names the cause and, where there is one, the fix.
class InputError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

/// A remote service is busy or unreachable, so a retry of the same request may succeed.
class ServiceError : public InputError {
 public:
  using InputError::InputError;
};

/// Unwinds a job whose stop token was triggered. It is not a failure.
class Cancelled : public std::runtime_error {
 public:
  Cancelled() : std::runtime_error("stopped") {}
};

/// After a CUDA error, every later CUDA call in the process may fail. LibTorch's out-of-memory error is recoverable.
/// cuBLAS, cuSOLVER and our kernels have no dedicated exception type, so this matches on the message.
inline bool is_sticky_cuda_error(const std::exception& error) {
  const std::string_view message = error.what();
  return message.starts_with("CUDA error") || message.starts_with("cusolver error");
}

}  // namespace espalier
