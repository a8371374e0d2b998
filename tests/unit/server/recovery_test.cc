// Which checkpoints are kept, and which of them a rollback chooses.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "server/reduce/training/lineage.h"
#include "server/storage/retention.h"

namespace gradwire::server {
namespace {

// A model's checkpoints, as they would be on the disk.
struct KeptSeries {
  void Add(uint64_t version) {
    kept.push_back({++serial, version});
    std::vector<size_t> surplus = ChooseSurplus(kept, keep);
    std::ranges::sort(surplus, std::greater());
    for (const size_t index : surplus) kept.erase(kept.begin() + static_cast<ptrdiff_t>(index));
  }
  bool Has(uint64_t version) const {
    return std::ranges::count(kept, version, &Retained::version) > 0;
  }

  size_t keep = 8;
  uint64_t serial = 0;
  std::vector<Retained> kept;
};

TEST(RetentionTest, GoingBackBeforeAnyMomentLosesABoundedMultipleOfItsAge) {
  std::mt19937 random(1);
  KeptSeries series;
  std::vector<uint64_t> all;
  // A day of one checkpoint a minute.
  for (uint64_t version = 1; all.size() < 1440; version += 90 + random() % 20) {
    series.Add(all.emplace_back(version));
    ASSERT_EQ(series.kept.size(), std::min<size_t>(all.size(), 8));
    ASSERT_TRUE(series.Has(1) && series.Has(version));
    ASSERT_TRUE(all.size() < 2 || series.Has(all[all.size() - 2]));
    for (size_t i = 0; i + 2 < series.kept.size(); ++i) {
      const uint64_t age = version - series.kept[i].version;
      ASSERT_LE(age, 16 * (version - series.kept[i + 1].version)) << all.size();
    }
  }
}

TEST(RetentionTest, ShardsWhoseClocksDisagreeKeepVersionsInCommon) {
  std::mt19937 random(2);
  const CheckpointSchedule schedule{Seconds(60)};
  std::array<KeptSeries, 4> shards;
  std::array<double, 4> elapsed = {};
  for (KeptSeries& shard : shards) shard.Add(1);
  for (uint64_t version = 2; version < 50'000; ++version) {
    for (size_t i = 0; i < shards.size(); ++i) {
      // The pace is close to 64 versions in an interval, so the strides differ.
      elapsed[i] += 60.0 / 64 * std::uniform_real_distribution(0.9, 1.1)(random);
      const uint64_t since = version - shards[i].kept.back().version;
      if (!IsCommonCheckpoint(schedule, version, since, Seconds(elapsed[i]))) continue;
      shards[i].Add(version);
      elapsed[i] = 0;
    }
    if (version % 997 != 0) continue;
    const auto is_common = [&](const Retained& each) {
      return std::ranges::all_of(shards,
                                 [&](const auto& shard) { return shard.Has(each.version); });
    };
    ASSERT_GE(std::ranges::count_if(shards[0].kept, is_common), 5) << version;
  }
}

TEST(RetentionTest, WhatWouldUndoARollbackOutlivesAsManyCheckpointsAsAreKept) {
  KeptSeries series;
  for (uint64_t version = 1; version <= 1001; version += 10) series.Add(version);
  for (Retained& each : series.kept) each.undone = each.version > 600;
  for (uint64_t version = 1002; version < 1002 + 8 * 500; version += 500) {
    series.Add(version);
    EXPECT_TRUE(series.Has(1001) && series.Has(1));
  }
  for (uint64_t version = 6000; version < 50'000; version += 500) series.Add(version);
  EXPECT_FALSE(series.Has(1001));
}

TEST(RetentionTest, UnreadableCheckpointsAndRepeatsOfAVersionGoFirst) {
  const std::vector<Retained> kept = {{1, 1}, {2, 1}, {3, 0}, {4, 5}, {5, 6}, {6, 7}};
  EXPECT_EQ(ChooseSurplus(kept, 4), (std::vector<size_t>{0, 2}));
  EXPECT_EQ(ChooseSurplus(kept, 1).size(), 5);
}

// Round n makes version n + 1. There are checkpoints after rounds 0, 10, 20 and 30.
struct LineageTest : testing::Test {
  void NameOutlier(uint64_t round, const std::string& worker) {
    run.history.push_back(
        std::make_shared<RoundRecord>(RoundRecord{.number = round, .outliers = {worker}}));
  }
  // Returns the round of the newest candidate.
  std::optional<uint64_t> Default() const {
    std::vector<KeptCheckpoint> kept;
    for (const uint64_t round : {30, 20, 10, 0}) kept.push_back({{.version = {round + 1}}, round});
    JudgeCheckpoints(run, kept);
    const auto found = std::ranges::find(kept, true, &KeptCheckpoint::candidate);
    return found == kept.end() ? std::nullopt : std::optional(found->round);
  }

  RunSoFar run{.version = 35};
};

TEST_F(LineageTest, WithNoOutlierItIsTheNewestThatDiffersFromTheModel) {
  EXPECT_EQ(Default(), 30);
  run.version = 31;
  EXPECT_EQ(Default(), 20);
}

TEST_F(LineageTest, ItIsBeforeTheFirstOutlierOrTheFirstThatWasEvicted) {
  NameOutlier(3, "unlucky");
  NameOutlier(20, "bad");
  NameOutlier(25, "bad");
  EXPECT_EQ(Default(), 0);
  run.evicted = {"bad"};
  EXPECT_EQ(Default(), 10);
}

TEST_F(LineageTest, ARollbackSettlesTheOutliersBeforeItAndASecondOneGoesFurther) {
  NameOutlier(15, "bad");
  run.lineage = {{{11, 36}}, 34};
  run.version = 36;
  EXPECT_EQ(Default(), 0);
  run.version = 37;
  EXPECT_EQ(Default(), 10);
}

}  // namespace
}  // namespace gradwire::server
