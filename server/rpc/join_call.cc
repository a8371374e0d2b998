#include "server/rpc/join_call.h"

#include "common/base/names.h"
#include "common/base/text.h"

namespace gradwire::server {
namespace {

absl::StatusOr<std::shared_ptr<Roster>> RosterFor(Reducers& reducers,
                                                  const v1::JoinRequest& request) {
  if (request.has_model()) return reducers.RosterOfModel(request.model());
  if (!request.has_group())
    return Error(Reason::kInvalidRequest, "name a model or a group to join");
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<Group> group, reducers.FindGroup(request.group()));
  return std::shared_ptr<Roster>(group, &group->roster());
}

// One Join call's place on a roster. Of a team's calls, only rank 0's is ever a member.
class RosterEntry {
 public:
  RosterEntry(Roster& roster, const v1::JoinRequest& request)
      : roster_(roster),
        model_(request.model()),
        worker_(request.worker()),
        team_(request.team()),
        rank_call_(request.has_team() ? roster.AddRank(team_.key(), team_.rank()) : 0),
        training_(request.training()) {}
  RosterEntry(const RosterEntry&) = delete;
  ~RosterEntry() {
    if (is_member()) roster_.Leave(worker_, join_);
    if (rank_call_ != 0) roster_.RemoveRank(team_.key(), team_.rank(), rank_call_);
  }

  bool is_member() const { return join_ != 0; }

  // Joins or leaves, so that the worker is a member exactly while all its ranks are present. Fails
  // if a newer call has replaced this one, or the worker has been evicted.
  absl::Status Update() {
    const size_t ranks =
        rank_call_ != 0 ? roster_.CountRanks(team_.key(), team_.rank(), rank_call_) : 1;
    const bool has_ended =
        ranks == 0 || (is_member() && JoinOf(*roster_.members(), worker_) != join_);
    if (roster_.IsEvicted(worker_)) return WorkerEvicted(model_, worker_);
    if (has_ended) {
      return Error(Reason::kTakenOver, "another worker has joined as ", Quoted(worker_),
                   ": give each worker its own name");
    }
    const bool belongs = team_.rank() == 0 && ranks >= team_.size();
    if (belongs && !is_member()) {
      GW_ASSIGN_OR_RETURN(join_, roster_.Join(worker_, training_));
    } else if (!belongs && is_member()) {
      training_ = roster_.IsTraining(worker_);
      roster_.Leave(worker_, std::exchange(join_, 0));
    }
    return absl::OkStatus();
  }

 private:
  Roster& roster_;
  const std::string& model_;
  const std::string& worker_;
  const v1::TeamRank& team_;
  // 0 unless the worker is a team.
  const uint64_t rank_call_;
  bool training_;
  uint64_t join_ = 0;
};

}  // namespace

Task<absl::Status> ServeJoin(Backend& backend, WriteCall<v1::JoinResponse>& call,
                             const v1::JoinRequest& request) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Roster> roster,
                         RosterFor(backend.reducers, request));
  GW_CO_RETURN_IF_ERROR(CheckName("worker", request.worker()));
  if (request.has_team()) GW_CO_RETURN_IF_ERROR(CheckTeam(request.team()));
  RosterEntry entry(*roster, request);
  const Signal::Subscription changes = roster->changed().Subscribe(call.waker());
  for (std::shared_ptr<const Members> announced;;) {
    GW_CO_RETURN_IF_ERROR(entry.Update());
    const uint64_t refresh_from =
        entry.is_member() ? roster->TakeRefreshRequest(request.worker()) : 0;
    if (announced == roster->members() && refresh_from == 0) {
      GW_CO_RETURN_IF_ERROR(co_await call.Sleep());
      continue;
    }
    announced = roster->members();
    for (const auto& [member, number] : *announced) call.response().add_members(member);
    call.response().set_refresh_from(refresh_from);
    GW_CO_RETURN_IF_ERROR(co_await call.Write(IoTimeout::kUnlimited));
  }
}

}  // namespace gradwire::server
