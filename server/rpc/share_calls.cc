#include "server/rpc/share_calls.h"

#include <algorithm>

#include "server/reduce/tensor_list.h"
#include "server/rpc/sender.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

// Returns the ranges that `request` asks for, as parts that lie in the reply's own memory.
absl::StatusOr<BundleView> ShareOf(const HeldReply& reply, const v1::GetShareRequest& request) {
  if (std::cmp_not_equal(request.first_size(), reply.tensors.size()) ||
      request.stop_size() != request.first_size()) {
    return Error(Reason::kInvalidRequest, "the held bundle has ", reply.tensors.size(),
                 " tensors: send one `first` and one `stop` for each");
  }
  ViewBuilder share;
  for (int i = 0; i < request.first_size(); ++i) {
    const auto& [held, values, is_exact] = reply.tensors[i];
    const size_t size = SizeOf(held.dtype);
    const TensorPart part = held.part.value_or(TensorPart{held.shape});
    const uint64_t first = std::max(request.first(i), part.first_element);
    const uint64_t stop = std::min(request.stop(i), part.first_element + PlainBytes(held) / size);
    if (first >= stop || !held.alias_of.empty()) continue;
    TensorSpec spec{.name = held.name,
                    .dtype = held.dtype,
                    .shape = {stop - first},
                    .is_buffer = held.is_buffer,
                    .part = TensorPart{part.shape, first}};
    const Buffer range(values, values.get() + (first - part.first_element) * size);
    GW_RETURN_IF_ERROR(share.Add(std::move(spec), range, is_exact));
  }
  BundleView view = std::move(share).Build(reply.source);
  view.cache_encoding = false;
  return view;
}

}  // namespace

Task<absl::Status> ServePutShare(Backend& backend, ReadCall<v1::PutShareRequest>& call,
                                 v1::PutShareResponse& /*response*/) {
  GW_CO_RETURN_IF_ERROR((co_await ReadHeader(call, /*first=*/true)).status());
  const v1::PutShareHeader header = call.request().header();
  GW_CO_RETURN_IF_ERROR(CheckTeam(header.team()));
  const std::shared_ptr<void> uploading = backend.shares.BeginPut(header.team().key());
  // A restore has the most tensors: the weights, and the optimizer's state for each.
  Upload upload(backend, call, kStateTensorsPerTensor * backend.max_tensors);
  upload.LimitWaitForMemory();
  GW_CO_ASSIGN_OR_RETURN(Upload::Whole share,
                         co_await upload.ReadWhole(backend.memory.general(), Claimant::kUpload,
                                                   "a rank's share", backend.memory.pool()));
  MemoryBudget::Pin pin = backend.memory.NewPin(share.bundle.layout->plain_bytes());
  co_return backend.shares.Put(
      header.team(), header.sharded(),
      {std::move(share.bundle), std::move(share.reservation), std::move(pin)});
}

Task<absl::Status> ServeGetShare(Backend& backend, WriteCall<v1::GetShareResponse>& call,
                                 const v1::GetShareRequest& request) {
  GW_CO_RETURN_IF_ERROR(CheckTeam(request.team()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<const HeldReply> reply,
                         backend.shares.Find(request.team().key()));
  GW_CO_ASSIGN_OR_RETURN(BundleView share, ShareOf(*reply, request));
  Sender sender(backend, call, std::move(share), reply->encoding);
  GW_CO_RETURN_IF_ERROR(co_await sender.SendTo(call));
  backend.shares.NoteSent(request.team());
  co_return absl::OkStatus();
}

}  // namespace gradwire::server
