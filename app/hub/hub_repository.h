#pragma once

#include <QByteArrayView>
#include <QCryptographicHash>
#include <QFile>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "app/hub/hub_client.h"
#include "core/common/files.h"
#include "core/common/job.h"

namespace espalier::inputs {

/// A hub file's metadata, from a HEAD request.
struct FileMetadata {
  std::string name;
  std::string etag;  ///< SHA-256 of an LFS file, or Git blob hash of another file. Also the blob's file name.
  std::int64_t size = 0;
};

/// Blocks until it holds the flock that huggingface_hub also takes on `file`. Closing the descriptor releases it.
FileDescriptor acquire_blob_lock(const std::filesystem::path& file, const Job& job);

/// A partially downloaded blob. Received bytes persist on disk, so another process can resume the download.
class PartialBlob {
 public:
  PartialBlob(std::filesystem::path blob_path, FileMetadata metadata, const Job& job);

  /// Returns `blob_path` + ".incomplete".
  static std::filesystem::path get_incomplete_path(const std::filesystem::path& blob_path);

  std::int64_t size() const { return file_.pos(); }
  void append(QByteArrayView bytes);
  void clear();

  /// Verifies the size and hash, and renames the file to `blob_path`. On a mismatch, deletes it and throws HubError.
  void commit();

 private:
  void reset_hash();

  std::filesystem::path blob_path_;
  FileMetadata metadata_;
  QFile file_;
  QCryptographicHash hash_;
};

/// Whether `name` has the form of "gpt2" or "owner/model".
bool is_repository_id(const std::string& name);

/// One revision of a model or dataset on the hub, and its directory in the cache shared with huggingface_hub.
class HubRepository {
 public:
  enum class Kind { model, dataset };

  /// Reads the cached commit of `revision`. Does not access the network before `resolve_revision`.
  HubRepository(Kind kind, std::string id, std::string revision, const Job& job);

  /// Resolves the revision to its current commit on the hub. Returns false if that commit has no `probe_file`.
  bool resolve_revision(const std::string& probe_file);

  /// Writes the commit to refs/REVISION, which resolves the revision when the hub is unreachable.
  void save_commit_ref() const;

  const std::string& get_commit() const { return commit_; }
  std::filesystem::path get_snapshot_directory() const { return directory_ / "snapshots" / commit_; }
  const HubSettings& get_settings() const { return settings_; }

  /// Throws InputError if `name` could escape the snapshot directory.
  bool is_cached(const std::string& name) const;

  /// Whether the file is in the cache or, after `resolve_revision`, on the hub.
  bool has_file(const std::string& name);

  /// Downloads the files in `names` that are not cached.
  void fetch_files(const std::vector<std::string>& names);

  /// Returns at most the first `size` bytes of a file, without caching them.
  std::string download_prefix(const std::string& name, std::int64_t size);

 private:
  std::string get_file_url(const std::string& name) const;
  std::string read_cached_commit() const;
  std::optional<FileMetadata> fetch_metadata(const std::string& name);
  [[noreturn]] void throw_http_error(int status) const;
  void download_blob(const FileMetadata& file, ProgressMeter& meter);
  void download_remaining_bytes(const FileMetadata& file, PartialBlob& blob, ProgressMeter& meter);

  const HubSettings settings_ = HubSettings::from_environment();
  Kind kind_;
  std::string id_;
  std::string revision_;
  const Job& job_;
  std::filesystem::path directory_;
  std::string commit_;
  std::optional<HubClient> client_;
};

/// Whether `revision` is a 40-digit commit hash, and therefore immutable.
bool is_commit_hash(const std::string& revision);

}  // namespace espalier::inputs
