#include "gradwire/replay.h"

#include "client/cpp/incoming.h"
#include "client/cpp/table_calls.h"
#include "client/cpp/transport/call.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/tensor/topk_specs.h"
#include "common/wire/chunks.h"

namespace gradwire {

absl::StatusOr<PutResult> Replay::Put(std::span<const TensorView> columns,
                                      std::span<const double> priorities,
                                      Encoding compression) const {
  v1::PutHeader header;
  header.set_table(name_);
  return internal::Put(*connection_, std::move(header), columns, priorities, compression, {});
}

absl::StatusOr<Batch> Replay::Sample(uint32_t batch_size, const SampleOptions& options) const {
  return Sample(batch_size, options, nullptr);
}

absl::StatusOr<Batch> Replay::Sample(uint32_t batch_size, const SampleOptions& options,
                                     internal::CancelScope* scope) const {
  if (options.compression == Encoding::kTopK) return TopKNeedsRound();
  v1::SampleRequest request;
  request.set_table(name_);
  request.set_batch_size(batch_size);
  request.set_beta(options.beta);
  request.set_min_size(options.min_size);
  request.set_encoding(wire::AskFor(options.compression));
  if (options.seed) request.set_seed(*options.seed);
  const internal::Countdown wait(options.wait.value_or(Seconds()));

  return internal::Retries(*connection_, scope).Run([&]() -> absl::StatusOr<Batch> {
    *request.mutable_wait() = wait.Left();
    Batch batch;
    internal::Incoming incoming(connection_->pool());
    const auto on_message = [&](const v1::SampleResponse& response) -> absl::StatusOr<bool> {
      batch.ids.insert(batch.ids.end(), response.ids().begin(), response.ids().end());
      batch.weights.insert(batch.weights.end(), response.weights().begin(),
                           response.weights().end());
      GW_RETURN_IF_ERROR(incoming.Add(response.chunk()));
      return true;
    };
    internal::Call call(*connection_, "Data/Sample", scope);
    GW_RETURN_IF_ERROR(call.ReadAll<v1::SampleResponse>(request, on_message));
    batch.tensors = incoming.TakeTensors();
    return batch;
  });
}

absl::StatusOr<uint64_t> Replay::UpdatePriorities(std::span<const uint64_t> ids,
                                                  std::span<const double> priorities) const {
  if (ids.size() != priorities.size()) {
    return Error(Reason::kInvalidRequest, "there are ", priorities.size(), " priorities for ",
                 ids.size(), " rows: send one for each");
  }
  uint64_t gone = 0;
  for (size_t first = 0; first < ids.size(); first += kNumbersPerMessage) {
    const size_t end = std::min(ids.size(), first + kNumbersPerMessage);
    v1::UpdatePrioritiesRequest request;
    request.set_table(name_);
    request.mutable_ids()->Add(ids.data() + first, ids.data() + end);
    request.mutable_priorities()->Add(priorities.data() + first, priorities.data() + end);
    GW_ASSIGN_OR_RETURN(
        const v1::UpdatePrioritiesResponse response,
        CallUnary(*connection_, connection_->data(), &v1::Data::Stub::UpdatePriorities, request));
    gone += response.gone();
  }
  return gone;
}

absl::StatusOr<TableInfo> Replay::Info() const { return internal::InfoOf(*connection_, name_); }

}  // namespace gradwire
