#include "client/cpp/early_step.h"

#include <algorithm>
#include <utility>

#include "common/base/text.h"
#include "common/codec/checksum.h"
#include "google/protobuf/util/message_differencer.h"

namespace gradwire::internal {

EarlyStep::EarlyStep(const Shards& shards, const Targets& weights,
                     std::vector<v1::StepRequest> requests, Encoding compression)
    : shards_(shards),
      weights_(weights),
      requests_(std::move(requests)),
      spares_{weights.layout},
      outgoing_({.compression = compression,
                 .shards = shards.size(),
                 .overlap = true,
                 .residuals = &residuals_,
                 .await_tensor = [this](size_t position) { return AwaitTensor(position); },
                 .after_last_chunk = [this](Call& call) { return SendConfirmation(call); }}),
      answers_(shards.size()),
      due_(weights.layout.size()),
      checksums_(weights.layout.size()) {
  for (const Layout::Entry& entry : weights.layout) {
    memory_.push_back(shards.first().pool().Allocate(entry.plain_bytes()));
    spares_.bytes.emplace_back(memory_[entry.owner].get(),
                               weights.layout[entry.owner].plain_bytes());
  }
}

absl::StatusOr<std::vector<uint32_t>> EarlyStep::OrderOf(const Layout& layout,
                                                         std::span<const std::string> gradients) {
  std::vector<uint32_t> order;
  std::vector<bool> named(layout.size());
  for (const std::string& name : gradients) {
    const std::optional<uint32_t> index = layout.Find(name);
    if (!index || layout[*index].spec.is_buffer || named[layout[*index].owner]) {
      return Error(Reason::kTensorMismatch, "BeginStep names ", Quoted(name),
                   ", which is no parameter of this model, or is named twice: name each one once");
    }
    named[order.emplace_back(layout[*index].owner)] = true;
  }
  return order;
}

absl::StatusOr<std::unique_ptr<EarlyStep>> EarlyStep::Begin(
    const Shards& shards, const Targets& weights, std::vector<uint32_t> order,
    std::vector<v1::StepRequest> requests, Encoding compression, Residuals& residuals) {
  for (v1::StepRequest& request : requests) request.mutable_header()->set_provisional(true);
  std::unique_ptr<EarlyStep> step(new EarlyStep(shards, weights, std::move(requests), compression));
  step->residuals_.CopyFrom(residuals);
  step->gradient_count_ = order.size();
  for (uint32_t i = 0; i < weights.layout.size(); ++i) {
    if (IsSentWithGradients(weights.layout[i].spec)) order.push_back(i);
  }
  for (const uint32_t tensor : order) {
    GW_RETURN_IF_ERROR(
        step->outgoing_.Add(TensorView{weights.layout[tensor].spec, step->spares_.bytes[tensor]}));
    absl::MutexLock lock(step->mutex_);
    step->due_[tensor] = !weights.layout[tensor].spec.is_buffer;
  }
  step->order_ = std::move(order);
  step->thread_ = std::jthread([self = step.get()] {
    self->status_ =
        self->shards_.ForEach([&](uint32_t shard) { return self->RunOn(shard); }, &self->scope_);
  });
  return step;
}

EarlyStep::~EarlyStep() {
  {
    absl::MutexLock lock(mutex_);
    withdrawn_ = true;
  }
  scope_.Cancel();
}

std::optional<uint32_t> EarlyStep::OwnerOf(const TensorView& gradient) const {
  const std::optional<uint32_t> index = weights_.layout.Find(gradient.spec.name);
  if (!index) return std::nullopt;
  const uint32_t owner = weights_.layout[*index].owner;
  TensorSpec expected = weights_.layout[owner].spec;
  expected.name = gradient.spec.name;
  const bool fits = gradient.spec == expected && !expected.is_buffer &&
                    gradient.bytes.size() == spares_.bytes[owner].size();
  return fits ? std::optional(owner) : std::nullopt;
}

void EarlyStep::Offer(const TensorView& gradient) {
  const std::optional<uint32_t> tensor = OwnerOf(gradient);
  absl::MutexLock lock(mutex_);
  if (!tensor || !due_[*tensor]) return;
  due_[*tensor] = false;
  Snapshot(*tensor, gradient.bytes);
  while (ready_ < gradient_count_ && checksums_[order_[ready_]]) ++ready_;
  for (; ready_ >= gradient_count_ && ready_ < order_.size(); ++ready_)
    Snapshot(order_[ready_], weights_.bytes[order_[ready_]]);
}

void EarlyStep::Snapshot(uint32_t tensor, std::span<const std::byte> values) {
  std::ranges::copy(values, spares_.bytes[tensor].begin());
  checksums_[tensor] = ChecksumOf(spares_.bytes[tensor], 0);
}

bool EarlyStep::HasSent(std::span<const TensorView> gradients, v1::StepRequest request) {
  v1::StepHeader& header = *request.mutable_header();
  if (header.contributor().weight() != contributor().weight()) return false;
  *header.mutable_contributor() = contributor();
  header.set_provisional(true);
  if (!google::protobuf::util::MessageDifferencer::Equals(request, requests_.front())) return false;
  std::vector<std::optional<uint64_t>> now(weights_.layout.size());
  for (const TensorView& gradient : gradients) {
    const std::optional<uint32_t> tensor = OwnerOf(gradient);
    if (!tensor || now[*tensor]) return false;
    now[*tensor] = ChecksumOf(gradient.bytes, 0);
  }
  for (const uint32_t buffer : std::span(order_).subspan(gradient_count_))
    now[buffer] = ChecksumOf(weights_.bytes[buffer], 0);
  absl::MutexLock lock(mutex_);
  return ready_ == order_.size() && now == checksums_;
}

absl::StatusOr<std::vector<StepExchanges::Answer>> EarlyStep::Confirm(v1::Contributor& step,
                                                                      Residuals& residuals) {
  {
    absl::MutexLock lock(mutex_);
    *confirmation_.emplace().mutable_confirmation()->mutable_metrics() = step.metrics();
  }
  thread_.join();
  if (!status_.ok()) {
    step.set_request_id(contributor().request_id());
    *step.mutable_attempt() = contributor().attempt();
    MarkAsRetry(step);
    return status_;
  }
  residuals.CopyFrom(residuals_);
  std::vector<bool> copied(weights_.layout.size());
  for (const Layout::Entry& entry : answers_.front().tensors->whole()) {
    const std::optional<uint32_t> index = weights_.layout.Find(entry.spec.name);
    if (!index) continue;
    const uint32_t owner = weights_.layout[*index].owner;
    if (!copied[owner]) std::ranges::copy(spares_.bytes[owner], weights_.bytes[owner].begin());
    copied[owner] = true;
  }
  return std::move(answers_);
}

absl::Status EarlyStep::AwaitTensor(size_t position) {
  const auto may_go_on = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return withdrawn_ || ready_ > position;
  };
  absl::MutexLock lock(mutex_, absl::Condition(&may_go_on));
  return withdrawn_ ? absl::CancelledError("the step was withdrawn") : absl::OkStatus();
}

absl::Status EarlyStep::SendConfirmation(Call& call) {
  const auto may_go_on = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return withdrawn_ || confirmation_.has_value();
  };
  std::optional<v1::StepRequest> confirmation;
  {
    absl::MutexLock lock(mutex_, absl::Condition(&may_go_on));
    confirmation = confirmation_;
  }
  if (!confirmation) return absl::CancelledError("the step was withdrawn");
  call.Write(*confirmation, /*last=*/true);
  return absl::OkStatus();
}

absl::Status EarlyStep::RunOn(uint32_t shard) {
  StepExchanges::Answer& answer = answers_[shard];
  answer.tensors = std::make_unique<Incoming>(destination_, Shard{shard, shards_.size()});
  ExchangeStream<v1::StepRequest, v1::StepResponse> stream(shards_[shard], scope_, "Reduce/Step");
  GW_ASSIGN_OR_RETURN(answer.last, stream.Run(requests_[shard], outgoing_, shard, *answer.tensors));
  stream.Finish();
  return absl::OkStatus();
}

}  // namespace gradwire::internal
