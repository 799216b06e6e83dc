#include "app/hub/hub_repository.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <QRegularExpression>
#include <cerrno>
#include <chrono>
#include <fstream>
#include <thread>
#include <utility>

#include "app/hub/hub_client.h"
#include "core/common/atomic_files.h"

namespace espalier::inputs {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kSha256Digits = 64;
constexpr std::size_t kGitHashDigits = 40;
constexpr qint64 kChunkBytes = 4 << 20;

constexpr int kMaxStalledAttempts = 3;
constexpr int kOk = 200;
constexpr int kPartialContent = 206;
constexpr int kBadRequest = 400;
constexpr int kForbidden = 403;
constexpr int kNotFound = 404;

bool matches_pattern(const char* pattern, const std::string& text) {
  return QRegularExpression(QRegularExpression::anchoredPattern(pattern))
      .match(QString::fromStdString(text))
      .hasMatch();
}

/// Whether no component is empty or starts with a dot, so that `path` cannot escape its base directory.
bool is_safe_relative_path(const std::string& path) {
  return matches_pattern(R"((\w[\w.+-]{0,200})(/(?1))*)", path);
}

fs::path get_cache_directory_name(HubRepository::Kind kind, const std::string& id) {
  return (kind == HubRepository::Kind::model ? "models--" : "datasets--") +
         QByteArray::fromStdString(id).replace("/", "--").toStdString();
}

}  // namespace

FileDescriptor acquire_blob_lock(const fs::path& file, const Job& job) {
  fs::create_directories(file.parent_path());
  FileDescriptor lock(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock) throw_system_error("cannot lock", file);
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) throw_system_error("cannot lock", file);
    job.throw_if_stopped();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return lock;
}

PartialBlob::PartialBlob(fs::path blob_path, FileMetadata metadata, const Job& job)
    : blob_path_(std::move(blob_path)),
      metadata_(std::move(metadata)),
      file_(get_incomplete_path(blob_path_)),
      hash_(metadata_.etag.size() == kSha256Digits ? QCryptographicHash::Sha256 : QCryptographicHash::Sha1) {
  fs::create_directories(blob_path_.parent_path());
  if (!file_.open(QIODevice::ReadWrite | QIODevice::Unbuffered))
    throw_system_error("cannot write", get_incomplete_path(blob_path_));
  reset_hash();
  for (QByteArray chunk; !(chunk = file_.read(kChunkBytes)).isEmpty(); job.throw_if_stopped()) hash_.addData(chunk);
}

fs::path PartialBlob::get_incomplete_path(const fs::path& blob_path) {
  return blob_path.string() + ".incomplete";
}

void PartialBlob::reset_hash() {
  hash_.reset();
  if (metadata_.etag.size() == kGitHashDigits)
    hash_.addData("blob " + QByteArray::number(qint64{metadata_.size}) + '\0');
}

void PartialBlob::append(QByteArrayView bytes) {
  if (file_.write(bytes.data(), bytes.size()) != bytes.size())
    throw_system_error("cannot write", get_incomplete_path(blob_path_));
  // Start writeback now, to shorten the final fsync, which cannot be cancelled.
  sync_file_range(file_.handle(), size() - bytes.size(), bytes.size(), SYNC_FILE_RANGE_WRITE);
  hash_.addData(bytes);
}

void PartialBlob::clear() {
  if (!file_.resize(0)) throw_system_error("cannot write", get_incomplete_path(blob_path_));
  reset_hash();
}

void PartialBlob::commit() {
  // Some mirrors send ETags that are not hashes; only the size is verified then.
  const bool has_hash = metadata_.etag.size() == kSha256Digits || metadata_.etag.size() == kGitHashDigits;
  if (size() != metadata_.size || (has_hash && hash_.result().toHex().toStdString() != metadata_.etag)) {
    file_.remove();
    throw HubError("the download of {} does not match the hub's checksum, and was discarded. Try again",
                   metadata_.name);
  }
  if (fsync(file_.handle()) != 0) throw_system_error("cannot write", get_incomplete_path(blob_path_));
  fs::rename(get_incomplete_path(blob_path_), blob_path_);
}

bool is_repository_id(const std::string& name) {
  return matches_pattern(R"((?!.*(?:--|\.\.))(\w[\w.-]{0,95})(/(?1))?)", name);
}

bool is_commit_hash(const std::string& revision) {
  return matches_pattern("[0-9a-f]{40}", revision);
}

