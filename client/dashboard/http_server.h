// The dashboard's HTTP server, which decides who may see the page.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace httplib {
class Server;
}

namespace gradwire::dashboard {

// The parameters of a URL.
using Query = std::multimap<std::string, std::string>;

// Returns the parameter's value, or "" if the URL lacks it.
inline std::string ValueOf(const Query& query, const std::string& name) {
  const auto found = query.find(name);
  return found == query.end() ? "" : found->second;
}

// Serves the page's files and its polls on loopback, to GET requests alone.
//
// The page shows whatever the client's token may read, and every user of the host can reach
// loopback. So each path starts with a random secret, which only the printed URL holds.
class HttpServer {
 public:
  // Returns the JSON that answers a poll. It is called on several threads at once.
  using Poll = std::function<std::string(const Query&)>;

  explicit HttpServer(Poll poll);
  ~HttpServer();

  // Takes the port, or a free one for 0, and returns the page's URL.
  absl::StatusOr<std::string> Bind(uint16_t port);
  // Answers requests until the socket fails.
  absl::Status Run();

 private:
  const std::unique_ptr<httplib::Server> server_;
  // The path of the page: a slash, the secret, and another slash.
  const std::string root_;
};

}  // namespace gradwire::dashboard
