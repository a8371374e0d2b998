#include "gradwire/membership.h"

#include <thread>

#include "client/cpp/connection.h"
#include "common/base/status_macros.h"
#include "common/wire/messages.h"

namespace gradwire {

// Holds the Join open on a thread of its own.
class Membership::State {
 public:
  static absl::StatusOr<Membership> Start(std::shared_ptr<internal::Connection> connection,
                                          v1::JoinRequest request) {
    request.set_worker(connection->options().worker);
    auto state = std::make_unique<State>(std::move(connection), std::move(request));
    GW_RETURN_IF_ERROR(state->AwaitFirstAnswer());
    return Membership(std::move(state));
  }

  State(std::shared_ptr<internal::Connection> connection, v1::JoinRequest request)
      : connection_(std::move(connection)), request_(std::move(request)) {}
  ~State() { scope_.Cancel(); }

  std::vector<std::string> members() const {
    absl::MutexLock lock(mutex_);
    return members_;
  }
  absl::Status status() const {
    absl::MutexLock lock(mutex_);
    return status_;
  }

 private:
  absl::Status AwaitFirstAnswer() const {
    absl::MutexLock lock(mutex_, absl::Condition(&answered_));
    return status_;
  }

  void Hold() {
    internal::Retries retries(*connection_, &scope_);
    const auto on_message = [&](const v1::JoinResponse& response) {
      retries.NoteProgress();
      absl::MutexLock lock(mutex_);
      members_ = wire::ToVector(response.members());
      answered_ = true;
      return true;
    };
    absl::Status status;
    // Once in, a member outlasts any outage: it is the worker's own calls that give up.
    do {
      status = retries.Run([&] {
        internal::Context context(*connection_, &scope_);
        return ReadAll(context, connection_->reduce().Join(context.get(), request_), on_message);
      });
      if (absl::IsUnavailable(status)) scope_.Sleep(Seconds(0.1));
    } while (absl::IsUnavailable(status) && !members().empty());
    absl::MutexLock lock(mutex_);
    status_ = status;
    answered_ = true;
  }

  const std::shared_ptr<internal::Connection> connection_;
  const v1::JoinRequest request_;
  internal::Scope scope_;
  mutable absl::Mutex mutex_;
  std::vector<std::string> members_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool answered_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_{[this] { Hold(); }};
};

Membership::Membership(std::unique_ptr<State> state) : state_(std::move(state)) {}
Membership::Membership(Membership&&) noexcept = default;
Membership& Membership::operator=(Membership&&) noexcept = default;
Membership::~Membership() = default;

std::vector<std::string> Membership::members() const { return state_->members(); }
absl::Status Membership::status() const { return state_->status(); }

absl::StatusOr<Membership> Client::JoinModel(std::string_view model) const {
  v1::JoinRequest request;
  request.set_model(model);
  return Membership::State::Start(connection_, std::move(request));
}

absl::StatusOr<Membership> Client::JoinGroup(std::string_view group) const {
  v1::JoinRequest request;
  request.set_group(group);
  return Membership::State::Start(connection_, std::move(request));
}

}  // namespace gradwire
