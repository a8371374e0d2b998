#include "server/storage/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "server/storage/json.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

absl::Status WriteFormat(FileSystem& files, const Path& path) {
  const Path unfinished = path.string() + ".new";
  GW_RETURN_IF_ERROR(files.WriteAll(unfinished, Json{{"format", kStateFormat}}.dump() + "\n"));
  GW_RETURN_IF_ERROR(files.Rename(unfinished, path));
  return files.SyncFolder(path.parent_path());
}

// Removes group and other permissions from the subfolders that an earlier release created. This
// release creates them private. The state folder itself is left alone, because it belongs to the
// operator and may hold other files.
void MakePrivate(const Path& folder) {
  namespace fs = std::filesystem;
  for (const char* name : {"models", "tables", "damaged"}) {
    std::error_code error;
    fs::permissions(folder / name, fs::perms::group_all | fs::perms::others_all,
                    fs::perm_options::remove, error);
    if (error && error != std::errc::no_such_file_or_directory)
      spdlog::warn("cannot make {} private: {}", (folder / name).string(), error.message());
  }
}

absl::Status CheckFormat(FileSystem& files, const Path& folder) {
  const Path path = folder / "gradwire.json";
  const absl::StatusOr<std::string> text = files.ReadAll(path);
  if (absl::IsNotFound(text.status())) return WriteFormat(files, path);
  GW_RETURN_IF_ERROR(text.status());
  const Json found = Json::parse(*text, nullptr, /*allow_exceptions=*/false);
  const Json format = found.is_object() ? found.value("format", Json()) : Json();
  if (format == kStateFormat) return absl::OkStatus();
  // Format 1 files need no conversion here. Mark the folder with the current format, so that an
  // earlier release does not misread the files that this one adds.
  if (format == 1) {
    MakePrivate(folder);
    return WriteFormat(files, path);
  }
  if (!format.is_number()) {
    return absl::DataLossError(
        path.string() +
        " is damaged: restore it from a backup, or delete it if this release wrote the folder");
  }
  return absl::FailedPreconditionError(absl::StrCat(
      path.string(), " does not say format ", kStateFormat,
      ", the newest that this release reads: upgrade the server, or use another folder"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<StateFolder>> StateFolder::Lock(const Path& path) {
  FileSystem& files = FileSystem::Real();
  const Path absolute = std::filesystem::absolute(path);
  GW_RETURN_IF_ERROR(files.MakeFolder(absolute));
  Descriptor lock(open((absolute / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock) {
    return absl::ErrnoToStatus(
        errno, absl::StrCat("user ", getuid(), " must be able to write to ", absolute.string()));
  }
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK)
      return absl::ErrnoToStatus(
          errno,
          "--state-dir needs a file system with flock, and cannot lock " + absolute.string());
    return absl::FailedPreconditionError(
        absl::StrCat("another server is using ", absolute.string(),
                     ": stop it, or give this one its own --state-dir"));
  }
  GW_RETURN_IF_ERROR(CheckFormat(files, absolute));
  return std::unique_ptr<StateFolder>(new StateFolder(absolute, std::move(lock)));
}

}  // namespace gradwire::server
