// The rules on a real aggregator, with a clock that the test sets and no gRPC.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "server/aggregator/torch_aggregator.h"
#include "server/reduce/reducers.h"

namespace gradwire::server {

class RulesTest : public testing::Test {
 protected:
  // Every tensor here is named "w". It fills three slices.
  static constexpr size_t kElements = 3 * kBlockElements;

  explicit RulesTest(AggregatorOptions options = {}) {
    options.device = "cpu";
    options.slice_elements = kBlockElements;
    aggregator_ = NewTorchAggregator(std::move(options));
    environment_ = std::unique_ptr<Environment>(
        new Environment{executor_, memory_, *aggregator_, [this] { return Moment{time_}; }});
    reducers_ = std::make_unique<Reducers>(*environment_, Reducers::Limits{1, 1});
  }
  void TearDown() override { executor_.Finish(); }

  static std::shared_ptr<const Layout> LayoutIn(Encoding encoding) {
    auto layout = std::make_shared<Layout>();
    EXPECT_TRUE(layout->Add({"w", DataType::kFloat32, {kElements}}, encoding).ok());
    return layout;
  }

  // Publishes zeros as a new version of model "m".
  std::shared_ptr<Trainer> PushModel() {
    constexpr size_t kBytes = kElements * sizeof(float);
    Reservation room = memory_.general().TryReserve(kBytes).value_or(Reservation());
    const Buffer zeros = room.Allocate(kBytes);
    std::memset(zeros.get(), 0, kBytes);
    EXPECT_TRUE(
        WaitFor(models_.Push({"m"}, {LayoutIn(Encoding::kNone), {zeros}}, std::move(room))).ok());
    return reducers_->TrainerOf(models_.FindModel("m").value());
  }

  // Does what the RPC layer would, for a tensor that is filled with `value` and sent in BF16.
  static void Upload(Admission admission, float value) {
    Contribution& contribution = admission.contribution;
    contribution.sent.layout = LayoutIn(Encoding::kBf16);
    const uint64_t bytes = admission.accept_specs(admission).value();
    contribution.reservation = admission.account->TryReserve(bytes).value_or(Reservation());
    UploadStager stager(std::move(contribution), std::move(admission.seat), admission.overlap);
    const std::vector<uint16_t> wire(kElements, std::bit_cast<uint32_t>(value) >> 16);
    stager.Stage({0, 0, kElements, reinterpret_cast<const std::byte*>(wire.data())});
    EXPECT_TRUE(stager.Finish().ok());
  }

  static AnswerFuture Step(Trainer& trainer, const RequestId& who, float gradient,
                           Reply reply = Reply::kWait, std::optional<Version> base = {}) {
    const AnswerFuture answer;
    Upload(trainer.Admit({.who = {who}}, {answer.promise(), reply, std::move(base)}).value(),
           gradient);
    // An answer may come while the round is still being computed. This waits for the rest.
    WaitFor(trainer.Describe()).IgnoreError();
    return answer;
  }

  // The value of every element, or NaN if they differ.
  static float ValueOf(const SharedBundle& bundle) {
    const auto* first = reinterpret_cast<const float*>(bundle.contents().tensors[0].get());
    return std::equal(first + 1, first + kElements, first) ? *first : NAN;
  }

  static Outcome OutcomeOf(const AnswerFuture& answer) {
    return WaitFor(answer).value().disposition.outcome;
  }
  static std::optional<Reason> RefusalOf(const AnswerFuture& answer) {
    return ReasonOf(WaitFor(answer).status());
  }

  void PassTimeout() {
    time_ = time_.load() + std::chrono::hours(1);
    reducers_->Review();
  }

  std::atomic<Time> time_;
  MemoryBudget memory_{1 << 20};
  std::unique_ptr<Aggregator> aggregator_;
  ThreadPool executor_{1};
  std::unique_ptr<Environment> environment_;
  ModelStore models_{executor_, memory_, {1, 1}};
  std::unique_ptr<Reducers> reducers_;
};

}  // namespace gradwire::server
