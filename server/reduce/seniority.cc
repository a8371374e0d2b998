#include "server/reduce/seniority.h"

#include "common/base/limits.h"

namespace gradwire::server {

const std::vector<ParameterGroup>* Seniority::Count(const std::vector<Round::Seat>& seats,
                                                    const Members& members) {
  if (tenures_.size() > 2 * kMaxWorkers) {
    absl::erase_if(tenures_, [&](const auto& entry) { return !members.contains(entry.first); });
  }
  const Contribution* senior = nullptr;
  uint64_t most = 0;
  // A member who has set them may just be absent from this round, as in asynchronous training.
  bool setter_absent = members.contains(last_setter_);
  const std::string* previous = nullptr;
  for (const Round::Seat& seat : seats) {
    const std::string& worker = seat.contribution.who.worker;
    // Seats are in name order, and several in one round count once.
    if (previous == nullptr || *previous != worker) {
      const Tenure tenure{JoinOf(members, worker), RoundsOf(worker, members) + 1};
      tenures_[worker] = tenure;
    }
    previous = &worker;
    if (worker == last_setter_) setter_absent = false;
    // Among equals the later seat of one worker has its newer settings, and the first name wins.
    const uint64_t rounds = tenures_[worker].rounds;
    const bool leads = rounds > most || (senior != nullptr && senior->who.worker == worker);
    if (leads && !seat.contribution.groups.empty()) {
      senior = &seat.contribution;
      most = rounds;
    }
  }
  if (senior == nullptr || (setter_absent && RoundsOf(last_setter_, members) > most))
    return nullptr;
  last_setter_ = senior->who.worker;
  return &senior->groups;
}

uint64_t Seniority::RoundsOf(const std::string& worker, const Members& members) const {
  const auto found = tenures_.find(worker);
  const bool same_join = found != tenures_.end() && found->second.join == JoinOf(members, worker);
  return same_join ? found->second.rounds : 0;
}

}  // namespace gradwire::server
