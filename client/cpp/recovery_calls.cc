// Implements the Client methods that evict a worker, list a model's checkpoints, and roll it back.
#include <algorithm>
#include <array>
#include <atomic>
#include <ranges>

#include "client/cpp/catch_up.h"
#include "client/cpp/merge_shards.h"
#include "client/cpp/shards.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/wire/messages.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

// Joins the shards' parts of one checkpoint. Returns nullopt if some shard lacks its part.
std::optional<KeptCheckpoint> JoinCheckpoint(
    KeptCheckpoint whole, std::span<const std::vector<KeptCheckpoint>> of_others) {
  std::vector<ModelInfo> parts = {whole.model};
  for (const std::vector<KeptCheckpoint>& kept : of_others) {
    const auto part = std::ranges::find_if(kept, [&](const KeptCheckpoint& each) {
      return internal::AreSameVersion(std::array{whole.model, each.model});
    });
    if (part == kept.end()) return std::nullopt;
    parts.push_back(part->model);
    whole.undone |= part->undone;
    whole.candidate &= part->candidate;
    whole.outliers.insert(whole.outliers.end(), part->outliers.begin(), part->outliers.end());
  }
  std::ranges::sort(whole.outliers);
  whole.outliers.erase(std::ranges::unique(whole.outliers).begin(), whole.outliers.end());
  whole.model = internal::MergeShards(parts);
  return whole;
}

absl::StatusOr<KeptCheckpoint> ChooseCheckpoint(std::string_view model,
                                                const std::vector<KeptCheckpoint>& kept,
                                                const RollbackOptions& options) {
  for (const KeptCheckpoint& each : kept | std::views::reverse) {
    if (options.version ? each.model.version.number == *options.version
        : options.steps ? !each.undone && each.model.steps <= *options.steps
                        : each.candidate) {
      return each;
    }
  }
  return Error(Reason::kVersionNotKept, "model ", Quoted(model), " has no checkpoint ",
               options.version ? absl::StrCat("of version ", *options.version)
               : options.steps ? absl::StrCat("with at most ", *options.steps, " steps")
                               : "from before its current state and before any outlier",
               ": choose one from `gradwire rollback --list`");
}

}  // namespace

absl::StatusOr<bool> Client::Evict(std::string_view model, std::string_view worker,
                                   bool undo) const {
  std::atomic<bool> was_member = false;
  GW_RETURN_IF_ERROR(shards_->ForEach([&](uint32_t shard) {
    internal::Connection& connection = (*shards_)[shard];
    v1::EvictRequest request;
    request.set_model(shards_->NameOnShard(shard, model));
    request.set_worker(worker);
    request.set_undo(undo);
    GW_ASSIGN_OR_RETURN(
        const v1::EvictResponse response,
        CallUnary(connection, connection.admin(), &v1::Admin::Stub::Evict, request));
    if (response.was_member()) was_member = true;
    return absl::OkStatus();
  }));
  return was_member.load();
}

absl::StatusOr<std::vector<KeptCheckpoint>> Client::ListCheckpoints(std::string_view model) const {
  std::vector<std::vector<KeptCheckpoint>> lists(shards_->size());
  GW_RETURN_IF_ERROR(shards_->ForEach([&](uint32_t shard) {
    internal::Connection& connection = (*shards_)[shard];
    v1::ListCheckpointsRequest request;
    request.set_model(shards_->NameOnShard(shard, model));
    GW_ASSIGN_OR_RETURN(
        const v1::ListCheckpointsResponse response,
        CallUnary(connection, connection.admin(), &v1::Admin::Stub::ListCheckpoints, request));
    for (const v1::KeptCheckpoint& part : response.checkpoints())
      lists[shard].push_back(wire::FromProto(part));
    return absl::OkStatus();
  }));
  std::vector<KeptCheckpoint> kept;
  for (const KeptCheckpoint& first : lists[0]) {
    if (std::optional<KeptCheckpoint> whole = JoinCheckpoint(first, std::span(lists).subspan(1)))
      kept.push_back(*std::move(whole));
  }
  return kept;
}

absl::StatusOr<RolledBack> Client::Rollback(std::string_view model,
                                            const RollbackOptions& options) const {
  if (options.steps && options.version)
    return Error(Reason::kInvalidRequest, "a rollback has one target: give steps or version");
  GW_ASSIGN_OR_RETURN(const std::vector<KeptCheckpoint> kept, ListCheckpoints(model));
  GW_ASSIGN_OR_RETURN(KeptCheckpoint target, ChooseCheckpoint(model, kept, options));
  v1::RollbackRequest request;
  request.set_version(target.model.version.number);
  request.set_request_id(shards_->first().NewRequestId());
  *request.mutable_attempt() = shards_->first().NewAttempt();
  const auto send = [&](uint32_t shard) -> absl::StatusOr<ModelInfo> {
    internal::Connection& connection = (*shards_)[shard];
    v1::RollbackRequest own = request;
    own.set_model(shards_->NameOnShard(shard, model));
    GW_ASSIGN_OR_RETURN(const v1::RollbackResponse response,
                        CallUnary(connection, connection.admin(), &v1::Admin::Stub::Rollback, own));
    return wire::FromProto(response.model());
  };
  if (shards_->several()) {
    (*request.mutable_metadata())[internal::kPushKey] = request.request_id();
    request.set_verify_only(true);
    GW_RETURN_IF_ERROR(shards_->Map<ModelInfo>(send).status());
    request.set_verify_only(false);
  }
  GW_ASSIGN_OR_RETURN(std::vector<ModelInfo> parts, shards_->Map<ModelInfo>(send));
  GW_RETURN_IF_ERROR(internal::CatchUpLaggingShards(*shards_, parts));
  return RolledBack{internal::MergeShards(parts), std::move(target)};
}

}  // namespace gradwire
