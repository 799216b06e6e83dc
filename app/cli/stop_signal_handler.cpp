#include "app/cli/stop_signal_handler.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>

namespace espalier::cli {
namespace {

// `request_stop` runs callbacks and is not async-signal-safe, so the handler only posts this semaphore.
sem_t signal_semaphore;
std::atomic<int> received_signal = 0;

void handle_signal(int signal) {
  received_signal = signal;
  sem_post(&signal_semaphore);
}

void install_handler(int signal, unsigned flags = 0) {
  struct sigaction action{};
  action.sa_handler = handle_signal;
  action.sa_flags = static_cast<int>(SA_RESTART | flags);
  sigaction(signal, &action, nullptr);
}

}  // namespace

StopSignalHandler::StopSignalHandler() {
  sem_init(&signal_semaphore, 0, 0);
  watcher_thread_ = std::jthread([this] {
    while (sem_wait(&signal_semaphore) != 0) continue;
    stop_source_.request_stop();
  });
  install_handler(SIGINT, SA_RESETHAND);
  install_handler(SIGTERM);
  const bool is_under_nohup = std::signal(SIGHUP, SIG_IGN) == SIG_IGN;
  if (!is_under_nohup) install_handler(SIGHUP);
  // A closed pipe or a file size limit must fail the write instead of terminating the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

StopSignalHandler::~StopSignalHandler() {
  sem_post(&signal_semaphore);
}

int StopSignalHandler::get_last_signal() {
  return received_signal;
}

int StopSignalHandler::get_exit_code() {
  return 128 + received_signal;
}

}  // namespace espalier::cli
