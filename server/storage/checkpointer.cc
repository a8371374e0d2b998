#include "server/storage/checkpointer.h"

#include <set>

#include "common/base/epochs.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/sweep.h"
#include "server/storage/retention.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

constexpr Seconds kRetryAfter{5};

}  // namespace

Checkpointer::Checkpointer(CheckpointFolder folder, Environment& environment, ModelStore& models,
                           Reducers& reducers)
    : folder_(std::move(folder)), environment_(environment), models_(models), reducers_(reducers) {}

absl::Status Checkpointer::RestoreAll() {
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> names, folder_.ListModels());
  for (const std::string& name : names) {
    GW_ASSIGN_OR_RETURN(std::optional<CheckpointFolder::Found> found, folder_.Open(name));
    if (!found) continue;
    const absl::Status status = Restore(*found);
    if (status.ok()) continue;
    if (found->epoch) folder_.MarkCleanStop(found->path, *found->epoch).IgnoreError();
    half_restored_ = name;
    return {status.code(),
            absl::StrCat("cannot restore model ", Quoted(name), ": ", status.message())};
  }
  return absl::OkStatus();
}

void Checkpointer::Tick() {
  absl::flat_hash_set<std::string> names = models_.TakeChanged();
  for (const std::string& name : names) {
    if (NamesShard(name)) WatchShard(name);
  }
  {
    absl::MutexLock lock(mutex_);
    names.merge(std::exchange(unsaved_, {}));
  }
  const Time now = environment_.now().steady;
  absl::erase_if(names, [&](const std::string& name) { return !SaveIfDue(name, now); });
  absl::MutexLock lock(mutex_);
  unsaved_.merge(names);
}

bool Checkpointer::SaveIfDue(const std::string& name, Time now) {
  const std::shared_ptr<Model> model = models_.FindModel(name).value_or(nullptr);
  absl::ReleasableMutexLock lock(mutex_);
  const EntryPtr entry = EntryOf(name);
  if (entry->saves.in_use()) return true;
  if (IsDue(entry->disk, model, now)) {
    lock.Release();
    LockAndSave(name, BeginSave(name), {});
    return true;
  }
  if (!entry->disk.failure.ok()) return true;
  if (!model) entries_.erase(name);
  return model && model->revision() != entry->disk.revision;
}

void Checkpointer::WatchShard(const std::string& name) {
  const std::shared_ptr<Model> model = models_.FindModel(name).value_or(nullptr);
  if (!model) {
    watched_shards_.erase(name);
  } else if (watched_shards_[name].first.lock() != model) {
    watched_shards_[name] = {
        model, model->changed().Subscribe([this, &part = *model] { SaveIfCommon(part); })};
  }
}

// The publisher of the version still holds the model's state mutex. The save queues for that mutex
// before this returns, and so comes before the next round.
void Checkpointer::SaveIfCommon(const Model& model) {
  const SnapshotPtr current = model.current();
  absl::ReleasableMutexLock lock(mutex_);
  const auto found = entries_.find(model.name());
  if (!current || found == entries_.end() || found->second->saves.in_use()) return;
  const DiskState& disk = found->second->disk;
  const uint64_t version = current->info.version.number;
  const uint64_t saved = disk.saved.model.version.number;
  if (!disk.failure.ok() || version <= saved ||
      !IsCommonCheckpoint(environment_.checkpoint_schedule, version, version - saved,
                          environment_.now().steady - disk.time)) {
    return;
  }
  lock.Release();
  LockAndSave(model.name(), BeginSave(model.name()), {});
}

absl::Status Checkpointer::Finish() {
  watched_shards_.clear();
  for (const ModelStore::Found& found : models_.List()) {
    if (reducers_.TrainerOf(found.model)->is_active()) found.model->NoteChange();
  }
  std::vector<Future<absl::StatusOr<SavedModel>>> saves;
  for (const std::string& name : Names()) {
    if (name != half_restored_) saves.push_back(Save(name));
  }
  absl::Status status;
  for (const auto& save : saves) {
    const absl::StatusOr<SavedModel> saved = WaitFor(save);
    status.Update(saved.status());
    if (!saved.ok() || saved->path.empty()) continue;
    status.Update(folder_.MarkCleanStop(saved->path, saved->model.version.epoch));
  }
  return status;
}

Future<absl::StatusOr<SavedModel>> Checkpointer::Save(const std::string& model) {
  Future<absl::StatusOr<SavedModel>> future;
  LockAndSave(model, BeginSave(model), future.promise());
  return future;
}

