#include "core/common/python_script.h"

#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <system_error>

#include "core/common/files.h"

namespace espalier {
namespace {

constexpr int kPollIntervalMilliseconds = 2;

/// The standard streams are memfd files, because a full pipe could block either process.
FileDescriptor create_memory_file(std::string_view contents) {
  FileDescriptor file(memfd_create("espalier", MFD_CLOEXEC));
  if (!file) throw_system_error("cannot create", "an in-memory file");
  for (std::size_t offset = 0; offset < contents.size();) {
    const ssize_t byte_count =
        pwrite(file.get(), &contents[offset], contents.size() - offset, static_cast<off_t>(offset));
    if (byte_count < 0) throw_system_error("cannot write", "an in-memory file");
    offset += static_cast<std::size_t>(byte_count);
  }
  return file;
}

std::string read_memory_file(const FileDescriptor& file) {
  std::string contents(static_cast<std::size_t>(lseek(file.get(), 0, SEEK_END)), '\0');
  for (std::size_t offset = 0; offset < contents.size();) {
    const ssize_t byte_count =
        pread(file.get(), &contents[offset], contents.size() - offset, static_cast<off_t>(offset));
    if (byte_count <= 0) throw_system_error("cannot read", "an in-memory file");
    offset += static_cast<std::size_t>(byte_count);
  }
  return contents;
}

/// `streams` become descriptors 0, 1 and 2. The child has its own process group, so Ctrl-C reaches only the parent.
pid_t spawn_process(std::vector<std::string> command, const std::array<FileDescriptor, 3>& streams) {
  std::vector<char*> argv(command.size() + 1);
  for (std::size_t index = 0; index < command.size(); ++index) argv[index] = command[index].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int descriptor = 0; descriptor < std::ssize(streams); ++descriptor) {
    posix_spawn_file_actions_adddup2(&actions, streams[descriptor].get(), descriptor);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, argv[0], &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(),
                            fmt::format("cannot start {}; set ESPALIER_PYTHON to a Python interpreter", command[0]));
  }
  return pid;
}

int wait_for_exit(pid_t pid, const Job& job) {
  int status = 0;
  for (pid_t exited_pid = 0; (exited_pid = waitpid(pid, &status, WNOHANG)) != pid;) {
    if (exited_pid < 0) throw_system_error("cannot wait for", "Python");
    if (job.stop_token.stop_requested()) kill(pid, SIGKILL);
    poll(nullptr, 0, kPollIntervalMilliseconds);
  }
  job.throw_if_stopped();
  return status;
}

}  // namespace

std::string run_python_script(std::string_view script, const std::vector<std::string>& arguments,
                              std::string_view input, std::string_view context, const Job& job) {
  const char* variable = std::getenv("ESPALIER_PYTHON");
  const std::string python = variable != nullptr && *variable != '\0' ? variable : ESPALIER_DEFAULT_PYTHON;
  std::vector<std::string> command{python, "-I", "-X", "utf8", "-W", "ignore", "-c", std::string(script)};
  command.append_range(arguments);
  const std::array streams{create_memory_file(input), create_memory_file({}), create_memory_file({})};
  const int status = wait_for_exit(spawn_process(std::move(command), streams), job);
  if (status == 0) return read_memory_file(streams[STDOUT_FILENO]);

  std::string message = read_memory_file(streams[STDERR_FILENO]);
  message.erase(message.find_last_not_of('\n') + 1);
  if (WIFSIGNALED(status))
    throw std::runtime_error(fmt::format("{}: signal {} terminated Python", context, WTERMSIG(status)));
  if (const std::size_t start = message.find("ModuleNotFoundError"); start != std::string::npos) {
    throw std::runtime_error(fmt::format("{}: {} in {}. Install it with pip, or set ESPALIER_PYTHON", context,
                                         message.substr(start), python));
  }
  throw InputError("{}: {:.1000}", context, message);
}

}  // namespace espalier
