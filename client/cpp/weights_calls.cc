// Implements the Client methods of the Weights service: pushing, pulling, watching, listing and
// deleting models. With several shards, each holds a part of the model, and their answers are
// merged.
#include <algorithm>
#include <map>

#include "client/cpp/catch_up.h"
#include "client/cpp/outgoing.h"
#include "client/cpp/pull.h"
#include "client/cpp/transport/call.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/delta.h"
#include "common/tensor/delta_specs.h"
#include "common/wire/messages.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

using internal::Connection;
using internal::Retries;
using internal::Shards;

absl::Status WatchOn(Connection& connection, std::string_view name,
                     const std::function<absl::StatusOr<bool>(const ModelInfo&)>& on_version) {
  v1::WatchRequest request;
  request.set_model(name);
  Retries retries(connection);
  const auto on_message = [&](const v1::WatchResponse& response) {
    retries.NoteProgress();
    return on_version(wire::FromProto(response.model()));
  };
  return retries.Run([&] {
    return internal::Call(connection, "Weights/Watch")
        .ReadAll<v1::WatchResponse>(request, on_message);
  });
}

// Waits until a shard's part of the model has reached version `number`, and returns its info.
absl::StatusOr<ModelInfo> AwaitPart(const Shards& shards, uint32_t shard, std::string_view model,
                                    uint64_t number) {
  ModelInfo part;
  GW_RETURN_IF_ERROR(
      WatchOn(shards[shard], shards.NameOnShard(shard, model), [&](const ModelInfo& info) {
        part = info;
        return part.version.number < number;
      }));
  return part;
}

// Checks that every shard agrees with its position in the client's list. This runs before a change,
// so that a partly wrong list does not modify the shards that it lists correctly.
absl::Status CheckList(const Shards& shards, std::string_view model) {
  if (!shards.several()) return absl::OkStatus();
  return shards.ForEach([&](uint32_t shard) {
    const absl::Status status = AwaitPart(shards, shard, model, 0).status();
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  });
}

absl::Status DeleteOn(const Shards& shards, uint32_t shard, std::string_view model) {
  v1::DeleteModelRequest request;
  request.set_model(shards.NameOnShard(shard, model));
  return Delete(shards[shard], shards[shard].weights(), &v1::Weights::Stub::DeleteModel, request);
}