Future<absl::StatusOr<CheckpointStore::Writer>> Checkpointer::OpenWriter(const std::string& model) {
  Future<absl::StatusOr<Writer>> future;
  LockAndOpen(model, future.promise());
  return future;
}

void Checkpointer::Describe(ModelStatus& status) const {
  absl::MutexLock lock(mutex_);
  const auto found = entries_.find(status.model.name);
  if (found == entries_.end()) return;
  const DiskState& disk = found->second->disk;
  if (disk.saved.model.id == status.model.id) {
    status.saved_version = disk.saved.model.version.number;
    status.saved_age = environment_.now().steady - disk.saved_at;
  }
  status.save_error = disk.failure.message();
}

Checkpointer::EntryPtr Checkpointer::BeginSave(const std::string& name) {
  absl::MutexLock lock(mutex_);
  const EntryPtr& entry = EntryOf(name);
  return entry->saves.Track(entry);
}

const Checkpointer::EntryPtr& Checkpointer::EntryOf(const std::string& name) {
  EntryPtr& entry = entries_[name];
  if (!entry) entry.reset(new Entry{AsyncMutex(threads_)});
  return entry;
}

bool Checkpointer::IsDue(const DiskState& disk, const std::shared_ptr<Model>& model, Time now) {
  if (!disk.failure.ok()) return now - disk.time >= kRetryAfter;
  const SnapshotPtr current = model ? model->current() : nullptr;
  if (disk.saved.model.id != (current ? current->info.id : "")) return true;
  if (!current || model->revision() == disk.revision) return false;
  const uint64_t rounds = reducers_.TrainerOf(model)->history().last_number() - disk.rounds;
  return environment_.checkpoint_schedule.IsDue(now - disk.time, rounds);
}

std::vector<std::string> Checkpointer::Names() const {
  std::set<std::string> names;
  for (const ModelStore::Found& found : models_.List()) names.insert(found.model->name());
  absl::MutexLock lock(mutex_);
  for (const auto& [name, entry] : entries_) names.insert(name);
  return {names.begin(), names.end()};
}

absl::Status Checkpointer::Restore(CheckpointFolder::Found& found) {
  Checkpoint& checkpoint = found.checkpoint;
  ModelInfo& info = checkpoint.model.info;
  // After a crash, the version numbers that follow this one may already have been used, so the
  // model gets a new epoch.
  info.version.epoch = found.epoch.value_or(NextEpoch(info.version.epoch, info.version.number));
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<const Layout> layout, LayoutOf(checkpoint.weights));
  GW_ASSIGN_OR_RETURN(Reservation room, WaitFor(environment_.memory.general().Reserve(
                                            layout->plain_bytes(), Claimant::kWriter, "it")));
  GW_ASSIGN_OR_RETURN(Bundle weights, ReadWeights(checkpoint, layout, room));
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                      models_.Restore(checkpoint.model, std::move(weights), std::move(room)));
  const std::shared_ptr<Trainer> trainer = reducers_.TrainerOf(model);
  GW_RETURN_IF_ERROR(trainer->Restore(checkpoint));
  if (found.epoch) {
    spdlog::info("model {}: resumed at version {}", info.name, info.version.number);
  } else {
    spdlog::warn(
        "model {}: no clean stop was recorded, so rolled back to version {}, its last undamaged "
        "checkpoint; later versions, if there were any, are lost",
        info.name, info.version.number);
  }
  absl::MutexLock lock(mutex_);
  const EntryPtr& entry = EntryOf(info.name);
  entry->disk = {{model->current()->info, found.path},
                 model->revision(),
                 trainer->history().last_number(),
                 environment_.now().steady};
  entry->disk.saved_at = entry->disk.time;
  return absl::OkStatus();
}

absl::StatusOr<Bundle> Checkpointer::ReadWeights(const Checkpoint& checkpoint,
                                                 std::shared_ptr<const Layout> layout,
                                                 Reservation& room) {
  Bundle weights{std::move(layout)};
  GW_RETURN_IF_ERROR(CatchAsStatus([&] {
    for (size_t i = 0; i < weights.layout->size(); ++i) {
      const uint64_t size = (*weights.layout)[i].plain_bytes();
      checkpoint.weights.read(i, 0, size, weights.tensors.emplace_back(room.Allocate(size)).get());
    }
  }));
  return weights;
}

