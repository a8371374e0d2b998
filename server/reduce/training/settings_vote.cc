#include "server/reduce/training/settings_vote.h"

#include <algorithm>
#include <map>

namespace gradwire::server {
namespace {

using Numbers = std::vector<double>;

Numbers NumbersOf(const Sgd& sgd) { return {sgd.momentum, sgd.dampening, sgd.nesterov ? 1.0 : 0}; }
template <typename AnyAdam>
  requires std::same_as<AnyAdam, Adam> || std::same_as<AnyAdam, AdamW>
Numbers NumbersOf(const AnyAdam& adam) {
  return {adam.beta1, adam.beta2, adam.eps, adam.amsgrad ? 1.0 : 0};
}
Numbers NumbersOf(const RmsProp& rmsprop) {
  return {rmsprop.alpha, rmsprop.eps, rmsprop.momentum, rmsprop.centered ? 1.0 : 0};
}
Numbers NumbersOf(const Adagrad& adagrad) {
  return {adagrad.lr_decay, adagrad.initial_accumulator_value, adagrad.eps};
}

// One worker's settings, as a list of numbers. None of them is NaN.
struct Ballot {
  explicit Ballot(const Contribution& sent) : contribution(&sent) {
    for (const ParameterGroup& group : sent.groups) {
      const Numbers own =
          std::visit([](const auto& held) { return NumbersOf(held); }, group.algorithm);
      numbers.insert(numbers.end(), own.begin(), own.end());
      numbers.insert(numbers.end(), {group.learning_rate.value_or(0), group.WeightDecayOrDefault(),
                                     group.maximize ? 1.0 : 0});
    }
  }

  const Contribution* contribution;
  Numbers numbers;
};

// Returns the latest contribution of each worker that may change settings. A closed round's seats
// are in name order.
std::vector<const Contribution*> LatestOfEach(const Round& round) {
  std::vector<const Contribution*> latest;
  for (const Round::Seat& seat : round.seats()) {
    if (seat.contribution.contributes_only) continue;
    if (!latest.empty() && latest.back()->who.worker == seat.contribution.who.worker)
      latest.pop_back();
    latest.push_back(&seat.contribution);
  }
  return latest;
}

}  // namespace

bool VotesOnSettings(const Round& round) {
  return IsGuarded(round.policy()) && LatestOfEach(round).size() >= kFewestToOutvote;
}

const Contribution* VoteOnGroups(const Round& round) {
  // CheckStepSettings has seen to it that all ballots have the same form.
  std::vector<Ballot> ballots;
  for (const Contribution* voter : LatestOfEach(round)) {
    if (!voter->groups.empty()) ballots.emplace_back(*voter);
  }
  if (ballots.size() < 2) return nullptr;
  std::vector<bool> trusted(ballots.size(), true);
  Numbers column(ballots.size());
  for (size_t field = 0; field < ballots.front().numbers.size(); ++field) {
    for (size_t i = 0; i < ballots.size(); ++i) column[i] = ballots[i].numbers[field];
    std::ranges::sort(column);
    for (size_t i = 0; i < ballots.size(); ++i) {
      const double value = ballots[i].numbers[field];
      if (value < column[1] || value > column[column.size() - 2]) trusted[i] = false;
    }
  }
  std::map<Numbers, size_t> support;
  const Contribution* winner = nullptr;
  size_t most = 0;
  for (size_t i = 0; i < ballots.size(); ++i) {
    if (!trusted[i] || ++support[ballots[i].numbers] <= most) continue;
    winner = ballots[i].contribution;
    ++most;
  }
  return winner;
}

Schedule VoteOnSchedule(const Round& round) {
  const std::vector<const Contribution*> voters = LatestOfEach(round);
  std::map<std::string_view, Numbers> entries;
  for (const Contribution* voter : voters) {
    for (const auto& [name, value] : voter->schedule) entries[name].push_back(value);
  }
  Schedule schedule;
  for (auto& [name, values] : entries) {
    std::ranges::sort(values);
    const bool has_median = values.size() >= kFewestToOutvote || values.front() == values.back();
    if (2 * values.size() > voters.size() && has_median)
      schedule.emplace(name, values[(values.size() - 1) / 2]);
  }
  return schedule;
}

}  // namespace gradwire::server
