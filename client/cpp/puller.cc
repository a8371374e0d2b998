#include "client/cpp/puller.h"

#include <algorithm>

#include "client/cpp/catch_up.h"
#include "client/cpp/errors.h"
#include "client/cpp/recovery_calls.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/topk_specs.h"
#include "common/wire/chunks.h"
#include "common/wire/errors.h"
#include "common/wire/messages.h"

namespace gradwire::internal {
namespace {

// How long to wait for a lagging shard. Shards finish a round at about the same time, so one that
// stays behind for this long may be stuck.
constexpr Seconds kPatienceWithLag{0.5};

bool IsMissing(const ModelInfo& part) { return part.version.number == 0; }

}  // namespace

// One server's response stream for a pull. Only the first message is read until all shards are
// known to offer the same version.
class Puller::Reader {
 public:
  Reader(Connection& connection, CancelScope& scope, const v1::PullRequest& request)
      : call_(connection, "Weights/Pull", &scope) {
    call_.Write(request, /*last=*/true);
  }

  absl::StatusOr<ModelInfo> ReadModel() {
    if (call_.Read(response_)) return wire::FromProto(response_.model());
    GW_RETURN_IF_ERROR(call_.Finish());
    return EndedEarly();
  }

  bool has_tensors() const { return response_.has_chunk(); }

  absl::StatusOr<bool> ReadChunk(absl::FunctionRef<absl::Status(const v1::TensorChunk&)> sink) {
    if (std::exchange(begun_, true) && !call_.Read(response_)) {
      GW_RETURN_IF_ERROR(call_.Finish());
      return false;
    }
    GW_RETURN_IF_ERROR(sink(response_.chunk()));
    response_.mutable_chunk()->Clear();
    return true;
  }

