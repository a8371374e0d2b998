#include "server/runtime/parallel.h"

#include <algorithm>
#include <new>

#include "gradwire/error.h"
#include "server/runtime/future.h"

namespace gradwire::server {
namespace {

// Hands out the pieces of one job to threads, and sets `done` when the last one has finished.
class ParallelJob {
 public:
  ParallelJob(size_t pieces, std::function<absl::Status(size_t)> work, Promise<absl::Status> done)
      : pieces_(pieces), work_(std::move(work)), done_(std::move(done)) {}

  // Runs the next piece. Returns false if all pieces have been started, or one has failed.
  bool RunNext() {
    absl::MutexLock lock(mutex_);
    if (started_ == pieces_ || !status_.ok()) return false;
    const size_t piece = started_++;
    mutex_.unlock();
    absl::Status status = Run(piece);
    mutex_.lock();
    status_.Update(std::move(status));
    if (++finished_ == started_ && (started_ == pieces_ || !status_.ok())) done_.Set(status_);
    return true;
  }

 private:
  absl::Status Run(size_t piece) const try { return work_(piece); } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }

  const size_t pieces_;
  const std::function<absl::Status(size_t)> work_;
  absl::Mutex mutex_;
  Promise<absl::Status> done_ ABSL_GUARDED_BY(mutex_);
  size_t started_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t finished_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

void RunSome(Executor& executor, const std::shared_ptr<ParallelJob>& job, size_t pieces) {
  for (size_t i = 0; i < pieces; ++i) {
    if (!job->RunNext()) return;
  }
  executor.Post([&executor, job, pieces] { RunSome(executor, job, pieces); });
}

}  // namespace

Task<absl::Status> RunInParallel(Executor& executor, size_t pieces, size_t between_yields,
                                 std::function<absl::Status(size_t)> work) {
  if (pieces == 0) co_return absl::OkStatus();
  Future<absl::Status> done;
  const auto job = std::make_shared<ParallelJob>(pieces, std::move(work), done.promise());
  const size_t helpers = std::min(executor.threads() - 1, (pieces - 1) / between_yields);
  for (size_t i = 0; i < helpers; ++i) {
    executor.Post([&executor, job, between_yields] { RunSome(executor, job, between_yields); });
  }
  RunSome(executor, job, between_yields);
  co_return co_await Await(done, executor);
}

absl::Status OutOfMemory() {
  return Error(
      Reason::kMemoryFull,
      "the server could not allocate memory: lower its --memory-limit to what is available");
}

}  // namespace gradwire::server
