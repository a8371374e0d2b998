// The handler of Reduce.Join, which keeps a worker or a team on a roster while its calls are open.
#pragma once

#include "gradwire/v1/reduce.pb.h"
#include "server/rpc/reactors.h"

namespace gradwire::server {

Task<absl::Status> ServeJoin(Backend& backend, WriteCall<v1::JoinResponse>& call,
                             const v1::JoinRequest& request);

}  // namespace gradwire::server
