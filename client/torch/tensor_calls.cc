// Implements Push, PushOrLoad, PullInto and AllReduce from gradwire/torch.h, which adapt the Client
// methods of the same names to torch tensors.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <set>

#include "client/torch/host_tensors.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/torch.h"

namespace gradwire {

using internal::HostTensors;

namespace {

const std::string& OwnerOf(const TensorSpec& spec) {
  return spec.alias_of.empty() ? spec.name : spec.alias_of;
}

// Chooses where PullInto receives each tensor. Tensors are received in place where possible. One
// whose float type or tying differs from the server's gets a temporary in `apart`, keyed by its
// index in `ours`. With `only_those`, tensors that are not in `specs` are skipped.
std::vector<MutableTensorView> PlaceFor(const std::vector<MutableTensorView>& ours,
                                        std::span<const TensorSpec> specs, bool only_those,
                                        std::map<size_t, at::Tensor>& apart) {
  std::map<std::string_view, const TensorSpec*> theirs;
  for (const TensorSpec& spec : specs) theirs[spec.name] = &spec;
  // If some tensors are tied here but not on the server, everything goes into temporaries, so that
  // nothing is overwritten until their values have proved equal.
  const bool tied_only_here = std::ranges::any_of(ours, [&](const MutableTensorView& view) {
    const auto alias = theirs.find(view.spec.name);
    const auto owner = theirs.find(view.spec.alias_of);
    return alias != theirs.end() && owner != theirs.end() &&
           OwnerOf(*alias->second) != OwnerOf(*owner->second);
  });
  std::vector<MutableTensorView> views;
  std::set<std::string_view> in_place;
  apart.clear();
  for (size_t i = 0; i < ours.size(); ++i) {
    const TensorSpec& spec = ours[i].spec;
    const auto found = theirs.find(spec.name);
    const bool lacks_owner = !spec.alias_of.empty() && !in_place.contains(spec.alias_of);
    if (found == theirs.end() && (only_those || lacks_owner)) continue;
    const DataType sent = found == theirs.end() ? spec.dtype : found->second->dtype;
    const bool converts = sent != spec.dtype && IsFloat(sent) && IsFloat(spec.dtype);
    if (!converts && !tied_only_here && !lacks_owner) {
      views.push_back(ours[i]);
      in_place.insert(spec.name);
      continue;
    }
    const DataType dtype = converts ? sent : spec.dtype;
    const at::Tensor& values = apart[i] = at::empty(
        std::vector<int64_t>(spec.shape.begin(), spec.shape.end()), internal::ScalarTypeOf(dtype));
    views.push_back({{spec.name, dtype, spec.shape},
                     {static_cast<std::byte*>(values.data_ptr()), values.nbytes()}});
  }
  return views;
}

}  // namespace

NamedTensors CastFloats(const NamedTensors& tensors, at::ScalarType dtype) {
  using View = std::tuple<const void*, at::ScalarType, std::vector<int64_t>, std::vector<int64_t>>;
  std::map<View, at::Tensor> made;
  NamedTensors cast = tensors;
  for (NamedTensor& each : cast) {
    at::Tensor& tensor = each.tensor;
    // Push says what is wrong with a tensor that has no plain memory.
    if (!tensor.defined() || !tensor.has_storage() || !tensor.is_floating_point()) continue;
    at::Tensor& converted = made[{tensor.const_data_ptr(), tensor.scalar_type(),
                                  tensor.sizes().vec(), tensor.strides().vec()}];
    if (!converted.defined()) converted = tensor.detach().to(dtype);
    tensor = converted;
  }
  return cast;
}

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
  // Temporaries for the tensors that cannot be received in place, by index in `tensors`.
  std::map<size_t, at::Tensor> apart;
  const auto place = [&](const ModelInfo& /*model*/, std::span<const TensorSpec> specs) {
    return PlaceFor(host.targets(), specs, !options.names.empty(), apart);
  };
  GW_ASSIGN_OR_RETURN(std::optional<ModelInfo> info, client.PullTo(model, place, options));
  if (!info) return info;
  std::map<std::string, const at::Tensor*> ties;
  for (const auto& [index, values] : apart) {
    const TensorSpec& spec = host.targets()[index].spec;
    const std::string& owner = OwnerOf(spec);
    if (ties.try_emplace(owner, &values).first->second->equal(values)) continue;
    return Error(Reason::kTensorMismatch, "tensors ", Quoted(spec.name), " and ", Quoted(owner),
                 " are tied here but not on the server, where their values differ: untie them, or "
                 "push the model with them tied");
  }
  host.WriteBack();
  for (const auto& [index, values] : apart) tensors[index].tensor.detach().copy_(values);
  return info;
}

absl::StatusOr<Reduced> AllReduce(const Client& client, std::string_view group,
                                  const NamedTensors& tensors, const AllReduceOptions& options) {
  // Leave out undefined gradients, which then count as zero.
  NamedTensors defined = tensors;
  std::erase_if(defined, [](const NamedTensor& each) { return !each.tensor.defined(); });
  GW_ASSIGN_OR_RETURN(const HostTensors host, HostTensors::Of(defined, /*find_ties=*/false));
  return client.AllReduce(group, host.sources(), options);
}

}  // namespace gradwire
