#include "client/cpp/merge_shards.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/names.h"
#include "common/base/text.h"
#include "common/tensor/layout.h"

namespace gradwire::internal {
namespace {

std::string_view PushOf(const ModelInfo& part) {
  const auto found = part.metadata.find(kPushKey);
  return found == part.metadata.end() ? std::string_view() : found->second;
}

// Ranks an outcome. The lower the value, the more important it is to report to the caller.
auto Urgency(const AllReduceResult& result) {
  using enum Outcome;
  static constexpr std::array kOrder = {kFinished, kStale, kLate, kNotFinite, kSkipped, kPartial};
  return std::ranges::find(kOrder, result.outcome) - kOrder.begin();
}

RoundRecord MergeRounds(std::span<const AllReduceResult> parts) {
  RoundRecord whole = std::ranges::max(parts, {}, [](const AllReduceResult& part) {
                        return std::pair(part.round.total_weight, part.round.number);
                      }).round;
  // For each worker, the number of shards that counted its contribution in full.
  std::map<std::string, size_t> counted;
  whole.gradient_norm.reset();
  for (const AllReduceResult& part : parts) {
    const RoundRecord& round = part.round;
    for (const std::string& worker : round.workers) ++counted[worker];
    for (const std::string& worker : round.partial_workers) --counted[worker];
    if (round.gradient_norm)
      whole.gradient_norm =
          std::hypot(whole.gradient_norm.value_or(0), round.gradient_norm.value_or(0));
    if (round.number > 0) whole.total_weight = std::min(whole.total_weight, round.total_weight);
    whole.summed_on_arrival |= round.summed_on_arrival;
  }
  whole.workers.clear();
  whole.partial_workers.clear();
  for (const auto& [worker, shards] : counted) {
    whole.workers.push_back(worker);
    if (shards < parts.size()) whole.partial_workers.push_back(worker);
  }
  std::vector<const RoundRecord*> rounds;
  for (const AllReduceResult& part : parts) rounds.push_back(&part.round);
  MergeNorms(rounds, whole);
  return whole;
}

template <typename T>
void Append(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

}  // namespace

void MergeNorms(std::span<const RoundRecord* const> parts, RoundRecord& whole) {
  std::vector<double> weights(whole.workers.size());
  std::vector<double> norms(whole.workers.size());
  std::set<std::string> outliers;
  bool known = false;
  for (const RoundRecord* part : parts) {
    known |= !part->norms.empty();
    outliers.insert(part->outliers.begin(), part->outliers.end());
    const size_t count = std::min({part->workers.size(), part->weights.size(), part->norms.size()});
    for (size_t i = 0; i < count; ++i) {
      const auto found = std::ranges::lower_bound(whole.workers, part->workers[i]);
      if (found == whole.workers.end() || *found != part->workers[i]) continue;
      const auto at = found - whole.workers.begin();
      weights[at] = std::max(weights[at], part->weights[i]);
      norms[at] = std::hypot(norms[at], part->norms[i]);
    }
  }
  if (!known) return;
  whole.weights = std::move(weights);
  whole.norms = std::move(norms);
  whole.outliers.assign(outliers.begin(), outliers.end());
}

bool OfOnePush(std::span<const ModelInfo> parts) {
  return std::ranges::count(parts, PushOf(parts[0]), PushOf) == std::ssize(parts);
}

bool AreSameVersion(std::span<const ModelInfo> parts) {
  return OfOnePush(parts) && std::ranges::all_of(parts, [&](const ModelInfo& part) {
           return part.version.number == parts[0].version.number;
         });
}

absl::Status ShardsDiffer(std::span<const ModelInfo> parts) {
  const std::string model = Quoted(WholeName(parts[0].name));
  if (!OfOnePush(parts)) {
    return Error(Reason::kShardsDiffer, "the shards of model ", model,
                 " hold different pushes, for example because a push was interrupted or two ran at "
                 "once: push it again");
  }
  const auto number = [](std::string* text, const ModelInfo& part) {
    absl::StrAppend(text, part.version.number);
  };
  return Error(Reason::kShardsDiffer, "the shards of model ", model, " are at versions ",
               absl::StrJoin(parts, ", ", number),
               ": try again between rounds. If one has crashed, a worker that trains the model "
               "will make it catch up");
}

TensorSpec WholeSpec(const TensorSpec& spec) {
  TensorSpec whole = DenseSpec(spec);
  if (std::optional<TensorPart> part = std::exchange(whole.part, std::nullopt))
    whole.shape = std::move(part->shape);
  return whole;
}

ModelInfo MergeShards(std::span<const ModelInfo> parts) {
  ModelInfo whole = parts[0];
  if (parts.size() == 1) return whole;
  whole.name = WholeName(parts[0].name);
  whole.metadata.erase(kPushKey);
  for (const ModelInfo& part : parts.subspan(1)) {
    whole.version.number = std::min(whole.version.number, part.version.number);
    absl::StrAppend(&whole.version.epoch, ",", part.version.epoch);
    absl::StrAppend(&whole.id, ",", part.id);
    whole.size_bytes += part.size_bytes;
    whole.steps = std::max(whole.steps, part.steps);
    std::erase_if(whole.kept_versions, [&](uint64_t number) {
      return !std::ranges::binary_search(part.kept_versions, number);
    });
  }
  return whole;
}

AllReduceResult MergeShards(std::span<const AllReduceResult> parts, bool of_step) {
  if (parts.size() == 1) return parts[0];
  const auto worst = std::ranges::min_element(parts, {}, Urgency);
  const auto counts = [](const AllReduceResult& part) {
    return part.applied() || part.outcome == Outcome::kPartial;
  };
  // STALE, LATE and SKIPPED claim that nothing was counted, so they become PARTIAL if another shard
  // counted the contribution. A skipped all-reduce stays SKIPPED, because it has no result.
  const Outcome outcome = worst->outcome;
  const bool denies = outcome == Outcome::kStale || outcome == Outcome::kLate ||
                      (of_step && outcome == Outcome::kSkipped);
  return {denies && std::ranges::any_of(parts, counts) ? Outcome::kPartial : outcome,
          worst->reason.empty()
              ? ""
              : absl::StrCat("shard ", worst - parts.begin(), ": ", worst->reason),
          MergeRounds(parts)};
}

ServerStatus MergeShards(std::span<const ServerStatus> parts) {
  ServerStatus whole = parts[0];
  for (const ServerStatus& part : parts.subspan(1)) {
    whole.threads += part.threads;
    whole.open_streams += part.open_streams;
    for (const auto field : {&HostMemory::limit_bytes, &HostMemory::reserved_bytes,
                             &HostMemory::resident_bytes, &HostMemory::peak_resident_bytes}) {
      whole.host_memory.*field += part.host_memory.*field;
    }
    const GpuMemory gpu = part.gpu_memory.value_or(GpuMemory());
    const GpuMemory others = whole.gpu_memory.value_or(GpuMemory());
    if (part.gpu_memory) {
      whole.gpu_memory = {others.allocated_bytes + gpu.allocated_bytes,
                          others.reserved_bytes + gpu.reserved_bytes};
    }
    Append(whole.models, part.models);
    Append(whole.groups, part.groups);
  }
  std::ranges::stable_sort(whole.models, {},
                           [](const ModelStatus& each) { return WholeName(each.model.name); });
  std::ranges::stable_sort(whole.groups, {},
                           [](const GroupStatus& each) { return WholeName(each.name); });
  return whole;
}

void MergedProgress::Report(uint32_t shard, uint64_t done, uint64_t total) {
  if (!whole_) return;
  absl::MutexLock lock(mutex_);
  parts_[shard] = {done, total};
  done = total = 0;
  for (const auto& part : parts_) {
    if (!part) return;
    done += part->first;
    total += part->second;
  }
  whole_(done, total);
}

}  // namespace gradwire::internal
