#include "tests/fault_injection/disk_faults.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <stdexcept>

namespace espalier::test {
namespace {

/// Set only in the child process. The counter is in memory shared with the parent.
std::atomic<int>* step_counter = nullptr;
Fault injected_fault = Fault::none;
int fault_step = 0;

template <typename Function, typename... Arguments>
auto intercept_call(Function* /*type*/, const char* name, bool allocates_space, Arguments... arguments) {
  auto* const real_function = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
  const Fault fault = step_counter != nullptr && (*step_counter)++ >= fault_step ? injected_fault : Fault::none;
  if (fault == Fault::kill) raise(SIGKILL);
  if (fault == Fault::none || (fault == Fault::full_disk && !allocates_space)) return real_function(arguments...);
  errno = fault == Fault::full_disk ? ENOSPC : EROFS;
  return decltype(real_function(arguments...)){-1};
}

}  // namespace

FaultOutcome run_with_fault(const std::function<void()>& operation, Fault fault, int step) {
  void* const shared = mmap(nullptr, sizeof(*step_counter), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto* const count = new (shared) std::atomic<int>(0);
  const pid_t child = fork();
  if (child == 0) {
    step_counter = count;
    injected_fault = fault;
    fault_step = step;
    try {
      operation();
    } catch (const std::runtime_error&) {
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  const FaultOutcome outcome{*count, WIFSIGNALED(status), WIFEXITED(status) && WEXITSTATUS(status) != 0};
  munmap(shared, sizeof(*step_counter));
  if (outcome.was_killed && WTERMSIG(status) != SIGKILL)
    throw std::logic_error("the child process was terminated by a signal other than SIGKILL");
  return outcome;
}

}  // namespace espalier::test

using espalier::test::intercept_call;

extern "C" {

ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  return intercept_call(pwrite, "pwrite", true, file, bytes, count, offset);
}

ssize_t pwrite64(int file, const void* bytes, size_t count, off64_t offset) {
  return pwrite(file, bytes, count, offset);
}

int fsync(int file) {
  return intercept_call(fsync, "fsync", true, file);
}

int mkdir(const char* path, mode_t mode) noexcept {
  return intercept_call(mkdir, "mkdir", true, path, mode);
}

int link(const char* from, const char* to) noexcept {
  return intercept_call(link, "link", true, from, to);
}

int rename(const char* from, const char* to) noexcept {
  return intercept_call(rename, "rename", false, from, to);
}

int renameat2(int from_directory, const char* from, int to_directory, const char* to, unsigned flags) noexcept {
  return intercept_call(renameat2, "renameat2", false, from_directory, from, to_directory, to, flags);
}

int remove(const char* path) noexcept {
  return intercept_call(remove, "remove", false, path);
}

int unlinkat(int directory_fd, const char* path, int flags) noexcept {
  return intercept_call(unlinkat, "unlinkat", false, directory_fd, path, flags);
}
}