 private:
  Call call_;
  v1::PullResponse response_;
  bool begun_ = false;
};

Retries RetriesOf(const Shards& shards) {
  return shards.several() ? Retries::OfShards(shards.first()) : Retries(shards.first());
}

absl::StatusOr<Layout> WholeLayout(const Shards& shards, const Layout& sent) {
  Layout whole;
  for (const Layout::Entry& entry : sent) {
    GW_RETURN_IF_ERROR(whole.Add(shards.several() ? WholeSpec(entry.spec) : DenseSpec(entry.spec)));
  }
  return whole;
}

Puller::Puller(const Shards& shards, std::string_view model, const PullOptions& options,
               const PullTarget& aim, std::optional<Version> base, uint64_t holds)
    : shards_(shards),
      model_(model),
      options_(options),
      aim_(aim),
      base_(std::move(base)),
      holds_(holds),
      readers_(shards.size()),
      parts_(shards.size()) {}

Puller::~Puller() = default;

absl::StatusOr<std::optional<ModelInfo>> Puller::Agree(const std::optional<Version>& have,
                                                       const google::protobuf::Duration& wait) {
  GW_RETURN_IF_ERROR(ForEach([&](uint32_t shard) {
    return Ask(shard, have ? std::optional(shards_.VersionOn(shard, *have)) : std::nullopt, wait);
  }));
  if (std::ranges::all_of(parts_, IsMissing)) return not_found_;
  const auto has_news = [](const auto& reader) { return reader->has_tensors(); };
  if (std::ranges::none_of(parts_, IsMissing) && std::ranges::none_of(readers_, has_news))
    return std::nullopt;
  const Countdown patience(shards_.first().options().retry_timeout);
  while (!AreSameVersion(parts_) || !std::ranges::all_of(readers_, has_news)) {
    GW_RETURN_IF_ERROR(CheckHopeful(wire::FromProto(patience.Left()) > Seconds::zero()));
    GW_RETURN_IF_ERROR(AskAgain());
  }
  return MergeShards(parts_);
}

absl::StatusOr<bool> Puller::ReadChunk(
    uint32_t shard, absl::FunctionRef<absl::Status(const v1::TensorChunk&)> sink) {
  return readers_[shard]->ReadChunk(sink);
}

absl::Status Puller::ReadTensors(uint32_t shard, Incoming& incoming) {
  const auto add = [&](const v1::TensorChunk& chunk) { return incoming.Add(chunk); };
  for (bool more = true; more;) {
    GW_ASSIGN_OR_RETURN(more, ReadChunk(shard, add));
  }
  return incoming.complete() ? absl::OkStatus() : EndedEarly();
}

const ModelInfo& Puller::ahead() const {
  return *std::ranges::max_element(parts_, {},
                                   [](const ModelInfo& part) { return part.version.number; });
}

absl::Status Puller::Ask(uint32_t shard, const std::optional<Version>& have,
                         const google::protobuf::Duration& wait) {
  if (options_.compression == Encoding::kTopK) return TopKNeedsRound();
  v1::PullRequest request;
  request.set_model(shards_.NameOnShard(shard, model_));
  if (options_.version)
    *request.mutable_version() = wire::ToProto(shards_.VersionOn(shard, *options_.version));
  if (have) *request.mutable_have() = wire::ToProto(*have);
  if (base_) *request.mutable_base() = wire::ToProto(shards_.VersionOn(shard, *base_));
  request.set_holds(holds_);
  *request.mutable_wait() = wait;
  request.set_worker(shards_[shard].options().worker);
  request.mutable_names()->Add(options_.names.begin(), options_.names.end());
  request.set_encoding(wire::AskFor(options_.compression));
  readers_[shard] = std::make_unique<Reader>(shards_[shard], scope_, request);
  const absl::StatusOr<ModelInfo> part = readers_[shard]->ReadModel();
  parts_[shard] = part.value_or(ModelInfo());
  if (ReasonOf(part.status()) == Reason::kModelNotFound) {
    if (shard == 0) not_found_ = shards_.From(shard, part.status());
    return absl::OkStatus();
  }
  GW_RETURN_IF_ERROR(part.status());
  const bool replaced = !aim_.model_id.empty() && part->id != shards_.IdOn(shard, aim_.model_id);
  return replaced ? wire::ModelReplaced(model_) : absl::OkStatus();
}

absl::Status Puller::CheckHopeful(bool patient) const {
  const auto missing = std::ranges::find_if(parts_, IsMissing);
  // If the other shards are at version 1, the missing shard's first push may still be in flight.
  if (missing != parts_.end() && (!patient || ahead().version.number != 1)) {
    return Error(Reason::kModelNotFound, "shard ", missing - parts_.begin(),
                 " has no part of model ", Quoted(model_),
                 ", for example because it restarted without its state: check the list of "
                 "servers, or push the whole model again, or delete it");
  }
  const bool stuck =
      missing == parts_.end() && !AreSameVersion(parts_) && (!patient || options_.version);
  return stuck ? ShardsDiffer(parts_) : absl::OkStatus();
}

absl::Status Puller::AskAgain() {
  const ModelInfo lead = ahead();
  const bool match = AreSameVersion(parts_);
  const bool one_push = OfOnePush(parts_);
  // If the shards hold different pushes and none has changed since the last try, ask all of them:
  // the shard with the highest number may be the one that a push has yet to reach.
  const bool everyone = !one_push && std::ranges::equal(parts_, before_, {}, &ModelInfo::version,
                                                        &ModelInfo::version);
  before_ = parts_;
  GW_RETURN_IF_ERROR(ForEach([&](uint32_t shard) {
    const Version held = parts_[shard].version;
    if (match)
      return readers_[shard]->has_tensors() ? absl::OkStatus() : Ask(shard, std::nullopt, {});
    if (!everyone && held.number == lead.version.number) return absl::OkStatus();
    return Ask(shard, held, wire::ToProto(kPatienceWithLag));
  }));
  if (match || !aim_.trains || !one_push) return absl::OkStatus();
  // A worker that may only contribute waits for another client to do this.
  const absl::Status status = BringTogether(lead);
  return ReasonOf(status) == Reason::kOutOfScope ? absl::OkStatus() : status;
}

absl::Status Puller::BringTogether(const ModelInfo& lead) {
  std::vector<uint32_t> stuck;
  for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
    const Version& held = parts_[shard].version;
    if (held.number != lead.version.number && held == before_[shard].version)
      stuck.push_back(shard);
  }
  if (stuck.empty()) return absl::OkStatus();
  if (aim_.undoes_crash_from && std::ranges::none_of(parts_, IsMissing)) {
    // A shard that has just moved on may show that another worker is doing this.
    if (!OfOnePush(parts_)) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(const bool undone,
                        UndoCrash(shards_, model_, parts_, *aim_.undoes_crash_from));
    if (undone) return ForEach([&](uint32_t shard) { return Ask(shard, std::nullopt, {}); });
  }
  for (const uint32_t shard : stuck)
    GW_RETURN_IF_ERROR(
        shards_.From(shard, CatchUp(shards_[shard], parts_[shard].name, lead).status()));
  return absl::OkStatus();
}

}  // namespace gradwire::internal
