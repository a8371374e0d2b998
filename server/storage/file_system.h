// The file operations that checkpoints need. They are behind an interface so that tests can make
// each of them fail.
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

// An open file, which is closed on destruction.
class File {
 public:
  virtual ~File() = default;

  virtual uint64_t size() const = 0;
  // Reads exactly `size` bytes at `offset` into `to`. A short read is an error.
  virtual absl::Status Read(uint64_t offset, size_t size, void* to) const = 0;
  virtual absl::Status Append(std::string_view bytes) = 0;
  virtual absl::Status Sync() = 0;
};

// Creating, renaming or removing an entry survives a power cut only after SyncFolder has been
// called on the folder that contains it.
class FileSystem {
 public:
  // Returns the operating system's file system.
  static FileSystem& Real();
  virtual ~FileSystem() = default;

  // Opens a file for writing. Creates it if necessary, and truncates it.
  virtual absl::StatusOr<std::shared_ptr<File>> Create(const Path& path) = 0;
  // Opens an existing file for reading.
  virtual absl::StatusOr<std::shared_ptr<File>> Open(const Path& path) = 0;
  // Creates a folder and any missing parents. Succeeds if the folder already exists.
  virtual absl::Status MakeFolder(const Path& path) = 0;
  // Returns the sorted names of a folder's entries. The list is empty if the folder does not exist.
  virtual absl::StatusOr<std::vector<std::string>> List(const Path& folder) = 0;
  virtual absl::Status Rename(const Path& from, const Path& to) = 0;
  // Gives the file `from` a second name, as a hard link.
  virtual absl::Status Link(const Path& from, const Path& to) = 0;
  // Removes a file, or a folder and all its contents. Succeeds if `path` does not exist.
  virtual absl::Status Remove(const Path& path) = 0;
  virtual absl::Status SyncFolder(const Path& folder) = 0;

  absl::StatusOr<std::string> ReadAll(const Path& path);
  // Creates or overwrites a file with `text`, and syncs the file.
  absl::Status WriteAll(const Path& path, std::string_view text);
};

}  // namespace gradwire::server
