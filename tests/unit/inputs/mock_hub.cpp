#include "tests/unit/inputs/mock_hub.h"

#include <QCryptographicHash>
#include <QRegularExpression>
#include <algorithm>
#include <utility>

namespace espalier::test {
namespace {

bool is_lfs_file(const std::string& file) {
  return !file.ends_with(".json") && !file.ends_with(".txt");
}

std::string capture_group(const QString& pattern, const std::string& text) {
  const QRegularExpression expression(pattern, QRegularExpression::CaseInsensitiveOption);
  return expression.match(QString::fromStdString(text)).captured(1).toStdString();
}

void send_headers(QTcpSocket& socket, int status, const std::string& headers, std::size_t content_length = 0) {
  socket.write(QByteArray::fromStdString(fmt::format(
      "HTTP/1.1 {} Status\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n", status, content_length, headers)));
}

void send_error(QTcpSocket& socket, int status, const char* code) {
  send_headers(socket, status, fmt::format("X-Error-Code: {}\r\nWWW-Authenticate: Bearer realm=\"hub\"\r\n", code));
}

}  // namespace

MockHub::MockHub(std::string repository) : repository_(std::move(repository)) {
  start_server(hub_server_);
  start_server(storage_server_);
  for (const char* name :
       {"HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DOWNLOAD_TIMEOUT",
        "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    qunsetenv(name);
  }
  qputenv("HF_HOME", home.path().c_str());
  qputenv("HF_ENDPOINT", "http://127.0.0.1:" + QByteArray::number(hub_server_.serverPort()) + "/");
}

void MockHub::shut_down() {
  hub_server_.close();
  storage_server_.close();
}

std::vector<MockHub::Request> MockHub::get_downloads(const std::string& file) const {
  std::vector<Request> downloads = requests;
  std::erase_if(downloads, [&](const Request& request) {
    return request.method != "GET" || request.file != file || request.is_storage_request != is_lfs_file(file);
  });
  return downloads;
}

std::string MockHub::compute_etag(const std::string& file, const std::string& contents) {
  const std::string hash_input =
      is_lfs_file(file) ? contents : fmt::format("blob {}{}{}", contents.size(), '\0', contents);
  const auto algorithm = is_lfs_file(file) ? QCryptographicHash::Sha256 : QCryptographicHash::Sha1;
  return QCryptographicHash::hash(hash_input, algorithm).toHex().toStdString();
}

void MockHub::start_server(QTcpServer& server) {
  server.listen(QHostAddress::LocalHost);
  QObject::connect(&server, &QTcpServer::newConnection, [this, &server] {
    QTcpSocket* socket = server.nextPendingConnection();
    QObject::connect(socket, &QTcpSocket::readyRead, [this, socket, is_storage = &server == &storage_server_] {
      if (!socket->peek(socket->bytesAvailable()).endsWith("\r\n\r\n")) return;
      handle_request(*socket, socket->readAll().toStdString(), is_storage);
      if (!(is_storage && storage_stalls)) socket->disconnectFromHost();
    });
  });
}

void MockHub::handle_request(QTcpSocket& socket, const std::string& request_head, bool is_storage) {
  const Request request{.method = capture_group(R"(^(\w+))", request_head),
                        .file = capture_group(R"(/resolve/[^/]+/(\S+))", request_head),
                        .range = capture_group(R"(\nRange: bytes=(\S+))", request_head),
                        .authorization = capture_group(R"(\nAuthorization: ([^\r]+))", request_head),
                        .is_storage_request = is_storage};
  requests.push_back(request);
  if (is_storage) return send_file(socket, request, "");

  if (failure_count > 0 && (failing_file.empty() || request.file == failing_file)) {
    --failure_count;
    return send_headers(socket, 429, retry_after.empty() ? "" : fmt::format("Retry-After: {}\r\n", retry_after));
  }
  if (request.authorization == "Bearer " + expired_token) return send_headers(socket, 401, "");
  const std::string revision = capture_group("/resolve/([^/]+)/", request_head);
  if (capture_group(R"( /(\S+)/resolve/)", request_head) != repository_) return send_error(socket, 401, "RepoNotFound");
  if (!required_token.empty() && request.authorization != "Bearer " + required_token) {
    return send_error(socket, request.authorization.empty() ? 401 : 403, "GatedRepo");
  }
  if (revision != "main" && revision != commit) return send_error(socket, 404, "RevisionNotFound");
  if (!files.contains(request.file)) return send_error(socket, 404, "EntryNotFound");

  const std::string& contents = files.at(request.file);
  const std::string etag = forced_etag.value_or(compute_etag(request.file, contents));
  if (!is_lfs_file(request.file)) {
    return send_file(socket, request, fmt::format("X-Repo-Commit: {}\r\nETag: W/\"{}\"\r\n", commit, etag));
  }
  send_headers(socket, 302,
               fmt::format("X-Repo-Commit: {}\r\nX-Linked-ETag: \"{}\"\r\nX-Linked-Size: {}\r\n"
                           "Location: http://127.0.0.1:{}/resolve/stored/{}\r\n",
                           commit, etag, contents.size(), storage_server_.serverPort(), request.file));
}

void MockHub::send_file(QTcpSocket& socket, const Request& request, const std::string& headers) const {
  std::string_view body = files.at(request.file);
  const bool is_partial = supports_ranges && !request.range.empty();
  if (is_partial) {
    if (const std::string last_byte = capture_group(R"(-(\d+))", request.range); !last_byte.empty())
      body = body.substr(0, std::stoul(last_byte) + 1);
    body.remove_prefix(std::stoul(request.range));
  }
  send_headers(socket, is_partial ? 206 : 200, headers, body.size());
  if (request.is_storage_request) body = body.substr(0, storage_response_limit);
  if (request.method == "GET") socket.write(QByteArrayView(body).toByteArray());
}

}  // namespace espalier::test
