#include <gtest/gtest.h>

#include "server/storage/checkpoint_folder.h"
#include "tests/unit/server/failing_disk.h"

namespace gradwire::server {
namespace {

// Its weights and its optimizer's state both hold its version's number.
Checkpoint CheckpointAt(uint64_t number) {
  const auto read = [number](size_t /*index*/, uint64_t /*offset*/, size_t size, std::byte* to) {
    std::memcpy(to, &number, size);
  };
  return {.model = {{.name = "m", .version = {number, "e"}, .id = "i"}},
          .weights = {1, [](size_t) { return TensorSpec{"w", DataType::kUInt64}; }, read},
          .optimizer = {1, [](size_t) { return TensorSpec{"step/w", DataType::kUInt64}; }, read}};
}

uint64_t ValueOf(const TensorList& tensors) {
  uint64_t value = 0;
  tensors.read(0, 0, sizeof value, reinterpret_cast<std::byte*>(&value));
  return value;
}

// Whether the disk fails only once, and whether a power cut keeps names that were not synced.
using CheckpointTest = testing::TestWithParam<std::tuple<bool, bool>>;

TEST_P(CheckpointTest, WhereverTheDiskFailsWhatWasSavedComesBackWhole) {
  const auto [once, keep_names] = GetParam();
  int calls = 0;
  for (bool failed = true; failed; ++calls) {
    SCOPED_TRACE(calls);
    FailingDisk disk;
    CheckpointFolder folder(disk, "/", 2);
    disk.FailAfter(calls, once);
    uint64_t saved = 0;
    for (uint64_t number = 1; number <= 4; ++number) {
      if (folder.Add(CheckpointAt(number)).ok()) saved = number;
    }
    EXPECT_TRUE(!once || saved >= 3);
    failed = disk.has_failed();
    disk.CutPower(keep_names);
    disk.Mend();

    ASSERT_TRUE(folder.ListModels().ok());
    const auto found = folder.Open("m").value();
    const uint64_t number = found ? found->checkpoint.model.info.version.number : 0;
    EXPECT_GE(number, saved);
    EXPECT_TRUE(disk.List("/damaged")->empty());
    if (!found) continue;
    EXPECT_EQ(ValueOf(found->checkpoint.weights), number);
    EXPECT_EQ(ValueOf(found->checkpoint.optimizer), number);
    EXPECT_TRUE(folder.Add(CheckpointAt(5)).ok());
    EXPECT_LE(disk.List("/models/m")->size(), 2);
  }
  EXPECT_GT(calls, 80);
}

// Like CheckpointAt, with a second tensor of weights that never changes.
constexpr size_t kFrozenBytes = 200'000;
Checkpoint FrozenCheckpointAt(uint64_t number) {
  Checkpoint checkpoint = CheckpointAt(number);
  const TensorList own = checkpoint.weights;
  checkpoint.weights = {2,
                        [own](size_t i) {
                          return i == 0 ? own.spec(0)
                                        : TensorSpec{"frozen", DataType::kUInt8, {kFrozenBytes}};
                        },
                        [own](size_t i, uint64_t offset, size_t size, std::byte* to) {
                          std::memset(to, 7, size);
                          if (i == 0) own.read(0, offset, size, to);
                        }};
  return checkpoint;
}

TEST_P(CheckpointTest, WhereverTheDiskFailsCheckpointsThatShareFilesComeBackWhole) {
  const auto [once, keep_names] = GetParam();
  for (int calls = 0, failed = 1; failed != 0; ++calls) {
    SCOPED_TRACE(calls);
    FailingDisk disk;
    CheckpointFolder folder(disk, "/", 1);
    StoredWeights stored;
    ASSERT_TRUE(folder.Add(FrozenCheckpointAt(1), &stored).ok());
    disk.FailAfter(calls, once);
    uint64_t saved = 1;
    for (uint64_t number = 2; number <= 4; ++number) {
      if (folder.Add(FrozenCheckpointAt(number), &stored).ok()) saved = number;
    }
    failed = disk.has_failed() ? 1 : 0;
    EXPECT_TRUE(failed != 0 || stored.files.size() == 2);
    disk.CutPower(keep_names);
    disk.Mend();

    const auto found = folder.Open("m").value();
    if (!found) FAIL() << "the model is gone";
    const Checkpoint& checkpoint = found->checkpoint;
    EXPECT_GE(checkpoint.model.info.version.number, saved);
    EXPECT_EQ(ValueOf(checkpoint.weights), checkpoint.model.info.version.number);
    std::byte last{};
    checkpoint.weights.read(1, kFrozenBytes - 1, 1, &last);
    EXPECT_EQ(last, std::byte{7});
  }
}

TEST_P(CheckpointTest, ACrashNeverPassesForACleanStopAndADeletionIsWhole) {
  const auto [once, keep_names] = GetParam();
  for (int calls = 0, failed = 1; failed != 0; ++calls) {
    SCOPED_TRACE(calls);
    FailingDisk disk;
    CheckpointFolder folder(disk, "/", 2);
    ASSERT_TRUE(folder.Add(CheckpointAt(1)).ok());
    ASSERT_TRUE(folder.MarkCleanStop(folder.Add(CheckpointAt(2)).value(), "e").ok());
    disk.FailAfter(calls, once);
    const bool served = folder.Open("m").ok();
    const bool removed = served && (folder.Remove("m").ok() || folder.Remove("m").ok());
    failed = disk.has_failed() ? 1 : 0;
    disk.CutPower(keep_names);
    disk.Mend();

    const auto found = folder.Open("m").value();
    EXPECT_TRUE(found ? !removed : served);
    if (!found) continue;
    EXPECT_EQ(ValueOf(found->checkpoint.weights), 2);
    EXPECT_FALSE(served && found->epoch.has_value());
  }
}

TEST(CheckpointReadTest, AReadThatFailsOnceNeverRollsAModelBack) {
  int calls = 0;
  for (bool failed = true; failed; ++calls) {
    SCOPED_TRACE(calls);
    FailingDisk disk;
    CheckpointFolder folder(disk, "/", 2);
    ASSERT_TRUE(folder.Add(CheckpointAt(1)).ok() && folder.Add(CheckpointAt(2)).ok());
    disk.FailAfter(calls, /*once=*/true);
    const auto first = folder.Open("m");
    failed = disk.has_failed();
    disk.Mend();
    const auto found = first.ok() ? *first : folder.Open("m").value();
    if (!found) FAIL() << "the model is gone";
    EXPECT_EQ(ValueOf(found->checkpoint.weights), 2);
    EXPECT_TRUE(disk.List("/damaged")->empty());
  }
  EXPECT_GT(calls, 15);
}

INSTANTIATE_TEST_SUITE_P(Disk, CheckpointTest, testing::Combine(testing::Bool(), testing::Bool()));

}  // namespace
}  // namespace gradwire::server
