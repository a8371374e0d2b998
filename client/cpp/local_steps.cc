// Implements LocalSteps and Client::NewLocalSteps, as an Optimizer that trains a copy of the
// weights with the caller's drifts as its gradients.
#include "gradwire/local_steps.h"

#include <algorithm>
#include <functional>
#include <future>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "client/cpp/optimizer_impl.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/checksum.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

// With top-k and a delay, a worker keeps this share of its unsent drift in its weights. Its next
// steps then go on from there, and do not spend their time finding the same drift again.
constexpr double kKeptOfUnsent = 0.9;

// One tensor that has bytes of its own.
struct SyncedTensor {
  MutableTensorView own;
  // The run's values, and their checksum as of the last settled sync.
  std::vector<std::byte> synced;
  uint64_t checksum = 0;
  // Unset if the outer optimizer does not step the tensor.
  std::optional<uint32_t> fragment;
  // The worker's values when the sync under way began, if it keeps its unsent drift.
  std::vector<std::byte> at_sync;
};

bool HasWideFloats(DataType dtype) {
  return RealType(dtype) == DataType::kFloat32 || RealType(dtype) == DataType::kFloat64;
}

// Calls `visit` with the tensor's own numbers and its synced ones. It must have wide floats.
template <typename Visit>
void WithNumbers(const SyncedTensor& tensor, const Visit& visit) {
  const auto run = [&]<typename Real>(Real /*type*/) {
    const size_t count = tensor.synced.size() / sizeof(Real);
    visit(std::span(reinterpret_cast<Real*>(tensor.own.bytes.data()), count),
          reinterpret_cast<const Real*>(tensor.synced.data()));
  };
  RealType(tensor.own.spec.dtype) == DataType::kFloat64 ? run(double{}) : run(float{});
}

// Sets each number of `out` to `combine(synced, own)`.
template <typename Function>
void CombineWithSynced(const SyncedTensor& tensor, std::byte* out, Function combine) {
  WithNumbers(tensor, [&]<typename Real>(std::span<Real> own, const Real* synced) {
    std::transform(synced, synced + own.size(), own.begin(), reinterpret_cast<Real*>(out), combine);
  });
}

// Puts the worker's progress since the sync began, and most of `unsent`, on the run's new values.
void MoveOntoSynced(SyncedTensor& tensor, const std::vector<float>& unsent) {
  const std::vector<std::byte> at_sync = std::exchange(tensor.at_sync, {});
  WithNumbers(tensor, [&]<typename Real>(std::span<Real> own, const Real* synced) {
    const auto* then = reinterpret_cast<const Real*>(at_sync.data());
    for (size_t i = 0; i < own.size(); ++i) {
      const auto kept = static_cast<Real>(unsent.empty() ? 0 : kKeptOfUnsent * unsent[i]);
      own[i] = synced[i] - kept + (own[i] - then[i]);
    }
  });
}

// Gives each stepped tensor a fragment, by the rule in docs/slow-links.md.
absl::Status DivideIntoFragments(std::vector<SyncedTensor>& tensors,
                                 std::span<const MutableTensorView> all, const Training& training) {
  absl::flat_hash_set<std::string> named;
  for (const ParameterGroup& group : training.groups)
    named.insert(group.names.begin(), group.names.end());
  for (const MutableTensorView& tensor : all) {
    if (named.contains(tensor.spec.name)) named.insert(tensor.spec.alias_of);
  }
  const bool steps_all = std::ranges::any_of(training.groups, &ParameterGroup::all_remaining);
  std::vector<SyncedTensor*> stepped;
  for (SyncedTensor& tensor : tensors) {
    const TensorSpec& spec = tensor.own.spec;
    if (spec.is_buffer || !IsFloatOrComplex(spec.dtype)) continue;
    if (!steps_all && !named.contains(spec.name)) continue;
    if (!HasWideFloats(spec.dtype)) {
      return Error(Reason::kInvalidTensor, "parameter ", Quoted(spec.name), " is ",
                   NameOf(spec.dtype), ": give local steps its float32 master weights");
    }
    stepped.push_back(&tensor);
  }
  std::vector<uint64_t> totals(std::min<size_t>(std::max(training.fragments, 1U), stepped.size()));
  if (totals.size() < training.fragments) {
    return Error(Reason::kInvalidRequest, "the outer optimizer trains ", stepped.size(),
                 " tensors, which cannot fill ", training.fragments,
                 " fragments: use fewer fragments");
  }
  const auto elements = [](const SyncedTensor* tensor) {
    return tensor->synced.size() / SizeOf(tensor->own.spec.dtype);
  };
  std::ranges::sort(stepped, [&](const SyncedTensor* a, const SyncedTensor* b) {
    if (elements(a) != elements(b)) return elements(a) > elements(b);
    return a->own.spec.name < b->own.spec.name;
  });
  for (SyncedTensor* tensor : stepped) {
    const auto smallest = std::ranges::min_element(totals);
    tensor->fragment = smallest - totals.begin();
    *smallest += elements(tensor);
  }
  return absl::OkStatus();
}

}  // namespace