absl::StatusOr<std::vector<ModelInfo>> ListOn(Connection& connection) {
  std::vector<ModelInfo> models;
  v1::ListModelsRequest request;
  do {
    GW_ASSIGN_OR_RETURN(
        const v1::ListModelsResponse page,
        CallUnary(connection, connection.weights(), &v1::Weights::Stub::ListModels, request));
    for (const v1::ModelInfo& info : page.models()) models.push_back(wire::FromProto(info));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return models;
}

std::vector<ModelInfo> PartsOf(const std::vector<PushResult>& results) {
  std::vector<ModelInfo> parts(results.size());
  std::ranges::transform(results, parts.begin(), &PushResult::model);
  return parts;
}

absl::StatusOr<PushResult> SendPush(internal::Outgoing& outgoing, Connection& connection,
                                    uint32_t shard, const v1::PushRequest& request) {
  GW_ASSIGN_OR_RETURN(
      const v1::PushResponse response,
      outgoing.SendTo<v1::PushResponse>(connection, "Weights/Push", shard,
                                        [&](internal::Call& /*call*/) { return request; }));
  return PushResult{response.accepted(), wire::FromProto(response.model())};
}

// Pushes one server's tensors as deltas from `copy`. If the server holds others, pushes them whole.
absl::StatusOr<PushResult> SendDeltas(internal::SentCopy& copy, std::span<const TensorView> tensors,
                                      Connection& connection, const v1::PushRequest& request,
                                      const Progress& progress) {
  Layout layout;
  std::vector<const std::byte*> values;
  for (const TensorView& tensor : tensors) {
    GW_RETURN_IF_ERROR(layout.Add(tensor.spec));
    values.push_back(tensor.bytes.data());
  }
  if (!request.header().partial()) copy.KeepOnly(layout);
  const std::vector<internal::SentCopy::Update> updates = copy.Advance(layout, 0, values);
  std::vector<TensorView> deltas(tensors.begin(), tensors.end());
  for (size_t i = 0; i < deltas.size(); ++i) {
    if (const std::optional<std::string>& delta = updates[layout[i].owner].delta)
      deltas[i] = {DeltaSpec(layout[i].spec, delta->size()), BytesOf(*delta)};
  }
  const auto send = [&](std::span<const TensorView> sent) -> absl::StatusOr<PushResult> {
    internal::Outgoing outgoing({.progress = progress});
    GW_RETURN_IF_ERROR(outgoing.Add(sent));
    return SendPush(outgoing, connection, 0, request);
  };
  absl::StatusOr<PushResult> result = send(deltas);
  if (ReasonOf(result.status()) == Reason::kDeltaMismatch) return send(tensors);
  return result;
}

using PushOn = absl::FunctionRef<absl::StatusOr<PushResult>(uint32_t shard)>;

// Creates a model on several shards. If workers race to create it, the first shard picks the
// winner, and only the winner pushes to the other shards.
absl::StatusOr<PushResult> Create(const Shards& shards, std::string_view model, PushOn push_on) {
  absl::StatusOr<PushResult> first = push_on(0);
  if (!first.ok()) return shards.From(0, first.status());
  if (!first->accepted) {
    first->model.name = model;
    first->model.metadata.erase(internal::kPushKey);
    return first;
  }
  GW_ASSIGN_OR_RETURN(
      const std::vector<PushResult> results,
      shards.Map<PushResult>([&](uint32_t shard) { return shard == 0 ? first : push_on(shard); }));
  std::vector<ModelInfo> parts = PartsOf(results);
  if (std::ranges::all_of(results, &PushResult::accepted))
    return PushResult{true, internal::MergeShards(parts)};
  GW_RETURN_IF_ERROR(shards.ForEach([&](uint32_t shard) {
    return results[shard].accepted ? DeleteOn(shards, shard, model) : absl::OkStatus();
  }));
  return Error(Reason::kModelNotFound, "shard 0 has no part of model ", Quoted(model),
               " but another shard has one, for example because shard 0 restarted without its "
               "state: push the whole model again, or delete it");
}

absl::StatusOr<std::optional<ModelInfo>> InfoOfPull(
    absl::StatusOr<std::optional<Snapshot>> pulled) {
  GW_ASSIGN_OR_RETURN(std::optional<Snapshot> snapshot, std::move(pulled));
  if (!snapshot) return std::nullopt;
  return std::move(snapshot->model);
}

}  // namespace

v1::PushHeader internal::NewPushHeader(Connection& connection, const PushOptions& options) {
  v1::PushHeader header;
  if (options.expected) *header.mutable_expected() = wire::ToProto(*options.expected);
  header.mutable_metadata()->insert(options.metadata.begin(), options.metadata.end());
  header.set_partial(options.partial);
  header.set_keep_versions(options.keep_versions);
  connection.Identify(header);
  return header;
}

absl::StatusOr<PushResult> Client::Push(std::string_view model, std::span<const TensorView> tensors,
                                        const PushOptions& options) const {
  const Shards& shards = *shards_;
  if (shards.several() && (options.partial || options.expected.value_or(Version()).number != 0)) {
    return Error(Reason::kInvalidRequest, options.partial ? "a partial push" : "compare-and-swap",
                 " is not supported on shards, because each shard orders pushes independently: "
                 "push the whole model with no `expected`, or use one server");
  }
  if (options.delta && options.compression != Encoding::kNone) {
    return Error(Reason::kInvalidRequest,
                 "a delta is exact, and compression is not: set only one of them");
  }
  internal::MergedProgress progress(options.progress, shards.size());
  internal::Outgoing outgoing(
      {.compression = options.compression, .shards = shards.size(), .progress = options.progress});
  GW_RETURN_IF_ERROR(outgoing.Add(tensors));
  v1::PushHeader header = internal::NewPushHeader(shards.first(), options);
  if (shards.several()) (*header.mutable_metadata())[internal::kPushKey] = header.request_id();
  const auto push_on = [&](uint32_t shard) -> absl::StatusOr<PushResult> {
    v1::PushRequest request;
    const std::string name = shards.NameOnShard(shard, model);
    (*request.mutable_header() = header).set_model(name);
    if (options.delta) {
      return SendDeltas(*shards_->sent_copies().Of(name), outgoing.PartsOn(shard), shards[shard],
                        request,
                        std::bind_front(&internal::MergedProgress::Report, &progress, shard));
    }
    if (!options.partial) shards_->sent_copies().Drop(name);
    return SendPush(outgoing, shards[shard], shard, request);
  };
  if (!shards.several()) return push_on(0);
  GW_RETURN_IF_ERROR(CheckList(shards, model));
  if (options.expected) return Create(shards, model, push_on);
  GW_ASSIGN_OR_RETURN(const std::vector<PushResult> results, shards.Map<PushResult>(push_on));
  std::vector<ModelInfo> parts = PartsOf(results);
  GW_RETURN_IF_ERROR(internal::CatchUpLaggingShards(shards, parts));
  return PushResult{true, internal::MergeShards(parts)};
}

