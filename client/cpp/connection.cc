#include "client/cpp/connection.h"

#include <algorithm>

#include "absl/random/random.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "client/cpp/credentials.h"
#include "client/cpp/transport/shared_memory.h"
#include "common/base/allocator.h"
#include "common/base/machine.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/user_input.h"
#include "common/wire/errors.h"
#include "common/wire/messages.h"
#include "common/wire/transport.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

namespace gradwire::internal {
namespace {

constexpr Seconds kFirstPause{0.05};
// The cap on every back-off. gRPC's default grows to two minutes, which would leave the client
// waiting long after a server has restarted.
constexpr Seconds kLongestPause{1};
constexpr std::chrono::seconds kKeepSpareFor{30};
constexpr size_t kMostDefaultStripes = 4;
// How long connecting waits for a memory session, so that the first call can already use it.
constexpr Seconds kPatienceForSession{1};
// During an upload, a ping waits behind a send buffer of several MiB, which a slow link takes long
// to empty. Giving up sooner would gain little, because a client has no other server to turn to.
constexpr int kKeepalivesForAnswer = 6;

grpc::ChannelArguments ArgumentsFor(const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : wire::TransportArguments(
           options.keepalive, kKeepalivesForAnswer * options.keepalive, options.stream_window)) {
    arguments.SetInt(name, value);
  }
  // Give this client its own TCP connection, instead of sharing one with others in the process.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Ignore http_proxy. A web proxy would otherwise get all tensors, even those for a local server.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS,
                   static_cast<int>(kLongestPause.count() * 1e3));
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  if (options.tls && !options.tls->server_name.empty())
    arguments.SetSslTargetNameOverride(options.tls->server_name);
  return arguments;
}

// A stripe keeps one core busy, so there is one for every four cores, which leaves the others to
// the training itself. A single stripe would only replace the call's own connection.
absl::StatusOr<uint32_t> ChooseStripes() {
  auto stripes = static_cast<uint32_t>(std::min(UsableProcessors() / 4, kMostDefaultStripes));
  const std::string given = GetTrimmedEnv("GRADWIRE_CONNECTIONS");
  if (!given.empty() &&
      (!absl::SimpleAtoi(given, &stripes) || stripes == 0 || stripes > wire::kMaxStripes)) {
    return Error(Reason::kInvalidRequest, "GRADWIRE_CONNECTIONS is ", Quoted(given),
                 ": set it to a number from 1 to ", wire::kMaxStripes, ", or leave it unset");
  }
  return stripes > 1 ? stripes : 0;
}

absl::StatusOr<bool> EnvironmentAllowsSharedMemory() {
  const std::string given = GetTrimmedEnv("GRADWIRE_SHARED_MEMORY");
  if (bool allowed = true; given.empty() || absl::SimpleAtob(given, &allowed)) return allowed;
  return Error(Reason::kInvalidRequest, "GRADWIRE_SHARED_MEMORY is ", Quoted(given),
               ": set it to 0 or 1, or leave it unset");
}

}  // namespace

bool IsWorthRetrying(const Connection& connection, const absl::Status& status) {
  if (const std::optional<Reason> reason = ReasonOf(status)) {
    // A rejected token is retried if it came from a file, because a rotated token may reach the
    // file and the server at different times.
    return reason == Reason::kShuttingDown || reason == Reason::kReaderTooSlow ||
           reason == Reason::kIdle || reason == Reason::kBusy || reason == Reason::kNoSession ||
           (reason == Reason::kBadToken && !connection.options().token_file.empty());
  }
  // The server cancels a call when a blocked write keeps it from sending one of the reasons above.
  // A proxy that loses the server resets the call (INTERNAL), or ends it with no status (UNKNOWN).
  return absl::IsUnavailable(status) || absl::IsCancelled(status) || absl::IsInternal(status) ||
         absl::IsUnknown(status);
}

void CancelScope::Cancel() {
  absl::MutexLock lock(mutex_);
  cancelled_ = true;
  for (Context* context : contexts_) context->Cancel();
}

bool CancelScope::cancelled() const {
  absl::MutexLock lock(mutex_);
  return cancelled_;
}

