#include "client/torch/host_tensors.h"
#include "common/base/status_macros.h"
#include "gradwire/torch.h"

namespace gradwire {

using internal::HostTensors;

absl::StatusOr<PushResult> Push(const Client& client, std::string_view model,
                                const NamedTensors& tensors, const PushOptions& options) {
  GW_ASSIGN_OR_RETURN(const HostTensors host, HostTensors::Of(tensors));
  return client.Push(model, host.sources(), options);
}

absl::StatusOr<PushResult> PushOrLoad(const Client& client, std::string_view model,
                                      const NamedTensors& tensors, const PushOptions& options) {
  GW_ASSIGN_OR_RETURN(const HostTensors host, HostTensors::Of(tensors));
  GW_ASSIGN_OR_RETURN(PushResult result, client.PushOrLoad(model, host.targets(), options));
  if (!result.accepted) host.WriteBack();
  return result;
}

absl::StatusOr<std::optional<ModelInfo>> PullInto(const Client& client, std::string_view model,
                                                  const NamedTensors& tensors,
                                                  const PullOptions& options) {
  GW_ASSIGN_OR_RETURN(const HostTensors host, HostTensors::Of(tensors));
  GW_ASSIGN_OR_RETURN(std::optional<ModelInfo> info,
                      client.PullInto(model, host.targets(), options));
  if (info) host.WriteBack();
  return info;
}

absl::StatusOr<Reduced> AllReduce(const Client& client, std::string_view group,
                                  const NamedTensors& tensors, const AllReduceOptions& options) {
  GW_ASSIGN_OR_RETURN(const HostTensors host, HostTensors::Of(tensors, /*find_ties=*/false));
  return client.AllReduce(group, host.sources(), options);
}

}  // namespace gradwire
