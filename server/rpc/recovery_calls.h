// The handlers of the Admin calls with which a run recovers from a bad worker.
#pragma once

#include "gradwire/v1/admin.pb.h"
#include "server/rpc/reactors.h"

namespace gradwire::server {

Task<absl::Status> ServeEvict(Backend& backend, UnaryCall& call, const v1::EvictRequest& request,
                              v1::EvictResponse& response);
Task<absl::Status> ServeListCheckpoints(Backend& backend, UnaryCall& call,
                                        const v1::ListCheckpointsRequest& request,
                                        v1::ListCheckpointsResponse& response);
Task<absl::Status> ServeRollback(Backend& backend, UnaryCall& call,
                                 const v1::RollbackRequest& request,
                                 v1::RollbackResponse& response);

}  // namespace gradwire::server
