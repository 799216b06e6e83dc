#pragma once

#include <QByteArray>
#include <QHash>
#include <QNetworkAccessManager>
#include <QNetworkReply>
#include <QUrl>
#include <filesystem>
#include <memory>
#include <string>

#include "core/common/errors.h"
#include "core/common/job.h"

namespace espalier::inputs {

/// The hub rejected the request. An overloaded or unreachable hub causes a ServiceError instead.
class HubError : public InputError {
 public:
  using InputError::InputError;
};

/// Hugging Face hub settings, from the same environment variables as in huggingface_hub.
struct HubSettings {
  std::string endpoint;
  std::string token;
  std::filesystem::path cache_directory;
  std::filesystem::path assets_directory;  ///< Cache for files that libraries derive from hub files.
  bool is_offline;
  double timeout_seconds;  ///< Idle timeout of a connection.

  static HubSettings from_environment();
};

/// Returns a normalized absolute path without a trailing slash. Expands a leading ~, and does not resolve symlinks.
std::filesystem::path expand_path(const std::string& raw_path);

/// A blocking HTTP client with one request at a time. Every wait polls the job's stop token, and throws ServiceError if
/// the connection fails or times out.
class HubClient {
 public:
  enum class Method { head, get };

  HubClient(const HubSettings& settings, const Job& job) : settings_(settings), job_(job) {}

  /// Follows redirects and returns the final HTTP status. `range` is "100-199" or "100-". Retries HTTP 408, 429 and 5xx
  /// with exponential backoff or after Retry-After. If the hub rejects the token, continues without it.
  int send_request(Method method, const std::string& url, const std::string& range = {});

  /// Returns the header's last value in the redirect chain, or an empty array. `name` must be lowercase.
  QByteArray get_header(const char* name) const { return headers_.value(name); }

  /// Returns the next chunk of the response body, or an empty array at its end.
  QByteArray read_chunk();

  bool is_token_rejected() const { return is_token_rejected_; }

  /// Sleeps for the backoff after `attempt` failed attempts, or for `seconds` if that is longer.
  void wait_before_retry(int attempt, double seconds = 0) const;

 private:
  int follow_redirects(Method method, const std::string& url, const std::string& range);
  double get_retry_after_seconds() const;
  int send_once(Method method, const QUrl& url, const std::string& range);
  void wait_for_data();
  [[noreturn]] void throw_connection_error(const QString& reason) const;

  const HubSettings& settings_;
  const Job& job_;
  QNetworkAccessManager network_;
  std::unique_ptr<QNetworkReply> reply_;
  QHash<QByteArray, QByteArray> headers_;
  bool is_token_rejected_ = false;
};

inline constexpr int kUnauthorized = 401;

}  // namespace espalier::inputs
