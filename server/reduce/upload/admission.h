// The handshake by which the RPC layer uploads a contribution (one worker's tensors for one round)
// to a Trainer or a Group.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/functional/any_invocable.h"
#include "server/reduce/upload/upload_stager.h"

namespace gradwire::server {

// The terms on which a Trainer or a Group lets a contribution be uploaded. The RPC layer reads the
// tensors' specs, calls `accept_specs`, reserves that much memory, and then stages the bytes.
struct Admission {
  // The contribution as the request's header describes it. The RPC layer adds its layout and its
  // memory reservation.
  Contribution contribution;
  // The account from which the upload's memory is reserved.
  Account* account = nullptr;
  // Set if the contribution may take its seat before its upload is complete.
  std::optional<UploadStager::Overlap> overlap;
  // True if the values must not change between two readings, as they could in shared memory.
  bool needs_own_copy = false;
  // The layout that the upload is likely to have, or null. If its specs are the same, the RPC layer
  // reuses this object instead of building another.
  std::shared_ptr<const Layout> expected_layout;
  // Checks `contribution.sent.layout`, and returns the number of bytes to reserve.
  absl::AnyInvocable<absl::StatusOr<uint64_t>(Admission&)> accept_specs;
  // Hands the staged contribution to its round.
  UploadStager::Seat seat;
};

}  // namespace gradwire::server
