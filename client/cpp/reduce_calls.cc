// Implements the Client methods that configure training, and get and set the optimizer state.
#include "client/cpp/merge_shards.h"
#include "client/cpp/shards.h"
#include "client/cpp/state_calls.h"
#include "common/base/status_macros.h"
#include "common/wire/messages.h"
#include "common/wire/training_messages.h"
#include "gradwire/client.h"

namespace gradwire {

absl::StatusOr<ConfigureResult> Client::Configure(std::string_view model, const Training& training,
                                                  bool replace) const {
  const internal::Shards& shards = *shards_;
  v1::Training in_force;
  GW_ASSIGN_OR_RETURN(const std::vector<ModelInfo> parts,
                      shards.Map<ModelInfo>([&](uint32_t shard) -> absl::StatusOr<ModelInfo> {
                        v1::ConfigureRequest request;
                        request.set_model(shards.NameOnShard(shard, model));
                        *request.mutable_training() = wire::ToProto(training);
                        request.set_replace(replace);
                        if (replace) *request.mutable_attempt() = shards[shard].NewAttempt();
                        GW_ASSIGN_OR_RETURN(const v1::ConfigureResponse response,
                                            CallUnary(shards[shard], shards[shard].reduce(),
                                                      &v1::Reduce::Stub::Configure, request));
                        if (shard == 0) in_force = response.training();
                        return wire::FromProto(response.model());
                      }));
  GW_ASSIGN_OR_RETURN(Training settings, wire::FromProto(in_force));
  return ConfigureResult{internal::MergeShards(parts), std::move(settings)};
}

absl::StatusOr<Snapshot> Client::GetOptimizerState(std::string_view model) const {
  return internal::GetState(*shards_, model, std::nullopt);
}

absl::StatusOr<PushResult> Client::SetOptimizerState(std::string_view model,
                                                     std::span<const TensorView> state,
                                                     const Version& expected) const {
  v1::Restore restore;
  restore.set_worker(worker());
  GW_ASSIGN_OR_RETURN(internal::Restored restored,
                      internal::Restore(*shards_, model, {restore, expected, state}));
  return std::move(restored.result);
}

}  // namespace gradwire
