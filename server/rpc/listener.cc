#include "server/rpc/listener.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/base/user_input.h"
#include "common/wire/transport.h"
#include "gradwire/v1/admin.grpc.pb.h"
#include "gradwire/v1/data.grpc.pb.h"
#include "gradwire/v1/reduce.grpc.pb.h"
#include "gradwire/v1/weights.grpc.pb.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "server/rpc/services.h"

namespace gradwire::server {
namespace {

// How long shutdown waits, so that every client that is reading receives its call's status.
constexpr std::chrono::seconds kStopGrace{2};

// Explains why these settings are unsafe on a non-loopback address, and how to fix them. Returns an
// empty string if they are safe.
std::string_view DangerOf(bool has_tokens, const TlsFiles& tls) {
  if (!tls.cert.empty()) {
    if (has_tokens || !tls.client_ca.empty()) return "";
    return "would let anyone who reaches it read and change every model, as TLS alone admits "
           "anyone: add --token-file or --tls-client-ca";
  }
  if (has_tokens) return "would have tokens and weights travel in the clear: add --tls-cert";
  return "would let anyone who reaches it read and change every model: add --token-file and "
         "--tls-cert";
}

// A ping waits behind all that the kernel has yet to send. By default that is several MiB, so a
// client that downloads over a slow link would seem dead. Connections inherit the limit from the
// listening sockets, which gRPC does not expose.
void LimitUnsentBytes() {
  constexpr int kMostUnsent = 512 * kKiB;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (int descriptor = 0; absl::SimpleAtoi(entry.path().filename().string(), &descriptor)) {
      // This does nothing to a descriptor that is not a TCP socket.
      setsockopt(descriptor, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kMostUnsent, sizeof kMostUnsent);
    }
  }
}

}  // namespace

bool IsLoopback(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr parsed{};
  const bool in_127 =
      inet_pton(AF_INET, host.c_str(), &parsed) == 1 && ntohl(parsed.s_addr) >> 24 == 127;
  return in_127 || host == "[::1]" || host == "localhost";
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(Backend& backend,
                                                          const Options& options) {
  const std::string& address = options.address;
  const size_t colon = address.rfind(':');
  if (!IsAddress(address)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--listen ", Quoted(address),
                     " is not HOST:PORT, such as 127.0.0.1:50051 or 0.0.0.0:50051"));
  }
  const std::string_view danger = DangerOf(backend.tokens != nullptr, options.tls);
  if (!danger.empty() && !options.insecure && !IsLoopback(address)) {
    return absl::InvalidArgumentError(absl::StrCat("--listen ", Quoted(address), " ", danger,
                                                   ", or --insecure on a network that you trust"));
  }
  wire::ReadWholeFrames();
  GW_ASSIGN_OR_RETURN(const auto credentials, CredentialsFor(options.tls));
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();

  std::unique_ptr<Listener> listener(new Listener(backend));
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address, credentials, &port);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  for (const auto& [name, value] :
       wire::TransportArguments(options.keepalive, options.keepalive, options.stream_window)) {
    builder.AddChannelArgument(name, value);
  }
  // With SO_REUSEPORT, a second server could silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // A worker that is waiting for its round sends pings but no data, which gRPC treats as abuse by
  // default.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  for (const auto make : {NewWeightsService, NewReduceService, NewDataService, NewAdminService,
                          NewTransportService}) {
    builder.RegisterService(listener->services_.emplace_back(make(backend)).get());
  }
  if (backend.tokens != nullptr) {
    std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> guards;
    guards.push_back(backend.tokens->NewReflectionGuard());
    builder.experimental().SetInterceptorCreators(std::move(guards));
  }
  listener->server_ = builder.BuildAndStart();
  if (!listener->server_) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", Printable(address),
                     ": the port is taken, or the host is not this machine. Choose another with "
                     "--listen; port 0 picks a free one"));
  }
  LimitUnsentBytes();
  for (const char* service : {v1::Weights::service_full_name(), v1::Reduce::service_full_name(),
                              v1::Data::service_full_name(), v1::Admin::service_full_name()}) {
    listener->server_->GetHealthCheckService()->SetServingStatus(service, true);
  }
  backend.port = port;
  listener->address_ = absl::StrCat(address.substr(0, colon), ":", port);
  return listener;
}

void Listener::Stop() {
  server_->GetHealthCheckService()->Shutdown();
  backend_.calls.ShutDown();
  server_->Shutdown(std::chrono::system_clock::now() + kStopGrace);
}

}  // namespace gradwire::server
