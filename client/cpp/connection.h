// The gRPC connection to one server, and the cancellation and retry helpers that every call in the
// client uses. Shards (shards.h) holds one Connection for each server.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "common/tensor/buffer_pool.h"
#include "gradwire/client.h"
#include "gradwire/v1/admin.grpc.pb.h"
#include "gradwire/v1/data.grpc.pb.h"
#include "gradwire/v1/reduce.grpc.pb.h"
#include "gradwire/v1/weights.grpc.pb.h"
#include "grpcpp/channel.h"
#include "grpcpp/security/credentials.h"

namespace gradwire::internal {

class Context;
class SharedMemory;

// A set of calls that can be cancelled together, from any thread. Cancellation is permanent, so it
// also applies to calls that start later.
class CancelScope {
 public:
  void Cancel();
  bool cancelled() const;
  // Sleeps for `time`, or until the scope is cancelled.
  void Sleep(Seconds time) const;

 private:
  friend class Context;

  mutable absl::Mutex mutex_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_set<Context*> contexts_ ABSL_GUARDED_BY(mutex_);
};

// The channel to one server, with the state that all its calls share: stubs, token, buffer pool and
// request ids. Thread-safe.
class Connection {
 public:
  // Connects, and makes one small call to check that the server answers and accepts the token.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(std::string_view address,
                                                          ClientOptions options);
  // Checks the options, and makes a connection without waiting for the server. Unlike Open, it
  // takes no token or TLS settings from the environment.
  static absl::StatusOr<std::shared_ptr<Connection>> Create(std::string_view address,
                                                            ClientOptions options);
  Connection(std::string address, ClientOptions options,
             std::shared_ptr<grpc::ChannelCredentials> credentials, uint32_t stripes);
  ~Connection();

  // Waits up to `timeout` for the server, and makes one small call to it. Returns the call's
  // status.
  absl::Status Probe(Seconds timeout);

  const std::string& address() const { return address_; }
  const ClientOptions& options() const { return options_; }
  v1::Weights::Stub& weights() { return weights_; }
  v1::Reduce::Stub& reduce() { return reduce_; }
  v1::Data::Stub& data() { return data_; }
  v1::Admin::Stub& admin() { return admin_; }
  // Returns the connection's own channel for 0, and otherwise that of the stripe with this number.
  std::shared_ptr<grpc::Channel> channel(uint32_t stripe);
  // The number of stripes that a large transfer asks for. It may be 0.
  uint32_t stripes() const { return stripes_; }
  // Returns null if shared memory is turned off.
  SharedMemory* shared_memory() { return shared_memory_.get(); }
  // Returns the scope that contains every call on this connection. Client::Close cancels it.
  CancelScope& scope() { return scope_; }
  // Returns the buffer pool, after freeing the spare buffers that have not been used recently.
  const BufferPool& pool() const;

  // These identify a new request, so that the server can recognize a retry of it. An Attempt holds
  // this client's random id and a rising sequence number. A request id is the same pair as text.
  std::string NewRequestId();
  v1::Attempt NewAttempt();
  // Sets the worker name, attempt and request id of `header`. If `id` is empty, a new one is made.
  // Otherwise it must come from NewRequestId, and the request is marked as a retry.
  template <typename Header>
  void Identify(Header& header, std::string id = "") {
    header.set_worker(options_.worker);
    *header.mutable_attempt() = id.empty() ? NewAttempt() : AttemptOf(id);
    header.set_request_id(id.empty() ? IdOf(header.attempt()) : std::move(id));
  }

  std::string token() const;
  void set_token(std::string token);
  // Reads the token file again, if there is one.
  void RenewToken();

 private:
  static std::string IdOf(const v1::Attempt& attempt);
  // Rebuilds the Attempt for an id from NewRequestId. It is marked as a retry, because the id may
  // have been sent before.
  v1::Attempt AttemptOf(std::string_view id) const;

  const std::string address_;
  const ClientOptions options_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  const uint32_t stripes_;
  const uint64_t client_;
  mutable absl::Mutex mutex_;
  uint64_t sequence_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string token_ ABSL_GUARDED_BY(mutex_);
  // Each channel is made when it is first needed.
  std::vector<std::shared_ptr<grpc::Channel>> channels_ ABSL_GUARDED_BY(mutex_){stripes_ + 1};
  v1::Weights::Stub weights_{channel(0)};
  v1::Reduce::Stub reduce_{channel(0)};
  v1::Data::Stub data_{channel(0)};
  v1::Admin::Stub admin_{channel(0)};
  BufferPool pool_;
  mutable std::atomic<std::chrono::steady_clock::time_point> pool_trimmed_;
  CancelScope scope_;
  std::unique_ptr<SharedMemory> shared_memory_;
};

