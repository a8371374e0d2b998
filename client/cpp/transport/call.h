// A streaming call. It is the one seam for how tensors' bytes move: its users see only
// TensorChunk.data, whether the bytes came in the message, through shared memory or on a stripe.
// The C++ client and Python's native transport both use it. BundleSender uploads on it.
#pragma once

#include <functional>
#include <optional>

#include "client/cpp/transport/stream.h"
#include "client/cpp/transport/stripes.h"
#include "gradwire/v1/tensor.pb.h"

namespace gradwire::internal {

// Returns the `chunk` field of a request or a response, and creates it if it is unset.
v1::TensorChunk& MutableChunk(Message& message);
// Returns whether `message` has a `chunk` field that is set.
bool HasChunk(const Message& message);

// One attempt at a call. One thread may read while another writes. Destroying it cancels the call
// unless it has finished. Stream describes the methods that have no comment here.
class Call {
 public:
  // `method` is as in "Weights/Push". The other arguments are as in Stream::Options.
  Call(Connection& connection, std::string_view method, CancelScope* scope = nullptr,
       std::function<void()> while_waiting = nullptr, Headers headers = {});

  bool Write(const Message& message, bool last = false) { return stream_.Write(message, last); }
  void EndSending() { stream_.EndSending(); }
  // A chunk's data may point into the server's memory, which the server cannot reuse until the data
  // is dropped. So clear `message` soon.
  bool Read(Message& message);
  absl::Status Finish();
  void Cancel() { own_scope_.Cancel(); }
  // Ends the call early, and returns `why`.
  absl::Status Abandon(absl::Status why);

  // Sends `request` alone, and passes each response to `on_message` until that fails or returns
  // false.
  template <typename Response, typename OnMessage>
  absl::Status ReadAll(const Message& request, const OnMessage& on_message) {
    Write(request, /*last=*/true);
    for (Response response; Read(response); response.Clear()) {
      const absl::StatusOr<bool> more = on_message(response);
      if (!more.ok() || !*more) return Abandon(more.status());
    }
    return Finish();
  }

 private:
  friend class BundleSender;

  // Fills in the data of a chunk whose bytes came another way. Returns false if they are lost.
  bool Resolve(v1::TensorChunk& chunk);
  // Cancels the call because its shared memory or a stripe has failed.
  void LoseBytes();

  Connection& connection_;
  CancelScope own_scope_;
  const Stream::Options options_;
  Stream stream_;
  std::optional<Stripes> stripes_;
  std::atomic<bool> lost_bytes_ = false;
};

}  // namespace gradwire::internal
