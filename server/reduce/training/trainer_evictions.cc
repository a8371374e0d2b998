// The Trainer methods that evict a worker. The model's Roster remembers the evictions.
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/training/trainer.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {

absl::StatusOr<bool> Trainer::Evict(const std::string& worker, bool undo,
                                    std::span<const std::string> seated) {
  GW_RETURN_IF_ERROR(CheckName("worker", worker));
  const std::set<std::string> evicted = roster_->evictions().workers;
  std::set<std::string> known = evicted;
  known.insert(seated.begin(), seated.end());
  for (std::string& member : NamesOf(*roster_->members())) known.insert(std::move(member));
  for (WorkerEvent& event : roster_->events().After(0)) known.insert(std::move(event.worker));
  for (const RecordPtr& record : history_->All())
    known.insert(record->workers.begin(), record->workers.end());
  if (!known.contains(worker)) {
    return Error(Reason::kInvalidRequest, "model ", Quoted(WholeName(model_->name())),
                 " has had no worker named ", Quoted(worker), ": check the name. It has had ",
                 FormatNames(std::vector(known.begin(), known.end())));
  }
  if (undo) {
    roster_->UndoEviction(worker);
  } else if (evicted.size() >= kMaxWorkers && !evicted.contains(worker)) {
    return Error(Reason::kLimitExceeded, kMaxWorkers,
                 " workers are evicted already: undo an eviction, and revoke tokens instead");
  }
  spdlog::info("model {}: worker {} is {}", model_->name(), worker,
               undo ? "let in again" : "evicted");
  return !undo && roster_->Evict(worker);
}

Future<absl::StatusOr<bool>> Trainer::SettleEviction(const std::string& worker) {
  return WithLock<bool>([=, this](const Hold&) -> Work<bool> {
    model_->NoteChange();
    if (!roster_->IsEvicted(worker)) co_return false;
    if (const std::shared_ptr<const Workers> workers = this->workers()) {
      GW_CO_RETURN_IF_ERROR(
          co_await Await(workers->group->DropSeatsOf(worker), environment_.executor));
    }
    if (round_ && !round_->DropSeatsOf(worker, WorkerEvicted(model_->name(), worker))) EndRound();
    if (round_ && round_->HasSeatOf(worker)) {
      spdlog::warn(
          "model {}: the last contribution of {} still counts, because memory was short and it has "
          "been summed with others",
          model_->name(), worker);
    }
    co_return true;
  });
}

}  // namespace gradwire::server