void CancelScope::Sleep(Seconds time) const {
  absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&cancelled_), absl::Seconds(time.count()));
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(std::string_view address,
                                                             ClientOptions options) {
  const Seconds timeout = options.connect_timeout;
  FillCredentialsFromEnvironment(options);
  GW_ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, Create(address, std::move(options)));
  const absl::Time deadline = absl::Now() + absl::Seconds(timeout.count());
  absl::Status status = connection->Probe(timeout);
  // A proxy accepts the connection and fails the call while its server is starting.
  while (!ReasonOf(status) && IsWorthRetrying(*connection, status) && absl::Now() < deadline) {
    connection->scope().Sleep(kFirstPause);
    status = connection->Probe(Seconds(absl::ToDoubleSeconds(deadline - absl::Now())));
  }
  if (status.ok() || (ReasonOf(status) && ReasonOf(status) != Reason::kBadToken)) return connection;
  if (ReasonOf(status)) return status;
  return absl::UnavailableError(absl::StrCat(
      "no server answered at ", Printable(address), " within ", timeout.count(),
      " s: start gradwire-server there, or check the address, its --listen, and that both ends "
      "agree on TLS (",
      Printable(status.message()), ")"));
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Create(std::string_view address,
                                                               ClientOptions options) {
  if (!IsAddress(address)) {
    return Error(Reason::kInvalidRequest, "the server's address, ", Quoted(address),
                 ", is not HOST:PORT, such as 127.0.0.1:50051");
  }
  GW_RETURN_IF_ERROR(CheckName("worker", options.worker));
  if (options.keep_freed_memory) KeepFreedMemory();
  wire::ReadWholeFrames();
  GW_ASSIGN_OR_RETURN(auto credentials, ResolveCredentials(options));
  GW_ASSIGN_OR_RETURN(const uint32_t stripes, ChooseStripes());
  GW_ASSIGN_OR_RETURN(const bool allows_shared_memory, EnvironmentAllowsSharedMemory());
  options.shared_memory &= allows_shared_memory;
  return std::make_shared<Connection>(std::string(address), std::move(options),
                                      std::move(credentials), stripes);
}

Connection::Connection(std::string address, ClientOptions options,
                       std::shared_ptr<grpc::ChannelCredentials> credentials, uint32_t stripes)
    : address_(std::move(address)),
      options_(std::move(options)),
      credentials_(std::move(credentials)),
      stripes_(stripes),
      client_(absl::Uniform<uint64_t>(absl::BitGen()) | 1),
      token_(options_.token),
      shared_memory_(options_.shared_memory ? std::make_unique<SharedMemory>(*this) : nullptr) {}

Connection::~Connection() = default;

absl::Status Connection::Probe(Seconds timeout) {
  const absl::Time deadline = absl::Now() + absl::Seconds(timeout.count());
  channel(0)->WaitForConnected(absl::ToChronoTime(deadline));
  // The call shows early if the token is wrong, or why the channel did not connect.
  Context context(*this);
  context.get()->set_deadline(
      absl::ToChronoTime(std::max(deadline, absl::Now() + absl::Seconds(1))));
  v1::ListModelsRequest request;
  request.set_page_size(1);
  v1::ListModelsResponse response;
  absl::Status status = context.Translate(weights_.ListModels(context.get(), request, &response));
  if (status.ok() && shared_memory_) shared_memory_->Refresh(kPatienceForSession);
  return status;
}

std::shared_ptr<grpc::Channel> Connection::channel(uint32_t stripe) {
  absl::MutexLock lock(mutex_);
  std::shared_ptr<grpc::Channel>& channel = channels_[stripe];
  if (!channel) channel = grpc::CreateCustomChannel(address_, credentials_, ArgumentsFor(options_));
  return channel;
}

const BufferPool& Connection::pool() const {
  // Dropping looks at every spare buffer, so it is not done for each chunk.
  const auto now = std::chrono::steady_clock::now();
  if (now - pool_trimmed_.load() > std::chrono::seconds(1)) {
    pool_trimmed_ = now;
    pool_.DropSpareSince(now - kKeepSpareFor);
  }
  return pool_;
}

std::string Connection::NewRequestId() { return IdOf(NewAttempt()); }

v1::Attempt Connection::NewAttempt() {
  v1::Attempt attempt;
  attempt.set_client(client_);
  absl::MutexLock lock(mutex_);
  sequence_ = std::max<uint64_t>(sequence_ + 1, absl::ToUnixMicros(absl::Now()));
  attempt.set_sequence(sequence_);
  return attempt;
}

