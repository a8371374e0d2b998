#include "server/storage/checkpoint_folder.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "server/storage/checkpoint_format.h"
#include "server/storage/json.h"
#include "server/storage/retention.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

constexpr int kNumberDigits = 10;
// The prefix of a folder that is being written or removed. It cannot collide with a model's folder,
// because no model's name starts with a dot.
constexpr std::string_view kUnfinished = ".unfinished-";
constexpr const char* kCleanStopFile = "clean-stop.json";

Path NewUnfinished(const Path& folder) { return folder / absl::StrCat(kUnfinished, RandomId()); }

}  // namespace

CheckpointFolder::CheckpointFolder(FileSystem& files, const Path& root, size_t keep)
    : files_(files), root_(root), models_(root / "models"), keep_(keep) {}

absl::StatusOr<std::vector<std::string>> CheckpointFolder::ListModels() {
  GW_RETURN_IF_ERROR(RemoveLeftovers(models_));
  GW_ASSIGN_OR_RETURN(std::vector<std::string> names, files_.List(models_));
  std::erase_if(names,
                [](const std::string& name) { return !CheckShardableName("model", name).ok(); });
  return names;
}

absl::StatusOr<std::optional<CheckpointFolder::Found>> CheckpointFolder::Open(
    const std::string& model) {
  GW_RETURN_IF_ERROR(RemoveLeftovers(models_ / model));
  GW_ASSIGN_OR_RETURN(const std::vector<Path> paths, List(model));
  for (auto path = paths.rbegin(); path != paths.rend(); ++path) {
    absl::StatusOr<Checkpoint> checkpoint = ReadCheckpoint(files_, *path);
    const absl::Status& status = checkpoint.status();
    // Only corrupt or missing files mean damage. Any other error, such as an outage of a network
    // volume, may be temporary, so report it instead of falling back to an older checkpoint.
    if (!status.ok() && !absl::IsDataLoss(status) && !absl::IsNotFound(status)) return status;
    if (!status.ok()) {
      spdlog::error("model {}: a checkpoint is damaged: {}", model, status.message());
      continue;
    }
    GW_ASSIGN_OR_RETURN(std::optional<std::string> epoch, TakeCleanStop(*path));
    for (auto damaged = paths.rbegin(); damaged != path; ++damaged)
      GW_RETURN_IF_ERROR(SetAside(*damaged));
    // Take the model's name from its folder, so that renaming the folder renames the model.
    checkpoint->model.info.name = model;
    return Found{*std::move(checkpoint), *path, std::move(epoch)};
  }
  if (paths.empty()) return std::nullopt;
  return absl::DataLossError(absl::StrCat(
      "every checkpoint in ", (models_ / model).string(),
      " is damaged: restore it from a backup, or move it away to start without this model"));
}

absl::StatusOr<std::vector<KeptCheckpoint>> CheckpointFolder::Describe(const std::string& model) {
  GW_ASSIGN_OR_RETURN(const std::vector<Path> paths, List(model));
  std::vector<KeptCheckpoint> kept;
  for (const Path& path : paths) {
    absl::StatusOr<KeptCheckpoint> summary = ReadSummary(files_, path);
    if (!summary.ok()) {
      spdlog::warn("model {}: a checkpoint is not listed: {}", model, summary.status().message());
      continue;
    }
    summary->model.name = model;
    if (!kept.empty() && kept.back().model.version.number == summary->model.version.number)
      kept.pop_back();
    kept.push_back(*std::move(summary));
  }
  return kept;
}

absl::StatusOr<std::optional<Checkpoint>> CheckpointFolder::Read(const std::string& model,
                                                                 uint64_t version) {
  GW_ASSIGN_OR_RETURN(const std::vector<Path> paths, List(model));
  for (const Path& path : paths | std::views::reverse) {
    const absl::StatusOr<KeptCheckpoint> summary = ReadSummary(files_, path);
    if (!summary.ok() || summary->model.version.number != version) continue;
    GW_ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadCheckpoint(files_, path));
    if (checkpoint.model.info.version.number == version) return checkpoint;
    return absl::DataLossError(path.string() + " has the manifest of another version");
  }
  return std::nullopt;
}

absl::StatusOr<Path> CheckpointFolder::Add(Checkpoint checkpoint, StoredWeights* weights) {
  const std::string model = checkpoint.model.info.name;
  GW_RETURN_IF_ERROR(CheckShardableName("model", model));
  const Path folder = models_ / model;
  const uint64_t version = checkpoint.model.info.version.number;
  const Lineage lineage = checkpoint.lineage;
  GW_ASSIGN_OR_RETURN(std::vector<Path> earlier, List(model));
  const uint64_t number = earlier.empty() ? 1 : std::stoull(earlier.back().filename()) + 1;
  Path path = folder / absl::StrFormat("%0*d", kNumberDigits, number);
  const Path unfinished = NewUnfinished(folder);
  StoredWeights stored;
  const auto write = [&] {
    for (const Path& each : {models_, folder, unfinished})
      GW_RETURN_IF_ERROR(files_.MakeFolder(each));
    GW_ASSIGN_OR_RETURN(stored, WriteCheckpoint(files_, unfinished, std::move(checkpoint),
                                                weights != nullptr ? *weights : stored));
    GW_RETURN_IF_ERROR(files_.SyncFolder(unfinished));
    GW_RETURN_IF_ERROR(files_.Rename(unfinished, path));
    for (const Path& each : {folder, models_, root_}) GW_RETURN_IF_ERROR(files_.SyncFolder(each));
    return absl::OkStatus();
  };
  if (absl::Status status = write(); !status.ok()) {
    files_.Remove(unfinished).IgnoreError();
    // The rename may have succeeded. Remove that checkpoint too, because it may hold a push that
    // this error causes to be refused.
    Discard(path).IgnoreError();
    return status;
  }
  stored.folder = path;
  if (weights != nullptr) *weights = std::move(stored);
  earlier.push_back(path);
  Thin(earlier, version, lineage);
  return path;
}

