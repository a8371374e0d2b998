#include "client/cpp/pull.h"

#include <algorithm>

#include "client/cpp/incoming.h"
#include "client/cpp/transport/call.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/wire/chunks.h"
#include "common/wire/errors.h"
#include "common/wire/messages.h"

namespace gradwire::internal {
namespace {

// How long to wait for a lagging shard. Shards finish a round at about the same time, so one that
// stays behind for this long may be stuck.
constexpr Seconds kPatienceWithLag{0.5};

// One server's response stream for a pull. Only the first message is read until all shards are
// known to offer the same version.
class Reader {
 public:
  Reader(Connection& connection, CancelScope& scope, const v1::PullRequest& request)
      : call_(connection, "Weights/Pull", &scope) {
    call_.Write(request, /*last=*/true);
  }

  absl::StatusOr<ModelInfo> ReadModel() {
    if (call_.Read(response_)) return wire::FromProto(response_.model());
    GW_RETURN_IF_ERROR(call_.Finish());
    return absl::UnavailableError("the server ended the call early");
  }

  bool has_tensors() const { return response_.has_chunk(); }

  absl::Status ReadTensors(Incoming& incoming) {
    do {
      GW_RETURN_IF_ERROR(incoming.Add(response_.chunk()));
      response_.mutable_chunk()->Clear();
    } while (call_.Read(response_));
    return call_.Finish();
  }

 private:
  Call call_;
  v1::PullResponse response_;
};

// Makes one attempt at a pull, across all shards.
class Puller {
 public:
  Puller(const Shards& shards, std::string_view model, const PullOptions& options,
         const PullTarget& aim, Overwrite& overwrite)
      : shards_(shards),
        model_(model),
        options_(options),
        aim_(aim),
        overwrite_(overwrite),
        readers_(shards.size()),
        parts_(shards.size()) {}

