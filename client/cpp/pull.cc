#include "client/cpp/pull.h"

#include "common/base/status_macros.h"
#include "common/wire/errors.h"
#include "common/wire/messages.h"

namespace gradwire::internal {

absl::StatusOr<std::optional<Snapshot>> Pull(Connection& connection, std::string_view model,
                                             const PullOptions& options, const Targets* targets,
                                             std::string_view model_id, const Placement& place) {
  v1::PullRequest request;
  request.set_model(model);
  if (options.version) *request.mutable_version() = wire::ToProto(*options.version);
  if (options.have) *request.mutable_have() = wire::ToProto(*options.have);
  request.mutable_names()->Add(options.names.begin(), options.names.end());
  request.set_encoding(static_cast<v1::Encoding>(options.compression));
  const Countdown wait(options.wait);

  return Retries(connection).Run([&]() -> absl::StatusOr<std::optional<Snapshot>> {
    *request.mutable_wait() = wait.Left();
    Snapshot snapshot;
    const auto choose = [&](const Layout& layout) -> absl::StatusOr<Targets> {
      std::vector<TensorSpec> specs;
      for (const Layout::Entry& entry : layout) specs.push_back(entry.spec);
      GW_ASSIGN_OR_RETURN(const std::vector<MutableTensorView> views, place(snapshot.model, specs));
      return Targets::Of(views);
    };
    Incoming incoming = targets != nullptr ? Incoming(*targets, options.names.empty())
                        : place            ? Incoming(choose)
                                           : Incoming(connection.pool());
    incoming.set_progress(options.progress);
    const auto on_message = [&](const v1::PullResponse& response) -> absl::StatusOr<bool> {
      if (response.has_model()) snapshot.model = wire::FromProto(response.model());
      if (!model_id.empty() && snapshot.model.id != model_id) return wire::ModelReplaced(model);
      if (response.has_chunk()) GW_RETURN_IF_ERROR(incoming.Add(response.chunk()));
      return true;
    };
    Context context(connection);
    GW_RETURN_IF_ERROR(
        ReadAll(context, connection.weights().Pull(context.get(), request), on_message));
    if (!incoming.complete()) return std::nullopt;
    snapshot.tensors = incoming.TakeTensors();
    return snapshot;
  });
}

}  // namespace gradwire::internal
