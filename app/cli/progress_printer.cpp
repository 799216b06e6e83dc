#include "app/cli/progress_printer.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <iostream>

namespace espalier::cli {
namespace {

constexpr double kLogIntervalSeconds = 5;
constexpr const char* kEraseLine = "\r\033[K";

int get_terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressPrinter::ProgressPrinter() : is_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressPrinter::~ProgressPrinter() {
  if (is_terminal_) std::cerr << kEraseLine;
}

void ProgressPrinter::print_progress(const Progress& progress) {
  std::string line = fmt::format("{:3.0f}%  {}", 100 * progress.fraction, progress.message);
  if (progress.remaining_seconds) line += fmt::format("  ({} left)", format_duration(*progress.remaining_seconds));
  if (is_terminal_) {
    // Truncate to the terminal width: `kEraseLine` cannot erase a wrapped line.
    std::cerr << fmt::format("{}{:.{}}", kEraseLine, line, get_terminal_width() - 1);
  } else if (!log_timer_ || log_timer_->get_elapsed_seconds() >= kLogIntervalSeconds) {
    std::cerr << line + '\n';
    log_timer_.emplace();
  }
}

void print_message(const std::string& lines) {
  std::cerr << (isatty(STDERR_FILENO) != 0 ? kEraseLine : "") + lines;
}

std::string format_duration(double seconds) {
  const long whole_seconds = std::lround(std::ceil(seconds));
  if (whole_seconds < 100) return fmt::format("{} s", whole_seconds);
  const long minutes = (whole_seconds + 30) / 60;
  return minutes < 100 ? fmt::format("{} min", minutes) : fmt::format("{} h {} min", minutes / 60, minutes % 60);
}

}  // namespace espalier::cli
