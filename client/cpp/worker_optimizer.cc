// Implements WorkerOptimizer and Client::NewWorkerOptimizer. docs/protocol.md describes the calls
// that a worker which steps for itself makes.
#include "gradwire/worker_optimizer.h"

#include <algorithm>

#include "absl/base/dynamic_annotations.h"
#include "client/cpp/exchange.h"
#include "client/cpp/nan_spreader.h"
#include "client/cpp/notices.h"
#include "client/cpp/start.h"
#include "client/cpp/state_calls.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/checksum.h"
#include "common/wire/errors.h"
#include "common/wire/messages.h"

namespace gradwire {
namespace {

constexpr Seconds kPatienceForCopy{600};
// How long a refresh waits for the step in progress. The server asks again after that.
constexpr absl::Duration kPatienceForStep = absl::Seconds(2);
// A worker that keeps drifting loads the others' state at least this often, in steps.
constexpr uint64_t kLongestDrift = 128;

// Waits until the server's copy is as new as the workers'. This worker holds version `holds`, or 0.
absl::Status AwaitCopy(const internal::Shards& shards, std::string_view model, uint64_t holds,
                       bool retry) {
  return shards.ForEach([&](uint32_t shard) {
    v1::RefreshRequest request;
    request.set_model(shards.NameOnShard(shard, model));
    request.set_worker(shards.first().options().worker);
    request.set_holds(holds);
    *request.mutable_wait() = wire::ToProto(kPatienceForCopy);
    const auto attempt = [&] {
      bool is_current = false;
      const auto on_message = [&](const v1::RefreshResponse& response) {
        is_current = response.model().version().number() >= response.wanted();
        return true;
      };
      GW_RETURN_IF_ERROR(internal::Call(shards[shard], "Reduce/Refresh")
                             .ReadAll<v1::RefreshResponse>(request, on_message));
      return is_current ? absl::OkStatus()
                        : Error(Reason::kRoundTimedOut, "no worker sent the state of model ",
                                Quoted(model), " in time: see the other workers' logs");
    };
    return retry ? internal::Retries(shards[shard]).Run(attempt) : attempt();
  });
}

}  // namespace

class WorkerOptimizer::State {
 public:
  State(std::shared_ptr<internal::Shards> shards, std::vector<MutableTensorView> weights,
        WorkerAlgorithm algorithm, OptimizerOptions options)
      : shards_(std::move(shards)),
        weights_(std::move(weights)),
        algorithm_(std::move(algorithm)),
        options_(std::move(options)) {}

  ~State() {
    if (!IsAhead()) return;
    AcceptWeights();
    if (const absl::Status saved =
            AwaitCopy(*shards_, held_.name, held_.version.number, /*retry=*/false);
        !saved.ok()) {
      WarnNotRefreshed(saved);
    }
  }

  absl::Status Start(const Client& client, std::string_view model, Membership membership) {
    membership_ = std::make_unique<Membership>(std::move(membership));
    GW_ASSIGN_OR_RETURN(ConfigureResult started,
                        internal::StartTraining(client, *shards_, model, weights_, options_));
    {
      absl::MutexLock lock(mutex_);
      held_ = std::move(started.model);
      loaded_ = held_.version.number;
    }
    return Load();
  }

  absl::StatusOr<StepResult> Step(std::span<const TensorView> gradients, const StepOptions& step) {
    GW_RETURN_IF_ERROR(membership_->status());
    if (const uint64_t limit = options_.training.max_steps; limit > 0 && held_.steps >= limit)
      return StepResult{Outcome::kFinished, "training ended at max_steps", held_};
    GW_ASSIGN_OR_RETURN(StepResult result, TakeStep(gradients, step));
    notices_.Note(held_.name, shards_->first().options().worker, result, step.weight);
    return result;
  }

