#include "server/weights/readers.h"

#include <gtest/gtest.h>

namespace gradwire::server {
namespace {

TEST(ReadersTest, ACancelledPullThatArrivesLateDoesNotOutlastItsEnd) {
  MemoryBudget memory(1 << 20);
  Readers readers(memory);
  const Readers::WallTime now(std::chrono::hours(1));
  readers.BeginFetch({"sampler", 4, now});
  readers.BeginFetch({"sampler", 1, now});
  readers.EndFetch("sampler", 1, now);
  EXPECT_EQ(readers.Subscribers(now).at("sampler"), 4);

  readers.EndFetch("sampler", 4, now);
  EXPECT_EQ(readers.Subscribers(now).at("sampler"), 4);
  EXPECT_TRUE(readers.Subscribers(now + std::chrono::minutes(1)).empty());
}

}  // namespace
}  // namespace gradwire::server
