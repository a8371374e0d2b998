#include "client/cpp/outgoing.h"
#include "client/cpp/pull.h"
#include "common/base/status_macros.h"
#include "common/wire/messages.h"
#include "gradwire/client.h"

namespace gradwire {

using internal::Context;
using internal::Retries;

absl::StatusOr<PushResult> Client::Push(std::string_view model, std::span<const TensorView> tensors,
                                        const PushOptions& options) const {
  internal::Outgoing outgoing(options.compression, options.progress);
  GW_RETURN_IF_ERROR(outgoing.Add(tensors));
  v1::PushRequest request;
  v1::PushHeader& header = *request.mutable_header();
  header.set_model(model);
  if (options.expected) *header.mutable_expected() = wire::ToProto(*options.expected);
  header.mutable_metadata()->insert(options.metadata.begin(), options.metadata.end());
  header.set_partial(options.partial);
  header.set_keep_versions(options.keep_versions);
  header.set_request_id(connection_->NewRequestId());

  GW_ASSIGN_OR_RETURN(
      const v1::PushResponse response,
      outgoing.SendTo(*connection_, connection_->weights(), &v1::Weights::Stub::Push, request));
  return PushResult{response.accepted(), wire::FromProto(response.model())};
}

absl::StatusOr<PushResult> Client::PushOrLoad(std::string_view model,
                                              std::span<const MutableTensorView> tensors,
                                              const PushOptions& options) const {
  GW_ASSIGN_OR_RETURN(
      PushResult result,
      Push(model, std::vector<TensorView>(tensors.begin(), tensors.end()), options));
  if (result.accepted) return result;
  PullOptions pull;
  if (options.partial) {
    for (const MutableTensorView& tensor : tensors) pull.names.push_back(tensor.spec.name);
  }
  GW_ASSIGN_OR_RETURN(const std::optional<ModelInfo> loaded, PullInto(model, tensors, pull));
  return PushResult{false, loaded.value_or(result.model)};
}

absl::StatusOr<std::optional<Snapshot>> Client::Pull(std::string_view model,
                                                     const PullOptions& options) const {
  return internal::Pull(*connection_, model, options, nullptr);
}

absl::StatusOr<std::optional<ModelInfo>> Client::PullInto(
    std::string_view model, std::span<const MutableTensorView> tensors,
    const PullOptions& options) const {
  GW_ASSIGN_OR_RETURN(const internal::Targets targets, internal::Targets::Of(tensors));
  GW_ASSIGN_OR_RETURN(std::optional<Snapshot> pulled,
                      internal::Pull(*connection_, model, options, &targets));
  if (!pulled) return std::nullopt;
  return std::move(pulled->model);
}

absl::StatusOr<std::optional<ModelInfo>> Client::PullTo(std::string_view model,
                                                        const Placement& place,
                                                        const PullOptions& options) const {
  GW_ASSIGN_OR_RETURN(std::optional<Snapshot> pulled,
                      internal::Pull(*connection_, model, options, nullptr, "", place));
  if (!pulled) return std::nullopt;
  return std::move(pulled->model);
}

absl::Status Client::Watch(std::string_view model,
                           const std::function<bool(const ModelInfo&)>& on_version) const {
  v1::WatchRequest request;
  request.set_model(model);
  Retries retries(*connection_);
  Version announced;
  const auto on_message = [&](const v1::WatchResponse& response) {
    retries.NoteProgress();
    const ModelInfo info = wire::FromProto(response.model());
    return std::exchange(announced, info.version) == info.version || on_version(info);
  };
  return retries.Run([&] {
    Context context(*connection_);
    return ReadAll(context, connection_->weights().Watch(context.get(), request), on_message);
  });
}

absl::StatusOr<std::vector<ModelInfo>> Client::ListModels() const {
  std::vector<ModelInfo> models;
  v1::ListModelsRequest request;
  do {
    GW_ASSIGN_OR_RETURN(
        const v1::ListModelsResponse page,
        Ask(*connection_, connection_->weights(), &v1::Weights::Stub::ListModels, request));
    for (const v1::ModelInfo& info : page.models()) models.push_back(wire::FromProto(info));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return models;
}

absl::Status Client::DeleteModel(std::string_view model) const {
  v1::DeleteModelRequest request;
  request.set_model(model);
  return Delete(*connection_, connection_->weights(), &v1::Weights::Stub::DeleteModel, request);
}

}  // namespace gradwire
