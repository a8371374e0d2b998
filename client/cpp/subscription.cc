#include "gradwire/subscription.h"

#include <thread>

#include "client/cpp/pending_version.h"
#include "common/wire/messages.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

// How long one background pull waits for a new version. Each pull tells the server which version is
// held, and a cancelled one may arrive late with an old number. The next pull soon corrects that.
constexpr Seconds kFetchWait{5};
constexpr Seconds kPauseAfterFailedFetch{1};

}  // namespace

class Subscription::State {
 public:
  State(std::shared_ptr<internal::Shards> shards, std::string_view name, internal::Targets weights)
      : shards_(std::move(shards)), name_(name), weights_(std::move(weights)) {}

  ~State() {
    closing_.Cancel();
    absl::MutexLock lock(mutex_);
    if (puller_ != nullptr) puller_->Cancel();
  }

  const std::optional<ModelInfo>& model() const { return model_; }

  // Loads the first version on the caller's thread, and starts to fetch the later ones.
  absl::StatusOr<Version> Start(Seconds wait) {
    GW_ASSIGN_OR_RETURN(const std::optional<Snapshot> pulled,
                        internal::Pull(*shards_, name_, {.wait = wait}, {.targets = &weights_}));
    if (!pulled) return absl::InternalError("a pull with no `have` got no version");
    NoteLoaded(pulled->model);
    thread_ = std::jthread([this] { FetchUntilClosed(); });
    return pulled->model.version;
  }

  absl::StatusOr<Version> Update(Seconds wait) {
    if (!model_) return Start(std::max(wait, shards_->first().options().retry_timeout));
    std::shared_ptr<const internal::PendingVersion> pending;
    {
      absl::MutexLock lock(mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(this, &State::HasNews), absl::Seconds(wait.count()));
      if (!pending_) GW_RETURN_IF_ERROR(failure_);
      pending = pending_;
    }
    if (!pending) return model_->version;
    // After a failure the version stays pending, so no Update succeeds until the weights are whole.
    GW_ASSIGN_OR_RETURN(const ModelInfo loaded,
                        internal::Load(*shards_, *pending, weights_, model_->version));
    pending.reset();
    NoteLoaded(loaded);
    return loaded.version;
  }

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return pending_ || !failure_.ok(); }

  void NoteLoaded(const ModelInfo& loaded) {
    model_ = loaded;
    absl::MutexLock lock(mutex_);
    held_ = loaded.version;
    pending_.reset();
    // The open pull asks for deltas from the old version, so it is of use only if it has none.
    if (puller_ != nullptr && !(arriving_ != nullptr && arriving_->is_whole())) puller_->Cancel();
  }

  void FetchUntilClosed() {
    for (absl::Status status; !closing_.cancelled();) {
      // After an outage, the first pull does not wait, so that the failure is soon forgotten.
      const Seconds wait = status.ok() || absl::IsNotFound(status) ? kFetchWait : Seconds::zero();
      status = internal::Retries(shards_->first(), &closing_).Run([&] { return Fetch(wait); });
      {
        absl::MutexLock lock(mutex_);
        failure_ = status;
      }
      if (shards_->first().scope().cancelled() && !status.ok()) return;
      if (!status.ok()) closing_.Sleep(kPauseAfterFailedFetch);
    }
  }

  // Makes one attempt at fetching a version that is newer than the held and the pending one.
  absl::Status Fetch(Seconds wait) {
    absl::ReleasableMutexLock lock(mutex_);
    if (closing_.cancelled()) return absl::OkStatus();
    const Version base = held_;
    const Version have = pending_ ? pending_->model().version : base;
    const PullOptions options;
    const internal::PullTarget aim;
    internal::Puller puller(*shards_, name_, options, aim, base, base.number);
    puller_ = &puller;
    lock.Release();

    absl::Status status = Download(puller, have, wait);
    absl::MutexLock locked_again(mutex_);
    puller_ = nullptr;
    std::shared_ptr<const internal::PendingVersion> arrived = std::move(arriving_);
    if (held_ == base && !status.ok()) return status;
    if (!status.ok() || !arrived) return absl::OkStatus();
    const Version& version = arrived->model().version;
    const bool is_newer = version.epoch == held_.epoch && version.number > held_.number;
    if (held_ == base || (arrived->is_whole() && is_newer)) pending_ = std::move(arrived);
    return absl::OkStatus();
  }

  absl::Status Download(internal::Puller& puller, const Version& have, Seconds wait) {
    GW_ASSIGN_OR_RETURN(std::optional<ModelInfo> offered, puller.Agree(have, wire::ToProto(wait)));
    if (!offered) return absl::OkStatus();
    const auto arriving = std::make_shared<internal::PendingVersion>(*shards_, *std::move(offered));
    {
      absl::MutexLock lock(mutex_);
      arriving_ = arriving;
    }
    return arriving->Receive(puller, nullptr, nullptr);
  }

  const std::shared_ptr<internal::Shards> shards_;
  const std::string name_;
  const internal::Targets weights_;
  // Only the caller's thread uses it.
  std::optional<ModelInfo> model_;
  internal::CancelScope closing_;

  mutable absl::Mutex mutex_;
  Version held_ ABSL_GUARDED_BY(mutex_);
  // The newest version that has been fetched. Its deltas start from `held_`.
  std::shared_ptr<const internal::PendingVersion> pending_ ABSL_GUARDED_BY(mutex_);
  // The open pull, and the version that it is downloading.
  internal::Puller* puller_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::shared_ptr<const internal::PendingVersion> arriving_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  // It is the last member, so that it ends before the others do.
  std::jthread thread_;
};

Subscription::Subscription(std::unique_ptr<State> state) : state_(std::move(state)) {}
Subscription::Subscription(Subscription&&) noexcept = default;
Subscription& Subscription::operator=(Subscription&&) noexcept = default;
Subscription::~Subscription() = default;

absl::StatusOr<Version> Subscription::Update(Seconds wait) { return state_->Update(wait); }

const std::optional<ModelInfo>& Subscription::model() const { return state_->model(); }

absl::StatusOr<Subscription> Client::Subscribe(std::string_view model,
                                               std::span<const MutableTensorView> tensors) const {
  GW_ASSIGN_OR_RETURN(internal::Targets weights, internal::Targets::Of(tensors));
  auto state = std::make_unique<Subscription::State>(shards_, model, std::move(weights));
  const absl::Status status = state->Start({}).status();
  if (ReasonOf(status) != Reason::kModelNotFound) GW_RETURN_IF_ERROR(status);
  return Subscription(std::move(state));
}

}  // namespace gradwire