  // Refreshes the server's copy, once this worker holds version `wanted` or a later one.
  void SendCopy(uint64_t wanted) {
    const auto is_ready = [&] { return held_.version.number >= wanted; };
    absl::MutexLock lock(mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&is_ready), kPatienceForStep)) return;
    // Every shard asks for the same refresh, and one is enough for all of them.
    if (wanted <= sent_ && absl::Now() - sent_at_ < absl::Seconds(1)) return;
    // The caller may have swapped in other weights for a while, as for an evaluation. The server
    // then asks again.
    std::vector<std::vector<std::byte>> copies;
    std::vector<TensorView> values;
    copies.reserve(weights_.size());
    values.reserve(weights_.size());
    // The caller may be writing meanwhile, which the checksums of the copies then show.
    ABSL_ANNOTATE_IGNORE_READS_BEGIN();
    for (const MutableTensorView& weight : weights_)
      values.push_back(
          {weight.spec, copies.emplace_back(weight.bytes.begin(), weight.bytes.end())});
    ABSL_ANNOTATE_IGNORE_READS_END();
    const std::vector<uint64_t> checksums = Checksums(values);
    for (size_t i = 0; i < checksums.size(); ++i) {
      if (checksums[i] == accepted_[i] || rewritten_[i]) continue;
      if (std::exchange(has_held_back_, true)) return;
      return WarnNotRefreshed(absl::FailedPreconditionError(
          "the weights have changed since the last step: put them back, or step again"));
    }
    const std::vector<TensorView> state = algorithm_.state();
    internal::RestoreOrder order{.state = state, .values = values, .retry = false};
    order.fields.set_worker(shards_->first().options().worker);
    order.fields.set_refreshes(held_.version.number);
    order.fields.set_steps(held_.steps);
    order.fields.mutable_schedule()->insert(held_.schedule.begin(), held_.schedule.end());
    const absl::StatusOr<internal::Restored> sent = internal::Restore(*shards_, held_.name, order);
    if (!sent.ok()) return WarnNotRefreshed(sent.status());
    sent_ = held_.version.number;
    sent_at_ = absl::Now();
  }

  const ModelInfo& held() const { return held_; }
  std::vector<std::string> members() const { return membership_->members(); }

 private:
  using Exchanges = internal::AllReduceExchanges;

  struct Combined : Reduced {
    uint64_t checksum = 0;
    Schedule schedule;
  };

  absl::StatusOr<StepResult> TakeStep(std::span<const TensorView> gradients,
                                      const StepOptions& step) {
    const uint64_t checksum = AcceptWeights();
    const absl::StatusOr<Combined> combined = Exchange(gradients, step, checksum);
    residuals_.Note(combined.ok() ? std::optional(combined->outcome) : std::nullopt);
    if (ReasonOf(combined.status()) == Reason::kResultGone) {
      GW_RETURN_IF_ERROR(Load());
      return StepResult{Outcome::kStale, "the gradient was computed on an old version", held_};
    }
    GW_RETURN_IF_ERROR(combined.status());
    Apply(*combined);
    // A worker whose processor rounds differently from the others' drifts again in every step. So
    // the pause between two loads doubles, and is reset only once the worker has stayed level.
    if (++since_load_ > pause_ && combined->checksum != checksum) {
      pause_ = since_load_ > pause_ + 2 ? 2 : std::min(2 * pause_ + 2, kLongestDrift);
      since_load_ = 0;
      GW_RETURN_IF_ERROR(Load());
    }
    return StepResult{combined->outcome, combined->reason, held_, combined->round};
  }

  void WarnNotRefreshed(const absl::Status& failure) const {
    internal::Warn(absl::StrCat("the server's copy of model ", Quoted(held_.name),
                                " was not refreshed: ", failure.message()));
  }

  // Returns true if this worker has stepped since it last loaded the server's copy.
  bool IsAhead() const {
    absl::MutexLock lock(mutex_);
    return held_.version.number > loaded_;
  }

  // Takes the weights as they are now for the run's, and returns their checksum.
  uint64_t AcceptWeights() {
    absl::MutexLock lock(mutex_);
    const std::vector<uint64_t> before = std::exchange(accepted_, Checksums(weights_));
    for (size_t i = 0; i < before.size(); ++i) {
      if (rounds_ > 0 && before[i] != accepted_[i]) rewritten_[i] = true;
    }
    return ChecksumOf(std::as_bytes(std::span(accepted_)), held_.steps);
  }

  template <typename View>
  static std::vector<uint64_t> Checksums(const std::vector<View>& weights) {
    std::vector<uint64_t> checksums;
    checksums.reserve(weights.size());
    for (const View& weight : weights)
      checksums.push_back(weight.spec.is_buffer ? 0 : ChecksumOf(weight.bytes));
    return checksums;
  }

  absl::StatusOr<Combined> Exchange(std::span<const TensorView> gradients, const StepOptions& step,
                                    uint64_t checksum) {
    residuals_.Follow(held_);
    internal::NanSpreader nans;
    internal::Outgoing outgoing({.compression = options_.compression,
                                 .shards = shards_->size(),
                                 .overlap = options_.training.round.overlap,
                                 .residuals = &residuals_,
                                 .sends_drifts = options_.sends_drifts});
    if (step.weight != 0) {
      GW_RETURN_IF_ERROR(outgoing.Add(nans.Spread(gradients, shards_->size())));
      for (const MutableTensorView& weight : weights_) {
        if (internal::IsSentWithGradients(weight.spec)) GW_RETURN_IF_ERROR(outgoing.Add(weight));
      }
    }
    v1::AllReduceRequest request;
    v1::AllReduceHeader& header = *request.mutable_header();
    *header.mutable_contributor() = NewContributor(shards_->first(), step.weight, step.metrics);
    header.set_reply_encoding(wire::AskFor(options_.reply_encoding.value_or(options_.compression)));
    header.set_step(held_.version.number);
    header.mutable_worker_step()->set_seniority(rounds_ + 1);
    header.mutable_worker_step()->set_checksum(checksum);
    header.mutable_worker_step()->mutable_schedule()->insert(step.schedule.begin(),
                                                             step.schedule.end());
    const auto header_for = [&](uint32_t shard) {
      v1::AllReduceRequest named = request;
      v1::WorkerStep& own = *named.mutable_header()->mutable_worker_step();
      own.set_model(shards_->NameOnShard(shard, held_.name));
      own.set_model_id(shards_->IdOn(shard, held_.id));
      return std::optional(std::move(named));
    };
    internal::Destination destination(shards_->first().pool());
    GW_ASSIGN_OR_RETURN(const auto answers, calls_.Run(header_for, outgoing, destination));
    const v1::AllReduceResult& first = answers[0].last.result();
    Combined combined{{internal::MergeShards(Exchanges::ResultsOf(answers), /*of_step=*/false)},
                      first.checksum(),
                      {first.schedule().begin(), first.schedule().end()}};
    GW_ASSIGN_OR_RETURN(combined.tensors, Exchanges::TakeTensors(answers));
    return combined;
  }

  void Apply(const Combined& combined) {
    absl::MutexLock lock(mutex_);
    ++rounds_;
    ++held_.version.number;
    if (combined.tensors.empty()) return;
    std::vector<Tensor> gradients = combined.tensors;
    std::erase_if(gradients, [](const Tensor& each) { return each.spec.is_buffer; });
    for (const MutableTensorView& weight : weights_) {
      const Tensor* mean =
          weight.spec.is_buffer ? Find(combined.tensors, weight.spec.name) : nullptr;
      if (mean != nullptr && mean->bytes.size() == weight.bytes.size())
        std::ranges::copy(mean->bytes, weight.bytes.begin());
    }
    const double limit = options_.training.clip_norm;
    const double norm = combined.round.gradient_norm.value_or(0);
    algorithm_.step(gradients, limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1);
    ++held_.steps;
    held_.schedule = combined.schedule;
    accepted_ = Checksums(weights_);
  }

  // Loads the weights and the state of the run's newest version.
  absl::Status Load() {
    const bool was_ahead = IsAhead();
    GW_RETURN_IF_ERROR(
        AwaitCopy(*shards_, held_.name, was_ahead ? held_.version.number : 0, /*retry=*/true));
    bool pushed_since = false;
    // A worker that has stepped may have drifted, so it asks for the weights even if it holds their
    // version.
    GW_ASSIGN_OR_RETURN(Snapshot found,
                        internal::GetState(*shards_, held_.name,
                                           rounds_ > 0 ? Version{} : held_.version, &pushed_since));
    if (found.model.id != held_.id) return wire::ModelReplaced(held_.name);
    GW_ASSIGN_OR_RETURN(const internal::Targets targets, internal::Targets::Of(weights_));
    absl::MutexLock lock(mutex_);
    GW_RETURN_IF_ERROR(internal::TakeValues(found.tensors, targets));
    if (was_ahead && pushed_since) {
      found.model.steps = held_.steps;
      found.model.schedule = held_.schedule;
    } else {
      GW_RETURN_IF_ERROR(algorithm_.load(found.tensors));
    }
    held_ = std::move(found.model);
    accepted_ = Checksums(weights_);
    loaded_ = held_.version.number;
    return absl::OkStatus();
  }

  const std::shared_ptr<internal::Shards> shards_;
  const std::vector<MutableTensorView> weights_;
  const WorkerAlgorithm algorithm_;
  const OptimizerOptions options_;
  // Held while the weights, the optimizer's state or the next seven members are changed or sent.
  mutable absl::Mutex mutex_;
  ModelInfo held_;
  // The checksum of each weight as the last step or load left it, or as a step found it.
  std::vector<uint64_t> accepted_ = std::vector<uint64_t>(weights_.size());
  // True for each weight that the caller has changed for good between steps, as by clamping.
  std::vector<bool> rewritten_ = std::vector<bool>(weights_.size());
  bool has_held_back_ = false;
  // The numbers of the versions that this worker last loaded and last sent.
  uint64_t loaded_ = 0;
  uint64_t sent_ = 0;
  absl::Time sent_at_;
  uint64_t rounds_ = 0;
  // The steps since this worker last loaded because it had drifted, and the steps until it may
  // again.
  uint64_t since_load_ = 0;
  uint64_t pause_ = 0;
  internal::Residuals residuals_;
  internal::StepNotices notices_;
  Exchanges calls_{*shards_, "Reduce/AllReduce"};
  // Its threads call SendCopy, so it is destroyed first.
  std::unique_ptr<Membership> membership_;
};

