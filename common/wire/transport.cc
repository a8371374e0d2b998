#include "common/wire/transport.h"

#include <openssl/crypto.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/base/call_once.h"
#include "absl/flags/reflection.h"
#include "common/base/limits.h"
#include "common/base/user_input.h"
#include "grpc/impl/channel_arg_names.h"

namespace gradwire::wire {

std::vector<std::pair<const char*, int>> TransportArguments(Seconds keepalive, Seconds ping_timeout,
                                                            uint64_t stream_window) {
  const auto milliseconds = [](Seconds time) {
    return static_cast<int>(std::clamp(time.count() * 1e3, 1.0, 1e9));
  };
  return {
      // Bandwidth probing would override the window and the frame size, and let every upload that
      // waits for memory fill tens of MiB.
      {GRPC_ARG_HTTP2_BDP_PROBE, 0},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES,
       static_cast<int>(std::clamp<uint64_t>(stream_window, kSmallestWindow, kLargestWindow))},
      // After ReadWholeFrames, only a whole frame shows that the peer is alive, so one must arrive
      // within the keepalive time even on a slow link.
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 256 * kKiB},

      {GRPC_ARG_KEEPALIVE_TIME_MS, milliseconds(keepalive)},
      // This is also how long TCP waits for a host to acknowledge anything.
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, milliseconds(keepalive)},
      // The keepalive timeout alone does not notice a peer that is frozen.
      {"grpc.http2.ping_timeout_ms", milliseconds(ping_timeout)},
      // A call that waits for its round sends nothing, and must still be able to ping.
      {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
  };
}

std::string RandomKey() {
  std::string key(16, 0);
  if (getentropy(key.data(), key.size()) != 0) std::abort();
  return key;
}

void ReadWholeFrames() {
  static absl::once_flag once;
  absl::call_once(once, [] {
    // The flag hides the variable. Unlike the variable, it does not reach child processes.
    absl::CommandLineFlag* flag = absl::FindCommandLineFlag("grpc_experiments");
    if (flag == nullptr || !flag->CurrentValue().empty()) return;
    std::string error;
    flag->ParseFrom("tcp_frame_size_tuning,tcp_rcv_lowat," + GetTrimmedEnv("GRPC_EXPERIMENTS"),
                    &error);
  });
}

void DisableOpenSslCleanup() { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr); }

}  // namespace gradwire::wire
