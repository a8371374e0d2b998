// The handler of Reduce.Refresh, and what other handlers need of a model whose workers step for
// themselves, so that the server has only a copy of it.
#pragma once

#include <memory>
#include <string>

#include "gradwire/v1/reduce.pb.h"
#include "server/rpc/backend.h"
#include "server/rpc/reactors.h"

namespace gradwire::server {

Task<absl::Status> ServeRefresh(Backend& backend, UnaryCall& call,
                                const v1::RefreshRequest& request, v1::RefreshResponse& response);

// If the model's workers step for themselves, waits until the server's copy has their steps so far.
Task<absl::Status> AwaitCurrentCopy(Backend& backend, Call& call, std::string name,
                                    Seconds patience = Seconds(600));

}  // namespace gradwire::server
