#include "common/base/unix_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <cstring>

namespace gradwire {
namespace {

constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr size_t kLongestPacket = 64;

// Makes a socket, and calls `attach` (bind or connect) with the address for `name`.
Descriptor SocketAt(std::string_view name, int (*attach)(int, const sockaddr*, socklen_t)) {
  const std::string path = '\0' + std::string(kSocketPrefix) + std::string(name);
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t size =
      offsetof(sockaddr_un, sun_path) + path.copy(address.sun_path, sizeof(address.sun_path));
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0));
  if (attach(made.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) return {};
  return made;
}

// The buffers of one packet, with room for one descriptor.
struct Envelope {
  explicit Envelope(std::string_view bytes) : part{const_cast<char*>(bytes.data()), bytes.size()} {}

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

Descriptor ListenAt(std::string_view name) {
  Descriptor listener = SocketAt(name, bind);
  return listen(listener.get(), 1) == 0 ? std::move(listener) : Descriptor();
}

Descriptor ConnectTo(std::string_view name) { return SocketAt(name, connect); }

Descriptor Accept(const Descriptor& listener) {
  return Descriptor(accept4(listener.get(), nullptr, nullptr, kFlags));
}

bool SendPacket(const Descriptor& socket, std::string_view bytes, int file) {
  Envelope envelope(bytes);
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  if (file < 0) envelope.header.msg_controllen = 0;
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) > 0;
}

std::optional<Packet> ReceivePacket(const Descriptor& socket) {
  Packet packet{std::string(kLongestPacket, 0)};
  Envelope envelope(packet.bytes);
  const ssize_t size = recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (const cmsghdr* rights = size >= 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
      rights != nullptr && rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int file = -1;
    std::memcpy(&file, CMSG_DATA(rights), sizeof(file));
    packet.file = Descriptor(file);
  }
  if (size <= 0) return std::nullopt;
  packet.bytes.resize(size);
  return packet;
}

}  // namespace gradwire
