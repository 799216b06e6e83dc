#include "app/hub/hub_client.h"

#include <QDateTime>
#include <QDir>
#include <QEventLoop>
#include <QSslConfiguration>
#include <QStringList>
#include <QThread>
#include <QTimer>
#include <cmath>
#include <fstream>

#include "core/common/job.h"

namespace espalier::inputs {
namespace {

namespace fs = std::filesystem;

constexpr double kDefaultTimeoutSeconds = 10;

std::string get_environment_variable(const char* name, const std::string& fallback) {
  const QByteArray value = qgetenv(name).trimmed();
  return value.isEmpty() ? fallback : value.toStdString();
}

bool is_flag_set(const char* name) {
  return QStringList{"1", "on", "true", "yes"}.contains(qEnvironmentVariable(name).trimmed().toLower());
}

std::string read_first_word(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

constexpr int kMaxRedirects = 10;
constexpr int kStopPollMilliseconds = 50;
constexpr qint64 kReadBufferBytes = 8 << 20;

constexpr int kMaxAttempts = 5;
constexpr double kInitialBackoffSeconds = 0.25;
constexpr double kMaxRetryAfterSeconds = 300;

bool is_transient(int status) {
  return status == 408 || status == 429 || (status >= 500 && status != 501);
}

bool is_redirect(int status) {
  return status >= 300 && status < 400;
}

bool has_same_origin(const QUrl& first, const QUrl& second) {
  const int default_port = first.scheme() == "https" ? 443 : 80;
  return first.scheme() == second.scheme() && first.host() == second.host() &&
         first.port(default_port) == second.port(default_port);
}

QSslConfiguration make_tls_configuration() {
  QSslConfiguration configuration = QSslConfiguration::defaultConfiguration();
  // Qt loads the system certificates, but ignores OpenSSL's SSL_CERT_FILE, which is used for private CAs.
  if (const QString file = qEnvironmentVariable("SSL_CERT_FILE"); !file.isEmpty()) {
    configuration.setCaCertificates(QSslCertificate::fromPath(file));
  }
  return configuration;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path home = expand_path(
      get_environment_variable("HF_HOME", get_environment_variable("XDG_CACHE_HOME", "~/.cache") + "/huggingface"));
  const std::string endpoint = get_environment_variable("HF_ENDPOINT", "https://huggingface.co");
  const std::string saved_token =
      read_first_word(expand_path(get_environment_variable("HF_TOKEN_PATH", home / "token")));
  const double timeout = qgetenv("HF_HUB_DOWNLOAD_TIMEOUT").toDouble();
  return {
      .endpoint = endpoint.substr(0, endpoint.find_last_not_of('/') + 1),
      .token =
          is_flag_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")
              ? ""
              : get_environment_variable("HF_TOKEN", get_environment_variable("HUGGING_FACE_HUB_TOKEN", saved_token)),
      .cache_directory = expand_path(
          get_environment_variable("HF_HUB_CACHE", get_environment_variable("HUGGINGFACE_HUB_CACHE", home / "hub"))),
      .assets_directory = expand_path(get_environment_variable(
          "HF_ASSETS_CACHE", get_environment_variable("HUGGINGFACE_ASSETS_CACHE", home / "assets"))),
      .is_offline = is_flag_set("HF_HUB_OFFLINE") || is_flag_set("TRANSFORMERS_OFFLINE"),
      .timeout_seconds = timeout > 0 ? timeout : kDefaultTimeoutSeconds,
  };
}

fs::path expand_path(const std::string& raw_path) {
  const bool has_tilde_prefix = raw_path == "~" || raw_path.starts_with("~/");
  const fs::path path = fs::absolute(has_tilde_prefix ? QDir::homePath().toStdString() + raw_path.substr(1) : raw_path)
                            .lexically_normal();
  return path.has_filename() ? path : path.parent_path();
}

int HubClient::send_request(Method method, const std::string& url, const std::string& range) {
  for (int attempt = 1;; ++attempt) {
    int status = follow_redirects(method, url, range);
    if (status == kUnauthorized && !settings_.token.empty() && !std::exchange(is_token_rejected_, true)) {
      status = follow_redirects(method, url, range);
    }
    if (!is_transient(status)) return status;
    const double retry_after = get_retry_after_seconds();
    if (attempt == kMaxAttempts || retry_after > kMaxRetryAfterSeconds) {
      throw ServiceError("{} returned HTTP {}. Try again {}", settings_.endpoint, status,
                         retry_after > 0 ? fmt::format("in {:.0f} s", retry_after) : "later");
    }
    wait_before_retry(attempt, retry_after);
  }
}

double HubClient::get_retry_after_seconds() const {
  QByteArray value = get_header("retry-after").trimmed();
  bool is_number = false;
  if (const double seconds = value.toDouble(&is_number); is_number) return seconds;
  const QDateTime time = QDateTime::fromString(value.replace("GMT", "+0000"), Qt::RFC2822Date);
  return time.isValid() ? static_cast<double>(QDateTime::currentDateTimeUtc().msecsTo(time)) / 1000 : 0;
}

void HubClient::wait_before_retry(int attempt, double seconds) const {
  seconds = std::max(seconds, std::ldexp(kInitialBackoffSeconds, attempt - 1));
  if (job_.on_progress) job_.on_progress({.message = "waiting for the hub", .remaining_seconds = seconds});
  for (const Stopwatch stopwatch; stopwatch.get_elapsed_seconds() < seconds; QThread::msleep(kStopPollMilliseconds)) {
    job_.throw_if_stopped();
  }
}

int HubClient::follow_redirects(Method method, const std::string& url, const std::string& range) {
  QUrl current_url(QString::fromStdString(url));
  if (current_url.scheme() != "https" && current_url.scheme() != "http") {
    throw InputError("HF_ENDPOINT is {}, but must start with https:// or http://", settings_.endpoint);
  }
  headers_.clear();
  for (int redirect_count = 0; redirect_count <= kMaxRedirects; ++redirect_count) {
    const int status = send_once(method, current_url, range);
    // For an LFS file, the redirect's headers already contain the metadata that a HEAD request needs.
    if (!is_redirect(status) || (method == Method::head && headers_.contains("x-linked-size"))) return status;
    const QUrl next_url = current_url.resolved(QUrl::fromEncoded(get_header("location")));
    if (next_url.scheme() != "https" && next_url.scheme() != current_url.scheme())
      throw_connection_error("redirect to an insecure URL");
    current_url = next_url;
  }
  throw_connection_error("too many redirects");
}

int HubClient::send_once(Method method, const QUrl& url, const std::string& range) {
  QNetworkRequest request(url);
  // Qt's automatic redirects would send the Authorization header to other origins.
  request.setAttribute(QNetworkRequest::RedirectPolicyAttribute, QNetworkRequest::ManualRedirectPolicy);
  // Over HTTP/2, Qt buffers without limit when the disk is slower than the network.
  request.setAttribute(QNetworkRequest::Http2AllowedAttribute, false);
  request.setRawHeader("Accept-Encoding", "identity");
  request.setRawHeader("User-Agent", "espalier");
  if (!range.empty()) request.setRawHeader("Range", QByteArray::fromStdString("bytes=" + range));
  if (!settings_.token.empty() && !is_token_rejected_ &&
      has_same_origin(url, QUrl(QString::fromStdString(settings_.endpoint)))) {
    request.setRawHeader("Authorization", QByteArray::fromStdString("Bearer " + settings_.token));
  }
  if (url.scheme() == "https") {
    static const QSslConfiguration tls = make_tls_configuration();
    request.setSslConfiguration(tls);
  }

  reply_.reset(method == Method::head ? network_.head(request) : network_.get(request));
  reply_->setReadBufferSize(kReadBufferBytes);
  wait_for_data();
  const QVariant status = reply_->attribute(QNetworkRequest::HttpStatusCodeAttribute);
  if (!status.isValid()) throw_connection_error(reply_->errorString());
  for (const auto& [name, value] : reply_->rawHeaderPairs()) headers_.insert(name.toLower(), value);
  return status.toInt();
}

QByteArray HubClient::read_chunk() {
  wait_for_data();
  if (reply_->bytesAvailable() > 0) return reply_->readAll();
  if (reply_->error() != QNetworkReply::NoError) throw_connection_error(reply_->errorString());
  return {};
}

void HubClient::wait_for_data() {
  QEventLoop loop;
  QTimer timer;
  QObject::connect(&timer, &QTimer::timeout, &loop, &QEventLoop::quit);
  QObject::connect(reply_.get(), &QNetworkReply::readyRead, &loop, &QEventLoop::quit);
  QObject::connect(reply_.get(), &QNetworkReply::finished, &loop, &QEventLoop::quit);
  timer.start(kStopPollMilliseconds);
  const Stopwatch idle_timer;
  while (!reply_->isFinished() && reply_->bytesAvailable() == 0) {
    job_.throw_if_stopped();
    if (idle_timer.get_elapsed_seconds() > settings_.timeout_seconds) {
      throw_connection_error(QString("timed out after %1 s (HF_HUB_DOWNLOAD_TIMEOUT)").arg(settings_.timeout_seconds));
    }
    loop.exec();
  }
  job_.throw_if_stopped();
}

void HubClient::throw_connection_error(const QString& reason) const {
  throw ServiceError("the connection to {} failed: {}", reply_->url().host().toStdString(), reason.toStdString());
}

}  // namespace espalier::inputs
