#include "server/reduce/bulletin.h"

#include <gtest/gtest.h>

namespace gradwire::server {
namespace {

TEST(BulletinTest, APostAnswersThoseWhoWereAlreadyWaitingForTheTurn) {
  Bulletin<int> bulletin;
  const Future<absl::StatusOr<int>> before;
  const Future<absl::StatusOr<int>> during;
  const Future<absl::StatusOr<int>> after;
  EXPECT_FALSE(bulletin.Ask(before.promise()));
  bulletin.Post([] { return 1; });
  EXPECT_EQ(WaitFor(before).value(), 1);
  EXPECT_TRUE(bulletin.Ask(during.promise()));
  bulletin.Post(nullptr);
  EXPECT_FALSE(bulletin.Ask(after.promise()));
  bulletin.Answer(2);
  EXPECT_EQ(WaitFor(during).value(), 1);
  EXPECT_EQ(WaitFor(after).value(), 2);
}

}  // namespace
}  // namespace gradwire::server