// The gRPC context for one attempt at a call. It carries the token. The call is cancelled when the
// connection's scope or one of the `inner` scopes is cancelled, or when the Context is destroyed.
class Context {
 public:
  // A null scope is ignored. `on_cancel` is called by Cancel, possibly under a scope's lock.
  explicit Context(Connection& connection, std::vector<CancelScope*> inner = {},
                   std::function<void()> on_cancel = nullptr);
  ~Context();

  grpc::ClientContext* get() { return context_.get(); }
  // For a call that gRPC may finish after this Context is gone.
  std::shared_ptr<grpc::ClientContext> share() { return context_; }
  void Cancel();
  // Converts the call's final gRPC status, keeping the Reason that the server attached to it.
  absl::Status Translate(const grpc::Status& status) const;

 private:
  const std::shared_ptr<grpc::ClientContext> context_ = std::make_shared<grpc::ClientContext>();
  const std::function<void()> on_cancel_;
  std::vector<CancelScope*> scopes_;
};

// Marks a request as a retry, which tells the server that an earlier attempt may have reached it.
// Does nothing if the request has no Attempt.
template <typename Message>
void MarkAsRetry(Message& message) {
  if constexpr (requires { message.attempt(); }) {
    if (message.has_attempt()) message.mutable_attempt()->set_is_retry(true);
  } else if constexpr (requires { message.header(); }) {
    if (message.has_header()) MarkAsRetry(*message.mutable_header());
  } else if constexpr (requires { message.contributor(); }) {
    MarkAsRetry(*message.mutable_contributor());
  } else if constexpr (requires { message.restore(); }) {
    MarkAsRetry(*message.mutable_restore());
  }
}

// Returns true if the failure may be temporary: a lost connection, a proxy's failure, or a Reason
// such as SHUTTING_DOWN or BUSY.
bool IsWorthRetrying(const Connection& connection, const absl::Status& status);

// Retries a call after temporary failures, with exponential back-off, until it has been failing for
// ClientOptions::retry_timeout. Cancelling the connection or `inner` stops the retries.
class Retries {
 public:
  explicit Retries(Connection& connection, CancelScope* inner = nullptr)
      : connection_(connection), inner_(inner) {}
  // For an attempt that calls several shards. Its errors already name the shard, so the timeout
  // message does not name the address of `any`, which supplies the options.
  static Retries OfShards(Connection& any) {
    Retries retries(any);
    retries.of_shards_ = true;
    return retries;
  }

  // Restarts the retry timeout. A long-lived stream calls this for each message, so that every
  // outage gets the full timeout.
  void NoteProgress() { failing_since_.reset(); }

  // Calls `attempt`, which returns a Status or a StatusOr, until it succeeds or may not be retried.
  template <typename Attempt>
  auto Run(const Attempt& attempt) {
    while (true) {
      const Time started = Clock::now();
      auto result = attempt();
      if (result.ok()) return result;
      absl::Status final = AfterFailure(StatusOf(result), started);
      if (!final.ok()) return decltype(result)(std::move(final));
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Time = Clock::time_point;

  static absl::Status StatusOf(const absl::Status& status) { return status; }
  template <typename T>
  static absl::Status StatusOf(const absl::StatusOr<T>& result) {
    return result.status();
  }

  // Sleeps and returns OK if the call should be retried. Otherwise returns the error to report.
  absl::Status AfterFailure(const absl::Status& status, Time started);

  Connection& connection_;
  CancelScope* inner_;
  bool of_shards_ = false;
  std::optional<Time> failing_since_;
  Seconds pause_{};
};

// Tracks how much of a wait remains, so that a retry does not start the full wait again.
class Countdown {
 public:
  explicit Countdown(Seconds wait) : wait_(wait) {}
  google::protobuf::Duration Left() const;

 private:
  const Seconds wait_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

// Makes a unary call, with retries.
template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> CallUnary(Connection& connection, Stub& stub,
                                   grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                const Request&, Response*),
                                   Request request) {
  return Retries(connection).Run([&]() -> absl::StatusOr<Response> {
    Context context(connection);
    Response response;
    absl::Status status = context.Translate((stub.*method)(context.get(), request, &response));
    MarkAsRetry(request);
    if (!status.ok()) return status;
    return response;
  });
}

// Makes a unary call that deletes a model or a table, with retries.
template <typename Stub, typename Request, typename Response>
absl::Status Delete(Connection& connection, Stub& stub,
                    grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                    Request request) {
  *request.mutable_attempt() = connection.NewAttempt();
  int attempts = 0;
  const absl::Status status = Retries(connection).Run([&] {
    if (++attempts > 1) MarkAsRetry(request);
    Context context(connection);
    Response response;
    return context.Translate((stub.*method)(context.get(), request, &response));
  });
  // NOT_FOUND on a retry counts as success, because an earlier attempt may have done the deletion
  // and only its response was lost.
  return attempts > 1 && absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace gradwire::internal
