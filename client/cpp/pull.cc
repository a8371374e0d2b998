#include "client/cpp/pull.h"

#include "client/cpp/pending_version.h"
#include "client/cpp/puller.h"
#include "common/base/status_macros.h"

namespace gradwire::internal {
namespace {

// A request for more tensors than this by name might not fit in a message, so it asks for all.
constexpr size_t kMostNamesToRefill = 2048;

// One pull, through all its attempts. Its arguments must outlive it.
class PullCall {
 public:
  PullCall(const Shards& shards, std::string_view model, const PullOptions& options,
           const PullTarget& aim)
      : shards_(shards), model_(model), options_(options), aim_(aim) {
    if (aim.trains || options.compression != Encoding::kNone) return;
    base_ = aim.targets != nullptr || aim.place ? have_.value_or(Version()) : Version();
  }

  // Pulls the model, unless `fetched` is not null and can be written.
  absl::StatusOr<std::optional<Snapshot>> Run(const PendingVersion* fetched = nullptr) {
    absl::StatusOr<std::optional<Snapshot>> pulled = RetriesOf(shards_).Run([&] {
      if (fetched == nullptr) return Attempt();
      have_.reset();
      Destination destination = DestinationFor(fetched->model());
      return Apply(*std::exchange(fetched, nullptr), destination);
    });
    if (pulled.ok()) return pulled;
    if (aim_.torn != nullptr) *aim_.torn |= overwrite_.begun();
    return overwrite_.Explain(pulled.status());
  }

 private:
  absl::StatusOr<std::optional<Snapshot>> Attempt() {
    Puller puller(shards_, model_, options_, aim_, base_);
    GW_ASSIGN_OR_RETURN(const std::optional<ModelInfo> model, puller.Agree(have_, wait_.Left()));
    if (!model) return std::nullopt;
    // The caller's tensors are about to change, so a retry must not claim to hold `have`. It may
    // still ask for deltas, because their checksums show which tensors they no longer fit.
    have_.reset();
    Destination destination = DestinationFor(*model);
    if (!base_ || base_->number == 0) return Receive(puller, *model, destination);
    PendingVersion pending(shards_, *model);
    GW_RETURN_IF_ERROR(pending.Receive(puller, options_.progress, &destination));
    return Apply(pending, destination);
  }

  // `model` must outlive the result.
  Destination DestinationFor(const ModelInfo& model) {
    if (aim_.targets != nullptr) return {*aim_.targets, options_.names.empty(), overwrite_};
    if (!aim_.place) return Destination(shards_.first().pool());
    const auto choose = [this, &model](const Layout& layout) -> absl::StatusOr<Targets> {
      std::vector<TensorSpec> specs;
      for (const Layout::Entry& entry : layout) specs.push_back(entry.spec);
      GW_ASSIGN_OR_RETURN(const std::vector<MutableTensorView> views, aim_.place(model, specs));
      return Targets::Of(views);
    };
    return {choose, overwrite_};
  }

  // Reads whole tensors from all shards in parallel.
  absl::StatusOr<std::optional<Snapshot>> Receive(Puller& puller, const ModelInfo& model,
                                                  Destination& destination) {
    Snapshot snapshot{model};
    MergedProgress progress(options_.progress, shards_.size());
    GW_RETURN_IF_ERROR(puller.ForEach([&](uint32_t shard) {
      Incoming incoming(destination, {shard, shards_.size()}, &progress);
      incoming.set_version(model.version.number);
      GW_RETURN_IF_ERROR(puller.ReadTensors(shard, incoming));
      if (shard == 0) snapshot.tensors = incoming.TakeTensors();
      return absl::OkStatus();
    }));
    return snapshot;
  }

  // Applies the deltas, and pulls the tensors that they do not fit.
  absl::StatusOr<std::optional<Snapshot>> Apply(const PendingVersion& pending,
                                                Destination& destination) {
    GW_ASSIGN_OR_RETURN(std::vector<std::string> missed, pending.ApplyTo(destination));
    if (missed.empty()) return Snapshot{pending.model()};
    if (missed.size() > kMostNamesToRefill) missed = options_.names;
    const PullOptions again{.version = pending.model().version, .names = std::move(missed)};
    Puller puller(shards_, model_, again, aim_);
    const absl::Status offered = puller.Agree(std::nullopt, {}).status();
    if (ReasonOf(offered) == Reason::kVersionNotKept && !options_.version) {
      // The model has moved on meanwhile, so only the whole of its newest version will do.
      puller.Cancel();
      base_.reset();
      return Attempt();
    }
    GW_RETURN_IF_ERROR(offered);
    Destination refill(*destination.targets(), /*fill_all=*/false, overwrite_);
    return Receive(puller, pending.model(), refill);
  }

  const Shards& shards_;
  const std::string_view model_;
  const PullOptions& options_;
  const PullTarget& aim_;
  const Countdown wait_{options_.wait};
  std::optional<Version> have_ = options_.have;
  std::optional<Version> base_;
  Overwrite overwrite_{have_ ? std::optional(have_->number) : std::nullopt};
};

}  // namespace

absl::StatusOr<std::optional<Snapshot>> Pull(const Shards& shards, std::string_view model,
                                             const PullOptions& options, const PullTarget& aim) {
  return PullCall(shards, model, options, aim).Run();
}

absl::StatusOr<ModelInfo> Load(const Shards& shards, const PendingVersion& pending,
                               const Targets& targets, const Version& held) {
  const PullOptions options{.have = held};
  const PullTarget aim{.targets = &targets};
  GW_ASSIGN_OR_RETURN(const std::optional<Snapshot> loaded,
                      PullCall(shards, pending.model().name, options, aim).Run(&pending));
  return loaded ? loaded->model : pending.model();
}

}  // namespace gradwire::internal
