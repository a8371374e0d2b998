// The handler of Admin.Checkpoint, and the ways in which other handlers get a change onto the disk.
#pragma once

#include <string>

#include "gradwire/v1/admin.pb.h"
#include "server/rpc/backend.h"
#include "server/rpc/reactors.h"

namespace gradwire::server {

// Waits until the model's current state is on disk. Returns immediately if the server has no
// --state-dir.
Task<absl::Status> AwaitSaved(Backend& backend, Call& call, std::string model);

// Returns a writer that saves a change to `model` before the change becomes visible. The writer is
// null if that is not required, because the server has no --state-dir or has --lazy-pushes.
Task<absl::StatusOr<CheckpointStore::Writer>> OpenWriter(Backend& backend, Call& call,
                                                         std::string model);

Task<absl::Status> ServeCheckpoint(Backend& backend, UnaryCall& call,
                                   const v1::CheckpointRequest& request,
                                   v1::CheckpointResponse& response);

}  // namespace gradwire::server
