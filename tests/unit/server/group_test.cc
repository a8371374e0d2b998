#include "tests/unit/server/rules_fixture.h"

namespace gradwire::server {
namespace {

class GroupTest : public RulesTest {
 protected:
  AnswerFuture Reduce(const RequestId& who, float value, Group::Order order) {
    const AnswerFuture answer;
    const std::shared_ptr<Group> group = reducers_->FindGroup("g").value();
    Upload(group->Admit(std::move(order), {.who = {who}}, {answer.promise()}).value(), value);
    WaitFor(group->Describe()).IgnoreError();
    return answer;
  }

  static Group::Order AtStep(uint64_t step, RoundPolicy policy = {.size = 2}) {
    return {.policy = policy, .request = {.step = step}};
  }

  float ResultOf(const AnswerFuture& answer) {
    const std::optional<BundleView> tensors = WaitFor(answer).value().tensors;
    // An answer may come while the round is still being computed. This waits for the rest.
    WaitFor(reducers_->FindGroup("g").value()->Describe()).IgnoreError();
    return tensors ? ValueOf(*tensors->bundle) : NAN;
  }
};

TEST_F(GroupTest, CallersMeetByTag) {
  const AnswerFuture x = Reduce({"a"}, 1, {"x", {.size = 2}});
  const AnswerFuture y = Reduce({"a"}, 10, {"y", {.size = 2}});
  EXPECT_EQ(ResultOf(Reduce({"b"}, 30, {"y", {.size = 2}})), 20);
  EXPECT_FALSE(x.ready());
  EXPECT_EQ(ResultOf(Reduce({"b"}, 3, {"x", {.size = 2}})), 2);
  EXPECT_EQ(ResultOf(x) + ResultOf(y), 22);
}

TEST_F(GroupTest, ALateCallerGetsItsOwnStepUntilThatResultExpires) {
  const AnswerFuture alone = Reduce({"a"}, 1, AtStep(1, {.size = 2, .min_size = 1}));
  PassTimeout();
  EXPECT_EQ(OutcomeOf(alone), Outcome::kApplied);
  EXPECT_EQ(ResultOf(Reduce({"b"}, 9, AtStep(1))), 1);
  PassTimeout();
  EXPECT_EQ(RefusalOf(Reduce({"c"}, 9, AtStep(1))), Reason::kResultGone);
}

TEST_F(GroupTest, ALaterStepEndsTheRoundThatItsCallerSkipped) {
  const AnswerFuture behind = Reduce({"a"}, 1, AtStep(1));
  const AnswerFuture ahead = Reduce({"b"}, 2, AtStep(2));
  EXPECT_EQ(RefusalOf(behind), Reason::kResultGone);
  EXPECT_EQ(ResultOf(Reduce({"a"}, 2, AtStep(2))), 2);
}

TEST_F(GroupTest, TheFirstRoundAfterARestartWaitsForWorkersThatAreNotBackYet) {
  const std::shared_ptr<Group> group = reducers_->FindGroup("g").value();
  group->NoteRestart();
  ASSERT_TRUE(group->roster().Join("a").ok());
  const AnswerFuture first = Reduce({"a"}, 1, AtStep(1, {.size = 0}));
  EXPECT_FALSE(first.ready());
  time_ = time_.load() + kRejoinWithin;
  reducers_->Review();
  EXPECT_EQ(ResultOf(first), 1);
  EXPECT_TRUE(Reduce({"a"}, 2, AtStep(2, {.size = 0})).ready());
}

TEST_F(GroupTest, RefusesAnotherPolicyThanTheOpenRounds) {
  const AnswerFuture first = Reduce({"a"}, 1, AtStep(1));
  EXPECT_EQ(RefusalOf(Reduce({"b"}, 1, AtStep(1, {.size = 3}))), Reason::kSettingsConflict);
}

TEST_F(GroupTest, IsForgottenOnlyOnceItsAbandonedRoundHasExpired) {
  Reduce({"a"}, 1, AtStep(1));
  EXPECT_EQ(ReasonOf(reducers_->FindGroup("other").status()), Reason::kLimitExceeded);
  PassTimeout();
  executor_.Finish();
  EXPECT_TRUE(reducers_->FindGroup("other").ok());
  EXPECT_EQ(memory_.charged(), 0);
}

}  // namespace
}  // namespace gradwire::server
