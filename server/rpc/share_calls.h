// The handlers of Transport.PutShare and Transport.GetShare.
#pragma once

#include "gradwire/v1/transport.pb.h"
#include "server/rpc/reactors.h"

namespace gradwire::server {

Task<absl::Status> ServePutShare(Backend& backend, ReadCall<v1::PutShareRequest>& call,
                                 v1::PutShareResponse& response);
Task<absl::Status> ServeGetShare(Backend& backend, WriteCall<v1::GetShareResponse>& call,
                                 const v1::GetShareRequest& request);

}  // namespace gradwire::server
