#include "server/runtime/memory_budget.h"

#include <gtest/gtest.h>

#include <list>
#include <random>

#include "gradwire/error.h"

namespace gradwire::server {
namespace {

using Claim = Future<absl::StatusOr<Reservation>>;

Claim Ask(Account& account, uint64_t bytes) {
  return account.Reserve(bytes, Claimant::kUpload, "it");
}

std::optional<Reason> RefusalOf(Claim claim) {
  return ReasonOf(claim.Take().value_or(Reservation()).status());
}

TEST(MemoryBudgetTest, AdmitsInTurn) {
  MemoryBudget budget(100);
  std::optional<Reservation> held = budget.general().TryReserve(60);
  Claim large = Ask(budget.general(), 70);
  Claim small = Ask(budget.general(), 10);
  EXPECT_FALSE(large.Take() || small.Take() || budget.general().TryReserve(1));
  held.reset();
  EXPECT_EQ(budget.charged(), 80);
}

TEST(MemoryBudgetTest, OthersPassAClaimOnlyWhileItNeedsPinnedMemory) {
  MemoryBudget budget(100);
  const std::optional<Reservation> held = budget.general().TryReserve(60);
  MemoryBudget::Pin pin = budget.NewPin(60);
  const Claim large = Ask(budget.general(), 70);
  EXPECT_TRUE(Ask(budget.general(), 10).Take());
  pin.reset();
  EXPECT_FALSE(Ask(budget.general(), 10).Take());
}

TEST(MemoryBudgetTest, AClaimFailsIfItWouldWaitForItsOwnTiedMemory) {
  MemoryBudget budget(100);
  const std::shared_ptr<Account> round = budget.NewAccount();
  const std::optional<Reservation> seat = round->TryReserve(60);
  const Claim own = Ask(*round, 50);
  const Claim foreign = Ask(budget.general(), 50);
  const std::shared_ptr<void> tie = round->Tie(60);
  EXPECT_EQ(RefusalOf(own), Reason::kMemoryFull);
  EXPECT_FALSE(foreign.ready());
  EXPECT_TRUE(Ask(*round, 40).Take());
}

TEST(MemoryBudgetTest, AFloorIsThereForItsOwnerWhoeverWaits) {
  MemoryBudget budget(100);
  const std::shared_ptr<Account> round = budget.NewAccount();
  ASSERT_TRUE(round->SetFloor(0, 40, "").ok());
  const std::optional<Reservation> held = budget.general().TryReserve(50);
  const Claim waiting = Ask(budget.general(), 50);
  EXPECT_TRUE(round->TryReserve(40));
  EXPECT_EQ(RefusalOf(Ask(budget.general(), 61)), Reason::kMemoryFull);
  EXPECT_EQ(RefusalOf(Ask(budget.general(), 101)), Reason::kTooLarge);
}

TEST(MemoryBudgetTest, ABufferStaysChargedUntilItDies) {
  MemoryBudget budget(100);
  Buffer buffer = budget.general().TryReserve(60).value_or(Reservation()).Allocate(25);
  EXPECT_EQ(budget.charged(), 25);
  buffer.reset();
  EXPECT_EQ(budget.charged(), 0);
}

TEST(MemoryBudgetTest, NeverPassesItsLimitAndReturnsToZero) {
  std::mt19937 random(5);
  MemoryBudget budget(1000);
  {
    const std::array accounts = {budget.NewAccount(), budget.NewAccount(), budget.NewAccount()};
    std::list<Claim> claims;
    for (int event = 0; event < 20000; ++event) {
      Account& account = *accounts.at(random() % accounts.size());
      if (random() % 8 == 0) account.SetFloor(0, random() % 500, "").IgnoreError();
      claims.push_back(Ask(account, random() % 400));
      claims.remove_if([&](const Claim& /*claim*/) { return random() % 6 == 0; });
      ASSERT_LE(budget.charged(), budget.limit());
    }
  }
  budget.Admit();
  EXPECT_EQ(budget.charged(), 0);
}

}  // namespace
}  // namespace gradwire::server
