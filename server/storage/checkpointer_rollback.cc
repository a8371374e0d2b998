// The Checkpointer methods that list a model's checkpoints, and take the model back to one.
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/storage/checkpointer.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {

template <typename Result, typename Function>
Future<absl::StatusOr<Result>> Checkpointer::WithHold(const std::string& name, Function work) {
  Future<absl::StatusOr<Result>> future;
  [](Executor& threads, std::shared_ptr<Hold> hold, Function work, auto promise) -> Detached {
    co_await ResumeOn(threads);
    hold->guard = co_await hold->entry->mutex.Lock();
    promise.Set(co_await work(hold));
  }(threads_, std::make_shared<Hold>(name, BeginSave(name)), std::move(work), future.promise());
  return future;
}

Future<absl::StatusOr<std::vector<KeptCheckpoint>>> Checkpointer::List(const std::string& model) {
  using Listing = std::vector<KeptCheckpoint>;
  return WithHold<Listing>(
      model, [this](std::shared_ptr<Hold> hold) -> Task<absl::StatusOr<Listing>> {
        GW_CO_ASSIGN_OR_RETURN(const ModelStore::Found found, models_.Find(hold->name));
        GW_CO_ASSIGN_OR_RETURN(Listing kept, folder_.Describe(hold->name));
        // An earlier model of this name may not have been removed from the disk yet.
        std::erase_if(kept,
                      [&](const auto& each) { return each.model.id != found.snapshot->info.id; });
        GW_CO_ASSIGN_OR_RETURN(
            const RunSoFar run,
            co_await Await(reducers_.TrainerOf(found.model)->DescribeRun(), threads_));
        JudgeCheckpoints(run, kept);
        co_return kept;
      });
}

Future<absl::StatusOr<ModelInfo>> Checkpointer::Rollback(RollbackOrder order) {
  const std::string name = order.model;
  return WithHold<ModelInfo>(name, [this, order = std::move(order)](std::shared_ptr<Hold> hold) {
    return RollBackHeld(std::move(hold), order);
  });
}

Task<absl::StatusOr<ModelInfo>> Checkpointer::RollBackHeld(std::shared_ptr<Hold> hold,
                                                           RollbackOrder order) {
  const std::string& name = hold->name;
  GW_CO_ASSIGN_OR_RETURN(ModelStore::Found found, models_.Find(name));
  const ModelInfo now = std::exchange(found.snapshot, nullptr)->info;
  GW_CO_ASSIGN_OR_RETURN(const std::optional<PushResult> repeated,
                         found.model->ResultWithoutUpload({.request = order.request}));
  if (repeated) co_return repeated->model;

  const std::string what = absl::StrCat("version ", order.version, " of model ", Quoted(name));
  absl::StatusOr<std::optional<Checkpoint>> read = folder_.Read(name, order.version);
  if (!read.ok()) {
    co_return Error(Reason::kVersionNotKept, "the checkpoint of ", what,
                    " is damaged or cannot be read, so nothing was changed: ",
                    read.status().message(), ". Choose another from `gradwire rollback --list`");
  }
  std::optional<Checkpoint>& checkpoint = *read;
  if (!checkpoint || checkpoint->model.info.id != now.id) {
    co_return Error(Reason::kVersionNotKept, "there is no checkpoint of ", what,
                    ": choose one from `gradwire rollback --list`");
  }
  if (order.verify_only) co_return now;

  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<const Layout> layout, LayoutOf(checkpoint->weights));
  // Do not wait for memory. A push may hold it, and be waiting for its turn to write a checkpoint.
  std::optional<Reservation> room =
      environment_.memory.general().TryReserve(layout->plain_bytes() + layout->footprint());
  if (!room) {
    co_return Error(Reason::kMemoryFull, "there is no room for the ",
                    FormatBytes(layout->plain_bytes()), " of ", what,
                    ": try again between rounds, or raise the server's --memory-limit");
  }
  GW_CO_ASSIGN_OR_RETURN(Bundle weights, ReadWeights(*checkpoint, layout, *room));

  // Save the state that is given up, so that the rollback can be undone. That may remove the
  // target's folder, whose files stay readable because they are open. The rollback goes on if the
  // save fails, because the cause may be a step that failed partway, which it mends.
  DiskState disk = hold->entry->disk;
  if (const absl::Status saved = co_await BringUpToDate(name, disk); saved.ok()) {
    NoteAttempt(name, *hold->entry, std::move(disk), saved);
  } else {
    spdlog::warn("model {}: the state before its rollback is not saved: {}", name, saved.message());
  }
  co_return co_await Await(reducers_.TrainerOf(found.model)
                               ->Rollback(std::move(order), *std::move(checkpoint),
                                          std::move(weights), *std::move(room), WriterFor(hold)),
                           threads_);
}

}  // namespace gradwire::server