Detached Checkpointer::LockAndSave(std::string name, EntryPtr entry,
                                   Promise<absl::StatusOr<SavedModel>> promise) {
  const AsyncMutex::Guard guard = co_await entry->mutex.Lock();
  DiskState disk = entry->disk;
  absl::Status status = co_await BringUpToDate(name, disk);
  if (!status.ok()) {
    status = Error(Reason::kNotSaved, "model ", Quoted(name),
                   " has changed in memory but not on the disk: ", status.message(),
                   ". Free space in --state-dir; the server keeps trying");
  }
  NoteAttempt(name, *entry, disk, status);
  promise.Set(status.ok() ? absl::StatusOr<SavedModel>(disk.saved) : status);
}

Detached Checkpointer::LockAndOpen(std::string name, Promise<absl::StatusOr<Writer>> promise) {
  const auto hold = std::make_shared<Hold>(name, BeginSave(name));
  {
    // Have Tick check this name, so that it erases the entry if no model ends up being created.
    absl::MutexLock lock(mutex_);
    unsaved_.insert(name);
  }
  hold->guard = co_await hold->entry->mutex.Lock();
  promise.Set(WriterFor(hold));
}

CheckpointStore::Writer Checkpointer::WriterFor(std::shared_ptr<Hold> hold) {
  return [this, hold = std::move(hold)](Checkpoint checkpoint) {
    Future<absl::Status> future;
    WriteAhead(hold, std::move(checkpoint), future.promise());
    return future;
  };
}

Detached Checkpointer::WriteAhead(std::shared_ptr<Hold> hold, Checkpoint checkpoint,
                                  Promise<absl::Status> promise) {
  co_await ResumeOn(threads_);
  DiskState disk = hold->entry->disk;
  absl::Status status = Write(hold->name, std::move(checkpoint), disk);
  if (!status.ok()) {
    status =
        Error(Reason::kNotSaved, "could not save a change to model ", Quoted(hold->name),
              ", so the change was not made: ", status.message(), ". Free space in --state-dir");
  }
  NoteAttempt(hold->name, *hold->entry, disk, status);
  promise.Set(status);
}

void Checkpointer::NoteAttempt(const std::string& name, Entry& entry, DiskState disk,
                               const absl::Status& failure) {
  if (!failure.ok()) {
    disk.time = environment_.now().steady;
    spdlog::error("{}", failure.message());
  } else if (!disk.failure.ok()) {
    spdlog::info("model {}: the disk is up to date again", name);
  }
  disk.failure = failure;
  absl::MutexLock lock(mutex_);
  entry.disk = std::move(disk);
  unsaved_.insert(name);
}

Task<absl::Status> Checkpointer::BringUpToDate(const std::string& name, DiskState& disk) {
  absl::StatusOr<Checkpoint> checkpoint = ModelNotFound(name);
  if (const std::shared_ptr<Model> model = models_.FindModel(name).value_or(nullptr)) {
    if (model->revision() == disk.revision) co_return absl::OkStatus();
    checkpoint = co_await Await(reducers_.TrainerOf(model)->Capture(), threads_);
  }
  co_await ResumeOn(threads_);
  if (checkpoint.ok()) co_return Write(name, *std::move(checkpoint), disk);
  if (!absl::IsNotFound(checkpoint.status())) co_return checkpoint.status();
  GW_CO_RETURN_IF_ERROR(folder_.Remove(name));
  disk = {.failure = disk.failure};
  co_return absl::OkStatus();
}

absl::Status Checkpointer::Write(const std::string& name, Checkpoint checkpoint, DiskState& disk) {
  if (checkpoint.model.info.id != disk.saved.model.id) {
    GW_RETURN_IF_ERROR(folder_.Remove(name));
    disk = {.failure = disk.failure};
  }
  DiskState after{{checkpoint.model.info},
                  checkpoint.model.revision,
                  checkpoint.history.empty() ? 0 : checkpoint.history.back()->number,
                  environment_.now().steady,
                  disk.failure};
  after.saved_at = after.time;
  GW_ASSIGN_OR_RETURN(after.saved.path, folder_.Add(std::move(checkpoint), &disk.weights));
  after.weights = std::move(disk.weights);
  spdlog::debug("model {}: saved version {}", name, after.saved.model.version.number);
  disk = std::move(after);
  return absl::OkStatus();
}

}  // namespace gradwire::server
