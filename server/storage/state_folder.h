#pragma once

#include <memory>

#include "server/storage/file_system.h"

namespace gradwire::server {

// One server's hold on a state folder, which ends with the process.
class StateFolder {
 public:
  // Creates it if need be. Refuses one that is in use, or that a newer release wrote.
  static absl::StatusOr<std::unique_ptr<StateFolder>> Claim(const Path& path);
  StateFolder(const StateFolder&) = delete;
  ~StateFolder();

  const Path& path() const { return path_; }

 private:
  StateFolder(Path path, int lock) : path_(std::move(path)), lock_(lock) {}

  const Path path_;
  const int lock_;
};

}  // namespace gradwire::server
