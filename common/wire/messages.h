// Converts times, model descriptions and status reports between the public C++ types and their
// protobuf messages. The server and the C++ client share these conversions.
#pragma once

#include <optional>

#include "google/protobuf/duration.pb.h"
#include "google/protobuf/timestamp.pb.h"
#include "gradwire/model.h"
#include "gradwire/server_status.h"
#include "gradwire/v1/admin.pb.h"
#include "gradwire/v1/weights.pb.h"

namespace gradwire::wire {

// Both conversions clamp the duration to a century, so that adding it to a clock cannot overflow.
google::protobuf::Duration ToProto(Seconds time);
Seconds FromProto(const google::protobuf::Duration& message);

google::protobuf::Timestamp ToProto(std::chrono::system_clock::time_point time);
std::chrono::system_clock::time_point FromProto(const google::protobuf::Timestamp& message);

v1::Version ToProto(const Version& version);
Version FromProto(const v1::Version& message);
// Converts an optional field. Returns nullopt unless `present`, the result of the field's
// has_...().
std::optional<Version> VersionIf(bool present, const v1::Version& message);

v1::ModelInfo ToProto(const ModelInfo& info);
ModelInfo FromProto(const v1::ModelInfo& message);

// These convert only the server-wide figures. Models, groups and tables travel in separate
// messages.
v1::ServerStatus ToProto(const ServerStatus& status);
ServerStatus FromProto(const v1::ServerStatus& message);

v1::ModelStatus ToProto(const ModelStatus& status);
ModelStatus FromProto(const v1::ModelStatus& message);

v1::KeptCheckpoint ToProto(const KeptCheckpoint& kept);
KeptCheckpoint FromProto(const v1::KeptCheckpoint& message);

v1::GroupStatus ToProto(const GroupStatus& status);
GroupStatus FromProto(const v1::GroupStatus& message);

// Copies a repeated protobuf field into a vector.
template <typename Repeated>
auto ToVector(const Repeated& items) {
  return std::vector<typename Repeated::value_type>(items.begin(), items.end());
}

}  // namespace gradwire::wire
