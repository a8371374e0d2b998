#include "server/app/aggregator_loader.h"

#include <gtest/gtest.h>

#include <vector>

#include "absl/strings/match.h"

namespace gradwire::server {
namespace {

std::string ModuleOrErrorFor(const std::string& installed) {
  const std::vector<std::string> built = {"2.10.0+cu128", "2.12.0", "2.13.0a0+git1"};
  const absl::StatusOr<std::string> chosen = ChooseModule(installed, built);
  return chosen.ok() ? *chosen : std::string(chosen.status().message());
}

TEST(AggregatorLoaderTest, TheReleasesOfAMinorVersionShareAModule) {
  EXPECT_EQ(ModuleOrErrorFor("2.10.0"), "2.10.0+cu128");
  EXPECT_EQ(ModuleOrErrorFor("2.12.1+rocm7.1"), "2.12.0");
}

TEST(AggregatorLoaderTest, ANightlyBuildNeedsAModuleOfItsOwn) {
  EXPECT_EQ(ModuleOrErrorFor("2.13.0a0+git1"), "2.13.0a0+git1");
  for (const char* other : {"2.13.0", "2.13.0a0+git2", "2.12.0.dev20260301+cpu"})
    EXPECT_TRUE(absl::StrContains(ModuleOrErrorFor(other), " is installed, and ")) << other;
}

TEST(AggregatorLoaderTest, TheErrorNamesTheSupportedVersions) {
  for (const char* other : {"", "2.1.0", "2.11.0", "2.120.0"})
    EXPECT_TRUE(absl::StrContains(ModuleOrErrorFor(other), " 2.10, 2.12, 2.13.0a0+git1")) << other;
}

}  // namespace
}  // namespace gradwire::server
