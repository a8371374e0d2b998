// The handlers that read or restore a model's training state.
#pragma once

#include "gradwire/v1/reduce.pb.h"
#include "server/rpc/backend.h"
#include "server/rpc/reactors.h"

namespace gradwire::server {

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

// Returns the model's Trainer, or NOT_CONFIGURED if the model has no optimizer yet. Unless `id` is
// empty, fails with MODEL_REPLACED if the model has another id.
absl::StatusOr<std::shared_ptr<Trainer>> ConfiguredTrainer(Backend& backend, std::string_view name,
                                                           std::string_view id = "");

}  // namespace gradwire::server