absl::StatusOr<PushResult> Client::PushOrLoad(std::string_view model,
                                              std::span<const MutableTensorView> tensors,
                                              const PushOptions& options) const {
  GW_ASSIGN_OR_RETURN(
      PushResult result,
      Push(model, std::vector<TensorView>(tensors.begin(), tensors.end()), options));
  if (result.accepted) return result;
  PullOptions pull{.progress = options.progress};
  if (options.partial) {
    for (const MutableTensorView& tensor : tensors) pull.names.push_back(tensor.spec.name);
  }
  GW_ASSIGN_OR_RETURN(const std::optional<ModelInfo> loaded, PullInto(model, tensors, pull));
  return PushResult{false, loaded.value_or(result.model)};
}

absl::StatusOr<std::optional<Snapshot>> Client::Pull(std::string_view model,
                                                     const PullOptions& options) const {
  return internal::Pull(*shards_, model, options, {});
}

absl::StatusOr<std::optional<ModelInfo>> Client::PullInto(
    std::string_view model, std::span<const MutableTensorView> tensors,
    const PullOptions& options) const {
  GW_ASSIGN_OR_RETURN(const internal::Targets targets, internal::Targets::Of(tensors));
  return InfoOfPull(internal::Pull(*shards_, model, options, {.targets = &targets}));
}

absl::StatusOr<std::optional<ModelInfo>> Client::PullTo(std::string_view model,
                                                        const Placement& place,
                                                        const PullOptions& options) const {
  return InfoOfPull(internal::Pull(*shards_, model, options, {.place = place}));
}

absl::Status Client::Watch(std::string_view model,
                           const std::function<bool(const ModelInfo&)>& on_version) const {
  const Shards& shards = *shards_;
  Version announced;
  return WatchOn(
      shards.first(), shards.NameOnShard(0, model),
      [&](const ModelInfo& first) -> absl::StatusOr<bool> {
        GW_ASSIGN_OR_RETURN(
            const std::vector<ModelInfo> parts, shards.Map<ModelInfo>([&](uint32_t shard) {
              return shard == 0 ? first : AwaitPart(shards, shard, model, first.version.number);
            }));
        // Skip this version if the shards differ. If the others are ahead, the first shard will
        // announce their version too.
        if (!internal::AreSameVersion(parts)) return true;
        const ModelInfo whole = internal::MergeShards(parts);
        return std::exchange(announced, whole.version) == whole.version || on_version(whole);
      });
}

absl::StatusOr<std::vector<ModelInfo>> Client::ListModels() const {
  const Shards& shards = *shards_;
  if (!shards.several()) return ListOn(shards.first());
  std::map<std::string, std::vector<ModelInfo>, std::less<>> by_name;
  for (uint32_t shard = 0; shard < shards.size(); ++shard) {
    GW_ASSIGN_OR_RETURN(const std::vector<ModelInfo> parts, ListOn(shards[shard]));
    for (const ModelInfo& part : parts) {
      const std::string name(WholeName(part.name));
      if (part.name == shards.NameOnShard(shard, name)) by_name[name].push_back(part);
    }
  }
  std::vector<ModelInfo> models;
  for (const auto& [name, parts] : by_name) {
    if (parts.size() == shards.size()) models.push_back(internal::MergeShards(parts));
  }
  return models;
}

absl::Status Client::DeleteModel(std::string_view model) const {
  GW_RETURN_IF_ERROR(CheckList(*shards_, model));
  std::vector<absl::Status> outcomes(shards_->size());
  GW_RETURN_IF_ERROR(shards_->ForEach([&](uint32_t shard) {
    shards_->sent_copies().Drop(shards_->NameOnShard(shard, model));
    outcomes[shard] = DeleteOn(*shards_, shard, model);
    return absl::IsNotFound(outcomes[shard]) ? absl::OkStatus() : outcomes[shard];
  }));
  return std::ranges::any_of(outcomes, &absl::Status::ok) ? absl::OkStatus() : outcomes[0];
}

}  // namespace gradwire
