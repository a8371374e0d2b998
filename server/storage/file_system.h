// The few things that checkpoints ask of a disk, so that tests can have each of them fail.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwire::server {

using Path = std::filesystem::path;

class File {
 public:
  virtual ~File() = default;

  virtual uint64_t size() const = 0;
  // All of it, or an error.
  virtual absl::Status Read(uint64_t offset, size_t size, void* to) const = 0;
  virtual absl::Status Append(std::string_view bytes) = 0;
  virtual absl::Status Sync() = 0;
};

// A change to a folder's list of names survives a power cut only once that folder is synced.
class FileSystem {
 public:
  static FileSystem& Real();
  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::shared_ptr<File>> Create(const Path& path) = 0;
  virtual absl::StatusOr<std::shared_ptr<File>> Open(const Path& path) = 0;
  // It may exist already.
  virtual absl::Status MakeFolder(const Path& path) = 0;
  // Sorted. None if the folder does not exist.
  virtual absl::StatusOr<std::vector<std::string>> List(const Path& folder) = 0;
  virtual absl::Status Rename(const Path& from, const Path& to) = 0;
  // With all that it holds. It need not exist.
  virtual absl::Status Remove(const Path& path) = 0;
  virtual absl::Status SyncFolder(const Path& folder) = 0;

  absl::StatusOr<std::string> ReadAll(const Path& path);
  // And syncs the file.
  absl::Status WriteAll(const Path& path, std::string_view text);
};

}  // namespace gradwire::server
