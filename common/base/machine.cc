#include "common/base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "common/base/limits.h"

namespace gradwire {
namespace {

using std::filesystem::path;

// Returns the folders of the process's cgroup for `controller` and of all its ancestors, any of
// which may set a limit. In a container, the top folder is the container's own cgroup, and the
// deeper ones may not exist.
std::vector<path> ControlGroups(const path& root, const std::string& controller) {
  std::vector<path> folders;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool version_2 = fields[1].empty();
    if (!version_2 && std::ranges::count(controllers, controller) == 0) continue;
    folders.push_back(root / "sys/fs/cgroup" / (version_2 ? "" : controller));
    for (const path& part : path(fields[2]).relative_path())
      folders.push_back(folders.back() / part);
  }
  return folders;
}

}  // namespace

size_t UsableProcessors(const path& root) {
  cpu_set_t allowed;
  int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
  for (const path& folder : ControlGroups(root, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) count = std::min(count, (quota + period - 1) / period);
  }
  return count;
}

uint64_t UsableMemory(const path& root) {
  uint64_t usable = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const path& folder : ControlGroups(root, "memory")) {
    uint64_t limit = 0;
    std::ifstream(folder / "memory.max") >> limit;
    std::ifstream(folder / "memory.limit_in_bytes") >> limit;
    if (limit > 0) usable = std::min(usable, limit);
  }
  return usable;
}

HostMemory ResidentMemory() {
  HostMemory memory;
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "VmRSS:") status >> memory.resident_bytes;
    if (word == "VmHWM:") status >> memory.peak_resident_bytes;
  }
  memory.resident_bytes *= kKiB;
  memory.peak_resident_bytes *= kKiB;
  return memory;
}

}  // namespace gradwire
