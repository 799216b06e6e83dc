#include "core/common/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <utility>

#include "core/common/errors.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;

fs::path find_existing_ancestor(const fs::path& path) {
  fs::path existing = resolve_path(path);
  std::error_code ignored;
  while (existing.has_relative_path() && !fs::exists(existing, ignored)) existing = existing.parent_path();
  return existing;
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

FileVersion get_file_version(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  return {status.st_ino, static_cast<std::uintmax_t>(status.st_size),
          status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec};
}

std::error_code get_last_system_error() {
  return {errno, std::generic_category()};
}

void throw_system_error(std::string_view action, const fs::path& path) {
  const std::error_code cause = get_last_system_error();
  throw std::system_error(cause, fmt::format("{} {}", action, path.string()));
}

std::string format_byte_size(std::uintmax_t bytes) {
  constexpr std::array kUnits{"bytes", "kB", "MB", "GB", "TB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit_index = 0;
  for (; value >= 999.5 && unit_index + 1 < kUnits.size(); ++unit_index) value /= 1000;
  return fmt::format("{:.3g} {}", value, kUnits[unit_index]);
}

fs::path resolve_path(const fs::path& path) {
  if (path.empty()) throw InputError("the path is empty");
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path), error);
  if (error) throw InputError("cannot use {}: {}", path.string(), error.message());
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

bool is_subpath(const fs::path& path, const fs::path& directory) {
  return std::mismatch(directory.begin(), directory.end(), path.begin(), path.end()).first == directory.end();
}

void require_writable(const fs::path& directory) {
  const fs::path existing = find_existing_ancestor(directory);
  if (!fs::is_directory(existing)) throw InputError("cannot write in {}: it is not a directory", existing.string());
  if (access(existing.c_str(), W_OK | X_OK) != 0) {
    throw InputError("cannot write in {}: {}. Choose another directory", existing.string(),
                     get_last_system_error().message());
  }
}

void require_disk_space(const fs::path& directory, std::uintmax_t bytes) {
  const fs::path existing = find_existing_ancestor(directory);
  const std::uintmax_t available = fs::space(existing).available;
  if (available < bytes) {
    throw InputError("this needs {} of disk space, and {} has {} free. Free up space, or choose another directory",
                     format_byte_size(bytes), existing.string(), format_byte_size(available));
  }
}

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const FileDescriptor file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) {
    throw InputError("cannot read {}: {}", path_.string(), get_last_system_error().message());
  }
  if (!S_ISREG(status.st_mode)) throw InputError("{} is not a file", path_.string());
  if (status.st_size == 0) return;
  size_ = static_cast<std::size_t>(status.st_size);
  address_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address_ == MAP_FAILED) throw_system_error("cannot map", path_);
}

MappedFile::~MappedFile() {
  if (address_ != nullptr) munmap(address_, size_);
}

void MappedFile::release_pages(std::span<const std::byte> range) const {
  const auto offset = reinterpret_cast<std::uintptr_t>(range.data()) - reinterpret_cast<std::uintptr_t>(address_);
  if (offset >= size_ || range.size() > size_ - offset) return;
  const std::size_t page_offset = offset % static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  madvise(static_cast<std::byte*>(address_) + offset - page_offset, range.size() + page_offset, MADV_DONTNEED);
}

void reject_lfs_pointer(std::string_view contents, const std::string& name) {
  if (contents.starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its directory", name);
  }
}

}  // namespace espalier
