// What the process may use, and what it uses, as Linux reports them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include "gradwire/server_status.h"

namespace gradwire::server {

// The processors that it may run on, or its control group's quota rounded up if that is less.
// Tests pass another `root` for /proc and /sys.
size_t UsableProcessors(const std::filesystem::path& root = "/");

// The machine's memory, or its control group's limit if that is less.
uint64_t UsableMemory(const std::filesystem::path& root = "/");

// The resident and peak fields.
HostMemory ResidentMemory();

}  // namespace gradwire::server
