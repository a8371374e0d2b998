// Implements Connect, and the Client methods for status, checkpoints and closing.
#include "gradwire/client.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cpp/merge_shards.h"
#include "client/cpp/shards.h"
#include "client/cpp/transport/call.h"
#include "common/base/status_macros.h"
#include "common/base/user_input.h"
#include "common/wire/messages.h"
#include "common/wire/table_messages.h"

namespace gradwire {

namespace {

absl::StatusOr<ServerStatus> StatusOf(internal::Connection& connection) {
  return internal::Retries(connection).Run([&]() -> absl::StatusOr<ServerStatus> {
    ServerStatus status;
    const auto on_message = [&](const v1::GetStatusResponse& part) {
      if (part.has_server()) status = wire::FromProto(part.server());
      if (part.has_model()) status.models.push_back(wire::FromProto(part.model()));
      if (part.has_group()) status.groups.push_back(wire::FromProto(part.group()));
      if (part.has_table()) status.tables.push_back(wire::FromProto(part.table()));
      return true;
    };
    internal::Call call(connection, "Admin/GetStatus");
    GW_RETURN_IF_ERROR(call.ReadAll<v1::GetStatusResponse>(v1::GetStatusRequest(), on_message));
    return status;
  });
}

}  // namespace

const Tensor* Find(std::span<const Tensor> tensors, std::string_view name) {
  const auto found =
      std::ranges::find_if(tensors, [&](const Tensor& tensor) { return tensor.spec.name == name; });
  return found == tensors.end() ? nullptr : &*found;
}

absl::StatusOr<Client> Connect(const ClientOptions& options) {
  const std::string given = GetTrimmedEnv("GRADWIRE_SERVER");
  return Connect(given.empty() ? kDefaultAddress : given, options);
}

absl::StatusOr<Client> Connect(std::string_view address, const ClientOptions& options) {
  const std::vector<std::string> shards = absl::StrSplit(address, ',', absl::SkipWhitespace());
  return Connect(shards, options);
}

absl::StatusOr<Client> Connect(const std::vector<std::string>& shards,
                               const ClientOptions& options) {
  std::vector<std::string> addresses = shards;
  for (std::string& address : addresses) address = Trimmed(address);
  GW_ASSIGN_OR_RETURN(auto opened, internal::Shards::Open(addresses, options));
  return Client(std::move(opened));
}

const std::string& Client::worker() const { return shards_->first().options().worker; }

absl::StatusOr<ServerStatus> Client::GetStatus() const {
  GW_ASSIGN_OR_RETURN(
      const std::vector<ServerStatus> parts,
      shards_->Map<ServerStatus>([&](uint32_t shard) { return StatusOf((*shards_)[shard]); }));
  return internal::MergeShards(parts);
}

absl::StatusOr<SavedModel> Client::Checkpoint(std::string_view model) const {
  std::vector<std::string> paths(shards_->size());
  GW_ASSIGN_OR_RETURN(
      ModelInfo whole, shards_->AtOneVersion([&](uint32_t shard) -> absl::StatusOr<ModelInfo> {
        internal::Connection& connection = (*shards_)[shard];
        v1::CheckpointRequest request;
        request.set_model(shards_->NameOnShard(shard, model));
        GW_ASSIGN_OR_RETURN(
            const v1::CheckpointResponse response,
            CallUnary(connection, connection.admin(), &v1::Admin::Stub::Checkpoint, request));
        paths[shard] = response.path();
        return wire::FromProto(response.model());
      }));
  return SavedModel{std::move(whole), absl::StrJoin(paths, ",")};
}

void Client::Close() const {
  for (uint32_t shard = 0; shard < shards_->size(); ++shard) (*shards_)[shard].scope().Cancel();
}

}  // namespace gradwire
