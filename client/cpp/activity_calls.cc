// Implements the Client methods that report what the workers of a model or a group have done
// lately.
#include "client/cpp/shards.h"
#include "common/base/status_macros.h"
#include "common/wire/activity_messages.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

absl::StatusOr<Activity> GetActivity(internal::Connection& connection,
                                     const v1::GetActivityRequest& request) {
  GW_ASSIGN_OR_RETURN(
      const v1::GetActivityResponse response,
      CallUnary(connection, connection.admin(), &v1::Admin::Stub::GetActivity, request));
  return wire::FromProto(response.activity());
}

}  // namespace

absl::StatusOr<Activity> Client::ModelActivity(std::string_view model, uint64_t after_event) const {
  v1::GetActivityRequest request;
  request.set_model(shards_->NameOnShard(0, model));
  request.set_after_event(after_event);
  return GetActivity(shards_->first(), request);
}

absl::StatusOr<Activity> Client::GroupActivity(std::string_view group, uint64_t after_event,
                                               uint64_t after_round) const {
  v1::GetActivityRequest request;
  request.set_group(shards_->NameOnShard(0, group));
  request.set_after_event(after_event);
  request.set_after_round(after_round);
  return GetActivity(shards_->first(), request);
}

}  // namespace gradwire
