#include "tests/unit/server/rules_fixture.h"

namespace gradwire::server {
namespace {

class TrainerTest : public RulesTest {
 protected:
  // With plain SGD at a rate of 1, the weights are minus the sum of the rounds' means.
  void Configure(RoundPolicy round) {
    const Training training{{{.all_remaining = true, .learning_rate = 1}}, round};
    ASSERT_TRUE(WaitFor(trainer_->Configure(training, /*replace=*/true)).ok());
  }
  float Weight() const { return ValueOf(*trainer_->model().current()->bundle); }

  const std::shared_ptr<Trainer> trainer_ = PushModel();
};

TEST_F(TrainerTest, StepsOnTheMeanWhenTheRoundIsFull) {
  Configure({.size = 2});
  const AnswerFuture first = Step(*trainer_, {"a"}, 1);
  EXPECT_FALSE(first.ready());
  EXPECT_EQ(OutcomeOf(Step(*trainer_, {"b"}, 3)), Outcome::kApplied);
  EXPECT_EQ(OutcomeOf(first), Outcome::kApplied);
  EXPECT_EQ(Weight(), -2);
}

TEST_F(TrainerTest, CountsNeitherARepeatNorAStaleGradient) {
  Configure({.size = 1});
  for (int i = 0; i < 2; ++i)
    EXPECT_EQ(OutcomeOf(Step(*trainer_, {"a", "id"}, 1)), Outcome::kApplied);
  EXPECT_EQ(OutcomeOf(Step(*trainer_, {"a"}, 1, Reply::kWait, Version{1, "other"})),
            Outcome::kStale);
  EXPECT_EQ(Weight(), -1);
}

TEST_F(TrainerTest, ATimeoutFailsThoseWhoWaitAndKeepsWhatWasAccepted) {
  Configure({.size = 3, .sum = true});
  EXPECT_EQ(OutcomeOf(Step(*trainer_, {"a"}, 1, Reply::kNone)), Outcome::kAccepted);
  const AnswerFuture waiting = Step(*trainer_, {"b"}, 64);
  PassTimeout();
  EXPECT_EQ(RefusalOf(waiting), Reason::kRoundTimedOut);
  Step(*trainer_, {"a"}, 2, Reply::kNone);
  Step(*trainer_, {"a"}, 4, Reply::kNone);
  EXPECT_EQ(Weight(), -7);
}

TEST_F(TrainerTest, AnElasticRoundClosesWhenTheMissingMemberLeaves) {
  Configure({});
  const uint64_t membership = trainer_->roster().Join("b").value();
  const AnswerFuture waiting = Step(*trainer_, {"a"}, 1);
  EXPECT_FALSE(waiting.ready());
  trainer_->roster().Leave("b", membership);
  EXPECT_EQ(OutcomeOf(waiting), Outcome::kApplied);
}

TEST_F(TrainerTest, APushEndsTheOpenRoundAsStale) {
  Configure({.size = 2});
  const AnswerFuture waiting = Step(*trainer_, {"a"}, 1);
  PushModel();
  EXPECT_EQ(OutcomeOf(waiting), Outcome::kStale);
  EXPECT_EQ(Weight(), 0);
}

TEST_F(TrainerTest, WorkersThatStepTakeNoStepThatAPushWouldUndo) {
  const Training training{.round = {.size = 1}, .worker_optimizer = "Lion"};
  ASSERT_TRUE(WaitFor(trainer_->Configure(training, /*replace=*/true)).ok());
  const auto admit = [&](uint64_t number, const AnswerFuture& answer) {
    return trainer_->AdmitWorkerStep(number, {.who = {{"a"}}}, {answer.promise()}).value();
  };
  const auto step = [&](uint64_t number) {
    const AnswerFuture answer;
    Upload(admit(number, answer), 1);
    return answer;
  };
  EXPECT_EQ(OutcomeOf(step(1)), Outcome::kApplied);
  {
    const std::shared_ptr<void> pause = trainer_->PauseWorkers();
    EXPECT_EQ(RefusalOf(step(2)), Reason::kResultGone);
  }
  EXPECT_EQ(OutcomeOf(step(2)), Outcome::kApplied);

  const AnswerFuture overtaken;
  Admission uploading = admit(3, overtaken);
  PushModel();
  Upload(std::move(uploading), 1);
  EXPECT_EQ(RefusalOf(overtaken), Reason::kResultGone);
}

TEST_F(TrainerTest, DoesNotCatchUpWhileAnUploadIsUnderWay) {
  Configure({.size = 1});
  {
    const Admission uploading = trainer_->Admit({.who = {{"a"}}}, {}).value();
    EXPECT_EQ(WaitFor(trainer_->CatchUp(5, 4))->version.number, 1);
  }
  EXPECT_EQ(WaitFor(trainer_->CatchUp(5, 4))->version.number, 5);
}

TEST_F(TrainerTest, AdmitsOnlyTensorsThatTheModelHas) {
  Configure({.size = 1});
  Admission admission = trainer_->Admit({.who = {{"a"}}}, {}).value();
  const auto layout = std::make_shared<Layout>();
  ASSERT_TRUE(layout->Add({"w", DataType::kFloat32, {7}}).ok());
  admission.contribution.sent.layout = layout;
  EXPECT_EQ(ReasonOf(admission.accept_specs(admission).status()), Reason::kTensorMismatch);
}

}  // namespace
}  // namespace gradwire::server
