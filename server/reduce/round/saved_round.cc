// The Round methods that save an open round in a checkpoint, and restore it.
#include "server/reduce/round/saved_round.h"

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "server/reduce/round/round.h"
#include "server/reduce/sweep.h"
#include "server/reduce/tensor_list.h"

namespace gradwire::server {
namespace {

// Returns the spec under which a checkpoint stores a running result.
TensorSpec FoldedSpec(size_t index, const Layout::Entry& entry, bool is_write) {
  const DataType dtype = entry.spec.dtype;
  return {absl::StrCat(index), is_write ? dtype : FoldedType(dtype), {entry.elements}};
}

}  // namespace

SavedRound Round::Save() const {
  SavedRound saved;
  for (const Seat& seat : seats_) {
    const Contribution& sent = seat.contribution;
    saved.seats.push_back({sent.who, seat.disposition, seat.waits, sent.groups, sent.seniority,
                           sent.schedule, sent.peak, seat.claimed_weight, seat.squares});
  }
  const auto layout = std::make_shared<Layout>();
  Bundle tensors{layout};
  for (const bool is_write : {false, true}) {
    for (const auto& [place, folded] : is_write ? folded_writes_ : folded_) {
      saved.folded.push_back({place, is_write, folded.weight});
      layout->Add(FoldedSpec(layout->size(), (*result_layout_)[place], is_write)).IgnoreError();
      tensors.tensors.push_back(folded.values);
    }
  }
  saved.tensors = ListOf(std::move(tensors));
  return saved;
}

absl::Status Round::Restore(
    const SavedRound& saved, Time now,
    absl::FunctionRef<Buffer(const SavedRound::Folded&, uint64_t)> memory_for) {
  for (size_t i = 0; i < saved.folded.size(); ++i) {
    const auto& [place, is_write, weight] = saved.folded[i];
    const TensorSpec spec = saved.tensors.spec(i);
    if (place >= result_layout_->size() ||
        spec != FoldedSpec(i, (*result_layout_)[place], is_write))
      return absl::DataLossError("its open round does not match its weights");
    GW_RETURN_IF_ERROR(CatchAsStatus([&] {
      const Buffer values = memory_for(saved.folded[i], PlainBytes(spec));
      saved.tensors.read(i, 0, PlainBytes(spec), values.get());
      (is_write ? folded_writes_ : folded_)[place] = {values, weight};
    }));
  }
  for (const SavedRound::Seat& seat : saved.seats) {
    Seat& added = Add(
        {.who = seat.who,
         .groups = seat.groups,
         .seniority = seat.seniority,
         .schedule = seat.schedule,
         .fault = seat.disposition.outcome == Outcome::kNotFinite ? seat.disposition.reason : "",
         .peak = seat.peak},
        seat.waits, now);
    added.claimed_weight = seat.claimed_weight;
    added.squares = seat.squares;
    added.scale = 1;
  }
  return absl::OkStatus();
}

}  // namespace gradwire::server
