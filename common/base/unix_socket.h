// Abstract Unix sockets, over which the server hands shared memory to the clients on its host. Such
// a socket has no file, so it leaves nothing behind, and only its own network namespace can reach
// it. No function here blocks.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/base/descriptor.h"

namespace gradwire {

// Every socket's name starts with this, so that no peer can point a client at another program.
inline constexpr std::string_view kSocketPrefix = "gradwire-";

// These return an invalid descriptor if they fail. `name` follows kSocketPrefix.
Descriptor ListenAt(std::string_view name);
Descriptor ConnectTo(std::string_view name);
Descriptor Accept(const Descriptor& listener);

// A short message, which may come with a file descriptor.
struct Packet {
  std::string bytes;
  Descriptor file;
};

// Returns false if the packet could not be sent at once. `file` is -1 for none.
bool SendPacket(const Descriptor& socket, std::string_view bytes, int file = -1);
// Returns nullopt if no packet is waiting.
std::optional<Packet> ReceivePacket(const Descriptor& socket);

}  // namespace gradwire
