#include "common/base/machine.h"

#include <gtest/gtest.h>

#include <fstream>

#include "common/base/names.h"

namespace gradwire {
namespace {

class MachineTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  const std::filesystem::path root_ = std::filesystem::temp_directory_path() / RandomId();
};

TEST_F(MachineTest, FollowsTheTightestAncestorInVersion2) {
  Write("proc/self/cgroup", "0::/pod/container\n");
  Write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  Write("sys/fs/cgroup/pod/memory.max", "1048576\n");
  Write("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/pod/container/memory.max", "max\n");
  EXPECT_EQ(UsableProcessors(root_), 1);
  EXPECT_EQ(UsableMemory(root_), 1048576);
}

TEST_F(MachineTest, FollowsAContainersOwnGroupInVersion1) {
  Write("proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2097152\n");
  EXPECT_EQ(UsableProcessors(root_), 1);
  EXPECT_EQ(UsableMemory(root_), 2097152);
}

TEST_F(MachineTest, TakesTheWholeMachineWhenNothingIsLimited) {
  const size_t processors = UsableProcessors(root_);
  const uint64_t memory = UsableMemory(root_);
  Write("proc/self/cgroup", "4:memory:/\n2:cpu:/\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(UsableProcessors(root_), processors);
  EXPECT_EQ(UsableMemory(root_), memory);
}

}  // namespace
}  // namespace gradwire
