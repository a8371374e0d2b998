#include "client/cpp/state_calls.h"

#include <algorithm>
#include <iterator>

#include "client/cpp/catch_up.h"
#include "client/cpp/incoming.h"
#include "client/cpp/outgoing.h"
#include "client/cpp/transport/call.h"
#include "common/base/text.h"
#include "common/wire/messages.h"

namespace gradwire::internal {
namespace {

// Downloads a set of tensors into new memory. Each shard sends its part of every tensor.
class Gathered {
 public:
  explicit Gathered(const Shards& shards) : shards_(shards), parts_(shards.size()) {}

  // Downloads one shard's parts, with retries, and returns the call's first response.
  template <typename Response>
  absl::StatusOr<Response> Read(uint32_t shard, std::string_view method, const Message& request) {
    return Retries(shards_[shard]).Run([&]() -> absl::StatusOr<Response> {
      parts_[shard] = std::make_unique<Incoming>(destination_, Shard{shard, shards_.size()});
      std::optional<Response> first;
      const auto on_message = [&](const Response& response) -> absl::StatusOr<bool> {
        if (!first) first.emplace(response).clear_chunk();
        GW_RETURN_IF_ERROR(parts_[shard]->Add(response.chunk()));
        return true;
      };
      GW_RETURN_IF_ERROR(Call(shards_[shard], method).ReadAll<Response>(request, on_message));
      return first.value_or(Response());
    });
  }

  // Returns the whole tensors, or an error that mentions `what` if the shards sent different ones.
  absl::StatusOr<std::vector<Tensor>> Take(std::string_view what) {
    for (const auto& part : parts_) GW_RETURN_IF_ERROR(CheckSameTensors(*parts_[0], *part, what));
    return parts_[0]->TakeTensors();
  }

