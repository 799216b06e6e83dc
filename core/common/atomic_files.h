#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

#include "core/common/files.h"

namespace espalier {

/// What a commit does if its destination is an existing file.
enum class OverwritePolicy { reject, replace };

/// A hidden temporary path for creating a file or directory atomically. The destructor removes its contents unless
/// `commit` was called.
class StagedPath {
 public:
  explicit StagedPath(const std::filesystem::path& destination);
  StagedPath(const StagedPath&) = delete;
  StagedPath& operator=(const StagedPath&) = delete;
  ~StagedPath();

  const std::filesystem::path& get_path() const { return staging_path_; }

  /// Syncs and renames atomically. Throws InputError if the destination exists, unless it is an empty directory.
  void commit(OverwritePolicy overwrite_policy = OverwritePolicy::reject);

 private:
  std::filesystem::path destination_;
  std::filesystem::path staging_path_;
};

/// A locked hidden staging directory next to a user-specified output path. The lock lets a later process distinguish
/// the staging directory of a killed process from that of a running one, and delete it.
class StagedOutput {
 public:
  explicit StagedOutput(const std::filesystem::path& destination);
  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;
  ~StagedOutput();

  /// Does not exist yet. Its parent directory does.
  std::filesystem::path get_path() const { return directory_ / "output"; }
  /// See StagedPath::commit.
  void commit(OverwritePolicy overwrite_policy = OverwritePolicy::reject) const;

 private:
  std::filesystem::path destination_;
  std::filesystem::path directory_;
  FileDescriptor lock_;
};

/// Deletes the staging directories that killed processes left in `directory`.
void remove_abandoned_outputs(const std::filesystem::path& directory);

/// Throws InputError if `path` cannot be created as a file, or exists and must not be replaced.
void validate_output_file(const std::filesystem::path& path,
                          OverwritePolicy overwrite_policy = OverwritePolicy::reject);
/// Atomically writes a small file at a user-specified path.
void write_output_file(const std::filesystem::path& path, std::string_view bytes,
                       OverwritePolicy overwrite_policy = OverwritePolicy::reject);

/// Atomically writes a small internal file, and creates its parent directory.
void replace_file(const std::filesystem::path& path, std::string_view bytes);

/// Removes the staging paths that killed processes left in `directory`. The caller must be its only writer.
void remove_stale_staging_files(const std::filesystem::path& directory);

/// Atomically creates `destination` as a synced copy that shares no inode with `source`.
void copy_file_durably(const std::filesystem::path& source, const std::filesystem::path& destination);

/// Creates and writes a file, which must not exist yet. Every error throws.
class FileWriter {
 public:
  explicit FileWriter(std::filesystem::path path);

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Thread-safe for disjoint byte ranges.
  void write_at(std::size_t offset, std::span<const std::byte> bytes) const;
  void sync();

 private:
  std::filesystem::path path_;
  FileDescriptor file_;
  std::size_t size_ = 0;
};

/// Blocks until it holds an exclusive lock, which is released when the descriptor closes or the process exits.
FileDescriptor lock_directory(const std::filesystem::path& directory);
/// Non-blocking `lock_directory`. Returns an invalid descriptor if the lock is already held.
FileDescriptor try_lock_directory(const std::filesystem::path& directory);
/// Acquires a shared lock, which excludes exclusive locks only.
FileDescriptor lock_directory_shared(const std::filesystem::path& directory);

}  // namespace espalier
