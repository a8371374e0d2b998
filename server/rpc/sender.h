// Streams a bundle of tensors to a client. Every RPC handler that returns tensors uses a Sender.
#pragma once

#include <functional>

#include "gradwire/v1/tensor.pb.h"
#include "server/rpc/backend.h"
#include "server/rpc/call.h"
#include "server/runtime/download.h"

namespace gradwire::server {

// Sends one BundleView as a sequence of chunks, waiting if the bundle is still being written. If
// the call asks the server to hold its reply for a team, it sends only the specs.
class Sender {
 public:
  // The transfer fails if the bundle is withdrawn. A pending write is abandoned as soon as `check`
  // fails or, if `check` is null, as soon as the bundle is withdrawn.
  Sender(Backend& backend, Call& call, BundleView view, v1::Encoding encoding,
         Call::Check check = nullptr);

  // Sends every chunk. `on_last` may add fields to the last message. It is called only after the
  // whole bundle is final and the client's own upload, if any, has been read.
  template <typename CallType>
  Task<absl::Status> SendTo(CallType& call, std::function<void()> on_last = nullptr) {
    for (bool last = false; !last;) {
      GW_CO_ASSIGN_OR_RETURN(last, co_await Fill(*call.response().mutable_chunk()));
      if (last) GW_CO_RETURN_IF_ERROR(co_await call.AwaitReading());
      if (last && on_last) on_last();
      GW_CO_RETURN_IF_ERROR(co_await call.Write(IoTimeout::kIdleTimeout, check_));
    }
    co_return absl::OkStatus();
  }

 private:
  // Fills `chunk` with the next specs and bytes. Returns true if it is the last chunk.
  Task<absl::StatusOr<bool>> Fill(v1::TensorChunk& chunk);
  // The same for a reply that is held.
  Task<absl::StatusOr<bool>> Hold(v1::TensorChunk& chunk);
  // Puts the bundle's next chunk in `next_`. Unless `wait` is true, it leaves `next_` empty if the
  // bundle's writer has not come that far.
  Task<absl::Status> Prepare(bool wait);
  // Lends the client the next bytes, and names them in `chunk`. Leaves `chunk` without `shared` if
  // nothing can be lent.
  Task<absl::Status> Lend(v1::TensorChunk& chunk);
  // Returns the stripe that can take the next chunk, or 0 if the call itself must.
  Task<absl::StatusOr<uint32_t>> ChooseStripe(bool last);

  Backend& backend_;
  Call& call_;
  const Call::Check check_;
  const v1::Encoding encoding_;
  // Empty unless the reply is held.
  const std::string_view hold_key_;
  // The size of the selected tensors, before any encoding.
  const uint64_t bytes_;
  // True if the client wants each chunk as soon as it is ready.
  const bool overlaps_;
  // Null unless the bytes go through shared memory.
  const std::shared_ptr<MemorySession> session_;
  // The budget's charge for the bytes of this transfer that gRPC holds.
  MemoryBudget::Pin buffers_;
  Download download_;
  size_t specs_sent_ = 0;
  std::optional<Download::Chunk> next_;
  std::shared_ptr<StripeSet> stripes_;
};

}  // namespace gradwire::server
