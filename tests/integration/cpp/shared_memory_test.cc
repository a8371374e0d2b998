#include <fstream>
#include <numeric>

#include "absl/strings/match.h"
#include "tests/integration/cpp/fixture.h"
#include "tests/integration/cpp/relay.h"

namespace gradwire {
namespace {

class SharedMemoryTest : public ServerTest {
 protected:
  static int MappedRegions() {
    std::ifstream maps("/proc/self/maps");
    int count = 0;
    for (std::string line; std::getline(maps, line);)
      count += absl::StrContains(line, "memfd:gradwire") ? 1 : 0;
    return count;
  }

  // Pushes more than the ring holds, takes a step, and pulls the result.
  static void ExpectRoundTrip(const Client& client) {
    OneTensor model(0, 5'000'003);
    std::iota(model.values.begin(), model.values.end(), 0);
    Optimizer optimizer = client.NewOptimizer("m", model.targets(), PlainSgd()).value();
    ASSERT_TRUE(optimizer.Step(OneTensor(1, model.values.size()).sources()).ok());
    OneTensor pulled(0, model.values.size());
    ASSERT_TRUE(client.PullInto("m", pulled.targets()).ok());
    std::vector<float> expected(model.values.size());
    std::iota(expected.begin(), expected.end(), -1);
    EXPECT_TRUE(model.values == expected);
    EXPECT_TRUE(pulled.values == expected);
  }
};

TEST_F(SharedMemoryTest, IsFoundByItselfAndUnmappedWithTheClient) {
  {
    const Client client = NewClient();
    ExpectRoundTrip(client);
    EXPECT_GT(MappedRegions(), 0);
  }
  EXPECT_EQ(MappedRegions(), 0);
}

TEST_F(SharedMemoryTest, CanBeTurnedOff) {
  const Client client = NewClient({.shared_memory = false});
  ExpectRoundTrip(client);
  EXPECT_EQ(MappedRegions(), 0);
}

TEST_F(SharedMemoryTest, DoesNotGoAroundAProxy) {
  const Relay relay(address_);
  const Client client = Connect(relay.address()).value();
  ASSERT_TRUE(client.Push("m", OneTensor(1, 1 << 20).sources()).ok());
  EXPECT_EQ(MappedRegions(), 0);
}

TEST_F(SharedMemoryTest, StripesCarryTheSameBytesInItsPlace) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment meanwhile.
  setenv("GRADWIRE_CONNECTIONS", "3", 1);
  const Client client = NewClient({.shared_memory = false});
  unsetenv("GRADWIRE_CONNECTIONS");
  // NOLINTEND(concurrency-mt-unsafe)
  ExpectRoundTrip(client);
}

}  // namespace
}  // namespace gradwire
