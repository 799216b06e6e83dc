#include "core/common/atomic_files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "core/common/errors.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStagedPrefix = ".unfinished-";
constexpr std::string_view kOutputPrefix = ".unfinished-output-";
constexpr mode_t kFileMode = 0666;

void sync_path(const fs::path& path) {
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // EINVAL: some network file systems cannot fsync a directory.
  if (!file || (fsync(file.get()) != 0 && errno != EINVAL)) throw_system_error("cannot write", path);
}

// NFS requires a descriptor that is open for writing, so this locks a file in `directory`, not `directory` itself.
FileDescriptor acquire_lock(const fs::path& directory, int operation) {
  FileDescriptor file(::open((directory / ".lock").c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, kFileMode));
  if (!file) throw_system_error("cannot lock", directory);
  while (flock(file.get(), operation) != 0) {
    if (errno == EWOULDBLOCK) return FileDescriptor();
    if (errno != EINTR) throw_system_error("cannot lock", directory);
  }
  return file;
}

fs::path make_sibling_path(const fs::path& destination, std::string_view prefix) {
  std::random_device random;
  return destination.parent_path() / fmt::format("{}{:08x}{:08x}", prefix, random(), random());
}

[[noreturn]] void throw_already_exists(const fs::path& path) {
  throw InputError("{} already exists, and was not replaced. Choose a new name", path.string());
}

/// Returns false and sets errno on failure.
bool rename_without_replacing(const fs::path& source, const fs::path& destination) {
  // rename(2) lets a directory replace only an empty directory.
  if (fs::is_directory(source)) return std::rename(source.c_str(), destination.c_str()) == 0;
  if (renameat2(AT_FDCWD, source.c_str(), AT_FDCWD, destination.c_str(), RENAME_NOREPLACE) == 0) return true;
  // NFS and Lustre lack RENAME_NOREPLACE. link(2) also fails if `destination` exists; the caller removes `source`.
  return errno == EINVAL && ::link(source.c_str(), destination.c_str()) == 0;
}

void commit_path(const fs::path& staged, const fs::path& destination, OverwritePolicy overwrite_policy) {
  sync_path(staged);
  if (overwrite_policy == OverwritePolicy::replace ? std::rename(staged.c_str(), destination.c_str()) != 0
                                                   : !rename_without_replacing(staged, destination)) {
    if (errno == EEXIST || errno == ENOTEMPTY || errno == ENOTDIR) throw_already_exists(destination);
    throw_system_error("cannot create", destination);
  }
  sync_path(destination.parent_path());
}

}  // namespace

StagedPath::StagedPath(const fs::path& destination)
    : destination_(fs::absolute(destination)), staging_path_(make_sibling_path(destination_, kStagedPrefix)) {}

StagedPath::~StagedPath() {
  std::error_code ignored;
  fs::remove_all(staging_path_, ignored);
}

void StagedPath::commit(OverwritePolicy overwrite_policy) {
  commit_path(staging_path_, destination_, overwrite_policy);
}

StagedOutput::StagedOutput(const fs::path& destination)
    : destination_(fs::absolute(destination)), directory_(make_sibling_path(destination_, kOutputPrefix)) {
  remove_abandoned_outputs(destination_.parent_path());
  fs::create_directories(directory_);
  try {
    lock_ = lock_directory(directory_);
  } catch (const std::system_error& error) {
    // On a file system without flock, no other process can take the lock and delete the directory either.
    if (error.code() == std::errc::no_lock_available || error.code() == std::errc::function_not_supported) return;
    std::error_code ignored;
    fs::remove_all(directory_, ignored);
    throw;
  }
}

StagedOutput::~StagedOutput() {
  std::error_code ignored;
  fs::remove_all(get_path(), ignored);
  // NFS cannot remove a directory that holds an open file.
  lock_ = FileDescriptor();
  fs::remove_all(directory_, ignored);
}

void StagedOutput::commit(OverwritePolicy overwrite_policy) const {
  commit_path(get_path(), destination_, overwrite_policy);
}

void remove_abandoned_outputs(const fs::path& directory) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, ignored)) {
    if (!entry.path().filename().native().starts_with(kOutputPrefix) || entry.is_symlink(ignored)) continue;
    // The owner adds an entry beside the lock file only after it holds the lock.
    if (std::ranges::distance(fs::directory_iterator(entry.path(), ignored)) < 2) continue;
    const FileDescriptor lock(::open((entry.path() / ".lock").c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC));
    if (lock && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) fs::remove_all(entry.path(), ignored);
  }
}

void validate_output_file(const fs::path& path, OverwritePolicy overwrite_policy) {
  const fs::path destination = resolve_path(path);
  if (fs::is_directory(destination)) throw InputError("{} is a directory. Name a file", path.string());
  if (overwrite_policy == OverwritePolicy::reject && fs::exists(fs::symlink_status(destination)))
    throw_already_exists(path);
  require_writable(destination.parent_path());
}

void write_output_file(const fs::path& path, std::string_view bytes, OverwritePolicy overwrite_policy) {
  validate_output_file(path, overwrite_policy);
  const StagedOutput staged(resolve_path(path));
  FileWriter(staged.get_path()).write(bytes);
  staged.commit(overwrite_policy);
}

void replace_file(const fs::path& path, std::string_view bytes) {
  StagedPath staged(path);
  fs::create_directories(staged.get_path().parent_path());
  FileWriter(staged.get_path()).write(bytes);
  staged.commit(OverwritePolicy::replace);
}

void remove_stale_staging_files(const fs::path& directory) {
  for (const auto& entry : fs::directory_iterator(directory)) {
    if (entry.path().filename().string().starts_with(kStagedPrefix)) fs::remove_all(entry.path());
  }
}

void copy_file_durably(const fs::path& source, const fs::path& destination) {
  StagedPath staged(destination);
  fs::copy_file(source, staged.get_path());
  staged.commit();
}

FileWriter::FileWriter(fs::path path)
    : path_(std::move(path)), file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode)) {
  if (!file_) throw_system_error("cannot create", path_);
}

void FileWriter::write(std::span<const std::byte> bytes) {
  write_at(std::exchange(size_, size_ + bytes.size()), bytes);
}

void FileWriter::write_at(std::size_t offset, std::span<const std::byte> bytes) const {
  for (std::size_t total_written = 0; total_written < bytes.size();) {
    const ssize_t written = ::pwrite(file_.get(), &bytes[total_written], bytes.size() - total_written,
                                     static_cast<off_t>(offset + total_written));
    if (written < 0 && errno != EINTR) throw_system_error("cannot write", path_);
    if (written > 0) total_written += static_cast<std::size_t>(written);
  }
  // Start writeback now to shorten the final fsync, which cannot be interrupted.
  sync_file_range(file_.get(), static_cast<off_t>(offset), static_cast<off_t>(bytes.size()), SYNC_FILE_RANGE_WRITE);
}

void FileWriter::sync() {
  if (fsync(file_.get()) != 0) throw_system_error("cannot write", path_);
}

FileDescriptor lock_directory(const fs::path& directory) {
  return acquire_lock(directory, LOCK_EX);
}

FileDescriptor lock_directory_shared(const fs::path& directory) {
  return acquire_lock(directory, LOCK_SH);
}

FileDescriptor try_lock_directory(const fs::path& directory) {
  return acquire_lock(directory, LOCK_EX | LOCK_NB);
}

}  // namespace espalier