void CheckpointFolder::Thin(const std::vector<Path>& paths, uint64_t newest_version,
                            const Lineage& lineage) {
  if (paths.size() <= keep_) return;
  std::vector<Retained> retained;
  for (const Path& path : paths) {
    const uint64_t version =
        &path == &paths.back()
            ? newest_version
            : ReadSummary(files_, path).value_or(KeptCheckpoint()).model.version.number;
    retained.push_back({std::stoull(path.filename()), version, lineage.IsUndone(version)});
  }
  for (const size_t surplus : ChooseSurplus(retained, keep_)) {
    if (const absl::Status status = Discard(paths[surplus]); !status.ok())
      spdlog::warn("{}", status.message());
  }
}

absl::Status CheckpointFolder::MarkCleanStop(const Path& checkpoint, const std::string& epoch) {
  const Json mark = {{"checkpoint", checkpoint.filename().string()}, {"epoch", epoch}};
  GW_RETURN_IF_ERROR(files_.WriteAll(checkpoint.parent_path() / kCleanStopFile, mark.dump()));
  return files_.SyncFolder(checkpoint.parent_path());
}

absl::Status CheckpointFolder::Remove(const std::string& model) {
  GW_RETURN_IF_ERROR(CheckShardableName("model", model));
  absl::Status status = Discard(models_ / model);
  // If the folder is missing, an earlier call may have renamed it but failed to sync, so sync now.
  if (!absl::IsNotFound(status)) return status;
  const absl::Status synced = files_.SyncFolder(models_);
  return absl::IsNotFound(synced) ? absl::OkStatus() : synced;
}

absl::StatusOr<std::vector<Path>> CheckpointFolder::List(const std::string& model) {
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(models_ / model));
  std::vector<Path> paths;
  for (const std::string& name : names) {
    if (name.size() == kNumberDigits && std::ranges::all_of(name, absl::ascii_isdigit)) {
      paths.push_back(models_ / model / name);
    }
  }
  return paths;
}

// Renames the folder first, so that a half-removed checkpoint is never mistaken for a damaged one.
absl::Status CheckpointFolder::Discard(const Path& path) {
  const Path unfinished = NewUnfinished(path.parent_path());
  GW_RETURN_IF_ERROR(files_.Rename(path, unfinished));
  GW_RETURN_IF_ERROR(files_.SyncFolder(path.parent_path()));
  return files_.Remove(unfinished);
}

absl::Status CheckpointFolder::RemoveLeftovers(const Path& folder) {
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(folder));
  for (const std::string& name : names) {
    if (name.starts_with(kUnfinished)) GW_RETURN_IF_ERROR(files_.Remove(folder / name));
  }
  return absl::OkStatus();
}

absl::Status CheckpointFolder::SetAside(const Path& checkpoint) {
  const std::string model = checkpoint.parent_path().filename();
  const Path aside =
      root_ / "damaged" / absl::StrCat(model, "@", checkpoint.filename().string(), "-", RandomId());
  GW_RETURN_IF_ERROR(files_.MakeFolder(aside.parent_path()));
  GW_RETURN_IF_ERROR(MakeRoomForDamaged(model));
  GW_RETURN_IF_ERROR(files_.Rename(checkpoint, aside));
  spdlog::error("model {}: falling back to an earlier checkpoint; the damaged one is kept as {}",
                model, aside.string());
  for (const Path& each : {aside.parent_path(), root_}) GW_RETURN_IF_ERROR(files_.SyncFolder(each));
  return files_.SyncFolder(checkpoint.parent_path());
}

absl::Status CheckpointFolder::MakeRoomForDamaged(const std::string& model) {
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> models, files_.List(models_));
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(root_ / "damaged"));
  size_t of_model = 0;
  for (const std::string& name : names | std::views::reverse) {
    const std::string owner = name.substr(0, name.rfind('@'));
    if (owner == model ? ++of_model >= keep_ : std::ranges::count(models, owner) == 0)
      GW_RETURN_IF_ERROR(files_.Remove(root_ / "damaged" / name));
  }
  return absl::OkStatus();
}

// The mark must be gone from the disk before any new version is published. Otherwise, a later crash
// would look like a clean stop.
absl::StatusOr<std::optional<std::string>> CheckpointFolder::TakeCleanStop(const Path& checkpoint) {
  const Path path = checkpoint.parent_path() / kCleanStopFile;
  const Json mark =
      Json::parse(files_.ReadAll(path).value_or(""), nullptr, /*allow_exceptions=*/false);
  GW_RETURN_IF_ERROR(files_.Remove(path));
  GW_RETURN_IF_ERROR(files_.SyncFolder(checkpoint.parent_path()));
  const bool applies = mark.is_object() &&
                       mark.value("checkpoint", Json()) == checkpoint.filename().string() &&
                       mark.value("epoch", Json()).is_string();
  if (!applies) return std::nullopt;
  return mark.at("epoch").get<std::string>();
}

}  // namespace gradwire::server
