#include "server/reduce/training/lineage.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace gradwire::server {
namespace {

// Returns the first round since the last rollback in which each worker was an outlier. If some of
// those workers have been evicted, only they are listed, because the others may have stood out by
// chance, or only after the model was ruined.
std::map<std::string, uint64_t> FirstOutlyingRounds(const RunSoFar& run) {
  std::map<std::string, uint64_t> first;
  for (const RecordPtr& record : run.history) {
    if (record->number <= run.lineage.rollback_round) continue;
    for (const std::string& worker : record->outliers) first.emplace(worker, record->number);
  }
  std::map<std::string, uint64_t> of_evicted = first;
  std::erase_if(of_evicted, [&](const auto& entry) { return !run.evicted.contains(entry.first); });
  return of_evicted.empty() ? first : of_evicted;
}

}  // namespace

bool Lineage::IsUndone(uint64_t version) const {
  return std::ranges::any_of(
      undone, [&](const Gap& gap) { return gap.checkpoint < version && version < gap.rollback; });
}

void JudgeCheckpoints(const RunSoFar& run, std::span<KeptCheckpoint> checkpoints) {
  // Straight after a rollback, the model is in the state of that rollback's checkpoint.
  uint64_t current = run.version;
  for (const Lineage::Gap& gap : run.lineage.undone | std::views::reverse) {
    if (gap.rollback == current) current = gap.checkpoint;
  }
  const std::map<std::string, uint64_t> outliers = FirstOutlyingRounds(run);
  for (KeptCheckpoint& kept : checkpoints) {
    const uint64_t version = kept.model.version.number;
    kept.undone = run.lineage.IsUndone(version);
    for (const auto& [worker, round] : outliers) {
      if (round <= kept.round) kept.outliers.push_back(worker);
    }
    kept.candidate = !kept.undone && kept.outliers.empty() && version < current;
  }
}

}  // namespace gradwire::server
