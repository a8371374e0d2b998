// One streaming gRPC call, with blocking reads and writes. Call (call.h) builds on it, and so do
// shared memory and stripes.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/connection.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/client_callback.h"

namespace gradwire::internal {

using Message = google::protobuf::Message;

// A call of any kind: on the wire, a unary call is a stream of one message. Unlike gRPC's blocking
// API, it lets a thread wait for other events too, and notice signals meanwhile. One thread may
// read while another writes.
class Stream final : private grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  struct Options {
    // The call is cancelled with any of these, as well as with its connection.
    std::vector<CancelScope*> scopes;
    // If set, a thread that waits calls it every 50 ms. It may cancel the call.
    std::function<void()> while_waiting;
    std::vector<std::pair<std::string, std::string>> headers;
    // 0 for the connection's own channel, or the number of a stripe. A stripe writes on one of
    // gRPC's threads, so that the stripes encrypt and send side by side.
    uint32_t stripe = 0;
  };

  // `method` names the service and the method, as in "Weights/Push".
  Stream(Connection& connection, std::string_view method, const Options& options);
  // Cancels the call unless it has finished.
  ~Stream() override;

  // Starts to send `message`, once the one before it has been sent. Returns false if the call has
  // ended, and Finish then gives the cause. If `last` is true, no message may follow.
  bool Write(const Message& message, bool last = false);
  // Tells the server that no more messages follow.
  void EndSending();
  // Returns false if the call has ended and every message has been read.
  bool Read(Message& message);
  // Returns whether Read would return a message at once.
  bool HasMessage() const;
  // Waits for the call's end, discards unread messages, and returns the call's status.
  absl::Status Finish();
  // Makes the call end soon. Any thread may call it.
  void Cancel() { context_.get()->TryCancel(); }

  // Waits until `ready` returns true or the call ends, and returns whether the call is still open.
  // `ready` may read only what is changed through Update.
  bool Await(absl::FunctionRef<bool()> ready);
  void Update(absl::FunctionRef<void()> change);

 private:
  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override;
  void OnWritesDoneDone(bool ok) override { OnWriteDone(ok); }
  void OnDone(const grpc::Status& status) override;

  void Wait(absl::FunctionRef<bool()> ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits for the turn to write. Returns false if nothing can be written any more.
  bool BeginWrite(bool last);
  // Starts another read, unless enough messages are waiting.
  void ReadAhead();

  Context context_;
  std::function<void()> while_waiting_;
  const bool writes_in_background_;
  grpc::ByteBuffer arriving_;
  grpc::ByteBuffer leaving_;
  mutable absl::Mutex mutex_;
  std::deque<grpc::ByteBuffer> arrived_ ABSL_GUARDED_BY(mutex_);
  bool reading_ ABSL_GUARDED_BY(mutex_) = true;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool may_write_ ABSL_GUARDED_BY(mutex_) = true;
  // True once the server has sent all that it will.
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  bool finishing_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<grpc::Status> status_ ABSL_GUARDED_BY(mutex_);
  bool malformed_ = false;
};

}  // namespace gradwire::internal
