// Uploads one bundle on a Call, by the fastest way that the server offers: through shared memory,
// on several connections, or in the call's own messages.
#pragma once

#include <memory>
#include <optional>

#include "client/cpp/transport/call.h"
#include "client/cpp/transport/shared_memory.h"
#include "common/tensor/bundle_reader.h"

namespace gradwire::internal {

// Call Write with the bundle's data until done() is true, and at least once.
class BundleSender {
 public:
  // The fields of `request` go in the first message, and it is then reused for the other messages.
  // `overlap` is true if the server acts on each chunk as it arrives. All must outlive the sender.
  BundleSender(Call& call, Message& request, const Layout& layout, bool overlap);
  ~BundleSender();

  // Sends the next bytes, in their wire encoding. Returns false if the call has ended, and
  // Call::Finish then gives the cause.
  //
  // gRPC holds on to bytes until the socket has taken them, even if the call is cancelled. If
  // `data` is only `borrowed` until this returns, gRPC therefore gets a copy.
  bool Write(absl::Cord data, bool borrowed = false);
  bool done() const { return done_; }
  uint64_t bytes_sent() const { return sent_; }

 private:
  // The latest grant from the server. The session's thread changes it through Stream::Update.
  struct Grant {
    v1::Grant message;
    Mapping region;
  };

  // Sends the specs, and asks for shared memory or for stripes if the bundle is large enough.
  bool Begin();
  bool WriteChunk(const absl::Cord& data);
  bool WriteInPlace(const absl::Cord& data);
  bool WriteToRing(const absl::Cord& data);
  bool WriteToStream(absl::Cord data);
  // Copies a run to its place in the staging, and notes its largest magnitude on the way.
  absl::Status Stage(const Run& run);
  // Waits until the server has granted a region and consumed this many chunks, or has declined.
  bool AwaitGrant(uint64_t consumed);
  // Tells the server that the next chunk lies at this range of the region.
  bool Announce(uint64_t offset, uint64_t size);
  bool Flush();

  Call& call_;
  Message& request_;
  const Layout& layout_;
  const bool overlap_;
  bool begun_ = false;
  bool done_ = false;
  bool borrowed_ = false;
  uint64_t sent_ = 0;

  std::shared_ptr<MemorySession> session_;
  uint64_t upload_id_ = 0;
  std::optional<Grant> latest_grant_;
  // The grant as this thread last saw it. Its region is null if bytes go by the stream.
  Grant grant_;
  uint64_t announced_chunks_ = 0;
  uint64_t announced_bytes_ = 0;
  uint64_t staged_bytes_ = 0;
  double peak_ = 0;
  BundleReader stager_{layout_, [this](const Run& run) { return Stage(run); }};

  std::string stripe_key_;
  std::optional<Stripes> stripes_;
};

}  // namespace gradwire::internal