class LocalSteps::State {
 public:
  explicit State(LocalStepsOptions options) : options_(std::move(options)) {
    options_.outer.sends_drifts = true;
  }

  absl::Status Start(const Client& client, std::string_view model,
                     std::vector<MutableTensorView> weights) {
    tensors_.reserve(weights.size());
    for (MutableTensorView& weight : weights) {
      if (!weight.spec.alias_of.empty()) {
        weight.bytes = {};
        continue;
      }
      tensors_.push_back({weight, {weight.bytes.begin(), weight.bytes.end()}});
      weight.bytes = tensors_.back().synced;
    }
    GW_RETURN_IF_ERROR(DivideIntoFragments(tensors_, weights, options_.outer.training));
    GW_ASSIGN_OR_RETURN(Optimizer outer,
                        client.NewOptimizer(model, std::move(weights), options_.outer));
    outer_ = std::make_unique<Optimizer>(std::move(outer));
    TakeAll();
    return absl::OkStatus();
  }

  absl::StatusOr<StepResult> Sync(const StepOptions& step) {
    GW_RETURN_IF_ERROR(CheckWaits(step.reply.value_or(Reply::kWait)));
    GW_RETURN_IF_ERROR(Settle());
    fragment_ = outer_->steps() % std::max(options_.outer.training.fragments, 1U);
    std::vector<TensorView> drifts;
    size_t count = 0;
    drifts_.resize(tensors_.size());
    for (SyncedTensor& tensor : tensors_) {
      if (tensor.fragment == fragment_) {
        std::vector<std::byte>& drift = drifts_[count++];
        drift.resize(tensor.synced.size());
        CombineWithSynced(tensor, drift.data(), std::minus());
        drifts.push_back({tensor.own.spec, drift});
        if (keeps_unsent()) tensor.at_sync.assign(tensor.own.bytes.begin(), tensor.own.bytes.end());
      } else if (!tensor.fragment) {
        // The optimizer sends buffers, and any other tensor that the caller has changed.
        std::ranges::copy(tensor.own.bytes, tensor.synced.begin());
      }
    }
    steps_ = outer_->steps() + 1;
    steps_left_ = options_.delay;
    under_way_ = std::async(options_.delay > 0 ? std::launch::async : std::launch::deferred,
                            &State::Exchange, this, std::move(drifts), step);
    if (options_.delay > 0) return StepResult{.outcome = Outcome::kAccepted};
    GW_RETURN_IF_ERROR(Settle());
    return last_result_.value_or(StepResult());
  }

  absl::Status NoteStep() {
    if (steps_left_ > 0) --steps_left_;
    return steps_left_ == 0 ? Settle() : absl::OkStatus();
  }

  absl::Status Settle() {
    if (!under_way_.valid()) return absl::OkStatus();
    absl::StatusOr<StepResult> result = under_way_.get();
    steps_ = outer_->steps();
    GW_RETURN_IF_ERROR(result.status());
    const Outcome outcome = last_result_.emplace(*std::move(result)).outcome;
    if (outcome == Outcome::kNotFinite || outcome == Outcome::kFinished) {
      TakeAll();
      return absl::OkStatus();
    }
    const bool counted = outcome == Outcome::kApplied || outcome == Outcome::kPartial;
    for (SyncedTensor& tensor : tensors_) {
      const TensorSpec& spec = tensor.own.spec;
      const bool was_sent = tensor.fragment == fragment_ || spec.is_buffer;
      // After a counted sync, no other fragment has changed.
      if (counted && !was_sent && tensor.fragment) continue;
      const uint64_t before = std::exchange(tensor.checksum, ChecksumOf(tensor.synced));
      if (counted && tensor.fragment == fragment_ && keeps_unsent()) {
        MoveOntoSynced(tensor, outer_->state_->residuals.Take(spec.name));
      } else if (counted && was_sent && options_.delay > 0 && HasWideFloats(spec.dtype)) {
        CombineWithSynced(tensor, tensor.own.bytes.data(),
                          [](auto run, auto own) { return run / 2 + own / 2; });
      } else if (was_sent || tensor.checksum != before) {
        std::ranges::copy(tensor.synced, tensor.own.bytes.begin());
      }
    }
    return absl::OkStatus();
  }