HubRepository::HubRepository(Kind kind, std::string id, std::string revision, const Job& job)
    : kind_(kind),
      id_(std::move(id)),
      revision_(std::move(revision)),
      job_(job),
      directory_(settings_.cache_directory / get_cache_directory_name(kind, id_)) {
  if (!is_safe_relative_path(revision_))
    throw InputError("\"{}\" is not a commit, branch or tag of {}", revision_, id_);
  commit_ = read_cached_commit();
}

std::string HubRepository::read_cached_commit() const {
  if (is_commit_hash(revision_)) return revision_;
  std::string commit;
  std::ifstream(directory_ / "refs" / revision_) >> commit;
  return is_commit_hash(commit) ? commit : "";
}

void HubRepository::save_commit_ref() const {
  if (read_cached_commit() == commit_) return;
  replace_file(directory_ / "refs" / revision_, commit_);
}

bool HubRepository::resolve_revision(const std::string& probe_file) {
  if (settings_.is_offline)
    throw HubError("{} is not in {}, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a download", id_,
                   settings_.cache_directory.string());
  client_.emplace(settings_, job_);
  commit_.clear();
  if (!fetch_metadata(probe_file)) return false;
  const std::string commit = client_->get_header("x-repo-commit").toStdString();
  if (!is_commit_hash(commit))
    throw HubError("{} is not a Hugging Face hub: its response has no commit (X-Repo-Commit)", settings_.endpoint);
  commit_ = is_commit_hash(revision_) ? revision_ : commit;
  return true;
}

std::string HubRepository::get_file_url(const std::string& name) const {
  const QByteArray revision = QByteArray::fromStdString(commit_.empty() ? revision_ : commit_).toPercentEncoding();
  return fmt::format("{}/{}{}/resolve/{}/{}", settings_.endpoint, kind_ == Kind::dataset ? "datasets/" : "", id_,
                     revision.toStdString(), name);
}

std::optional<FileMetadata> HubRepository::fetch_metadata(const std::string& name) {
  const int status = client_->send_request(HubClient::Method::head, get_file_url(name));
  // Mirrors send no X-Error-Code. Once the commit is resolved, a 404 can only mean that the file is missing.
  if (status == kNotFound && (client_->get_header("x-error-code") == "EntryNotFound" || !commit_.empty()))
    return std::nullopt;
  if (status >= kBadRequest) throw_http_error(status);

  const auto get_linked_header = [this](const char* linked_name, const char* fallback_name) {
    return client_->get_header(client_->get_header(linked_name).isEmpty() ? fallback_name : linked_name);
  };
  bool has_size = false;
  FileMetadata file{
      .name = name,
      .etag = get_linked_header("x-linked-etag", "etag").replace("W/", "").replace("\"", "").toStdString(),
      .size = get_linked_header("x-linked-size", "content-length").toLongLong(&has_size)};
  if (!has_size || file.size < 0 || !matches_pattern(R"(\w[\w-]{0,127})", file.etag)) {
    throw HubError("{} is not a Hugging Face hub: its response has no checksum and size for {}", settings_.endpoint,
                   name);
  }
  return file;
}

void HubRepository::throw_http_error(int status) const {
  const QByteArray error_code = client_->get_header("x-error-code");
  if (client_->is_token_rejected()) {
    throw HubError(
        "{} rejected your token as invalid or expired, and does not serve {} without one. Set a new HF_TOKEN, or run "
        "`hf auth login`",
        settings_.endpoint, id_);
  }
  const char* token_hint =
      settings_.token.empty() ? "set HF_TOKEN or run `hf auth login`" : "check that your token is valid and has access";
  if (error_code == "GatedRepo") {
    throw HubError("{0} is gated. Accept its terms at {1}/{0}, and {2}", id_, settings_.endpoint, token_hint);
  }
  if (error_code == "RevisionNotFound") throw HubError("{} has no revision {}", id_, revision_);
  if (status == kUnauthorized || status == kForbidden || status == kNotFound) {
    throw HubError("{} was not found {}at {} (HTTP {}). Check the spelling; if it is private or gated, {}", id_,
                   kind_ == Kind::model ? "on disk or " : "", settings_.endpoint, status, token_hint);
  }
  throw HubError("{} returned HTTP {} for {}. Try again later", settings_.endpoint, status, id_);
}

bool HubRepository::is_cached(const std::string& name) const {
  if (!is_safe_relative_path(name))
    throw InputError("{} references the file \"{:.200}\", which is not a plain file name", id_, name);
  return !commit_.empty() && fs::exists(get_snapshot_directory() / name);
}

