// The provisional exchange behind Optimizer::BeginStep. It runs on a thread of its own while the
// caller computes its gradients, and touches the caller's weights only once it has counted.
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
// Each weight has a spare. Its gradient is copied there and sent from there, and its new values
// arrive there, which is safe because the server steps no element before it has its gradient.
class EarlyStep {
 public:
  // Starts to send `order`, the indices in `weights` of the gradients, and then the buffers.
  // `requests` has each shard's first message. `shards` and `weights` must outlive the result.
  static absl::StatusOr<std::unique_ptr<EarlyStep>> Begin(
      const Shards& shards, const Targets& weights, std::vector<uint32_t> order,
      std::vector<v1::StepRequest> requests, Encoding compression, Residuals& residuals);
  ~EarlyStep();

  // Copies the gradient and lets it leave. One that was not announced, or comes twice, is ignored.
  // Thread-safe.
  void Offer(const TensorView& gradient);
  // Returns whether what has left is exactly `gradients`, the buffers as they are now, and
  // `request`, apart from its contributor's id and metrics.
  bool HasSent(std::span<const TensorView> gradients, v1::StepRequest request);
  // Lets the contribution count, and waits for the result. If that comes, it copies the new weights
  // to the caller's tensors, and updates `residuals`.
  absl::StatusOr<std::vector<StepExchanges::Answer>> Confirm(const Metrics& metrics,
                                                             Residuals& residuals);
  const v1::Contributor& contributor() const { return requests_.front().header().contributor(); }

 private:
  EarlyStep(const Shards& shards, const Targets& weights, std::vector<v1::StepRequest> requests,
            Encoding compression);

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
