#include "client/cpp/start.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "client/cpp/pull.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/topk_specs.h"
#include "common/wire/messages.h"

namespace gradwire::internal {
namespace {

// Compares the settings that Configure does not check. The server itself compares the algorithms,
// the parameter groups and the round policy.
absl::Status CheckAgreement(std::string_view model, const Training& ours, const Training& theirs) {
  const std::string_view setting = ours.clip_norm != theirs.clip_norm           ? "clip_norm"
                                   : ours.max_steps != theirs.max_steps         ? "max_steps"
                                   : ours.max_staleness != theirs.max_staleness ? "max_staleness"
                                                                                : "";
  if (setting.empty()) return absl::OkStatus();
  return Error(Reason::kSettingsConflict, "model ", Quoted(model),
               " is configured already, with another ", setting,
               ": use the same settings, or set replace to change them");
}

// Pushes `weights` if the model does not exist, and otherwise pulls the model into them.
absl::StatusOr<PushResult> CreateOrLoad(const Client& client, const Shards& shards,
                                        std::string_view model,
                                        const std::vector<MutableTensorView>& weights,
                                        const OptimizerOptions& options) {
  const std::vector<TensorView> sources(weights.begin(), weights.end());
  PushOptions push{
      .expected = Version{}, .metadata = options.metadata, .keep_versions = options.keep_versions};
  while (true) {
    GW_ASSIGN_OR_RETURN(PushResult pushed, client.Push(model, sources, push));
    if (pushed.accepted) return pushed;
    absl::flat_hash_set<std::string> buffers;
    ModelInfo loaded;
    const auto place = [&](const ModelInfo& info, std::span<const TensorSpec> specs) {
      loaded = info;
      buffers.clear();
      for (const TensorSpec& spec : specs) {
        if (spec.is_buffer) buffers.insert(spec.name);
      }
      return weights;
    };
    PullTarget aim{.place = place, .trains = true};
    if (!options.training.steps_on_workers()) aim.undoes_crash_from = Version();
    GW_RETURN_IF_ERROR(Pull(shards, model, {}, aim).status());
    const auto is_marked = [&](const TensorView& ours) {
      return !ours.spec.is_buffer || buffers.contains(ours.spec.name);
    };
    if (std::ranges::all_of(sources, is_marked)) return PushResult{false, loaded};
    // The server's model does not mark some of our buffers as buffers, as happens when it was
    // pushed from a file. Push the loaded values again, with our specs.
    push.expected = loaded.version;
    push.metadata = loaded.metadata;
  }
}

// Deletes a model that this worker created. The server keeps it if it has changed since, or if it
// is configured and has another member.
absl::Status DeleteUnlessInUse(const Shards& shards, const ModelInfo& created) {
  return shards.ForEach([&](uint32_t shard) {
    v1::DeleteModelRequest request;
    request.set_model(shards.NameOnShard(shard, created.name));
    *request.mutable_created() = wire::ToProto(shards.VersionOn(shard, created.version));
    request.set_worker(shards.first().options().worker);
    return Delete(shards[shard], shards[shard].weights(), &v1::Weights::Stub::DeleteModel, request);
  });
}

}  // namespace

absl::StatusOr<ConfigureResult> StartTraining(const Client& client, const Shards& shards,
                                              std::string_view model,
                                              const std::vector<MutableTensorView>& weights,
                                              const OptimizerOptions& options) {
  if (options.compression == Encoding::kTopK && options.training.round.overlap)
    return TopKHasNoOverlap();
  Training training = options.training;
  training.sparse_steps |= !training.steps_on_workers() &&
                           options.reply_encoding.value_or(options.compression) == Encoding::kTopK;
  const auto attempt = [&]() -> absl::StatusOr<ConfigureResult> {
    GW_ASSIGN_OR_RETURN(PushResult start, CreateOrLoad(client, shards, model, weights, options));
    absl::StatusOr<ConfigureResult> configured = client.Configure(model, training, options.replace);
    if (ReasonOf(configured.status()) && start.accepted && start.model.version.number == 1)
      DeleteUnlessInUse(shards, start.model).IgnoreError();
    GW_RETURN_IF_ERROR(configured.status());
    GW_RETURN_IF_ERROR(CheckAgreement(model, options.training, configured->training));
    return ConfigureResult{std::move(start.model), std::move(configured->training)};
  };
  // The model can vanish during an attempt, because its creator deletes it if its settings are
  // rejected. The same can happen with each worker that creates it next, so try several times.
  constexpr int kAttempts = 8;
  absl::StatusOr<ConfigureResult> started = attempt();
  for (int i = 1; i < kAttempts && !shards.several() && absl::IsNotFound(started.status()); ++i)
    started = attempt();
  return started;
}

}  // namespace gradwire::internal
