#pragma once

#include <string>

namespace gradwire::server {

// Sends spdlog's lines, and gRPC's with them, to standard error. `format` is "text" or "json".
void StartLogging(const std::string& level, const std::string& format);

}  // namespace gradwire::server
