#include "client/cpp/threads.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "common/base/limits.h"
#include "common/base/machine.h"

namespace gradwire::internal {
namespace {

// A pass over this many bytes takes several times longer than starting a thread.
constexpr uint64_t kBytesPerThread = 8 * kMiB;
// This many threads use all of the memory's bandwidth.
constexpr uint64_t kMaxThreads = 16;

}  // namespace

void RunOnThreads(size_t pieces, uint64_t bytes, absl::FunctionRef<void(size_t)> work) {
  static const uint64_t kProcessors = UsableProcessors();
  const uint64_t threads =
      std::min({uint64_t{pieces}, bytes / kBytesPerThread, kProcessors, kMaxThreads});
  std::atomic<size_t> next = 0;
  const auto run = [&] {
    for (size_t piece = next++; piece < pieces; piece = next++) work(piece);
  };
  std::vector<std::future<void>> helpers;
  // If a thread cannot be started, its share is deferred, and this thread does it.
  for (uint64_t i = 1; i < threads; ++i)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, run));
  run();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace gradwire::internal
