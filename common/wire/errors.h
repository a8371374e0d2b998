// Errors as they cross gRPC: a code, a message, and the reason in a trailer.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/client_context.h"
#include "grpcpp/server_context.h"

namespace gradwire::wire {

inline constexpr std::string_view kReasonTrailer = "gradwire-reason";

grpc::Status ToGrpc(const absl::Status& status, grpc::CallbackServerContext& context);
absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context);

// For a worker whose model has given way to another of the same name. Either end may notice.
absl::Status ModelReplaced(std::string_view model);

// Fails on any field or enum value, at any depth, that this build's protos lack.
absl::Status RefuseUnknownFields(const google::protobuf::Message& message);

}  // namespace gradwire::wire
