// The gRPC settings that the server and the C++ client share.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "common/base/limits.h"
#include "gradwire/model.h"

namespace gradwire::wire {

// The request headers with which a client offers shared memory and stripes. See transport.proto.
inline constexpr const char* kSessionHeader = "gradwire-session";
inline constexpr const char* kStripesHeader = "gradwire-stripes";
// The request headers with which a team's leader names the shares that replace its upload, and has
// the server hold its download.
inline constexpr const char* kSharesHeader = "gradwire-shares";
inline constexpr const char* kHoldHeader = "gradwire-hold";
inline constexpr uint32_t kMaxStripes = 16;

// A smaller bundle travels in its call's messages, which costs less than arranging anything else.
inline constexpr uint64_t kSmallestShared = 512 * kKiB;
inline constexpr uint64_t kSmallestStriped = 16 * kMiB;
// The most bytes that one message announces when they need no room in between: they are read where
// they lie, or written straight into staging. Each message costs about as much as copying 256 KiB.
inline constexpr uint64_t kSharedChunkBytes = 8 * kMiB;

// Returns 16 bytes that nobody can guess.
std::string RandomKey();

// Returns channel arguments that are tuned for throughput and that detect a dead peer. The peer is
// pinged every `keepalive`, and has `ping_timeout` to answer. `stream_window` is the number of
// bytes that may be sent to a call beyond what the call has read.
std::vector<std::pair<const char*, int>> TransportArguments(Seconds keepalive, Seconds ping_timeout,
                                                            uint64_t stream_window);

// Has gRPC ask the kernel to wake a reader only when a whole frame has arrived. On a link that is
// slower than the processor, it otherwise wakes for every few packets. This affects the whole
// process, and does nothing once gRPC is in use. GRPC_EXPERIMENTS can undo it.
void ReadWholeFrames();

// Disables OpenSSL's cleanup at exit, which races with gRPC's threads and can abort the process.
// Call it before the first use of OpenSSL. gRPC does this itself from version 1.83.
void DisableOpenSslCleanup();

}  // namespace gradwire::wire
