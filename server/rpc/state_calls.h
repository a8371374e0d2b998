// The RPC handlers that checkpoint a model and that read or restore its training state, and helpers
// that the Weights, Reduce and Admin services share.
#pragma once

#include "gradwire/v1/admin.pb.h"
#include "gradwire/v1/reduce.pb.h"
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
// If the model's workers step for themselves, waits until the server's copy has their steps so far.
Task<absl::Status> AwaitCurrentCopy(Backend& backend, Call& call, std::string name,
                                    Seconds patience = Seconds(600));

Task<absl::Status> ServeRefresh(Backend& backend, UnaryCall& call,
                                const v1::RefreshRequest& request, v1::RefreshResponse& response);
// Sends the state of the model's optimizer.
Task<absl::Status> ServeGetState(Backend& backend, WriteCall<v1::GetOptimizerStateResponse>& call,
                                 const v1::GetOptimizerStateRequest& request);
// Sends a joining worker the open round's writes: changes that other workers' scripts made to the
// weights outside the optimizer. Sends an empty bundle if there are none, or the wait times out.
Task<absl::Status> ServeGetWrites(Backend& backend, WriteCall<v1::GetWritesResponse>& call,
                                  const v1::GetWritesRequest& request);
// Receives optimizer state, as when a script loads a checkpoint, and passes it to the Trainer.
Task<absl::Status> ServeSetState(Backend& backend, ReadCall<v1::SetOptimizerStateRequest>& call,
                                 v1::SetOptimizerStateResponse& response);

// Returns the model's Trainer, or NOT_CONFIGURED if the model has no optimizer yet.
absl::StatusOr<std::shared_ptr<Trainer>> ConfiguredTrainer(Backend& backend,
                                                           const std::shared_ptr<Model>& model);

}  // namespace gradwire::server
