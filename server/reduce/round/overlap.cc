#include "server/reduce/round/overlap.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {
namespace {

// No slice can be sent until the slowest upload has passed it, so that upload should get the
// bandwidth. The server stops reading the others when they are this many elements ahead.
constexpr uint64_t kLeadElements = 1 << 19;
// After this fraction of the round's timeout no upload is paused, so that one stalled worker does
// not make the others time out too.
constexpr double kPacedShareOfTimeout = 0.25;

// Translates one contribution's upload progress into a number of slices of a pass.
class SliceCursor {
 public:
  SliceCursor(size_t seat, const Contribution& contribution, const Pass& pass,
              const std::vector<uint32_t>& places)
      : seat_(seat), progress_(contribution.progress) {
    const Layout& sent = *contribution.sent.layout;
    absl::flat_hash_map<uint32_t, size_t> sent_as;
    for (size_t i = 0; i < sent.size(); ++i) {
      if (sent[i].own_elements() > 0) sent_as[contribution.places[i]] = i;
    }
    Position need;
    for (size_t slice = 0, first = 0; slice < pass.slice_count(); ++slice) {
      const Pass::End end = pass.SliceEnd(slice);
      for (size_t reduction = first; reduction <= end.reduction; ++reduction) {
        const auto found = sent_as.find(places[reduction]);
        if (found == sent_as.end()) continue;
        const size_t tensor = found->second;
        need = std::max(need,
                        {tensor, reduction == end.reduction ? end.element : sent[tensor].elements});
      }
      needs_.push_back(need);
      first = end.reduction;
    }
  }

  // Reads the upload's progress again, and updates delivered() and settled().
  void Refresh() {
    const UploadProgress::Status status = progress_->status();
    delivered_ = std::ranges::upper_bound(needs_, status.reached) - needs_.begin();
    ended_ = status.state != UploadProgress::State::kUploading;
  }

  // Pauses the upload once it has delivered `slice`. A slice past the end removes the limit.
  void PauseAfter(size_t slice) const {
    progress_->PauseAt(slice < needs_.size() ? std::optional(needs_[slice]) : std::nullopt);
  }

  size_t seat() const { return seat_; }
  UploadProgress& progress() const { return *progress_; }
  // Returns the number of leading slices that the upload has delivered, and so is counted in.
  size_t delivered() const { return delivered_; }
  // Returns the number of leading slices that need not wait for this upload. Once the upload has
  // ended, that is all of them.
  size_t settled() const { return ended_ ? needs_.size() : delivered_; }

 private:
  size_t seat_;
  std::shared_ptr<UploadProgress> progress_;
  // For each slice, the position that the upload must have reached.
  std::vector<Position> needs_;
  size_t delivered_ = 0;
  bool ended_ = false;
};

// Returns which contributions have delivered `slice`, or nullopt if all of them have.
std::optional<Presence> PresenceIn(size_t slice, const std::vector<SliceCursor>& cursors,
                                   const std::vector<Round::Seat>& seats) {
  const auto is_absent = [&](const SliceCursor& cursor) { return cursor.delivered() <= slice; };
  if (std::ranges::none_of(cursors, is_absent)) return std::nullopt;
  Presence presence{std::vector<bool>(seats.size(), true)};
  for (const SliceCursor& cursor : cursors) presence.seats[cursor.seat()] = !is_absent(cursor);
  for (size_t seat = 0; seat < seats.size(); ++seat) {
    const Contribution& contribution = seats[seat].contribution;
    if (presence.seats[seat] && contribution.counts()) presence.weight += contribution.who.weight;
  }
  return presence;
}

// Waits for the upload's next progress report or the next clock tick. Returns at once if `slice` no
// longer needs to wait for this upload.
Task<bool> AwaitProgressOrTick(Environment& environment, SliceCursor& cursor, size_t slice) {
  const Future<bool> news;
  const Waker waker = [promise = news.promise()] { Promise(promise).Set(true); };
  const Signal::Subscription chunks = cursor.progress().changed().Subscribe(waker);
  const Signal::Subscription ticks = environment.ticks.Subscribe(waker);
  cursor.Refresh();
  if (cursor.settled() > slice) co_return true;
  co_return co_await Await(news, environment.executor);
}

}  // namespace

Task<absl::Status> ApplyRound(Environment& environment, Round& round, RoundRecord& record,
                              Pass& pass, double gradient_scale,
                              const std::vector<uint32_t>& places, SharedBundle& output) {
  if (round.overlapped())
    return ApplyAsUploaded(environment, round, record, pass, places, places, output, nullptr);
  return FillSlices(
      environment.executor, pass, 0, pass.slice_count(), places, output,
      [&pass, gradient_scale](size_t slice) { pass.Apply(slice, gradient_scale, nullptr); });
}

Task<absl::Status> ApplyAsUploaded(Environment& environment, Round& round, RoundRecord& record,
                                   Pass& pass, const std::vector<uint32_t>& places,
                                   const std::vector<uint32_t>& outputs, SharedBundle& output,
                                   std::function<absl::Status(size_t)> check) {
  ++environment.overlapping;
  const absl::Cleanup end_overlap = [&] { --environment.overlapping; };
  std::vector<Round::Seat>& seats = round.seats();
  std::vector<SliceCursor> cursors;
  for (size_t seat = 0; seat < seats.size(); ++seat) {
    const Contribution& contribution = seats[seat].contribution;
    if (contribution.progress) cursors.emplace_back(seat, contribution, pass, places);
  }
  const auto pause_after = [&](size_t slice) {
    for (const SliceCursor& cursor : cursors) cursor.PauseAfter(slice);
  };
  const absl::Cleanup resume_all = [&] { pause_after(pass.slice_count()); };
  const size_t lead = kLeadElements / environment.aggregator.slice_elements();
  for (size_t done = 0; done < pass.slice_count();) {
    const Time now = environment.now().steady;
    const bool overdue = round.Overdue(now);
    for (SliceCursor& cursor : cursors) {
      if (overdue) {
        cursor.progress().Lose(absl::StrCat("its upload took longer than the round's timeout of ",
                                            round.policy().timeout.count(), " s"));
      }
      cursor.Refresh();
    }
    if (check) GW_CO_RETURN_IF_ERROR(check(done));
    const auto slowest = std::ranges::min_element(cursors, {}, &SliceCursor::settled);
    const size_t ready = slowest == cursors.end() ? pass.slice_count() : slowest->settled();
    const bool paced = round.Age(now) < round.policy().timeout * kPacedShareOfTimeout;
    pause_after(paced ? ready + lead : pass.slice_count());
    if (ready == done) {
      co_await AwaitProgressOrTick(environment, *slowest, done);
      seats[slowest->seat()].lateness += environment.now().steady - now;
      continue;
    }
    GW_CO_RETURN_IF_ERROR(co_await FillSlices(
        environment.executor, pass, done, ready, outputs, output, [&](size_t slice) {
          const std::optional<Presence> presence = PresenceIn(slice, cursors, seats);
          pass.Apply(slice, 1, presence ? &*presence : nullptr);
        }));
    done = ready;
  }
  for (const SliceCursor& cursor : cursors) {
    if (cursor.delivered() == pass.slice_count()) continue;
    Round::Seat& seat = seats[cursor.seat()];
    cursor.progress().MarkPartial();
    seat.disposition = cursor.progress().disposition();
    record.partial_workers.push_back(seat.contribution.who.worker);
  }
  co_return absl::OkStatus();
}

}  // namespace gradwire::server