  // Clears `have` before it starts to overwrite that version, so that a retry downloads everything.
  absl::StatusOr<std::optional<Snapshot>> Run(std::optional<Version>& have,
                                              const google::protobuf::Duration& wait) {
    GW_RETURN_IF_ERROR(ForEach([&](uint32_t shard) {
      return CallUnary(shard, have ? std::optional(shards_.VersionOn(shard, *have)) : std::nullopt,
                       wait);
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
    have.reset();
    return Receive();
  }

 private:
  static bool IsMissing(const ModelInfo& part) { return part.version.number == 0; }

  absl::Status ForEach(absl::FunctionRef<absl::Status(uint32_t)> work) {
    return shards_.ForEach(work, &scope_);
  }

  // Returns the part with the highest version number.
  const ModelInfo& ahead() const {
    return *std::ranges::max_element(parts_, {},
                                     [](const ModelInfo& part) { return part.version.number; });
  }

  // Starts a pull on one shard, and stores its model info in `parts_`. A shard that lacks the model
  // gets version number 0.
  absl::Status CallUnary(uint32_t shard, const std::optional<Version>& have,
                         const google::protobuf::Duration& wait) {
    v1::PullRequest request;
    request.set_model(shards_.NameOnShard(shard, model_));
    if (options_.version)
      *request.mutable_version() = wire::ToProto(shards_.VersionOn(shard, *options_.version));
    if (have) *request.mutable_have() = wire::ToProto(*have);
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

  // Fails if more waiting cannot make the shards match. `patient` is false once time has run out.
  absl::Status CheckHopeful(bool patient) const {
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

  // Waits briefly for the lagging shards. If all shards already match, requests the tensors from
  // those that sent none.
  absl::Status AskAgain() {
    const ModelInfo lead = ahead();
    const bool match = AreSameVersion(parts_);
    const bool one_push = OfOnePush(parts_);
    // If the shards hold different pushes and none has changed since the last try, ask all of them:
    // the shard with the highest number may be the one that a push has yet to reach.
    const bool everyone = !one_push && std::ranges::equal(parts_, before_, {}, &ModelInfo::version,
                                                          &ModelInfo::version);
    before_ = parts_;
    return ForEach([&](uint32_t shard) {
      const Version held = parts_[shard].version;
      if (match)
        return readers_[shard]->has_tensors() ? absl::OkStatus()
                                              : CallUnary(shard, std::nullopt, {});
      if (!everyone && held.number == lead.version.number) return absl::OkStatus();
      GW_RETURN_IF_ERROR(CallUnary(shard, held, wire::ToProto(kPatienceWithLag)));
      if (!aim_.trains || !one_push || parts_[shard].version != held) return absl::OkStatus();
      return CatchUp(shards_[shard], parts_[shard].name, lead).status();
    });
  }

  // Reads the tensors from all shards in parallel.
  absl::StatusOr<std::optional<Snapshot>> Receive() {
    Snapshot snapshot{MergeShards(parts_)};
    const auto choose = [&](const Layout& layout) -> absl::StatusOr<Targets> {
      std::vector<TensorSpec> specs;
      for (const Layout::Entry& entry : layout) specs.push_back(entry.spec);
      GW_ASSIGN_OR_RETURN(const std::vector<MutableTensorView> views,
                          aim_.place(snapshot.model, specs));
      return Targets::Of(views);
    };
    Destination destination = aim_.targets != nullptr
                                  ? Destination(*aim_.targets, options_.names.empty(), overwrite_)
                              : aim_.place ? Destination(choose, overwrite_)
                                           : Destination(shards_.first().pool());
    MergedProgress progress(options_.progress, shards_.size());
    GW_RETURN_IF_ERROR(ForEach([&](uint32_t shard) {
      Incoming incoming(destination, {shard, shards_.size()}, &progress);
      incoming.set_version(snapshot.model.version.number);
      GW_RETURN_IF_ERROR(readers_[shard]->ReadTensors(incoming));
      if (shard == 0) snapshot.tensors = incoming.TakeTensors();
      return absl::OkStatus();
    }));
    return snapshot;
  }

  const Shards& shards_;
  const std::string_view model_;
  const PullOptions& options_;
  const PullTarget& aim_;
  Overwrite& overwrite_;
  CancelScope scope_;
  std::vector<std::unique_ptr<Reader>> readers_;
  std::vector<ModelInfo> parts_;
  std::vector<ModelInfo> before_;
  absl::Status not_found_;
};

}  // namespace

absl::StatusOr<std::optional<Snapshot>> Pull(const Shards& shards, std::string_view model,
                                             const PullOptions& options, const PullTarget& aim) {
  const Countdown wait(options.wait);
  std::optional<Version> have = options.have;
  Overwrite overwrite(have ? std::optional(have->number) : std::nullopt);
  Retries retries = shards.several() ? Retries::OfShards(shards.first()) : Retries(shards.first());
  absl::StatusOr<std::optional<Snapshot>> pulled = retries.Run(
      [&] { return Puller(shards, model, options, aim, overwrite).Run(have, wait.Left()); });
  if (pulled.ok()) return pulled;
  if (aim.torn != nullptr) *aim.torn |= overwrite.begun();
  return overwrite.Explain(pulled.status());
}

absl::StatusOr<ModelInfo> CatchUp(Connection& connection, std::string_view name,
                                  const ModelInfo& ahead) {
  v1::CatchUpRequest request;
  request.set_model(name);
  request.set_number(ahead.version.number);
  request.set_steps(ahead.steps);
  GW_ASSIGN_OR_RETURN(
      const v1::CatchUpResponse response,
      CallUnary(connection, connection.reduce(), &v1::Reduce::Stub::CatchUp, request));
  return wire::FromProto(response.model());
}

absl::Status CatchUpLaggingShards(const Shards& shards, std::vector<ModelInfo>& parts) {
  const ModelInfo ahead =
      std::ranges::max(parts, {}, [](const ModelInfo& part) { return part.version.number; });
  return shards.ForEach([&](uint32_t shard) {
    ModelInfo& part = parts[shard];
    if (part.version.number == ahead.version.number) return absl::OkStatus();
    // A shard that is receiving a worker's upload stays behind, until that worker asks it to catch
    // up.
    GW_ASSIGN_OR_RETURN(part, CatchUp(shards[shard], part.name, ahead));
    return absl::OkStatus();
  });
}

}  // namespace gradwire::internal
