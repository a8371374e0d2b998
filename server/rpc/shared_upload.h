// The shared memory through which one upload arrives. Upload (upload.h) uses it when a client on
// this host asks for it.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "gradwire/v1/tensor.pb.h"
#include "server/runtime/memory_session.h"

namespace gradwire::server {

class SharedUpload {
 public:
  SharedUpload(std::shared_ptr<MemorySession> session, uint64_t id)
      : session_(std::move(session)), grant_{.upload = id} {}
  SharedUpload(const SharedUpload&) = delete;
  // Unless the upload was complete, the client may still be writing, so the region is retired.
  ~SharedUpload();

  // Allocates a block for all of the upload's data, which the client will write to directly.
  Buffer AllocateInPlace(Reservation& reservation, uint64_t bytes);
  // Tells the client where to write. Without AllocateInPlace, that is a small ring of chunks, which
  // the server copies out of.
  void Grant();

  // Returns the data that a chunk names. It points into memory that the client can still change.
  absl::StatusOr<absl::Cord> Read(const v1::SharedData& shared, uint64_t bytes_before);
  // Says that the data from Read has been used.
  void NoteConsumed(bool last);

 private:
  const std::shared_ptr<MemorySession> session_;
  MemorySession::Grant grant_;
  Buffer block_;
  std::shared_ptr<Region> region_;
  bool complete_ = false;
};

}  // namespace gradwire::server
