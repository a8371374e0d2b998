// The tensors of an all-reduce round's result, and the memory that a contribution reserves for
// them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/reduce/allreduce/topk_results.h"
#include "server/reduce/round/round.h"

namespace gradwire::server {

// Returns the memory for the result of these tensors, in case no other contribution has them.
uint64_t ResultBytes(const Layout& sent);
// Runs the checks that need only a contribution's specs, and returns the memory to reserve for it.
// That includes its ResultBytes.
absl::StatusOr<uint64_t> BytesToReserve(const RoundPolicy& policy, const Contribution& contribution,
                                        uint64_t memory_limit);

// The result of one round. It grows while the round is open, because each contribution may bring
// tensors that the others lack. The group's state mutex guards it.
class GroupResult {
 public:
  // `group` is the group's name, which must outlive this object.
  GroupResult(MemoryBudget& memory, std::string_view group, size_t max_tensors)
      : memory_(memory), group_(group), max_tensors_(max_tensors) {}

  // Lists every tensor that has been sent so far, in its dense form.
  std::shared_ptr<const Layout> layout() const { return layout_; }
  // Fills in `contribution.places`, adds its new tensors, and allocates their results from `room`.
  absl::Status Extend(Contribution& contribution, Reservation& room);
  // Returns the memory into which a tensor is folded, or null if it has been sent only as rows.
  Buffer RunningSum(uint32_t place) const { return sums_[place]; }

  // Hands over the memory for the closed round's result. Adds the reductions of its rows to `work`,
  // sets every reduction's output, and returns the view that the callers get.
  absl::StatusOr<BundleView> Take(Round& round, double total_weight, Round::Work& work);
  // If this is true, the finished view must go through PackTopK before it is sent.
  bool has_topk() const { return topk_.any(); }
  Task<absl::StatusOr<BundleView>> PackTopK(Executor& executor, Round& round, BundleView view) {
    return topk_.Pack(executor, round, std::move(view), *room_for_rows_);
  }

 private:
  // Fills in `contribution.places`, and returns the tensors that are new to the round.
  absl::StatusOr<std::vector<TensorSpec>> Match(Contribution& contribution) const;

  MemoryBudget& memory_;
  std::string_view group_;
  size_t max_tensors_;
  std::shared_ptr<Layout> layout_ = std::make_shared<Layout>();
  // A tensor that has been sent only as rows has no buffers.
  std::vector<Buffer> tensors_;
  // The running sums for folding. Each is the same buffer as in `tensors_`, unless the tensor's
  // type is narrower than the type of its sum.
  std::vector<Buffer> sums_;
  // The width of each sparse tensor's rows, by place.
  absl::flat_hash_map<uint32_t, uint64_t> widths_;
  TopKResults topk_;
  // What the sparse contributions have reserved for the result, whose size is not known yet.
  std::shared_ptr<std::vector<Reservation>> room_for_rows_ =
      std::make_shared<std::vector<Reservation>>();
  std::vector<MemoryBudget::Pin> pins_;
};

// Describes the first sum that overflowed its type. Returns "" if none did.
std::string DescribeOverflow(const Bundle& sums);

}  // namespace gradwire::server
