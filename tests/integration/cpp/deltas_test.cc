#include <gtest/gtest.h>

#include <numeric>

#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

// A large tensor with an alias, and a frozen one. A reader has separate memory for the alias.
struct Policy {
  Policy() { std::iota(w.begin(), w.end(), 0.0F); }

  std::vector<TensorView> sources() const {
    return {View("w", {w.size()}, w),
            View("frozen", {frozen.size()}, frozen),
            {{"tied", DataType::kFloat32, {w.size()}, "w"}}};
  }
  std::vector<MutableTensorView> targets() {
    return {MutableView("w", {w.size()}, w), MutableView("frozen", {frozen.size()}, frozen),
            MutableView("tied", {tied.size()}, tied)};
  }
  void Step() {
    for (size_t i = ++steps; i < w.size(); i += 100) w[i] += 1;
  }
  bool Equals(const Policy& other) const {
    return w == other.w && tied == other.w && frozen == other.frozen;
  }

  std::vector<float> w = std::vector<float>(50'000);
  std::vector<float> tied = std::vector<float>(50'000);
  std::vector<float> frozen = std::vector<float>(10'000, 1);
  size_t steps = 0;
};

// The parameter is the number of servers.
class DeltasTest : public ServerTest, public testing::WithParamInterface<int> {
 protected:
  Client ConnectToAll() {
    std::vector<std::string> addresses = {address_};
    while (std::ssize(others_) + 1 < GetParam()) others_.push_back(LocalServer::Start().value());
    for (const LocalServer& other : others_) addresses.push_back(other.address);
    return Connect(addresses).value();
  }

  Version Publish() {
    ours_.Step();
    return trainer_.Push("m", ours_.sources(), {.progress = count_, .delta = true})
        .value()
        .model.version;
  }

  std::vector<LocalServer> others_;
  const Client trainer_ = ConnectToAll();
  const Client sampler_ = ConnectToAll();
  Policy ours_;
  Policy theirs_;
  uint64_t moved_ = 0;
  const Progress count_ = [this](uint64_t done, uint64_t total) {
    moved_ += done == total ? total : 0;
  };
};

TEST_P(DeltasTest, OnlyChangesMoveAndALocalWriteIsFound) {
  Version held = Publish();
  ASSERT_TRUE(sampler_.PullInto("m", theirs_.targets()).ok());
  for (const bool writes : {false, true, false}) {
    moved_ = 0;
    Publish();
    const Version newest = Publish();
    theirs_.frozen.back() += writes ? 1 : 0;
    ASSERT_TRUE(sampler_.PullInto("m", theirs_.targets(), {.have = held, .progress = count_}).ok());
    EXPECT_TRUE(theirs_.Equals(ours_));
    EXPECT_LT(moved_, writes ? 48'000 : 8'000);
    // The second time, the same delta is applied again.
    ASSERT_TRUE(sampler_.PullInto("m", theirs_.targets(), {.have = held}).ok());
    EXPECT_TRUE(theirs_.Equals(ours_));
    held = newest;
  }
}

TEST_P(DeltasTest, APushGoesWholeIfTheServerHoldsOtherValues) {
  Publish();
  theirs_.w.assign(theirs_.w.size(), 7);
  ASSERT_TRUE(sampler_.Push("m", theirs_.sources()).ok());
  EXPECT_EQ(Publish().number, 3);
  ASSERT_TRUE(sampler_.PullInto("m", theirs_.targets()).ok());
  EXPECT_TRUE(theirs_.Equals(ours_));
  const PushOptions lossy{.compression = Encoding::kFp16, .delta = true};
  EXPECT_EQ(ReasonOf(trainer_.Push("m", ours_.sources(), lossy).status()), Reason::kInvalidRequest);
}

TEST_P(DeltasTest, ASubscriptionWritesOnlyInUpdate) {
  Subscription subscription = sampler_.Subscribe("m", theirs_.targets()).value();
  EXPECT_FALSE(subscription.model());
  const Version first = Publish();
  EXPECT_EQ(subscription.Update().value(), first);
  for (const bool writes : {false, true, false}) {
    const Policy before = ours_;
    Publish();
    const Version newest = Publish();
    EXPECT_TRUE(theirs_.Equals(before));
    theirs_.w[5] += writes ? 1 : 0;
    while (subscription.Update(Seconds(20)).value() != newest) continue;
    EXPECT_TRUE(theirs_.Equals(ours_));
  }
  const std::map<std::string, uint64_t> expected = {{sampler_.worker(), 7}};
  while (trainer_.GetStatus().value().models.back().subscribers != expected) continue;
  sampler_.Close();
  EXPECT_TRUE(absl::IsCancelled(subscription.Update(Seconds(20)).status()));
}

TEST_P(DeltasTest, PullEachHandsOverWholeTensorsUntilItIsRefused) {
  ours_.frozen.resize(3'000'000, 2);
  const Version version = Publish();
  std::vector<std::string> names;
  const auto check = [&](const Tensor& tensor) {
    names.push_back(tensor.spec.name);
    EXPECT_TRUE(std::ranges::equal(tensor.values<float>(),
                                   tensor.spec.name == "frozen" ? ours_.frozen : ours_.w));
    return absl::OkStatus();
  };
  EXPECT_EQ(sampler_.PullEach("m", check).value().value_or(ModelInfo()).version, version);
  EXPECT_EQ(names, (std::vector<std::string>{"w", "tied", "frozen"}));
  const auto refuse = [](const Tensor&) { return absl::UnavailableError("busy"); };
  EXPECT_EQ(sampler_.PullEach("m", refuse).status().message(), "busy");
}

INSTANTIATE_TEST_SUITE_P(Servers, DeltasTest, testing::Values(1, 3));

}  // namespace
}  // namespace gradwire
