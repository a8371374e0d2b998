#include "server/reduce/sweep.h"

#include <algorithm>
#include <cstdlib>
#include <new>

#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/runtime/parallel.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

// This many slices take about a millisecond, which is long enough to be worth waking a thread, and
// short enough for other tasks to wait.
constexpr size_t kSlicesBetweenYields = 8;

}  // namespace

absl::Status CatchAsStatus(absl::FunctionRef<void()> work) {
  try {
    work();
    return absl::OkStatus();
  } catch (const DeviceFull& error) {
    return Error(Reason::kDeviceFull,
                 "the GPU is full: delete a model, or start the server with another --device. ",
                 error.what());
  } catch (const DeviceLost& error) {
    // Optimizer state is on the device, so nothing can be saved, and no step can ever run again.
    spdlog::critical("the GPU has failed, and the server must be restarted: {}", error.what());
    std::_Exit(3);
  } catch (const WrongState& error) {
    return Error(Reason::kTensorMismatch, Quoted(error.tensor), " ", error.what(),
                 ": send the state of the same optimizer over the same parameters");
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  } catch (const std::exception& error) {
    return Error(Reason::kInternal, error.what());
  }
}

Task<absl::Status> Sweep(Executor& executor, size_t slices, std::function<void(size_t)> work) {
  return RunInParallel(
      executor, slices, kSlicesBetweenYields,
      [work = std::move(work)](size_t slice) { return CatchAsStatus([&] { work(slice); }); });
}

Task<absl::Status> FillSlices(Executor& executor, const Pass& pass, size_t first, size_t stop,
                              const std::vector<uint32_t>& places, SharedBundle& output,
                              std::function<void(size_t)> apply) {
  absl::Mutex mutex;
  std::vector<bool> applied(stop - first);
  size_t filled = 0;
  co_return co_await Sweep(executor, applied.size(), [&](size_t index) {
    apply(first + index);
    absl::MutexLock lock(mutex);
    applied[index] = true;
    if (index != filled) return;
    while (filled < applied.size() && applied[filled]) ++filled;
    const Pass::End end = pass.SliceEnd(first + filled - 1);
    output.Advance({places[end.reduction], end.element});
  });
}

}  // namespace gradwire::server
