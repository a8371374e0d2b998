#include "gradwire/membership.h"

#include <thread>

#include "client/cpp/errors.h"
#include "client/cpp/shards.h"
#include "client/cpp/transport/call.h"
#include "common/base/status_macros.h"
#include "common/wire/messages.h"

namespace gradwire {
namespace {

v1::JoinRequest RequestToJoinGroup(std::string_view group) {
  v1::JoinRequest request;
  request.set_group(group);
  return request;
}

}  // namespace

// Keeps the Join call to one shard open, on a background thread. The worker is a member for as long
// as that call is open.
class Membership::State {
 public:
  State(std::shared_ptr<internal::Connection> connection, v1::JoinRequest request,
        std::function<void(uint64_t)> on_refresh)
      : connection_(std::move(connection)),
        request_(std::move(request)),
        on_refresh_(std::move(on_refresh)) {}
  ~State() { scope_.Cancel(); }

  std::vector<std::string> members() const {
    absl::MutexLock lock(mutex_);
    return members_;
  }
  absl::Status status() const {
    absl::MutexLock lock(mutex_);
    return status_;
  }
  void NoteTraining() { training_ = true; }
  absl::Status AwaitFirstAnswer() const {
    absl::MutexLock lock(mutex_, absl::Condition(&answered_));
    return status_;
  }

 private:
  // The thread's body. It reopens the Join call after each outage, until the membership ends.
  void Hold() {
    internal::Retries retries(*connection_, &scope_);
    const auto on_message = [&](const v1::JoinResponse& response) {
      retries.NoteProgress();
      if (response.refresh_from() > 0 && on_refresh_) on_refresh_(response.refresh_from());
      absl::MutexLock lock(mutex_);
      members_ = wire::ToVector(response.members());
      answered_ = true;
      return true;
    };
    absl::Status status;
    const auto may_pass = [&] {
      return !absl::IsCancelled(status) && IsWorthRetrying(*connection_, status);
    };
    // After the first successful join, keep retrying through an outage of any length. Only the
    // worker's other calls give up after the retry timeout.
    do {
      status = retries.Run([&] {
        internal::Call call(*connection_, "Reduce/Join", &scope_);
        request_.set_training(training_);
        GW_RETURN_IF_ERROR(call.ReadAll<v1::JoinResponse>(request_, on_message));
        return internal::EndedEarly();
      });
      if (may_pass()) scope_.Sleep(Seconds(0.1));
      connection_->RenewToken();
    } while (may_pass() && !members().empty());
    absl::MutexLock lock(mutex_);
    status_ = status;
    answered_ = true;
  }

  const std::shared_ptr<internal::Connection> connection_;
  v1::JoinRequest request_;
  const std::function<void(uint64_t)> on_refresh_;
  std::atomic<bool> training_ = false;
  internal::CancelScope scope_;
  mutable absl::Mutex mutex_;
  std::vector<std::string> members_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool answered_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_{[this] { Hold(); }};
};

absl::StatusOr<Membership> Membership::Join(const internal::Shards& shards,
                                            const v1::JoinRequest& request,
                                            const std::function<void(uint64_t)>& on_refresh) {
  Membership membership;
  for (uint32_t shard = 0; shard < shards.size(); ++shard) {
    v1::JoinRequest own = request;
    std::string& name = *(own.has_group() ? own.mutable_group() : own.mutable_model());
    name = shards.NameOnShard(shard, name);
    if (own.worker().empty()) own.set_worker(shards.first().options().worker);
    membership.states_.push_back(
        std::make_shared<State>(shards.share(shard), std::move(own), on_refresh));
  }
  for (uint32_t shard = 0; shard < shards.size(); ++shard) {
    GW_RETURN_IF_ERROR(shards.From(shard, membership.states_[shard]->AwaitFirstAnswer()));
  }
  return membership;
}

Membership::Membership() = default;
Membership::Membership(Membership&&) noexcept = default;
Membership& Membership::operator=(Membership&&) noexcept = default;
Membership::~Membership() = default;

std::vector<std::string> Membership::members() const { return states_[0]->members(); }

void Membership::NoteTraining() {
  for (const std::shared_ptr<State>& state : states_) state->NoteTraining();
}

absl::Status Membership::status() const {
  absl::Status status;
  for (const std::shared_ptr<State>& state : states_) status.Update(state->status());
  return status;
}

absl::StatusOr<Membership> Client::JoinModel(std::string_view model) const {
  return JoinModel(model, nullptr);
}

absl::StatusOr<Membership> Client::JoinModel(
    std::string_view model, const std::function<void(uint64_t)>& on_refresh) const {
  v1::JoinRequest request;
  request.set_model(model);
  return Membership::Join(*shards_, request, on_refresh);
}

absl::StatusOr<Membership> Client::JoinGroup(std::string_view group) const {
  internal::GroupState& state = shards_->GroupStateFor(group);
  absl::MutexLock lock(state.joining);
  GW_ASSIGN_OR_RETURN(Membership joined, Membership::Join(*shards_, RequestToJoinGroup(group)));
  state.callers_own = joined.states_[0];
  state.steps.Reset();
  state.membership.reset();
  return joined;
}

absl::Status Client::EnsureGroupMembership(std::string_view group) const {
  internal::GroupState& state = shards_->GroupStateFor(group);
  absl::MutexLock lock(state.joining);
  if (!state.callers_own.expired()) return absl::OkStatus();
  if (!state.membership) {
    GW_ASSIGN_OR_RETURN(state.membership, Membership::Join(*shards_, RequestToJoinGroup(group)));
  }
  absl::Status status = state.membership->status();
  if (!status.ok()) state.membership.reset();
  return status;
}

}  // namespace gradwire
