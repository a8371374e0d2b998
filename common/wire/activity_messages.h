// Converts the activity of a model or a group between the public C++ types and their protobuf
// messages.
#pragma once

#include "gradwire/activity.h"
#include "gradwire/v1/admin.pb.h"

namespace gradwire::wire {

v1::Activity ToProto(const Activity& activity);
Activity FromProto(const v1::Activity& message);

}  // namespace gradwire::wire
