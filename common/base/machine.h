// Asks Linux how many processors and how much memory the process may use, and how much memory it
// is using. The server's defaults and the client's number of stripes come from these.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include "gradwire/server_status.h"

namespace gradwire {

// Returns the number of processors that the process may run on, or its cgroup's CPU quota, rounded
// up, if that is less. Tests pass a `root` that contains a fake /proc and /sys.
size_t UsableProcessors(const std::filesystem::path& root = "/");

// Returns the machine's memory in bytes, or the cgroup's limit if that is less.
uint64_t UsableMemory(const std::filesystem::path& root = "/");

// Returns a HostMemory in which only `resident_bytes` and `peak_resident_bytes` are set.
HostMemory ResidentMemory();

}  // namespace gradwire
