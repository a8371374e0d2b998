#include "client/dashboard/http_server.h"

#include <openssl/crypto.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/dashboard/page_files.h"
#include "httplib.h"

namespace gradwire::dashboard {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kPlainText = "text/plain; charset=utf-8";
// The page may load only its own files, and no script may turn text into HTML.
constexpr const char* kContentPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for "
    "'script'";

std::string NewSecret() {
  std::string bytes(16, 0);
  if (getentropy(bytes.data(), bytes.size()) != 0) std::abort();
  return absl::BytesToHexString(bytes);
}

// A web site can point its own name at 127.0.0.1, and its pages' requests then carry that name. Any
// port is accepted, because a tunnel such as `ssh -L` may have another at its near end.
bool NamesLoopback(std::string_view host) {
  const size_t colon = host.find_last_not_of("0123456789");
  if (colon != std::string_view::npos && host[colon] == ':') host = host.substr(0, colon);
  return host == kLoopback || host == "[::1]" || absl::AsciiStrToLower(host) == "localhost";
}

// The time that this takes does not tell how much of `secret` was guessed.
bool StartsWithSecret(std::string_view text, std::string_view secret) {
  return text.size() >= secret.size() &&
         CRYPTO_memcmp(text.data(), secret.data(), secret.size()) == 0;
}

const char* MediaTypeOf(const std::filesystem::path& file) {
  static const std::map<std::string, const char*> types = {
      {".html", "text/html; charset=utf-8"},
      {".css", "text/css; charset=utf-8"},
      {".js", "text/javascript; charset=utf-8"},
      {".svg", "image/svg+xml"}};
  const auto found = types.find(file.extension());
  return found == types.end() ? kPlainText : found->second;
}

void Respond(const std::string& root, const HttpServer::Poll& poll, const httplib::Request& request,
             httplib::Response& response) {
  const auto refuse = [&](int status, const char* why) {
    response.status = status;
    response.set_content(why, kPlainText);
  };
  if (!NamesLoopback(request.get_header_value("Host")))
    return refuse(403, "The dashboard answers only to the names 127.0.0.1 and localhost.\n");
  if (request.method != "GET" && request.method != "HEAD") {
    response.set_header("Allow", "GET, HEAD");
    return refuse(405, "The dashboard is read-only.\n");
  }
  // The page's links are relative, so they work only if its own path ends with a slash.
  if (!StartsWithSecret(request.path + "/", root))
    return refuse(
        403,
        "Open the whole address that `gradwire dashboard` printed. It changes with each start.\n");
  if (request.path.size() < root.size()) return response.set_redirect(root);

  const std::string path = request.path == root ? "index.html" : request.path.substr(root.size());
  if (path == "poll") return response.set_content(poll(request.params), "application/json");
  const auto file = PageFiles().find(path);
  if (file == PageFiles().end()) return refuse(404, "The dashboard has no such file.\n");
  response.set_content(file->second.data(), file->second.size(), MediaTypeOf(path));
}

}  // namespace

HttpServer::HttpServer(Poll poll)
    : server_(std::make_unique<httplib::Server>()), root_(absl::StrCat("/", NewSecret(), "/")) {
  server_->set_default_headers({{"Content-Security-Policy", kContentPolicy},
                                {"X-Content-Type-Options", "nosniff"},
                                {"Referrer-Policy", "no-referrer"},
                                {"Cache-Control", "no-store"}});
  // The library's default is SO_REUSEPORT, with which two dashboards would share one port.
  server_->set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server_->set_tcp_nodelay(true);
  server_->set_payload_max_length(0);
  server_->set_pre_routing_handler(
      [this, poll = std::move(poll)](const httplib::Request& request, httplib::Response& response) {
        Respond(root_, poll, request, response);
        return httplib::Server::HandlerResponse::Handled;
      });
}

HttpServer::~HttpServer() = default;

absl::StatusOr<std::string> HttpServer::Bind(uint16_t port) {
  int bound = port;
  if (port == 0) {
    bound = server_->bind_to_any_port(kLoopback);
  } else if (!server_->bind_to_port(kLoopback, port)) {
    bound = -1;
  }
  if (bound > 0) return absl::StrCat("http://", kLoopback, ":", bound, root_);
  return absl::UnavailableError(absl::StrCat("cannot serve the dashboard on port ", port, " (",
                                             std::strerror(errno),
                                             "): give another --port, or 0 for any free one"));
}

absl::Status HttpServer::Run() {
  server_->listen_after_bind();
  return absl::ErrnoToStatus(errno, "the dashboard cannot accept connections; start it again");
}

}  // namespace gradwire::dashboard
