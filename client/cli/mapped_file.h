#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace gradwire::cli {

// A file as memory, of which only the part in use is resident.
class MappedFile {
 public:
  static absl::StatusOr<std::unique_ptr<MappedFile>> Open(const std::filesystem::path& path);
  // Under another name until Commit, and removed without it.
  static absl::StatusOr<std::unique_ptr<MappedFile>> Create(const std::filesystem::path& path,
                                                            uint64_t size);
  MappedFile(const MappedFile&) = delete;
  ~MappedFile();

  std::span<std::byte> bytes() const { return bytes_; }
  // Gives back the pages that have been touched. Their contents stay.
  void Release() const;
  absl::Status Commit();

 private:
  MappedFile(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}
  absl::Status Map(uint64_t size, int protection);
  absl::Status Failure(int error, std::string_view verb) const;

  const std::filesystem::path path_;
  const int descriptor_;
  std::filesystem::path unfinished_;
  std::span<std::byte> bytes_;
};

}  // namespace gradwire::cli
