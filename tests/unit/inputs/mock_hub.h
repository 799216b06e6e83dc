#pragma once

#include <QTcpServer>
#include <QTcpSocket>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/fixtures.h"

namespace espalier::test {

/// Mock Hugging Face hub on the loopback interface; LFS files redirect to a storage server on a second port. Sets
/// HF_ENDPOINT to itself and HF_HOME to an empty directory. Serves requests from the calling thread's event loop.
class MockHub {
 public:
  struct Request {
    std::string method;
    std::string file;
    std::string range;
    std::string authorization;
    bool is_storage_request;
  };

  explicit MockHub(std::string repository);

  void shut_down();
  std::vector<Request> get_downloads(const std::string& file) const;
  static std::string compute_etag(const std::string& file, const std::string& contents);

  ScratchDirectory home;
  std::string commit = std::string(40, 'a');
  std::map<std::string, std::string> files;
  std::vector<Request> requests;

  std::string required_token;
  std::string expired_token;
  /// The next `failure_count` requests to the hub for `failing_file`, or for any file if that is empty, get HTTP 429.
  int failure_count = 0;
  std::string failing_file;
  std::string retry_after;
  std::optional<std::string> forced_etag;
  bool supports_ranges = true;
  std::size_t storage_response_limit = std::string::npos;  ///< Body bytes sent before the connection closes.
  bool storage_stalls = false;                             ///< Keeps the connection open and idle instead.

 private:
  void start_server(QTcpServer& server);
  void handle_request(QTcpSocket& socket, const std::string& request_head, bool is_storage);
  void send_file(QTcpSocket& socket, const Request& request, const std::string& headers) const;

  std::string repository_;
  QTcpServer hub_server_;
  QTcpServer storage_server_;
};

}  // namespace espalier::test
