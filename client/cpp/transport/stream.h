// One streaming gRPC call, with blocking reads and writes. Call (call.h) builds on it, and so do
// shared memory and stripes.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/connection.h"
#include "google/protobuf/message.h"

namespace gradwire::internal {

using Message = google::protobuf::Message;
using Headers = std::vector<std::pair<std::string, std::string>>;

// A call of any kind: on the wire, a unary call is a stream of one message. Unlike gRPC's blocking
// API, it lets a thread wait for other events too, and notice signals meanwhile. One thread may
// read while another writes.
class Stream {
 public:
  struct Options {
    // The call is cancelled with any of these, as well as with its connection.
    std::vector<CancelScope*> scopes;
    // If set, a thread that waits calls it every 50 ms. It may cancel the call.
    std::function<void()> while_waiting;
    Headers headers;
    // 0 for the connection's own channel, or the number of a stripe. A stripe writes on one of
    // gRPC's threads, so that the stripes encrypt and send side by side.
    uint32_t stripe = 0;
  };

  // `method` names the service and the method, as in "Weights/Push".
  Stream(Connection& connection, std::string_view method, const Options& options);
  // Cancels the call unless it has finished.
  ~Stream();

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
  // Ends the call, and every wait for it, even if its socket is stalled. Any thread may call it.
  void Cancel() { context_.Cancel(); }

  // Waits until `ready` returns true or the call ends, and returns whether the call is still open.
  // `ready` may read only what is changed through Update.
  bool Await(absl::FunctionRef<bool()> ready);
  void Update(absl::FunctionRef<void()> change);

 private:
  struct Reactor;

  // Call it with the reactor's mutex held. It also returns once the call is cancelled.
  void Wait(absl::FunctionRef<bool()> ready);
  // Waits for the turn to write. Returns false if nothing can be written any more.
  bool BeginWrite(bool last);

  const std::shared_ptr<Reactor> reactor_;
  Context context_;
  std::function<void()> while_waiting_;
  const bool writes_in_background_;
  bool malformed_ = false;
};

}  // namespace gradwire::internal
