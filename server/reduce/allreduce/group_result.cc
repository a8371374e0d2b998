#include "server/reduce/allreduce/group_result.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/codec.h"
#include "common/tensor/topk_specs.h"
#include "gradwire/error.h"
#include "server/reduce/allreduce/row_results.h"
#include "server/reduce/sweep.h"
#include "server/reduce/upload/topk_rows.h"

namespace gradwire::server {
namespace {

uint64_t EntryResultBytes(const Layout::Entry& entry) {
  // An entry becomes an index and a value, which may have a wider sum beside it.
  if (IsTopK(entry.spec)) return MostEntries(entry.spec) * (sizeof(int64_t) + sizeof(double));
  const uint64_t folded = FoldedBytes(entry);
  return entry.plain_bytes() + (folded == entry.plain_bytes() ? 0 : folded);
}

// Selects the tensors at `places`, with their aliases and indices. This excludes tensors that were
// sent only by a worker that has since lost its seat.
std::shared_ptr<const Selection> SelectSent(const Layout& result_layout,
                                            const std::vector<uint32_t>& places) {
  auto selection = std::make_shared<Selection>();
  for (uint32_t tensor = 0; tensor < result_layout.size(); ++tensor) {
    if (result_layout.HoldsIndices(tensor) ||
        std::ranges::binary_search(places, result_layout[tensor].owner))
      selection->push_back(tensor);
  }
  return selection;
}

std::string FormatRole(const TensorSpec& spec) {
  return absl::StrCat(FormatType(spec), spec.is_buffer ? ", a buffer" : "",
                      spec.alias_of.empty() ? "" : ", an alias of " + Quoted(spec.alias_of));
}

}  // namespace

uint64_t ResultBytes(const Layout& sent) {
  uint64_t bytes = 0;
  for (const Layout::Entry& entry : sent) bytes += EntryResultBytes(entry);
  return bytes;
}

absl::StatusOr<uint64_t> BytesToReserve(const RoundPolicy& policy, const Contribution& contribution,
                                        uint64_t memory_limit) {
  const Layout& sent = *contribution.sent.layout;
  const double weight = contribution.who.weight;
  for (size_t i = 0; i < sent.size(); ++i) {
    if (sent.HoldsIndices(i)) continue;
    const TensorSpec& spec = sent[i].spec;
    GW_RETURN_IF_ERROR(CheckReducible(spec));
    const bool adds_integers = policy.sum && !spec.is_buffer && !spec.sparse &&
                               !IsFloatOrComplex(spec.dtype) && spec.dtype != DataType::kBool;
    if (adds_integers && weight != 0 && weight != 1) {
      return Error(Reason::kInvalidRequest, "tensor ", Quoted(spec.name), " is ",
                   NameOf(spec.dtype),
                   ", and a sum of integers needs a weight of 0 or 1: send it as a float");
    }
  }
  const uint64_t room = ResultBytes(sent);
  const uint64_t bytes = Contribution::BytesToStage(sent) + room;
  // The open round holds one result while the next caller is admitted with room for another.
  uint64_t least = bytes + (policy.size == 1 ? 0 : room);
  if (IsGuarded(policy)) {
    const uint64_t seats = PlannedSeats(policy);
    least += (seats - 1) * Contribution::BytesToStage(sent);
  }
  if (least > memory_limit) {
    return Error(Reason::kTooLarge, "this all-reduce needs ", FormatBytes(least),
                 IsGuarded(policy) ? " to hold all its contributions at once" : "",
                 ", more than the server's whole --memory-limit of ", FormatBytes(memory_limit),
                 ": raise it, or send the tensors in several calls");
  }
  return bytes;
}

absl::StatusOr<std::vector<TensorSpec>> GroupResult::Match(Contribution& contribution) const {
  const Layout& result_layout = *layout_;
  const Layout& sent = *contribution.sent.layout;
  std::vector<TensorSpec> added;
  for (size_t i = 0; i < sent.size(); ++i) {
    if (sent.HoldsIndices(i)) {
      contribution.places.push_back(Contribution::kNowhere);
      continue;
    }
    TensorSpec spec = DenseSpec(sent[i].spec);
    const std::optional<uint32_t> known = result_layout.Find(spec.name);
    contribution.places.push_back(known.value_or(result_layout.size() + added.size()));
    if (!known) {
      added.push_back(std::move(spec));
      continue;
    }
    if (result_layout[*known].spec != spec) {
      return Error(Reason::kTensorMismatch, "tensor ", Quoted(spec.name), " was sent as ",
                   FormatRole(spec), " but others in the round sent ",
                   FormatRole(result_layout[*known].spec),
                   ": give it one type and shape on every worker");
    }
    const auto width = widths_.find(*known);
    if (sent[i].is_sparse() && width != widths_.end() && width->second != sent[i].spec.shape[1]) {
      return Error(Reason::kTensorMismatch, "tensor ", Quoted(spec.name), " was sent in rows of ",
                   sent[i].spec.shape[1], " but others in the round sent rows of ", width->second,
                   ": give it the same sparse dimensions on every worker");
    }
  }
  if (result_layout.size() + added.size() > max_tensors_) {
    return Error(Reason::kLimitExceeded, "the round would have ",
                 result_layout.size() + added.size(),
                 " tensors: raise the server's --max-tensors, which is ", max_tensors_);
  }
  return added;
}

absl::Status GroupResult::Extend(Contribution& contribution, Reservation& room) {
  GW_ASSIGN_OR_RETURN(std::vector<TensorSpec> added, Match(contribution));
  const Layout& sent = *contribution.sent.layout;
  // Allocate before changing the round, because allocation can fail.
  std::vector<std::tuple<uint32_t, Buffer, Buffer>> buffers;
  uint64_t bytes = 0;
  const BufferPool pool = memory_.PoolForGroup(group_);
  GW_RETURN_IF_ERROR(CatchAsStatus([&] {
    for (size_t i = 0; i < sent.size(); ++i) {
      const uint32_t place = contribution.places[i];
      if (sent[i].is_sparse() || sent.HoldsIndices(i)) {
        // Unlike other tensors, rows are kept as they were sent until the round closes.
        bytes += sent[i].wire_bytes() + EntryResultBytes(sent[i]);
      } else if (place >= tensors_.size() || !tensors_[place]) {
        const Buffer result = room.Allocate(sent[i].plain_bytes(), pool);
        const uint64_t wider = EntryResultBytes(sent[i]) - sent[i].plain_bytes();
        buffers.emplace_back(place, result, wider > 0 ? room.Allocate(wider) : result);
        bytes += EntryResultBytes(sent[i]);
      }
    }
  }));
  for (TensorSpec& spec : added) {
    GW_RETURN_IF_ERROR(layout_->Add(std::move(spec)));
    tensors_.emplace_back();
    sums_.emplace_back();
  }
  for (const auto& [place, result, sum] : buffers) {
    tensors_[place] = result;
    sums_[place] = sum;
  }
  topk_.Note(contribution);
  uint64_t row_bytes = 0;
  for (size_t i = 0; i < sent.size(); ++i) {
    if (!sent[i].is_sparse()) continue;
    widths_[contribution.places[i]] = sent[i].spec.shape[1];
    row_bytes += EntryResultBytes(sent[i - 1]) + EntryResultBytes(sent[i]);
  }
  if (row_bytes > 0) room_for_rows_->push_back(room.Split(row_bytes));
  if (bytes > 0) pins_.push_back(memory_.NewPin(bytes));
  return absl::OkStatus();
}

absl::StatusOr<BundleView> GroupResult::Take(Round& round, double total_weight, Round::Work& work) {
  Bundle result{layout_, std::move(tensors_)};
  GW_RETURN_IF_ERROR(AddRowResults(round, total_weight, memory_.PoolForGroup(group_),
                                   room_for_rows_, work, result));
  for (size_t i = 0; i < work.places.size(); ++i)
    work.reductions[i].output = result.tensors[work.places[i]].get();
  const auto bundle = std::make_shared<SharedBundle>(std::move(result));
  return BundleView{bundle, SelectSent(bundle->layout(), work.places)};
}

std::string DescribeOverflow(const Bundle& sums) {
  for (size_t i = 0; i < sums.tensors.size(); ++i) {
    const Layout::Entry& entry = (*sums.layout)[i];
    if (!entry.spec.is_buffer &&
        std::isinf(PeakMagnitude(entry.format(), sums.tensors[i].get(), entry.own_elements()))) {
      return absl::StrCat("the sum of tensor ", Quoted(entry.spec.name), " is too large for ",
                          NameOf(entry.spec.dtype));
    }
  }
  return "";
}

}  // namespace gradwire::server
