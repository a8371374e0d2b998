// Adapts gRPC's four kinds of callback reactor (unary, client-streaming, server-streaming and
// bidirectional) to Call, so that handlers can await reads and writes. Every service method starts
// its handler with Serve.
#pragma once

#include <memory>
#include <utility>

#include "common/wire/errors.h"
#include "gradwire/error.h"
#include "grpcpp/support/server_callback.h"
#include "server/rpc/backend.h"
#include "server/rpc/call.h"
#include "server/rpc/claims.h"

namespace gradwire::server {

// A gRPC reactor that forwards its cancellation and completion callbacks to Call.
template <typename Reactor>
class CallOn : public Reactor, public Call {
 public:
  using Call::Call;

 private:
  void SendStatus(grpc::Status status) final { this->Finish(std::move(status)); }
  void OnCancel() final { OnCancelled(); }
  void OnDone() final { OnFinished(); }
};

// Adds awaitable reads to a call.
template <typename Base, typename Request>
class Reading : public Base {
 public:
  using Base::Base;

  // Returns the message that was read last. The next Read overwrites it.
  Request& request() { return request_; }

  // Reads the next message into request(). Returns false at the end of the client's stream. If
  // `check` fails during the wait, so does the read.
  Task<absl::StatusOr<bool>> Read(IoTimeout timeout = IoTimeout::kIdleTimeout,
                                  Call::Check check = nullptr) {
    request_.Clear();
    // gRPC reports a malformed message in the same way as the end of the stream. Parsing clears
    // this marker field, so the marker survives only if no message arrived.
    request_.mutable_unknown_fields()->AddVarint(kMark, 0);
    this->read_.pending = true;
    this->StartRead(&request_);
    GW_CO_ASSIGN_OR_RETURN(const bool ok,
                           co_await this->Complete(this->read_, timeout, std::move(check)));
    if (ok) GW_CO_RETURN_IF_ERROR(wire::RefuseUnknownFields(request_));
    const auto& unknown = request_.unknown_fields();
    if (ok || (!unknown.empty() && unknown.field(0).number() == kMark)) co_return ok;
    co_return Error(Reason::kInvalidRequest, "a message is not a well-formed ",
                    request_.GetTypeName(),
                    ": generate the stubs from Gradwire's protos, and keep text to UTF-8");
  }

 private:
  // Protobuf reserves this field number, so no message can define it.
  static constexpr int kMark = 19000;

  void OnReadDone(bool ok) final { this->OnOperationDone(this->read_, ok); }

  Request request_;
};

// Adds awaitable writes to a call.
template <typename Base, typename Response>
class Writing : public Base {
 public:
  using Base::Base;

  // Returns the message that the next Write sends. It is cleared after each write.
  Response& response() { return response_; }

  // Sends response(). If `check` fails during the wait, so does the write.
  Task<absl::Status> Write(IoTimeout timeout = IoTimeout::kIdleTimeout,
                           Call::Check check = nullptr) {
    this->write_.pending = true;
    this->StartWrite(&response_);
    GW_CO_ASSIGN_OR_RETURN(const bool ok,
                           co_await this->Complete(this->write_, timeout, std::move(check)));
    response_.Clear();
    co_return ok ? absl::OkStatus() : absl::CancelledError("the caller has gone");
  }

 private:
  void OnWriteDone(bool ok) final { this->OnOperationDone(this->write_, ok); }

  Response response_;
};

using UnaryCall = CallOn<grpc::ServerUnaryReactor>;
template <typename Request>
using ReadCall = Reading<CallOn<grpc::ServerReadReactor<Request>>, Request>;
template <typename Response>
using WriteCall = Writing<CallOn<grpc::ServerWriteReactor<Response>>, Response>;
template <typename Request, typename Response>
using BidiCall =
    Writing<Reading<CallOn<grpc::ServerBidiReactor<Request, Response>>, Request>, Response>;

// Checks a request that gRPC passed as an argument: its claim, and that it has no unknown fields.
// ReadHeader and Read check streamed requests. The second overload matches responses, which are not
// const and need no check.
template <typename Message>
absl::Status CheckArgument(Call& call, const Message* request) {
  GW_RETURN_IF_ERROR(call.Require(ClaimOf(*request)));
  return wire::RefuseUnknownFields(*request);
}
template <typename Message>
absl::Status CheckArgument(Call& /*call*/, Message* /*response*/) {
  return absl::OkStatus();
}

// Returns `refusal` if it is an error, and otherwise runs `handler`.
inline Task<absl::Status> RunUnlessRefused(absl::Status refusal, Task<absl::Status> handler) {
  if (!refusal.ok()) co_return refusal;
  co_return co_await handler;
}

// Starts `handler(backend, call, *messages...)`, and returns the reactor to give to gRPC. The call
// fails without running the handler if the client's token lacks the `least` access, or if
// CheckArgument fails.
template <typename CallType, typename... Parameters, typename... Messages>
CallType* Serve(Access least, Task<absl::Status> (*handler)(Backend&, CallType&, Parameters&...),
                Backend& backend, grpc::CallbackServerContext* context, Messages*... messages) {
  const auto call =
      std::make_shared<CallType>(backend.calls, *context, AuthorityFor(backend, *context));
  absl::Status refusal = call->Require({least});
  (refusal.Update(CheckArgument(*call, messages)), ...);
  call->Start(RunUnlessRefused(refusal, handler(backend, *call, *messages...)));
  return call.get();
}

// The base of a gRPC service. It defines its methods with the macros below.
template <typename Generated>
class ServiceOf : public Generated::CallbackService {
 public:
  explicit ServiceOf(Backend& backend) : backend_(backend) {}

 protected:
  using Context = grpc::CallbackServerContext;
  Backend& backend_;
};

// Each macro defines the method `Name`, which checks that the caller has `access` and runs
// `handler`. That is kRead or kContribute: the request's claim asks for anything more.
// NOLINTBEGIN(bugprone-macro-parentheses): they are declarations, not expressions.
#define GW_UNARY_METHOD(Name, access, handler)                                       \
  grpc::ServerUnaryReactor* Name(Context* context, const v1::Name##Request* request, \
                                 v1::Name##Response* response) override {            \
    return Serve(Access::access, handler, backend_, context, request, response);     \
  }
#define GW_UPLOAD_METHOD(Name, access, handler)                                                    \
  grpc::ServerReadReactor<v1::Name##Request>* Name(Context* context, v1::Name##Response* response) \
      override {                                                                                   \
    return Serve(Access::access, handler, backend_, context, response);                            \
  }
#define GW_DOWNLOAD_METHOD(Name, access, handler)                                                 \
  grpc::ServerWriteReactor<v1::Name##Response>* Name(Context* context,                            \
                                                     const v1::Name##Request* request) override { \
    return Serve(Access::access, handler, backend_, context, request);                            \
  }
#define GW_BIDI_METHOD(Name, access, handler)                                            \
  grpc::ServerBidiReactor<v1::Name##Request, v1::Name##Response>* Name(Context* context) \
      override {                                                                         \
    return Serve(Access::access, handler, backend_, context);                            \
  }
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace gradwire::server