 private:
  const Shards& shards_;
  Destination destination_{shards_.first().pool()};
  std::vector<std::unique_ptr<Incoming>> parts_;
};

// Adds the weights and the state in `order` to `outgoing`. Each tensor is split among the shards
// like its parameter, except for the step counts, which every shard gets in full.
absl::Status AddState(const RestoreOrder& order, Outgoing& outgoing) {
  for (TensorView tensor : order.values) {
    TensorSpec& spec = tensor.spec;
    const std::string owner = spec.alias_of.empty() ? spec.name : spec.alias_of;
    spec.name.insert(0, kValuePrefix);
    if (!spec.alias_of.empty()) spec.alias_of.insert(0, kValuePrefix);
    GW_RETURN_IF_ERROR(outgoing.Add(tensor, owner));
  }
  for (const TensorView& tensor : order.state) {
    const std::string_view name = tensor.spec.name;
    GW_RETURN_IF_ERROR(name.starts_with("step/")
                           ? outgoing.AddUncut(tensor)
                           : outgoing.Add(tensor, name.substr(name.find('/') + 1)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Snapshot> GetState(const Shards& shards, std::string_view model,
                                  const std::optional<Version>& have, bool* pushed_since) {
  Gathered state(shards);
  GW_ASSIGN_OR_RETURN(
      ModelInfo whole, shards.AtOneVersion([&](uint32_t shard) -> absl::StatusOr<ModelInfo> {
        v1::GetOptimizerStateRequest request;
        request.set_model(shards.NameOnShard(shard, model));
        if (have) *request.mutable_have() = wire::ToProto(shards.VersionOn(shard, *have));
        GW_ASSIGN_OR_RETURN(
            const v1::GetOptimizerStateResponse first,
            state.Read<v1::GetOptimizerStateResponse>(shard, "Reduce/GetOptimizerState", request));
        if (shard == 0 && pushed_since != nullptr) *pushed_since = first.pushed_since();
        return wire::FromProto(first.model());
      }));
  GW_ASSIGN_OR_RETURN(std::vector<Tensor> tensors, state.Take("their optimizer state"));
  return Snapshot{std::move(whole), std::move(tensors)};
}

absl::Status TakeValues(std::vector<Tensor>& tensors, const Targets& weights) {
  const auto is_value = [](const Tensor& each) { return each.spec.name.starts_with(kValuePrefix); };
  std::vector<Tensor> values;
  std::ranges::copy_if(tensors, std::back_inserter(values), is_value);
  std::erase_if(tensors, is_value);
  for (Tensor& value : values) {
    value.spec.name.erase(0, kValuePrefix.size());
    value.spec.alias_of.erase(0, kValuePrefix.size());
  }
  return values.empty() ? absl::OkStatus() : CopyInto(weights, /*fill_all=*/true, values);
}

absl::StatusOr<std::vector<Tensor>> GetWrites(const Shards& shards, std::string_view model,
                                              const Version& base, Seconds wait) {
  Gathered writes(shards);
  GW_RETURN_IF_ERROR(shards.ForEach([&](uint32_t shard) {
    v1::GetWritesRequest request;
    request.set_model(shards.NameOnShard(shard, model));
    request.set_worker(shards.first().options().worker);
    *request.mutable_base() = wire::ToProto(shards.VersionOn(shard, base));
    *request.mutable_wait() = wire::ToProto(wait);
    return writes.Read<v1::GetWritesResponse>(shard, "Reduce/GetWrites", request).status();
  }));
  // If the shards sent different tensors, the round closed in the meantime. The caller's step will
  // be stale anyway, so no writes are returned.
  return writes.Take("their writes").value_or(std::vector<Tensor>());
}

absl::StatusOr<Restored> Restore(const Shards& shards, std::string_view model,
                                 const RestoreOrder& order) {
  Outgoing outgoing({.shards = shards.size()});
  GW_RETURN_IF_ERROR(AddState(order, outgoing));
  const v1::Attempt attempt = shards.first().NewAttempt();
  const bool is_refresh = order.fields.refreshes() > 0;
  const auto send = [&](uint32_t shard) {
    v1::SetOptimizerStateRequest request;
    v1::SetOptimizerStateHeader& header = *request.mutable_header();
    header.set_model(shards.NameOnShard(shard, model));
    // When weights are sent, only the first shard checks the version. Once it has accepted them,
    // the other shards must take them too, whichever version they hold.
    if (order.expected && (shard == 0 || order.values.empty()))
      *header.mutable_expected() = wire::ToProto(shards.VersionOn(shard, *order.expected));
    v1::Restore& restore = *header.mutable_restore() = order.fields;
    *restore.mutable_attempt() = attempt;
    if (shard > 0) restore.clear_phase();
    if (shards.several() && !is_refresh)
      (*restore.mutable_metadata())[kPushKey] = restore.request_id();
    return outgoing.SendTo<v1::SetOptimizerStateResponse>(
        shards[shard], "Reduce/SetOptimizerState", shard, [&](Call& /*call*/) { return request; },
        order.retry);
  };
  const absl::StatusOr<v1::SetOptimizerStateResponse> first = send(0);
  if (!first.ok()) return shards.From(0, first.status());
  std::atomic<bool> refused = !first->accepted();
  GW_ASSIGN_OR_RETURN(std::vector<ModelInfo> parts,
                      shards.Map<ModelInfo>([&](uint32_t shard) -> absl::StatusOr<ModelInfo> {
                        GW_ASSIGN_OR_RETURN(
                            const v1::SetOptimizerStateResponse response,
                            shard == 0 || !(first->accepted() || is_refresh) ? first : send(shard));
                        if (!response.accepted()) refused = true;
                        return wire::FromProto(response.model());
                      }));
  if (is_refresh) return Restored{{!refused, MergeShards(parts)}};
  if (refused && first->accepted() && order.fields.phase() == v1::PHASE_UNSPECIFIED) {
    return Error(Reason::kShardsDiffer, "a round of model ", Quoted(model),
                 " closed meanwhile, so only some shards took the optimizer's state: set it again "
                 "while no worker steps");
  }
  if (!refused && !order.values.empty()) GW_RETURN_IF_ERROR(CatchUpLaggingShards(shards, parts));
  return Restored{{!refused, MergeShards(parts)}, first->others_training()};
}

}  // namespace gradwire::internal
