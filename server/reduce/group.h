#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <string>

#include "server/reduce/bulletin.h"
#include "server/reduce/round.h"
#include "server/runtime/turns.h"

namespace gradwire::server {

// The all-reduce rounds of one group: one open at a time for each tag. Work that was handed in
// goes ahead even if the caller drops the future.
class Group final : public std::enable_shared_from_this<Group> {
 public:
  struct Order {
    std::string tag;
    RoundPolicy policy;
    uint64_t after_round = 0;
  };

  // Refuses what can be told from the specs alone. Otherwise, the memory that a contribution must
  // bring beside its own, in case it is the first to send those tensors.
  static absl::StatusOr<uint64_t> RoomForResult(const Order& order, const Contributor& who,
                                                const Layout& sent, uint64_t memory_limit);

  static std::shared_ptr<Group> Create(Environment& environment, std::string name,
                                       size_t max_tensors);
  Group(Environment& environment, std::string name, size_t max_tensors);

  Roster& roster() { return roster_; }
  bool has_open_round() const { return has_open_round_; }

  void Contribute(Order order, Contribution contribution, Reservation room, Caller caller);
  Future<absl::StatusOr<GroupStatus>> Describe();
  // Has the open rounds and kept results look again at the time, the members and the memory.
  void Review();

 private:
  using Self = std::shared_ptr<Group>;

  struct Open {
    std::shared_ptr<Layout> table = std::make_shared<Layout>();
    std::vector<Buffer> results;
    // The same buffers, but for types narrower than their sums.
    std::vector<Buffer> sums;
    std::vector<MemoryBudget::Pin> pins;
    std::unique_ptr<Round> round;
  };

  struct Kept {
    bool tagged;
    Time closed_at;
    Answer answer;
  };

  Detached ContributeInTurn(Self self, Order order, Contribution contribution, Reservation room,
                            Caller caller);
  Detached DescribeInTurn(Self self);
  Detached ReviewInTurn(Self self);

  void DropLost(const std::string& tag, const Contributor* retrying);
  absl::Status Place(const Order& order, Contribution contribution, Reservation room,
                     Caller& caller);
  absl::Status ExtendTable(Open& open, Contribution& contribution, Reservation& room) const;
  absl::StatusOr<Answer> Recall(uint64_t round, Fate fate) const;
  Task<absl::Status> Advance(std::string tag);
  Task<absl::Status> CloseRound(const std::string& tag, Open& open);
  void TrimKept();

  Environment& environment_;
  const std::string name_;
  const size_t max_tensors_;
  Roster roster_;
  Signal::Subscription roster_subscription_;
  Turns turns_;
  Bulletin<GroupStatus> bulletin_;
  std::atomic<bool> has_open_round_ = false;
  // No round is open and no result is kept, so there is nothing to review.
  std::atomic<bool> idle_ = true;
  std::atomic<bool> review_is_queued_ = false;
  // Contributions that wait for the turn.
  std::atomic<size_t> queued_ = 0;

  // Guarded by the turn.
  std::map<std::string, Open> open_;
  std::deque<Kept> kept_;
  uint64_t closed_rounds_ = 0;
  Recent<uint64_t> closed_tags_{kRememberedRequests};
  Recent<Counted> counted_{kRememberedRequests};
};

}  // namespace gradwire::server
