// The state behind an Optimizer. optimizer_step.cc has its steps, and optimizer.cc has how it
// starts, loads, saves and ends. A "write" is a change that the caller makes to its weights outside
// the optimizer, such as clamping.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/early_step.h"
#include "client/cpp/exchange.h"
#include "client/cpp/notices.h"
#include "client/cpp/state_calls.h"
#include "client/cpp/writes.h"
#include "gradwire/optimizer.h"

namespace gradwire {

struct Optimizer::State {
  using WriteList = std::vector<internal::Written>;
  using Answers = std::vector<internal::StepExchanges::Answer>;

  ~State();

  // Returns true if every worker is in every round, with the same weights.
  bool IsSynchronous() const {
    return options.training.round.size != 1 && options.reply == Reply::kWait &&
           options.training.max_staleness.value_or(0) == 0;
  }
  // Returns the encoding in which steps receive their weights. The deltas of top-k are exact.
  Encoding WeightsEncoding() const {
    const Encoding asked = options.reply_encoding.value_or(options.compression);
    return asked == Encoding::kTopK ? Encoding::kNone : asked;
  }

  // Pulls the model into `weights`. Returns false if they already hold `pull.have` and it is still
  // the newest. Torn weights are always reloaded.
  absl::StatusOr<bool> Load(PullOptions pull);
  // Records that `weights` have just been set to the version that `model` describes.
  void NoteLoaded(ModelInfo model, Encoding encoding);
  // Fills in the worker, the phase and the request id of `order`, and sends it.
  absl::StatusOr<internal::Restored> Restore(internal::RestoreOrder order, v1::Phase phase);
  // Loads the weights of a run that other workers are already training, and warns about it.
  absl::Status AdoptServerWeights();
  // Sends the writes made since the last step. The server takes them only if no other member is
  // still training.
  void SendLastWrites();

  // Checks whether the caller's gradient was computed on usable weights, and returns "" if so.
  // Otherwise loads the server's weights, and returns why the gradient cannot be counted.
  absl::StatusOr<std::string> Prepare(const WriteList& written);
  // Returns a step's first message to one shard.
  v1::StepRequest RequestFor(uint32_t shard, const v1::Contributor& contributor,
                             const StepOptions& step) const;
  // Adds the gradients and the model's buffers, in `reply_order`, and then the writes.
  absl::Status AddContribution(std::span<const TensorView> gradients, const WriteList& written,
                               internal::Outgoing& outgoing) const;
  // Sends the gradients and the writes to the current round, and receives the reply into `weights`.
  absl::StatusOr<StepResult> Exchange(std::span<const TensorView> gradients,
                                      const WriteList& written, const StepOptions& step);
  // Merges the shards' answers, and records what `weights` now hold. `sent` are the writes that
  // went with the step.
  absl::StatusOr<StepResult> NoteAnswers(const Answers& answers,
                                         std::span<const internal::Written> sent);

  std::shared_ptr<internal::Shards> shards;
  Membership membership;
  OptimizerOptions options;
  internal::Targets weights;
  // The version that `weights` hold.
  ModelInfo held;
  // True if `weights` arrived compressed, and so only approximate that version.
  bool rounded = false;
  // True if `weights` may be a mix of versions, as after an interrupted reply.
  bool torn = false;
  // The weights whose gradients have been sparse. A reply may have only their changed rows.
  std::set<uint32_t> sparse;
  // The weights that the caller has written to since the last reply. They must come back whole.
  std::set<uint32_t> changed_here;
  // True until this worker first steps or restores a checkpoint.
  bool starting = true;
  // The number of rounds that this worker has taken part in.
  uint64_t rounds = 0;
  // A version, and how many restores this worker has sent while holding that version.
  std::pair<Version, int> restores;
  internal::Writes writes{weights,
                          /*masks=*/!IsSynchronous() || WeightsEncoding() != Encoding::kNone};
  internal::StepNotices notices;
  // The position of each of `weights` in the server's last reply. Gradients are sent in that order,
  // because with overlap each slice of the reply must wait for everything uploaded before it.
  std::vector<size_t> reply_order = std::vector<size_t>(weights.layout.size());
  internal::Residuals residuals;
  internal::StepExchanges calls{*shards, "Reduce/Step"};
  // The exchange that BeginStep has started, if any.
  std::unique_ptr<internal::EarlyStep> early;
};

}  // namespace gradwire
