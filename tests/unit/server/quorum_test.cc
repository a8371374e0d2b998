// Rounds against a simple model, which works each verdict out afresh from the whole story.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "server/reduce/round/round.h"

namespace gradwire::server {
namespace {

enum class Ending : uint8_t { kOpen, kClosed, kExpired };

struct SimpleRound {
  RoundPolicy policy;
  std::set<std::string> members;
  // Members at the opening who have not left or restarted since.
  std::set<std::string> founders;
  std::multiset<std::string> came;
  int waiting = 0;
  int age = 0;

  size_t fewest() const {
    return policy.min_size > 0 ? policy.min_size : std::max(policy.size, 1U);
  }
  bool overdue() const { return age >= policy.timeout.count(); }

  Ending ending() const {
    const bool elastic = policy.size == 0;
    if (!elastic && came.size() >= policy.size) return Ending::kClosed;
    if (came.size() < fewest()) return overdue() && waiting > 0 ? Ending::kExpired : Ending::kOpen;
    const bool all_in = std::ranges::includes(came, elastic ? founders : members);
    return overdue() || (all_in && (elastic || !members.empty())) ? Ending::kClosed : Ending::kOpen;
  }
};

// Plays one random story to both, until the round ends.
class Story {
 public:
  explicit Story(uint32_t seed) : random_(seed) {
    const uint32_t size = random_() % 5;
    model_.policy = {size, static_cast<uint32_t>(random_() % (size > 0 ? size + 1 : 4)),
                     Seconds(6)};
    for (size_t i = random_() % 6; i > 0; --i) Join(AnyWorker());
    model_.founders = model_.members;
    round_ =
        std::make_unique<Round>(model_.policy, std::make_shared<Layout>(), roster_.members(), now_);
    Contribute(AnyWorker());
  }

  Ending ending() {
    const Verdict verdict = round_->Review(roster_, now_);
    return Closes(verdict)                ? Ending::kClosed
           : verdict == Verdict::kExpired ? Ending::kExpired
                                          : Ending::kOpen;
  }
  const SimpleRound& model() const { return model_; }

  void Happen() {
    const std::string worker = AnyWorker();
    switch (random_() % 5) {
      case 0:
        return Join(worker);
      case 1:
        model_.members.erase(worker);
        model_.founders.erase(worker);
        return roster_.Leave(worker, JoinOf(*roster_.members(), worker));
      case 2:
        return Contribute(worker);
      case 3:
        model_.waiting = 0;
        return calls_.clear();
      default:
        model_.age += 2;
        now_ += std::chrono::seconds(2);
    }
  }

 private:
  std::string AnyWorker() { return std::to_string(random_() % 5); }

  void Join(const std::string& worker) {
    ASSERT_TRUE(roster_.Join(worker).ok());
    model_.members.insert(worker);
    model_.founders.erase(worker);
  }

  void Contribute(const std::string& worker) {
    const bool waits = !model_.came.contains(worker) && random_() % 3 > 0;
    Round::AttachCaller(round_->Add({.who = {{worker}}}, waits, now_),
                        {calls_.emplace_back().promise(), waits ? Reply::kWait : Reply::kNone});
    model_.came.insert(worker);
    const bool revives =
        model_.overdue() && model_.waiting == 0 && model_.came.size() < model_.fewest();
    if (waits && revives) model_.age = 0;
    model_.waiting += waits ? 1 : 0;
  }

  std::mt19937 random_;
  SimpleRound model_;
  MemoryBudget memory_{0};
  Roster roster_{memory_, Moment::Now};
  Time now_;
  std::unique_ptr<Round> round_;
  std::vector<AnswerFuture> calls_;
};

TEST(QuorumTest, AgreesWithASimpleModel) {
  std::map<Ending, int> seen;
  for (uint32_t seed = 0; seed < 20000; ++seed) {
    Story story(seed);
    while (true) {
      const Ending ending = story.ending();
      ASSERT_EQ(ending, story.model().ending()) << "seed " << seed;
      ++seen[ending];
      if (ending != Ending::kOpen) break;
      story.Happen();
    }
  }
  for (const Ending ending : {Ending::kOpen, Ending::kClosed, Ending::kExpired}) {
    EXPECT_GT(seen[ending], 100);
  }
}

}  // namespace
}  // namespace gradwire::server
