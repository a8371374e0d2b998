#include <numeric>
#include <set>

#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

using TableTest = ServerTest;

std::vector<float> FirstValues(const Loan& loan) {
  std::vector<float> values;
  for (const Item& item : loan.items()) values.push_back(item.tensors.at(0).values<float>()[0]);
  return values;
}

TEST_F(TableTest, ALoanGivesBackWhatItDidNotAcknowledge) {
  const Queue queue = client_.OpenQueue("q", {.capacity = 3}).value();
  for (const float value : {1.0F, 2.0F, 3.0F}) {
    ASSERT_TRUE(queue.Put(OneTensor(value, 600'000).sources(), {.metadata = {{"k", "v"}}}).ok());
  }
  EXPECT_FALSE(queue.HasRoom().value());
  EXPECT_EQ(ReasonOf(queue.Put({}).status()), Reason::kTableFull);
  {
    Loan loan = queue.Drain().value();
    EXPECT_EQ(loan.items().at(2).metadata.at("k"), "v");
    EXPECT_TRUE(loan.Ack({&loan.items().at(1).id, 1}).ok());
  }
  Loan again = client_.OpenQueue("q")->Drain({.min_items = 8, .wait = Seconds(0.05)}).value();
  EXPECT_EQ(FirstValues(again), (std::vector<float>{1, 3}));
  EXPECT_EQ(again.items().at(0).deliveries, 2);
  EXPECT_TRUE(again.Ack().ok());
  EXPECT_EQ(client_.ListTables()->at(0).removed, 3);
  EXPECT_TRUE(queue.Drain()->Ack().ok());
}

TEST_F(TableTest, AnItemThatKeepsFailingIsSetAsideAndAReleasedOneIsNot) {
  const Queue queue = client_.OpenQueue("q", {.capacity = 1}).value();
  const uint64_t id = queue.Put(OneTensor(1).sources()).value().first_id;
  for (int i = 0; i < 8; ++i) ASSERT_TRUE(queue.Drain()->Release({&id, 1}).ok());
  for (int i = 0; i < 5; ++i) {
    Loan loan = queue.Drain().value();
    ASSERT_EQ(loan.items().size(), 1);
    ASSERT_TRUE(loan.Close().ok());
  }
  EXPECT_TRUE(queue.Drain()->items().empty());
  EXPECT_EQ(client_.ListTables()->at(0).set_aside, 1);
  EXPECT_EQ(queue.Drain({.set_aside = true})->items().at(0).id, id);
}

TEST_F(TableTest, AnAcknowledgementAfterTheLeaseFails) {
  const Queue queue = client_.OpenQueue("q", {.capacity = 1}).value();
  ASSERT_TRUE(queue.Put(OneTensor(1).sources()).ok());
  Loan late = queue.Drain({.lease = Seconds(6)}).value();
  EXPECT_EQ(queue.Drain({.wait = Seconds(60)})->items().size(), 1);
  EXPECT_EQ(ReasonOf(late.Ack()), Reason::kLeaseExpired);
  EXPECT_EQ(ReasonOf(client_.OpenReplay("q").status()), Reason::kSettingsConflict);
  EXPECT_TRUE(client_.DeleteTable("q").ok());
  EXPECT_EQ(ReasonOf(queue.Info().status()), Reason::kTableNotFound);
}

TEST_F(TableTest, AStageScoresAGroupAndAConsumerCollatesIt) {
  const Queue queue = client_.OpenQueue("q", {.capacity = 4, .group_timeout = Seconds(60)}).value();
  EXPECT_EQ(std::get<QueueSettings>(queue.Info()->settings.kind).group_timeout, Seconds(60));
  const std::vector<int32_t> tokens = {1, 2, 3};
  for (const size_t length : {3, 3, 1}) {
    const std::span some = std::span(tokens).first(length);
    const PutOptions options{
        .group = "p", .group_size = 2, .request_id = absl::StrCat("p-", length)};
    EXPECT_TRUE(queue.Drain()->items().empty());
    ASSERT_TRUE(
        queue.Put({{View("tokens", {length}, some), View("more", {3}, tokens)}}, options).ok());
  }
  EXPECT_TRUE(queue.HasRoom(0, {}, 2).value());
  EXPECT_FALSE(queue.HasRoom(0, {}, 3).value());
  EXPECT_TRUE(queue.Drain({.having = {"w"}})->items().empty());

  Loan stage = queue.Drain({.lacking = {"w"}, .fields = {{"tokens"}}}).value();
  for (const Item& item : stage.items()) {
    ASSERT_EQ(item.tensors.size(), 1);
    const OneTensor score(static_cast<float>(item.tensors[0].spec.shape[0]), 900'000);
    ASSERT_TRUE(stage.AddFields(item.id, score.sources()).ok());
  }
  EXPECT_EQ(ReasonOf(stage.AddFields(1, {})), Reason::kInvalidRequest);
  ASSERT_TRUE(stage.Ack().ok());

  Loan loan = queue.Drain({.fields = {{"w", "tokens"}}, .newest_first = true}).value();
  ASSERT_EQ(loan.groups().size(), 1);
  EXPECT_EQ(loan.items().at(1).group, "p");
  const std::array<int32_t, 1> pad = {-1};
  const Collated batch =
      Collate(loan.groups()[0], {.pad = {View("tokens", {}, pad)}, .left = {"tokens"}}).value();
  EXPECT_EQ(batch.tensors.at(0).spec.shape, (Shape{2, 3}));
  EXPECT_TRUE(
      std::ranges::equal(batch.tensors[0].values<int32_t>(), std::array{1, 2, 3, -1, -1, 1}));
  EXPECT_TRUE(std::ranges::equal(batch.masks.at(0).values<bool>(),
                                 std::array{true, true, true, false, false, true}));
  EXPECT_EQ(batch.tensors.at(1).values<float>().front(), 3);
  EXPECT_EQ(batch.tensors.at(1).values<float>().back(), 1);
  EXPECT_EQ(ReasonOf(loan.AddFields(loan.items()[0].id, OneTensor(1).sources())),
            Reason::kInvalidRequest);
  EXPECT_FALSE(loan.Ack().ok());
  EXPECT_TRUE(queue.Drain({.wait = Seconds(60)})->Ack().ok());
  EXPECT_EQ(queue.Info()->removed, 2);
}

TEST_F(TableTest, CollatePadsOnTheRightAndRefusesItemsThatDiffer) {
  const Queue queue = client_.OpenQueue("q", {.capacity = 9}).value();
  const std::vector<float> values = {1, 2, 3, 4};
  const auto put = [&](const char* name, const Shape& shape, size_t count) {
    const std::span all(values);
    ASSERT_TRUE(
        queue.Put({{View(name, shape, all.first(count)), View("r", {}, all.last(1))}}).ok());
  };
  put("y", {1, 2}, 2);
  put("x", {0, 2}, 0);
  put("x", {1, 2}, 2);
  put("x", {2, 2}, 4);
  put("x", {1, 4}, 4);
  const Loan loan = queue.Drain().value();
  const std::span<const Item> items = loan.items();
  const Collated batch = Collate(items.subspan(1, 3)).value();
  EXPECT_TRUE(std::ranges::equal(batch.tensors.at(0).values<float>(),
                                 std::array<float, 12>{0, 0, 0, 0, 1, 2, 0, 0, 1, 2, 3, 4}));
  ASSERT_EQ(batch.masks.size(), 1);
  EXPECT_TRUE(std::ranges::equal(batch.masks[0].values<bool>(),
                                 std::array{false, false, true, false, true, true}));
  EXPECT_EQ(batch.tensors.at(1).spec.shape, Shape{3});
  EXPECT_TRUE(Collate({})->tensors.empty());
  EXPECT_EQ(ReasonOf(Collate(items.first(2)).status()), Reason::kTensorMismatch);
  EXPECT_EQ(ReasonOf(Collate(items.last(2)).status()), Reason::kTensorMismatch);
  EXPECT_EQ(ReasonOf(Collate(items.last(1), {.pad = {View("x", {4}, values)}}).status()),
            Reason::kTensorMismatch);
  EXPECT_EQ(ReasonOf(Collate(items.last(1), {.left = {"z"}}).status()), Reason::kInvalidRequest);
}

TEST_F(TableTest, PrioritiesAndIdsMayFillSeveralMessages) {
  constexpr uint64_t kRows = 600'000;
  const Replay replay = client_.OpenReplay("r", {.capacity = kRows, .alpha = 1}).value();
  std::vector<uint64_t> ids(kRows);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<double> priorities(kRows);
  priorities.back() = 1;
  const uint64_t first = replay.Put({{View("n", {kRows}, ids)}}, priorities).value().first_id;
  const Batch batch = replay.Sample(40'000, {.beta = 1}).value();
  EXPECT_EQ(batch.ids, std::vector(40'000, first + kRows - 1));
  EXPECT_EQ(batch.tensors.at(0).values<uint64_t>().back(), kRows - 1);

  std::iota(ids.begin(), ids.end(), first);
  std::ranges::reverse(priorities);
  EXPECT_EQ(replay.UpdatePriorities(ids, priorities).value(), 0);
  EXPECT_EQ(replay.Sample(3)->ids, std::vector(3, first));
}

TEST_F(TableTest, AWriterFeedsBatches) {
  const Replay replay = client_.OpenReplay("r", {.capacity = 9, .alpha = 1}).value();
  Batches batches(replay, 200, {.min_size = 5, .seed = 1});
  {
    ReplayWriter writer(replay, 3);
    for (const float value : {1.0F, 2.0F, 3.0F, 4.0F}) {
      ASSERT_TRUE(writer.Add(OneTensor(value, 2).sources()).ok());
    }
    EXPECT_EQ(replay.Info()->size, 3);
    EXPECT_EQ(ReasonOf(writer.Add(OneTensor(9, 3).sources())), Reason::kTensorMismatch);
    ASSERT_TRUE(writer.Add(OneTensor(5, 2).sources(), 0).ok());
  }
  const Batch batch = batches.Next().value();
  const std::span values = batch.tensors.at(0).values<float>();
  EXPECT_EQ(batch.tensors.at(0).spec.shape, (Shape{200, 2}));
  EXPECT_EQ(std::set(values.begin(), values.end()), (std::set<float>{1, 2, 3, 4}));
  EXPECT_EQ(batches.Next()->ids, replay.Sample(200, {.seed = 2})->ids);
  // One whose sample is waiting can be destroyed.
  const Batches blocked(replay, 1, {.min_size = 9, .wait = Seconds(1e6)});
}

TEST_F(TableTest, AnAddThatFailsHasNotTakenItsRow) {
  ReplayWriter writer(client_.OpenReplay("r", {.capacity = 9}).value(), 1);
  ASSERT_TRUE(client_.DeleteTable("r").ok());
  EXPECT_TRUE(writer.Add(OneTensor(1).sources()).ok());
  EXPECT_EQ(ReasonOf(writer.Add(OneTensor(2).sources())), Reason::kTableNotFound);
  const Replay replay = client_.OpenReplay("r", {.capacity = 9}).value();
  EXPECT_TRUE(writer.Add(OneTensor(2).sources()).ok());
  EXPECT_EQ(replay.Info()->size, 2);
}

TEST_F(TableTest, AWriterGivesUpRowsThatTheReplayCanNeverTake) {
  const Replay replay = client_.OpenReplay("r", {.capacity = 9}).value();
  ASSERT_TRUE(ReplayWriter(replay, 1).Add(OneTensor(1, 2).sources()).ok());
  ReplayWriter writer(replay, 1);
  EXPECT_EQ(ReasonOf(writer.Add({})), Reason::kInvalidRequest);
  EXPECT_EQ(ReasonOf(writer.Add(OneTensor(2, 3).sources())), Reason::kTensorMismatch);
  EXPECT_TRUE(writer.Add(OneTensor(3, 2).sources()).ok());
  EXPECT_EQ(replay.Info()->size, 2);
}

}  // namespace
}  // namespace gradwire
