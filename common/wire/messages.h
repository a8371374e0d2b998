// Models, times and status reports, to and from their messages.
#pragma once

#include <optional>

#include "google/protobuf/duration.pb.h"
#include "gradwire/model.h"
#include "gradwire/server_status.h"
#include "gradwire/v1/admin.pb.h"
#include "gradwire/v1/weights.pb.h"

namespace gradwire::wire {

// Either way, a time is held to a century, so that adding it to a clock cannot overflow.
google::protobuf::Duration ToProto(Seconds time);
Seconds FromProto(const google::protobuf::Duration& message);

v1::Version ToProto(const Version& version);
Version FromProto(const v1::Version& message);
std::optional<Version> VersionIf(bool present, const v1::Version& message);

v1::ModelInfo ToProto(const ModelInfo& info);
ModelInfo FromProto(const v1::ModelInfo& message);

// The server's own figures, without its models, groups and tables.
v1::ServerStatus ToProto(const ServerStatus& status);
ServerStatus FromProto(const v1::ServerStatus& message);

v1::ModelStatus ToProto(const ModelStatus& status);
ModelStatus FromProto(const v1::ModelStatus& message);

v1::GroupStatus ToProto(const GroupStatus& status);
GroupStatus FromProto(const v1::GroupStatus& message);

template <typename Repeated>
auto ToVector(const Repeated& items) {
  return std::vector<typename Repeated::value_type>(items.begin(), items.end());
}

}  // namespace gradwire::wire
