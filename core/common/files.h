#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace espalier {

class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor = -1) : descriptor_(descriptor) {}
  FileDescriptor(FileDescriptor&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

 private:
  int descriptor_;
};

/// Changes after any write to a file, and after its replacement or removal.
struct FileVersion {
  std::uintmax_t inode = 0;
  std::uintmax_t size = 0;
  std::int64_t change_time_nanoseconds = 0;  ///< ctime, which no program can set back.

  bool operator==(const FileVersion&) const = default;
};
/// All zero if `path` cannot be read.
FileVersion get_file_version(const std::filesystem::path& path);

std::error_code get_last_system_error();
[[noreturn]] void throw_system_error(std::string_view action, const std::filesystem::path& path);

/// Such as "269 MB" or "13.5 GB".
std::string format_byte_size(std::uintmax_t bytes);

/// Returns an absolute path without a trailing slash, with symlinks resolved as far as the path exists.
std::filesystem::path resolve_path(const std::filesystem::path& path);

/// Whether `path` is `directory` or a descendant of it. Both must be results of `resolve_path`.
bool is_subpath(const std::filesystem::path& path, const std::filesystem::path& directory);

/// Both throw InputError. `directory` need not exist yet.
void require_writable(const std::filesystem::path& directory);
void require_disk_space(const std::filesystem::path& directory, std::uintmax_t bytes);

/// A read-only memory mapping of a whole file.
class MappedFile {
 public:
  /// Throws InputError if it is missing, unreadable or not a regular file.
  explicit MappedFile(std::filesystem::path path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  const std::filesystem::path& get_path() const { return path_; }
  std::span<const std::byte> get_bytes() const { return {static_cast<const std::byte*>(address_), size_}; }
  std::string_view get_text() const { return {static_cast<const char*>(address_), size_}; }

  /// Evicts the pages of `range` from resident memory, if it lies in this mapping. They are paged in again on access.
  void release_pages(std::span<const std::byte> range) const;

 private:
  std::filesystem::path path_;
  void* address_ = nullptr;
  std::size_t size_ = 0;
};

/// Throws InputError for the text pointer that a clone without Git LFS has instead of a large file.
void reject_lfs_pointer(std::string_view contents, const std::string& name);

}  // namespace espalier
