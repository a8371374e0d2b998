// Implements the Client methods that evict a worker, list a model's checkpoints, and roll it back.
#include "client/cpp/recovery_calls.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <ranges>

#include "absl/strings/numbers.h"
#include "client/cpp/catch_up.h"
#include "client/cpp/merge_shards.h"
#include "client/cpp/notices.h"
#include "common/base/epochs.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/checksum.h"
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

absl::StatusOr<std::vector<KeptCheckpoint>> CommonCheckpoints(const internal::Shards& shards,
                                                              std::string_view model) {
  std::vector<std::vector<KeptCheckpoint>> lists(shards.size());
  GW_RETURN_IF_ERROR(shards.ForEach([&](uint32_t shard) {
    internal::Connection& connection = shards[shard];
    v1::ListCheckpointsRequest request;
    request.set_model(shards.NameOnShard(shard, model));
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

absl::StatusOr<KeptCheckpoint> ChooseCheckpoint(const internal::Shards& shards,
                                                std::string_view model,
                                                const RollbackOptions& options) {
  GW_ASSIGN_OR_RETURN(const std::vector<KeptCheckpoint> kept, CommonCheckpoints(shards, model));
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

// Sends one rollback to the shards. `number` is the version number of its checkpoint.
class RollbackCall {
 public:
  RollbackCall(const internal::Shards& shards, std::string_view model, std::string request_id)
      : shards_(shards), model_(model), request_id_(std::move(request_id)) {}

  absl::StatusOr<ModelInfo> Send(uint32_t shard, uint64_t number, bool verify_only = false) const {
    internal::Connection& connection = shards_[shard];
    v1::RollbackRequest request;
    request.set_model(shards_.NameOnShard(shard, model_));
    request.set_version(number);
    request.set_request_id(request_id_);
    *request.mutable_attempt() = attempt_;
    request.set_verify_only(verify_only);
    if (shards_.several())
      (*request.mutable_metadata())[internal::kPushKey] = absl::StrCat(request_id_, "/", number);
    GW_ASSIGN_OR_RETURN(
        const v1::RollbackResponse response,
        CallUnary(connection, connection.admin(), &v1::Admin::Stub::Rollback, request));
    return wire::FromProto(response.model());
  }

  // Has every shard check its part, so that one damaged part changes none.
  absl::Status Verify(uint64_t number) const {
    return shards_.ForEach(
        [&](uint32_t shard) { return Send(shard, number, /*verify_only=*/true).status(); });
  }

  // Returns the model afterwards. `first` is the first shard's answer, if it has been asked
  // already.
  absl::StatusOr<ModelInfo> SendToAll(uint64_t number, const ModelInfo* first = nullptr) const {
    const auto send = [&](uint32_t shard) -> absl::StatusOr<ModelInfo> {
      if (shard == 0 && first != nullptr) return *first;
      return Send(shard, number);
    };
    GW_ASSIGN_OR_RETURN(std::vector<ModelInfo> parts, shards_.Map<ModelInfo>(send));
    GW_RETURN_IF_ERROR(internal::CatchUpLaggingShards(shards_, parts));
    return internal::MergeShards(parts);
  }

 private:
  const internal::Shards& shards_;
  const std::string_view model_;
  const std::string request_id_;
  const v1::Attempt attempt_ = shards_.first().NewAttempt();
};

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
  return CommonCheckpoints(*shards_, model);
}

absl::StatusOr<RolledBack> Client::Rollback(std::string_view model,
                                            const RollbackOptions& options) const {
  if (options.steps && options.version)
    return Error(Reason::kInvalidRequest, "a rollback has one target: give steps or version");
  GW_ASSIGN_OR_RETURN(KeptCheckpoint target, ChooseCheckpoint(*shards_, model, options));
  const RollbackCall call(*shards_, model, shards_->first().NewRequestId());
  const uint64_t number = target.model.version.number;
  if (shards_->several()) GW_RETURN_IF_ERROR(call.Verify(number));
  GW_ASSIGN_OR_RETURN(ModelInfo after, call.SendToAll(number));
  return RolledBack{std::move(after), std::move(target)};
}

absl::StatusOr<bool> internal::UndoCrash(const Shards& shards, std::string_view model,
                                         std::span<const ModelInfo> parts, const Version& held) {
  const ModelInfo& lead = *std::ranges::max_element(
      parts, {}, [](const ModelInfo& part) { return part.version.number; });
  const auto crashed = std::ranges::find_if(parts, [&](const ModelInfo& part) {
    const std::string known = shards.IdOn(static_cast<uint32_t>(&part - parts.data()), held.epoch);
    // A shard that is late with a round is behind too, but by one version only.
    const bool is_new_epoch = !known.empty() && known != part.version.epoch;
    return IsRestored(part.version) && part.steps < lead.steps &&
           (is_new_epoch || lead.version.number - part.version.number > 1);
  });
  if (crashed == parts.end()) return false;
  const std::string epochs = MergeShards(parts).version.epoch;
  const RollbackCall call(shards, model,
                          absl::StrCat("crash-", ChecksumOf(std::as_bytes(std::span(epochs)))));
  const absl::StatusOr<KeptCheckpoint> target =
      ChooseCheckpoint(shards, model, {.steps = lead.steps});
  const absl::Status usable =
      target.ok() ? call.Verify(target->model.version.number) : target.status();
  if (ReasonOf(usable) == Reason::kVersionNotKept || ReasonOf(usable) == Reason::kNoStateFolder)
    return false;
  GW_RETURN_IF_ERROR(usable);
  // Another worker may have seen other checkpoints, so the first shard's answer names the target.
  uint64_t number = target->model.version.number;
  GW_ASSIGN_OR_RETURN(ModelInfo first, call.Send(0, number));
  const std::string_view stamp = first.metadata[kPushKey];
  if (uint64_t taken = 0; absl::SimpleAtoi(stamp.substr(stamp.rfind('/') + 1), &taken))
    number = taken;
  GW_RETURN_IF_ERROR(call.SendToAll(number, &first).status());
  Warn(absl::StrCat("shard ", crashed - parts.begin(), " of model ", Quoted(model),
                    " had fallen back to step ", crashed->steps,
                    " after a crash, so all shards go back to their checkpoint of step ",
                    first.steps));
  return true;
}

}  // namespace gradwire