  absl::Status Pull() {
    GW_RETURN_IF_ERROR(Settle());
    GW_RETURN_IF_ERROR(outer_->Pull().status());
    TakeAll();
    return absl::OkStatus();
  }

  const std::optional<StepResult>& last_result() const { return last_result_; }
  uint64_t steps() const { return steps_; }
  // Safe during a sync, because the membership has a lock of its own.
  std::vector<std::string> members() const { return outer_->members(); }

  static absl::Status CheckWaits(Reply reply) {
    if (reply == Reply::kWait) return absl::OkStatus();
    return Error(Reason::kInvalidRequest,
                 "a sync needs its round's result: leave `reply` unset, and set a delay instead");
  }

 private:
  bool keeps_unsent() const {
    return options_.delay > 0 && options_.outer.compression == Encoding::kTopK;
  }

  absl::StatusOr<StepResult> Exchange(const std::vector<TensorView>& drifts,
                                      const StepOptions& step) {
    GW_ASSIGN_OR_RETURN(StepResult result, outer_->Step(drifts, step));
    const RoundPolicy& round = options_.outer.training.round;
    // The others' next round waits for a worker that has fallen behind. It fills its seat now, with
    // weight 0, so that they do not stand idle until its next sync.
    for (Outcome last = result.outcome;
         last == Outcome::kStale && (round.size == 0 || round.min_size > 0);) {
      GW_ASSIGN_OR_RETURN(StepResult idle, outer_->Step({}, {.weight = 0}));
      last = idle.outcome;
      result.model = std::move(idle.model);
    }
    return result;
  }

  void TakeAll() {
    for (SyncedTensor& tensor : tensors_) {
      std::ranges::copy(tensor.synced, tensor.own.bytes.begin());
      tensor.checksum = ChecksumOf(tensor.synced);
    }
    steps_ = outer_->steps();
  }

  LocalStepsOptions options_;
  std::vector<SyncedTensor> tensors_;
  // The memory of the drifts, which each sync uses again.
  std::vector<std::vector<std::byte>> drifts_;
  std::unique_ptr<Optimizer> outer_;
  uint32_t fragment_ = 0;
  uint32_t steps_left_ = 0;
  uint64_t steps_ = 0;
  std::optional<StepResult> last_result_;
  // While it is valid, only its thread uses `outer_`, `drifts_` and the synced values. It is the
  // last member, so that its thread ends first.
  std::future<absl::StatusOr<StepResult>> under_way_;
};

LocalSteps::LocalSteps(std::unique_ptr<State> state) : state_(std::move(state)) {}
LocalSteps::LocalSteps(LocalSteps&&) noexcept = default;
LocalSteps& LocalSteps::operator=(LocalSteps&&) noexcept = default;
LocalSteps::~LocalSteps() = default;

absl::StatusOr<StepResult> LocalSteps::Sync(const StepOptions& options) {
  return state_->Sync(options);
}
absl::Status LocalSteps::NoteStep() { return state_->NoteStep(); }
absl::Status LocalSteps::Settle() { return state_->Settle(); }
absl::Status LocalSteps::Pull() { return state_->Pull(); }
const std::optional<StepResult>& LocalSteps::last_result() const { return state_->last_result(); }
uint64_t LocalSteps::steps() const { return state_->steps(); }
std::vector<std::string> LocalSteps::members() const { return state_->members(); }

absl::StatusOr<LocalSteps> Client::NewLocalSteps(std::string_view model,
                                                 std::vector<MutableTensorView> weights,
                                                 const LocalStepsOptions& options) const {
  const Training& training = options.outer.training;
  GW_RETURN_IF_ERROR(LocalSteps::State::CheckWaits(options.outer.reply));
  if (training.fragments > 1 && (training.round.size == 1 || training.max_staleness > 0)) {
    return Error(Reason::kInvalidRequest,
                 "fragments take turns in synchronous rounds: leave out max_staleness, and make "
                 "the round's size 0 or the number of workers");
  }
  auto state = std::make_unique<LocalSteps::State>(options);
  GW_RETURN_IF_ERROR(state->Start(*this, model, std::move(weights)));
  return LocalSteps(std::move(state));
}

}  // namespace gradwire
