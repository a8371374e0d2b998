// The cases that the model in queue_model_test.cc leaves out: bytes, memory, uploads in progress,
// and writes that a crash cuts short.
#include "server/storage/table_format.h"
#include "tests/unit/server/queue_fixture.h"

namespace gradwire::server {
namespace {

constexpr std::optional<Reason> kAdmitted;

TEST_F(QueueTest, AGroupThatHasBegunPassesTheProducersThatWait) {
  Open(4);
  ASSERT_EQ(PutInto("a", 3), kAdmitted);
  QueueProducer waiting(*queue_, {.group = "b", .group_size = 3}, {});
  EXPECT_EQ(ReasonOf(waiting.Admit()), Reason::kTableFull);
  EXPECT_EQ(PutInto("", 0), Reason::kTableFull);
  EXPECT_EQ(PutInto("a", 3), kAdmitted);
  EXPECT_EQ(PutInto("a", 3), kAdmitted);
  EXPECT_EQ(ReasonOf(waiting.Admit()), Reason::kTableFull);
  const auto consumer = Drain();
  EXPECT_TRUE(waiting.Admit().ok());
}

TEST_F(QueueTest, AGroupThatCanNeverFitIsRefused) {
  for (const bool drop_oldest : {false, true}) {
    Open(4, drop_oldest, 100);
    EXPECT_EQ(PutInto("a", 5), Reason::kTooLarge);
    EXPECT_EQ(PutInto("a", UINT64_MAX), Reason::kTooLarge);
    EXPECT_EQ(PutInto("a", 3, 60), kAdmitted);
    EXPECT_EQ(PutInto("a", 3, 41), Reason::kTooLarge);
    EXPECT_EQ(PutInto("a", 2, 1), Reason::kInvalidRequest);
    EXPECT_EQ(PutInto("a", 3, 39), kAdmitted);
    EXPECT_EQ(PutInto("a", 3, 1), kAdmitted);
    EXPECT_EQ(IdsOf(*Drain()).size(), 3);
  }
}

TEST_F(QueueTest, NewGroupsLeaveTheBytesThatOpenOnesNeed) {
  Open(100, false, 100);
  EXPECT_EQ(PutInto("a", 4, 10), kAdmitted);
  EXPECT_EQ(PutInto("b", 4, 10), kAdmitted);
  EXPECT_FALSE(queue_->HasRoom(10, 4));
  EXPECT_EQ(PutInto("c", 4, 10), Reason::kTableFull);
  EXPECT_EQ(PutInto("", 0, 21), Reason::kTableFull);
  for (const char* group : {"a", "b", "a", "b", "a", "b"})
    EXPECT_EQ(PutInto(group, 4, 10), kAdmitted);
  EXPECT_EQ(PutInto("", 0, 20), kAdmitted);
}

TEST_F(QueueTest, NewGroupsLeaveTheMemoryThatOpenOnesNeed) {
  Open(100);
  constexpr uint64_t kBytes = kTableMemory / 10;
  for (int item = 0; item < 4; ++item) {
    for (const char* group : {"a", "b"}) EXPECT_EQ(PutInto(group, 4, kBytes), std::nullopt);
    EXPECT_FALSE(queue_->HasRoom(kBytes, 4));
    if (item == 3) break;
    EXPECT_EQ(PutInto("c", 4, kBytes), Reason::kTableFull);
  }
  EXPECT_EQ(Drain()->entries().size(), 2);
}

TEST_F(QueueTest, GroupsWithLargerLaterItemsDoNotWaitForEachOther) {
  Open(100, false, 100);
  EXPECT_FALSE(queue_->HasRoom(60, 2));
  for (const uint64_t bytes : {1, 45})
    for (const char* group : {"a", "b"}) ASSERT_EQ(PutInto(group, 3, bytes), std::nullopt);
  EXPECT_EQ(PutInto("a", 3, 45), std::nullopt);

  // Now a drain can make room, and the other group outlasts any wait for that.
  const Bundle last = BundleOf({{"x", 0}}, 45);
  QueueProducer waiting(*queue_, {.group = "b", .group_size = 3}, *last.layout);
  EXPECT_EQ(ReasonOf(waiting.Admit()), Reason::kTableFull);
  Pass(2 * kTimeout);
  const auto consumer = Drain();
  ASSERT_TRUE(consumer->Settle(IdsOf(*consumer), {}).ok());
  ASSERT_TRUE(waiting.Admit().ok());
  ASSERT_TRUE(waiting.Add({}, last).ok());
  EXPECT_EQ(IdsOf(*Drain()).size(), 3);
}

TEST_F(QueueTest, TheRestOfADroppedGroupStaysOutOfTheNextOfItsName) {
  Open(3, true);
  for (const char* group : {"a", "b", "b", "b", "a", "a", "a", "a", "a"})
    ASSERT_EQ(PutInto(group, 3), std::nullopt);
  EXPECT_EQ(IdsOf(*Drain()), (std::vector<uint64_t>{7, 8, 9}));
  EXPECT_EQ(queue_->info().dropped_overflow, 6);
}

TEST_F(QueueTest, WhatASlowStageHasFinishedIsDroppedLast) {
  Open(3, true);
  for (int i = 0; i < 3; ++i) ASSERT_EQ(PutInto("", 0), std::nullopt);
  const auto stage = Drain({.max_items = 1, .fields = {.lacking = {"reward"}}});
  ASSERT_TRUE(Add(*stage, 1, BundleOf({{"reward", 1}})).ok());
  ASSERT_TRUE(stage->Settle(IdsOf(*stage), {}).ok());
  for (int i = 0; i < 2; ++i) ASSERT_EQ(PutInto("", 0), std::nullopt);
  EXPECT_EQ(IdsOf(*Drain()), (std::vector<uint64_t>{1, 4, 5}));
}

TEST_F(QueueTest, UploadsShareTheirGroupsPlacesAndLeaveNothingIfTheyBreak) {
  Open(2);
  const ItemInfo member{.group = "a", .group_size = 2};
  {
    QueueProducer first(*queue_, member, {});
    QueueProducer second(*queue_, member, {});
    QueueProducer third(*queue_, member, {});
    EXPECT_TRUE(first.Admit().ok());
    EXPECT_TRUE(second.Admit().ok());
    EXPECT_EQ(ReasonOf(third.Admit()), Reason::kTableFull);
    Pass(3 * kTimeout);
    EXPECT_EQ(ReasonOf(third.Admit()), Reason::kTableFull);
  }
  EXPECT_TRUE(queue_->HasRoom(0, 2));
  EXPECT_EQ(tables_->memory().used(), 0);
}

TEST_F(QueueTest, ARetryThatOvertakesItsFirstAttemptCompletesTheGroupOnce) {
  Open(4);
  ASSERT_EQ(PutInto("a", 2), kAdmitted);
  {
    const Bundle bundle = BundleOf({{"x", 1}});
    QueueProducer first(*queue_, {.group = "a", .group_size = 2}, *bundle.layout);
    QueueProducer retry(*queue_, {.group = "a", .group_size = 2}, *bundle.layout);
    ASSERT_TRUE(first.Admit().ok());
    ASSERT_TRUE(retry.Admit().ok());
    const uint64_t id = retry.Add({"w", "1"}, bundle).value().first_id;
    EXPECT_EQ(first.Add({"w", "1"}, bundle).value().first_id, id);
  }
  EXPECT_EQ(queue_->info().added, 2);
  EXPECT_EQ(queue_->info().incomplete, 0);
  EXPECT_TRUE(queue_->HasRoom(0, 2));
  EXPECT_FALSE(queue_->HasRoom(0, 3));
}

TEST_F(QueueTest, AStageCanAddToAQueueThatHasFilledTheMemory) {
  Open(100'000, false, 0, true);
  while (PutInto("", 0, 1 << 20) == kAdmitted) continue;
  while (PutInto("", 0, 1) == kAdmitted) continue;
  const uint64_t full = tables_->memory().used();
  const DrainFilter one{.max_items = 1, .fields = {.lacking = {"r"}}};
  {
    const auto stage = Drain(one);
    const uint64_t id = IdsOf(*stage).at(0);
    EXPECT_TRUE(Add(*stage, id, BundleOf({{"r", 1}}, kTableMemory / 16)).ok());
    EXPECT_EQ(ReasonOf(Add(*stage, id, BundleOf({{"s", 1}}, kTableMemory / 8))),
              Reason::kTableFull);
  }
  EXPECT_EQ(tables_->memory().used(), full);
  {
    const auto stage = Drain(one);
    const std::vector<uint64_t> ids = IdsOf(*stage);
    EXPECT_TRUE(Add(*stage, ids.at(0), BundleOf({{"r", 7}}, kTableMemory / 16)).ok());
    EXPECT_TRUE(stage->Settle(ids, {}).ok());
  }
  const uint64_t used = tables_->memory().used();
  EXPECT_GT(used, kTableMemory);
  EXPECT_FALSE(queue_->HasRoom(0, 0));
  Restart();
  EXPECT_EQ(tables_->memory().used(), used);
  const auto consumer = Drain({.fields = {.having = {"r"}}});
  EXPECT_EQ(FieldsOf(consumer->entries().at(0).items.at(0)), (Fields{{"x", 0}, {"r", 7}}));
  EXPECT_TRUE(consumer->Settle(IdsOf(*consumer), {}).ok());
  EXPECT_LT(tables_->memory().used(), full);
}

TEST_F(QueueTest, AnAliasKeepsItsValuesWhenItsOwnerIsReplaced) {
  Open(1);
  auto layout = std::make_shared<Layout>();
  ASSERT_TRUE(layout->Add({"x", DataType::kUInt8, {1}}).ok());
  ASSERT_TRUE(layout->Add({"tied", DataType::kUInt8, {1}, "x"}).ok());
  const Bundle bundle = queue_->Allocate(layout);
  *bundle.tensors[0] = std::byte{5};
  const uint64_t id = Put({}, bundle).value().first_id;
  const auto stage = Drain({.fields = {.lacking = {"r"}}});
  ASSERT_TRUE(Add(*stage, id, BundleOf({{"r", 1}, {"x", 2}})).ok());
  ASSERT_TRUE(stage->Settle({&id, 1}, {}).ok());
  EXPECT_EQ(FieldsOf(Drain()->entries().at(0).items.at(0)),
            (Fields{{"tied", 5}, {"r", 1}, {"x", 2}}));
}

TEST_F(QueueTest, ACrashWhileAGroupsFieldsAreWrittenLeavesAllOrNone) {
  constexpr uint64_t kBytes = 3 << 20;
  constexpr int kBatches = 5;
  Open(2, false, 0, true);
  ASSERT_EQ(PutInto("a", 2), kAdmitted);
  ASSERT_EQ(PutInto("a", 2), kAdmitted);
  const std::vector<uint64_t> ids = IdsOf(*Drain());
  const Bundle fields = BundleOf({{"r", 1}}, kBytes);
  const std::vector<Journal::Addition> additions = {{ids.at(0), 0, fields}, {ids.at(1), 0, fields}};
  // Runs `use` on the database of a server that has stopped.
  const auto with_database = [&](absl::FunctionRef<void(rocksdb::DB&)> use) {
    Stop();
    std::unique_ptr<rocksdb::DB> database;
    ASSERT_TRUE(rocksdb::DB::Open({}, folder_, &database).ok());
    use(*database);
  };
  for (int written = 1; written <= kBatches; ++written) {
    with_database([&](rocksdb::DB& database) {
      table_format::Batch batch;
      int batches = 0;
      const auto spill = [&] {
        EXPECT_TRUE(++batches > written || database.Write({}, &batch).ok());
        batch.Clear();
      };
      table_format::AddFields(batch, "q", additions, spill);
      spill();
      EXPECT_EQ(batches, kBatches);
    });
    Restart();
    EXPECT_EQ(queue_->info().size_bytes, written < kBatches ? 2 : 2 + 2 * kBytes);
  }
  EXPECT_TRUE(Drain({.fields = {.having = {"r"}}})->Settle(ids, {}).ok());
  with_database([](rocksdb::DB& database) {
    const std::unique_ptr<rocksdb::Iterator> next(database.NewIterator({}));
    next->Seek("q/e");
    EXPECT_FALSE(next->Valid() && next->key().starts_with("q/e"));
  });
}

}  // namespace
}  // namespace gradwire::server
