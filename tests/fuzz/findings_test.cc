#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "tests/fuzz/targets.h"

namespace gradwire::fuzz {
namespace {

// Each file is named TARGET-what-it-found.
TEST(FuzzTest, NoInputThatOnceBrokeAParserStillDoes) {
  int replayed = 0;
  for (const auto& file : std::filesystem::directory_iterator(GRADWIRE_FINDINGS)) {
    const std::string name = file.path().filename();
    std::cout << name << '\n' << std::flush;
    std::ostringstream input;
    input << std::ifstream(file.path(), std::ios::binary).rdbuf();
    TargetsByName().at(name.substr(0, name.find('-')))(input.view());
    ++replayed;
  }
  EXPECT_GT(replayed, 0);
}

}  // namespace
}  // namespace gradwire::fuzz
