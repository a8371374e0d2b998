#include "server/reduce/round/event_log.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "common/base/limits.h"
#include "server/weights/readers.h"

namespace gradwire::server {
namespace {

using std::chrono::minutes;
using WallTime = std::chrono::system_clock::time_point;

TEST(EventLogTest, RoundsEvictOnlyOlderRounds) {
  MemoryBudget memory(kMiB);
  EventLog log(memory, [] { return Moment{}; });
  log.Add({{.worker = "first", .kind = WorkerEventKind::kJoined}});
  constexpr uint64_t kRounds = 50'000;
  for (uint64_t round = 1; round <= kRounds; ++round) log.Add({{.worker = "a", .round = round}});

  const std::vector<WorkerEvent> events = log.After(0);
  EXPECT_GT(events.size(), 9'000);
  EXPECT_LT(events.size(), 12'000);
  EXPECT_EQ(events.front().worker, "first");
  EXPECT_EQ(events.back().round, kRounds);
  EXPECT_EQ(std::ranges::adjacent_find(events, std::greater_equal(), &WorkerEvent::sequence),
            events.end());
}

TEST(EventLogTest, KeepsTheLast1024JoinsInOrderWhenTheClockGoesBack) {
  MemoryBudget memory(kMiB);
  WallTime now = WallTime() + minutes(5000);
  EventLog log(memory, [&] { return Moment{.wall = now -= minutes(1)}; });
  for (int i = 0; i < 2000; ++i)
    log.Add({{.worker = std::to_string(i), .kind = WorkerEventKind::kJoined}});

  const std::vector<WorkerEvent> events = log.After(0);
  ASSERT_EQ(events.size(), 1024);
  EXPECT_EQ(log.After(events[1022].sequence).at(0).worker, "1999");
}

TEST(ReadersTest, ForgetsTheLongestSilentFirstAndListsOnlyRecentOnes) {
  MemoryBudget memory(kMiB);
  Readers readers(memory);
  const WallTime start;
  readers.Note({"silent", 1, start});
  for (int i = 0; i < 1023; ++i) readers.Note({std::to_string(i), 1, start + minutes(1)});
  readers.Note({"newest", 2, start + minutes(5)});

  const std::vector<ModelReader> all = readers.List(start + minutes(5));
  EXPECT_EQ(all.size(), 1024);
  EXPECT_EQ(std::ranges::count(all, "silent", &ModelReader::worker), 0);
  EXPECT_EQ(readers.List(start + minutes(12)).size(), 1);
}

}  // namespace
}  // namespace gradwire::server
