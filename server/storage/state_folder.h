// Defines StateFolder, which the server uses at startup to lock its --state-dir and to check the
// folder's format version.
#pragma once

#include <memory>

#include "common/base/descriptor.h"
#include "server/storage/file_system.h"

namespace gradwire::server {

// An exclusive lock on a state folder, so that two servers never share one. The lock is released
// when this object is destroyed or the process ends.
class StateFolder {
 public:
  // Locks the folder at `path`, creating it if necessary. Fails if another server is using it, or
  // if a newer release wrote it.
  static absl::StatusOr<std::unique_ptr<StateFolder>> Lock(const Path& path);

  const Path& path() const { return path_; }

 private:
  StateFolder(Path path, Descriptor lock) : path_(std::move(path)), lock_(std::move(lock)) {}

  const Path path_;
  const Descriptor lock_;
};

}  // namespace gradwire::server
