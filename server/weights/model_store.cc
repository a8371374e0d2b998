#include "server/weights/model_store.h"

#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "gradwire/error.h"

namespace gradwire::server {

ModelStore::ModelStore(Executor& executor, MemoryBudget& memory, Limits limits)
    : executor_(executor), memory_(memory), limits_(limits) {}

absl::StatusOr<ModelStore::Found> ModelStore::Find(std::string_view name) const {
  GW_RETURN_IF_ERROR(CheckShardableName("model", name));
  absl::MutexLock lock(mutex_);
  const auto found = models_.find(name);
  SnapshotPtr snapshot = found == models_.end() ? nullptr : found->second->current();
  if (!snapshot) GW_RETURN_IF_ERROR(CheckNoSibling(name));
  if (!snapshot) return ModelNotFound(name);
  return Found{found->second, std::move(snapshot)};
}

absl::StatusOr<std::shared_ptr<Model>> ModelStore::FindModel(std::string_view name) const {
  GW_ASSIGN_OR_RETURN(Found found, Find(name));
  return std::move(found.model);
}

std::vector<ModelStore::Found> ModelStore::List(std::string_view after) const {
  std::vector<Found> list;
  absl::MutexLock lock(mutex_);
  for (auto entry = models_.upper_bound(after); entry != models_.end(); ++entry) {
    if (SnapshotPtr snapshot = entry->second->current()) {
      list.push_back({entry->second, std::move(snapshot)});
    }
  }
  return list;
}

absl::StatusOr<std::optional<PushResult>> ModelStore::PrecheckPush(const PushOrder& order) const {
  GW_RETURN_IF_ERROR(CheckShardableName("model", order.model));
  GW_RETURN_IF_ERROR(CheckMetadata(order.metadata));
  if (order.keep_versions > kMaxKeptVersions) {
    return Error(Reason::kLimitExceeded, "keep_versions is ", order.keep_versions, ": use at most ",
                 kMaxKeptVersions);
  }
  const absl::StatusOr<Found> found = Find(order.model);
  if (found.ok()) return found->model->ResultWithoutUpload(order);
  if (!absl::IsNotFound(found.status())) return found.status();
  if (order.expected && order.expected->number != 0) return ModelNotFound(order.model);
  absl::MutexLock lock(mutex_);
  GW_RETURN_IF_ERROR(CheckRoomFor(order.model));
  return std::nullopt;
}

Future<absl::StatusOr<PushResult>> ModelStore::Push(PushOrder order, Bundle bundle,
                                                    Reservation reservation, Model::Saver save) {
  Future<absl::StatusOr<PushResult>> future;
  LockAndPush(std::move(order), std::move(bundle), std::move(reservation), std::move(save),
              future.promise());
  return future;
}

absl::flat_hash_set<std::string> ModelStore::TakeChanged() {
  absl::MutexLock lock(changed_mutex_);
  return std::exchange(changed_, {});
}

Future<absl::Status> ModelStore::Delete(std::string_view name, DeleteVeto unless) {
  Future<absl::Status> future;
  if (absl::StatusOr<Found> found = Find(name); found.ok()) {
    LockAndDelete(found->model, std::move(unless), future.promise());
  } else {
    future.promise().Set(found.status());
  }
  return future;
}

absl::StatusOr<std::shared_ptr<Model>> ModelStore::Restore(const Model::Saved& saved, Bundle bundle,
                                                           Reservation reservation) {
  GW_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, FindOrAdd(saved.info.name));
  GW_RETURN_IF_ERROR(model->Restore(saved, std::move(bundle), std::move(reservation)));
  return model;
}

void ModelStore::MakeRoom(Claimant claimant) {
  std::vector<std::shared_ptr<Model>> models;
  {
    absl::MutexLock lock(mutex_);
    models = deleted_;
    for (const auto& [name, model] : models_) models.push_back(model);
  }
  std::map<uint64_t, Model*> by_age;
  for (const std::shared_ptr<Model>& model : models) {
    model->DropEncodings();
    model->DropDeltaLog();
    if (const std::optional<uint64_t> rank = model->OldestRetired()) by_age[*rank] = model.get();
  }
  if (claimant == Claimant::kWriter && memory_.waiting() == claimant && !by_age.empty()) {
    by_age.begin()->second->CutOffOldestRetired();
  }
}

Detached ModelStore::LockAndPush(PushOrder order, Bundle bundle, Reservation reservation,
                                 Model::Saver save, Promise<absl::StatusOr<PushResult>> promise) {
  // Merging a model of many tensors is too much work for one of gRPC's threads.
  co_await ResumeOn(executor_);
  std::shared_ptr<Model> model;
  AsyncMutex::Guard guard;
  while (!model || model->deleted()) {
    guard.reset();
    absl::StatusOr<std::shared_ptr<Model>> found = FindOrAdd(order.model);
    if (!found.ok()) co_return promise.Set(found.status());
    model = *std::move(found);
    guard = co_await model->state_mutex().Lock();
  }
  const bool is_new = model->current() == nullptr;
  absl::StatusOr<PushResult> result =
      co_await model->Push(order, std::move(bundle), std::move(reservation), limits_.tensors, save);
  if (is_new && result.ok()) created_.Raise();
  if (is_new && !result.ok()) Remove(model);
  promise.Set(std::move(result));
}

Detached ModelStore::LockAndDelete(std::shared_ptr<Model> model, DeleteVeto unless,
                                   Promise<absl::Status> promise) {
  co_await ResumeOn(executor_);
  const AsyncMutex::Guard guard = co_await model->state_mutex().Lock();
  if (model->deleted()) co_return promise.Set(ModelNotFound(model->name()));
  if (!unless || !unless(model)) Remove(model);
  promise.Set(absl::OkStatus());
}

absl::Status ModelStore::CheckNoSibling(std::string_view name) const {
  const auto sibling = FindSibling(models_, name);
  return sibling == models_.end() ? absl::OkStatus() : WrongShard("model", sibling->first, name);
}

absl::Status ModelStore::CheckRoomFor(std::string_view name) const {
  GW_RETURN_IF_ERROR(CheckNoSibling(name));
  if (models_.size() < limits_.models || models_.contains(name)) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, "the server holds ", models_.size(),
               " models: delete one, or raise its --max-models");
}

absl::StatusOr<std::shared_ptr<Model>> ModelStore::FindOrAdd(const std::string& name) {
  absl::MutexLock lock(mutex_);
  GW_RETURN_IF_ERROR(CheckRoomFor(name));
  std::shared_ptr<Model>& model = models_[name];
  if (model) return model;
  return model = std::make_shared<Model>(name, executor_, memory_, [this, name] {
           absl::MutexLock noting(changed_mutex_);
           changed_.insert(name);
         });
}

void ModelStore::Remove(const std::shared_ptr<Model>& model) {
  {
    absl::MutexLock lock(mutex_);
    models_.erase(model->name());
  }
  model->Delete();
  absl::MutexLock lock(mutex_);
  deleted_.push_back(model);
  std::erase_if(deleted_, [](const auto& deleted) { return !deleted->OldestRetired(); });
}

}  // namespace gradwire::server
