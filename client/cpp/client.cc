// The client as a whole. Its calls to each service are in files of their own.
#include "gradwire/client.h"

#include <algorithm>

#include "client/cpp/connection.h"
#include "common/base/status_macros.h"
#include "common/wire/messages.h"
#include "common/wire/table_messages.h"

namespace gradwire {

const Tensor* Find(std::span<const Tensor> tensors, std::string_view name) {
  const auto found =
      std::ranges::find_if(tensors, [&](const Tensor& tensor) { return tensor.spec.name == name; });
  return found == tensors.end() ? nullptr : &*found;
}

absl::StatusOr<Client> Connect(std::string_view address, const ClientOptions& options) {
  GW_ASSIGN_OR_RETURN(auto connection, internal::Connection::Open(address, options));
  return Client(std::move(connection));
}

const std::string& Client::worker() const { return connection_->options().worker; }

absl::StatusOr<ServerStatus> Client::GetStatus() const {
  return internal::Retries(*connection_).Run([&]() -> absl::StatusOr<ServerStatus> {
    ServerStatus status;
    const auto on_message = [&](const v1::GetStatusResponse& part) {
      if (part.has_server()) status = wire::FromProto(part.server());
      if (part.has_model()) status.models.push_back(wire::FromProto(part.model()));
      if (part.has_group()) status.groups.push_back(wire::FromProto(part.group()));
      if (part.has_table()) status.tables.push_back(wire::FromProto(part.table()));
      return true;
    };
    internal::Context context(*connection_);
    GW_RETURN_IF_ERROR(
        ReadAll(context, connection_->admin().GetStatus(context.get(), {}), on_message));
    return status;
  });
}

absl::StatusOr<SavedModel> Client::Checkpoint(std::string_view model) const {
  v1::CheckpointRequest request;
  request.set_model(model);
  GW_ASSIGN_OR_RETURN(
      const v1::CheckpointResponse response,
      Ask(*connection_, connection_->admin(), &v1::Admin::Stub::Checkpoint, request));
  return SavedModel{wire::FromProto(response.model()), response.path()};
}

void Client::Close() const { connection_->scope().Cancel(); }

}  // namespace gradwire
