// `gradwire dashboard`, which serves a live page about a server or its shards. It is an ordinary
// client that keeps no data: each poll from the page becomes a few read-only calls.
#pragma once

#include <cstdint>
#include <string_view>

#include "gradwire/client.h"

namespace gradwire::dashboard {

inline constexpr uint16_t kDefaultPort = 6051;

// Serves the page on loopback, and prints its URL. `servers` is as for Connect, and a `port` of 0
// picks a free one. A server that is away is not an error. Returns only if it cannot serve.
absl::Status Serve(std::string_view servers, ClientOptions options, uint16_t port);

}  // namespace gradwire::dashboard