std::string Connection::IdOf(const v1::Attempt& attempt) {
  return absl::StrCat(absl::Hex(attempt.client()), "-", attempt.sequence());
}

v1::Attempt Connection::AttemptOf(std::string_view id) const {
  v1::Attempt attempt;
  if (uint64_t sequence = 0; absl::SimpleAtoi(id.substr(id.find('-') + 1), &sequence)) {
    attempt.set_client(client_);
    attempt.set_sequence(sequence);
    attempt.set_is_retry(true);
  }
  return attempt;
}

std::string Connection::token() const {
  absl::MutexLock lock(mutex_);
  return token_;
}

void Connection::set_token(std::string token) {
  absl::MutexLock lock(mutex_);
  token_ = std::move(token);
}

void Connection::RenewToken() {
  if (options_.token_file.empty()) return;
  if (const auto token = ReadToken(options_.token_file); token.ok()) set_token(*token);
}

Context::Context(Connection& connection, std::vector<CancelScope*> inner,
                 std::function<void()> on_cancel)
    : on_cancel_(std::move(on_cancel)), scopes_(std::move(inner)) {
  if (const std::string token = connection.token(); !token.empty())
    context_->AddMetadata("authorization", "Bearer " + token);
  std::erase(scopes_, nullptr);
  scopes_.push_back(&connection.scope());
  for (CancelScope* scope : scopes_) {
    absl::MutexLock lock(scope->mutex_);
    scope->contexts_.insert(this);
    if (scope->cancelled_) Cancel();
  }
}

Context::~Context() {
  for (CancelScope* scope : scopes_) {
    absl::MutexLock lock(scope->mutex_);
    scope->contexts_.erase(this);
  }
}

void Context::Cancel() {
  context_->TryCancel();
  if (on_cancel_) on_cancel_();
}

absl::Status Context::Translate(const grpc::Status& status) const {
  absl::Status translated = wire::FromGrpc(status, *context_);
  if (ReasonOf(translated) || !absl::StrContains(translated.message(), "status: 413"))
    return translated;
  return Error(Reason::kLimitExceeded,
               "a proxy refused the call as too large (HTTP 413): in nginx, set "
               "client_max_body_size 0");
}

google::protobuf::Duration Countdown::Left() const {
  return wire::ToProto(
      std::max<Seconds>(wait_ - (std::chrono::steady_clock::now() - started_), {}));
}

absl::Status Retries::AfterFailure(const absl::Status& status, Time started) {
  if (!IsWorthRetrying(connection_, status)) return status;
  if (connection_.scope().cancelled() || (inner_ != nullptr && inner_->cancelled())) {
    return absl::CancelledError("the client was closed: call Connect again");
  }
  const Time now = Clock::now();
  const Seconds timeout = connection_.options().retry_timeout;
  // An attempt that outlasted the retry timeout must have reached the server, so its failure starts
  // a new outage.
  if (!failing_since_ || (now - started > timeout && !ReasonOf(status))) {
    failing_since_ = now;
    pause_ = kFirstPause;
  }
  // BUSY is not an outage, so it never times out: the upload waits for room in the client, as it
  // would otherwise have waited on the server. After NO_SESSION, the retry uses the stream.
  if (ReasonOf(status) == Reason::kBusy || ReasonOf(status) == Reason::kNoSession) {
    failing_since_ = now;
  } else if (now - *failing_since_ >= timeout) {
    if (ReasonOf(status)) return status;
    const std::string server = of_shards_ ? "a shard" : "the server at " + connection_.address();
    return absl::UnavailableError(absl::StrCat("lost ", server, ", and it was not back within ",
                                               timeout.count(), " s: check that it is running (",
                                               status.message(), ")"));
  }
  // Add jitter, so that workers that lost the server together do not all reconnect at once.
  absl::BitGen random;
  (inner_ != nullptr ? *inner_ : connection_.scope())
      .Sleep(pause_ * absl::Uniform(random, 0.5, 1.0));
  pause_ = std::min(2 * pause_, kLongestPause);
  connection_.RenewToken();
  return absl::OkStatus();
}

}  // namespace gradwire::internal