bool HubRepository::has_file(const std::string& name) {
  if (is_cached(name)) return true;
  const fs::path no_exist_marker = directory_ / ".no_exist" / commit_ / name;
  if (!client_ || fs::exists(no_exist_marker)) return false;
  if (fetch_metadata(name)) return true;
  if (client_->get_header("x-error-code") == "EntryNotFound") {
    std::error_code ignored_error;
    fs::create_directories(no_exist_marker.parent_path(), ignored_error);
    const std::ofstream empty_file(no_exist_marker);
  }
  return false;
}

void HubRepository::fetch_files(const std::vector<std::string>& names) {
  std::vector<FileMetadata> files;
  std::uintmax_t total_bytes = 0;
  for (const std::string& name : names) {
    if (is_cached(name)) continue;
    const std::optional<FileMetadata> file = fetch_metadata(name);
    if (!file) throw HubError("{} has no file {}", id_, name);
    files.push_back(*file);
    const fs::path blob = directory_ / "blobs" / file->etag;
    if (!fs::exists(blob))
      total_bytes += std::max<std::int64_t>(0, file->size - QFile(PartialBlob::get_incomplete_path(blob)).size());
  }
  if (files.empty()) return;
  require_writable(directory_);
  require_disk_space(directory_, total_bytes);

  ProgressMeter meter(job_, static_cast<double>(total_bytes));
  for (const FileMetadata& file : files) {
    meter.begin_step(fmt::format("downloading {} ({})", file.name, format_byte_size(file.size)));
    const FileDescriptor lock =
        acquire_blob_lock(settings_.cache_directory / ".locks" / directory_.filename() / (file.etag + ".lock"), job_);
    const fs::path blob = directory_ / "blobs" / file.etag;
    if (!fs::exists(blob)) download_blob(file, meter);
    if (is_cached(file.name)) continue;  // Another process created the link.
    const fs::path link = get_snapshot_directory() / file.name;
    fs::create_directories(link.parent_path());
    fs::remove(link);  // Its blob may have been deleted.
    std::error_code symlink_error;
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, symlink_error);
    if (symlink_error) copy_file_durably(blob, link);
  }
}

void HubRepository::download_blob(const FileMetadata& file, ProgressMeter& meter) {
  PartialBlob blob(directory_ / "blobs" / file.etag, file, job_);
  std::int64_t max_received_bytes = blob.size();
  for (int stalled_attempts = 0; blob.size() < file.size;) {
    try {
      download_remaining_bytes(file, blob, meter);
    } catch (const ServiceError& error) {
      if (blob.size() <= max_received_bytes) {
        if (++stalled_attempts == kMaxStalledAttempts) {
          throw ServiceError("{}. The download of {} will resume when you try again", error.what(), file.name);
        }
        client_->wait_before_retry(stalled_attempts);
      }
      max_received_bytes = std::max(max_received_bytes, blob.size());
    }
  }
  blob.commit();
}

void HubRepository::download_remaining_bytes(const FileMetadata& file, PartialBlob& blob, ProgressMeter& meter) {
  const std::string range = blob.size() > 0 ? fmt::format("{}-", blob.size()) : "";
  const int status = client_->send_request(HubClient::Method::get, get_file_url(file.name), range);
  if (status != kOk && status != kPartialContent) throw_http_error(status);
  if (status == kOk) blob.clear();
  while (blob.size() < file.size) {
    const QByteArray bytes = client_->read_chunk();
    if (bytes.isEmpty())
      throw ServiceError("the hub sent only {} of {}", format_byte_size(blob.size()), format_byte_size(file.size));
    blob.append(bytes);
    meter.advance_progress(static_cast<double>(bytes.size()));
  }
}

std::string HubRepository::download_prefix(const std::string& name, std::int64_t size) {
  ProgressMeter meter(job_, static_cast<double>(size));
  meter.begin_step("downloading a prefix of " + name);
  const int status = client_->send_request(HubClient::Method::get, get_file_url(name), fmt::format("0-{}", size - 1));
  if (status != kOk && status != kPartialContent) throw_http_error(status);
  QByteArray prefix;
  for (QByteArray bytes; prefix.size() < size && !(bytes = client_->read_chunk()).isEmpty();) {
    prefix += bytes;
    meter.advance_progress(static_cast<double>(bytes.size()));
  }
  return prefix.left(size).toStdString();
}

}  // namespace espalier::inputs