WorkerOptimizer::WorkerOptimizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
WorkerOptimizer::WorkerOptimizer(WorkerOptimizer&&) noexcept = default;
WorkerOptimizer& WorkerOptimizer::operator=(WorkerOptimizer&&) noexcept = default;
WorkerOptimizer::~WorkerOptimizer() = default;

absl::StatusOr<StepResult> WorkerOptimizer::Step(std::span<const TensorView> gradients,
                                                 const StepOptions& options) {
  return state_->Step(gradients, options);
}

const ModelInfo& WorkerOptimizer::model() const { return state_->held(); }
std::vector<std::string> WorkerOptimizer::members() const { return state_->members(); }

absl::StatusOr<WorkerOptimizer> Client::NewWorkerOptimizer(std::string_view model,
                                                           std::vector<MutableTensorView> weights,
                                                           WorkerAlgorithm algorithm,
                                                           const OptimizerOptions& options) const {
  if (!options.training.steps_on_workers() || options.reply != Reply::kWait || !algorithm.step ||
      !algorithm.state || !algorithm.load) {
    return Error(Reason::kInvalidRequest,
                 "a worker optimizer needs training.worker_optimizer, all three functions of its "
                 "algorithm, and the default reply");
  }
  auto state = std::make_unique<WorkerOptimizer::State>(shards_, std::move(weights),
                                                        std::move(algorithm), options);
  GW_ASSIGN_OR_RETURN(
      Membership membership,
      JoinModel(model, std::bind_front(&WorkerOptimizer::State::SendCopy, state.get())));
  GW_RETURN_IF_ERROR(state->Start(*this, model, std::move(membership)));
  return WorkerOptimizer(std::move(state));
}

}  // namespace gradwire
