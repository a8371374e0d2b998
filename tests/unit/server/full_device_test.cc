// The rules on an aggregator whose memory runs out, as a GPU's does.
#include "common/codec/sum.h"
#include "server/reduce/sweep.h"
#include "tests/unit/server/rules_fixture.h"

namespace gradwire::server {
namespace {

// Counts down with each slice that is summed, and memory runs out at 0.
std::atomic<int> slices_until_full = -1;

double SumUnlessFull(std::span<const Addend> addends, float divisor, size_t count, float* sum) {
  if (slices_until_full-- == 0) throw DeviceFull("out of memory");
  return WeightedSum(addends, divisor, count, sum);
}

class FullDeviceTest : public RulesTest {
 protected:
  explicit FullDeviceTest(bool emulates = true)
      : RulesTest({.allocate =
                       [this](size_t size) {
                         if (full_) throw DeviceFull("out of memory");
                         return memory_.pool().Allocate(size);
                       },
                   .sum = SumUnlessFull,
                   .emulate_device_memory = emulates}) {}

  absl::Status Configure(Algorithm algorithm, double clip_norm = 0) {
    const ParameterGroup group{.all_remaining = true, .algorithm = algorithm, .learning_rate = 1};
    return WaitFor(trainer_->Configure({{group}, {.size = 1}, {}, clip_norm}, /*replace=*/true))
        .status();
  }
  absl::Status StepByOne() { return WaitFor(Step(*trainer_, {"a"}, 1, Reply::kNone)).status(); }
  float Weight() const { return ValueOf(*trainer_->model().current()->bundle); }

  std::atomic<bool> full_ = false;
  const std::shared_ptr<Trainer> trainer_ = PushModel();
};

TEST_F(FullDeviceTest, RefusesNewSettingsAndTrainsOnWithTheOld) {
  ASSERT_TRUE(Configure(Sgd{.momentum = 0.5}).ok());
  ASSERT_TRUE(StepByOne().ok());
  full_ = true;
  EXPECT_EQ(ReasonOf(Configure(Adam{})), Reason::kDeviceFull);
  ASSERT_TRUE(StepByOne().ok());
  EXPECT_EQ(Weight(), -2.5);
}

TEST_F(FullDeviceTest, FailsOneRoundAndChangesNothing) {
  ASSERT_TRUE(Configure(Sgd{.momentum = 0.5}, /*clip_norm=*/1000).ok());
  ASSERT_TRUE(StepByOne().ok());
  full_ = true;
  EXPECT_EQ(ReasonOf(StepByOne()), Reason::kDeviceFull);
  full_ = false;
  ASSERT_TRUE(StepByOne().ok());
  EXPECT_EQ(Weight(), -2.5);
}

TEST(LostDeviceDeathTest, EndsTheProcessSoThatItIsRestarted) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto fail = [] { throw DeviceLost("an illegal memory access"); };
  EXPECT_EXIT(CatchAsStatus(fail).IgnoreError(), testing::ExitedWithCode(3), "");
}

// The hook that sums is used only on the host's own memory.
class FullHostTest : public FullDeviceTest {
 protected:
  FullHostTest() : FullDeviceTest(/*emulates=*/false) {}
};

TEST_F(FullHostTest, AStepThatRunsOutOfMemoryHalfWayStillCountsOnce) {
  ASSERT_TRUE(Configure(Sgd{.momentum = 0.5}).ok());
  ASSERT_TRUE(StepByOne().ok());
  slices_until_full = 2;
  ASSERT_TRUE(StepByOne().ok());
  EXPECT_LT(slices_until_full, 0);
  ASSERT_TRUE(StepByOne().ok());
  EXPECT_EQ(Weight(), -4.25);
}

}  // namespace
}  // namespace gradwire::server
