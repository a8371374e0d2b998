#include "server/reduce/round/event_log.h"

#include <algorithm>
#include <iterator>

#include "common/base/limits.h"

namespace gradwire::server {
namespace {

constexpr size_t kMaxMemberEvents = 1024;
// This holds about 10,000 events, and keeps a GetActivity response within one message.
constexpr size_t kMaxEventBytes = kMiB;

size_t BytesOf(const WorkerEvent& event) { return sizeof event + event.worker.size(); }

}  // namespace

void EventLog::Part::Trim(size_t max_events, size_t max_bytes) {
  while (events.size() > max_events || bytes > max_bytes || !memory.Resize(bytes)) {
    bytes -= BytesOf(events.front());
    events.pop_front();
  }
}

void EventLog::Add(std::vector<WorkerEvent> events) {
  absl::MutexLock lock(mutex_);
  const auto time = now_().wall;
  // Following the clock keeps the numbers rising across a restart, with nothing stored.
  const auto microseconds = std::chrono::floor<std::chrono::microseconds>(time.time_since_epoch());
  sequence_ = std::max<uint64_t>(sequence_, microseconds.count());
  for (WorkerEvent& event : events) {
    event.sequence = ++sequence_;
    event.time = time;
    const bool is_of_members =
        event.kind == WorkerEventKind::kJoined || event.kind == WorkerEventKind::kLeft;
    Part& part = is_of_members ? of_members_ : of_rounds_;
    part.bytes += BytesOf(event);
    part.events.push_back(std::move(event));
  }
  of_members_.Trim(kMaxMemberEvents, kMaxEventBytes);
  of_rounds_.Trim(SIZE_MAX, kMaxEventBytes);
}

void EventLog::ForgetRounds() {
  absl::MutexLock lock(mutex_);
  of_rounds_.Trim(0, 0);
}

std::vector<WorkerEvent> EventLog::After(uint64_t sequence) const {
  const auto newer = [sequence](const std::deque<WorkerEvent>& events) {
    return std::ranges::subrange(
        std::ranges::upper_bound(events, sequence, {}, &WorkerEvent::sequence), events.end());
  };
  std::vector<WorkerEvent> events;
  absl::MutexLock lock(mutex_);
  std::ranges::merge(newer(of_members_.events), newer(of_rounds_.events),
                     std::back_inserter(events), {}, &WorkerEvent::sequence,
                     &WorkerEvent::sequence);
  return events;
}

}  // namespace gradwire::server
