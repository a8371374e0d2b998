// The provisional exchange behind Optimizer::BeginStep. It runs on a thread of its own while the
// caller computes its gradients, and changes the caller's weights only once the step has counted.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "client/cpp/exchange.h"

namespace gradwire::internal {

// One provisional exchange. Destroying it withdraws the contribution, unless that has counted.
//
// Each weight has a spare, which is a buffer of the same size. The gradient is copied to the spare
// and sent from there, and the new weights then arrive in it. That is safe because the server steps
// no element before it has that element's gradient.
class EarlyStep {
 public:
  // Returns the index in `layout` of each gradient's weight. Fails if a name is unknown or
  // repeated.
  static absl::StatusOr<std::vector<uint32_t>> OrderOf(const Layout& layout,
                                                       std::span<const std::string> gradients);
  // Starts to send `order`, the indices in `weights` of the gradients, and then the buffers.
  // `requests` has each shard's first message. `shards` and `weights` must outlive the result.
  static absl::StatusOr<std::unique_ptr<EarlyStep>> Begin(
      const Shards& shards, const Targets& weights, std::vector<uint32_t> order,
      std::vector<v1::StepRequest> requests, Encoding compression, Residuals& residuals);
  ~EarlyStep();

  // Copies the gradient, so that it can be sent. Ignores one that is not in `order`, or that has
  // been offered before. Thread-safe.
  void Offer(const TensorView& gradient);
  // Returns whether what has been sent is exactly `gradients`, the buffers as they are now, and
  // `request`, apart from its contributor's id and metrics.
  bool HasSent(std::span<const TensorView> gradients, v1::StepRequest request);
  // Lets the contribution count, with the metrics of `step`, and waits for the result. If that
  // comes, it copies the new weights to the caller's tensors, and updates `residuals`. The answers
  // refer to this object. If it fails, `step` is made a retry, because a shard may have counted it.
  absl::StatusOr<std::vector<StepExchanges::Answer>> Confirm(v1::Contributor& step,
                                                             Residuals& residuals);

 private:
  EarlyStep(const Shards& shards, const Targets& weights, std::vector<v1::StepRequest> requests,
            Encoding compression);

  const v1::Contributor& contributor() const { return requests_.front().header().contributor(); }
  // Returns the index in `weights_` of the tensor that `gradient` is for, if it fits the spare.
  std::optional<uint32_t> OwnerOf(const TensorView& gradient) const;
  void Snapshot(uint32_t tensor, std::span<const std::byte> values)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AwaitTensor(size_t position);
  absl::Status SendConfirmation(Call& call);
  absl::Status RunOn(uint32_t shard);

  const Shards& shards_;
  const Targets& weights_;
  const std::vector<v1::StepRequest> requests_;
  // The tensors that are sent, of which the first `gradient_count_` are gradients.
  std::vector<uint32_t> order_;
  size_t gradient_count_ = 0;
  std::vector<Buffer> memory_;
  Targets spares_;
  Overwrite overwrite_{std::nullopt};
  Destination destination_{spares_, /*fill_all=*/false, overwrite_};
  Residuals residuals_;
  Outgoing outgoing_;
  CancelScope scope_;
  std::vector<StepExchanges::Answer> answers_;
  absl::Status status_;

  absl::Mutex mutex_;
  // For each weight: whether it is in `order_` and has not been offered, and its spare's checksum.
  std::vector<bool> due_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::optional<uint64_t>> checksums_ ABSL_GUARDED_BY(mutex_);
  // How many tensors at the start of `order_` have their values.
  size_t ready_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<v1::StepRequest> confirmation_ ABSL_GUARDED_BY(mutex_);
  bool withdrawn_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace gradwire::internal
