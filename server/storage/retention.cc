#include "server/storage/retention.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "common/base/limits.h"

namespace gradwire::server {
namespace {

// Why a checkpoint is kept, from the weakest reason to the strongest.
enum class Merit : uint8_t { kNone, kSpacing, kFirst, kUndoesRollback, kRecent };

// Returns the index of the checkpoint that is worth least. `kept` has at least two.
size_t LeastWorthKeeping(const std::vector<Retained>& kept, size_t keep) {
  const Retained& newest = kept.back();
  const auto undo = std::ranges::find(kept.rbegin(), kept.rend(), true, &Retained::undone);
  std::vector<std::pair<Merit, double>> worth;
  // The version of the previous checkpoint on the current line, and of the previous undone one.
  std::array<uint64_t, 2> previous = {};
  for (size_t i = 0; i + 1 < kept.size(); ++i) {
    const Retained& each = kept[i];
    if (i + 2 == kept.size()) {
      worth.emplace_back(Merit::kRecent, 0);
    } else if (each.version == 0 || each.version >= kept[i + 1].version) {
      // It is unreadable, or the next one has the same weights.
      const bool is_needed = each.version != 0 && kept[i + 1].version == 0;
      worth.emplace_back(is_needed ? Merit::kFirst : Merit::kNone, 0);
    } else {
      // `stride` is the largest power of two that has a multiple after the previous checkpoint, up
      // to this one. A checkpoint is worth more the larger that is for its age.
      const uint64_t before = std::exchange(previous[each.undone ? 1 : 0], each.version);
      const auto stride = static_cast<double>(std::bit_floor(before ^ each.version));
      const auto age = static_cast<double>(newest.version - each.version);
      const bool undoes =
          undo != kept.rend() && &*undo == &each && newest.serial - each.serial <= keep;
      const bool is_first = before == 0 && !each.undone;
      worth.emplace_back(undoes     ? Merit::kUndoesRollback
                         : is_first ? Merit::kFirst
                                    : Merit::kSpacing,
                         stride / age);
    }
  }
  return std::ranges::min_element(worth) - worth.begin();
}

}  // namespace

std::vector<size_t> ChooseSurplus(std::span<const Retained> checkpoints, size_t keep) {
  std::vector<Retained> kept(checkpoints.begin(), checkpoints.end());
  std::vector<size_t> indices(kept.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::vector<size_t> surplus;
  while (kept.size() > std::max<size_t>(keep, 1)) {
    const auto least = static_cast<ptrdiff_t>(LeastWorthKeeping(kept, keep));
    surplus.push_back(indices[least]);
    kept.erase(kept.begin() + least);
    indices.erase(indices.begin() + least);
  }
  return surplus;
}

bool IsCommonCheckpoint(const CheckpointSchedule& schedule, uint64_t version, uint64_t versions,
                        Seconds elapsed) {
  if (schedule.rounds > 0 && version % schedule.rounds == 0) return true;
  if (schedule.interval <= Seconds::zero() || elapsed <= Seconds::zero()) return false;
  // Shards that disagree a little on the pace still meet at the multiples of the larger stride.
  const double in_interval = static_cast<double>(versions) * (schedule.interval / elapsed);
  const auto most = static_cast<uint64_t>(std::clamp<double>(in_interval, 1, kMaxNumber));
  return version % std::bit_floor(most) == 0;
}

}  // namespace gradwire::server
