#include "server/storage/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/descriptor.h"
#include "common/base/status_macros.h"

namespace gradwire::server {
namespace {

absl::Status FromErrno(int error, std::string_view verb, const Path& path) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", path.string()));
}

class RealFile final : public File {
 public:
  static absl::StatusOr<std::shared_ptr<File>> Open(const Path& path, int flags) {
    Descriptor descriptor(open(path.c_str(), flags | O_CLOEXEC, 0666));
    if (!descriptor) return FromErrno(errno, "open", path);
    return std::make_shared<RealFile>(path, std::move(descriptor));
  }

  RealFile(Path path, Descriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  uint64_t size() const override {
    struct stat facts{};
    fstat(descriptor_.get(), &facts);
    return facts.st_size;
  }

  absl::Status Read(uint64_t offset, size_t size, void* to) const override {
    for (size_t done = 0; done < size;) {
      const ssize_t count = pread(descriptor_.get(), static_cast<char*>(to) + done, size - done,
                                  static_cast<off_t>(offset + done));
      if (count <= 0) return FromErrno(count < 0 ? errno : ENODATA, "read", path_);
      done += count;
    }
    return absl::OkStatus();
  }

  absl::Status Append(std::string_view bytes) override {
    while (!bytes.empty()) {
      const ssize_t count = write(descriptor_.get(), bytes.data(), bytes.size());
      if (count < 0) return FromErrno(errno, "write", path_);
      bytes.remove_prefix(count);
    }
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    return FromErrno(fsync(descriptor_.get()) == 0 ? 0 : errno, "sync", path_);
  }

 private:
  const Path path_;
  const Descriptor descriptor_;
};

class RealFileSystem final : public FileSystem {
 public:
  absl::StatusOr<std::shared_ptr<File>> Create(const Path& path) override {
    return RealFile::Open(path, O_WRONLY | O_CREAT | O_TRUNC);
  }
  absl::StatusOr<std::shared_ptr<File>> Open(const Path& path) override {
    return RealFile::Open(path, O_RDONLY);
  }

  absl::Status MakeFolder(const Path& path) override {
    std::error_code error;
    std::filesystem::create_directories(path, error);
    return FromErrno(error.value(), "create", path);
  }

  absl::StatusOr<std::vector<std::string>> List(const Path& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && error.value() != ENOENT && error.value() != ENOTDIR)
      return FromErrno(error.value(), "list", folder);
    std::ranges::sort(names);
    return names;
  }

  absl::Status Rename(const Path& from, const Path& to) override {
    return FromErrno(rename(from.c_str(), to.c_str()) == 0 ? 0 : errno, "rename", from);
  }

  absl::Status Link(const Path& from, const Path& to) override {
    return FromErrno(link(from.c_str(), to.c_str()) == 0 ? 0 : errno, "link", from);
  }

  absl::Status Remove(const Path& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    return FromErrno(error.value(), "remove", path);
  }

  absl::Status SyncFolder(const Path& folder) override {
    GW_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, Open(folder));
    return file->Sync();
  }
};

}  // namespace

FileSystem& FileSystem::Real() {
  static RealFileSystem real;
  return real;
}

absl::StatusOr<std::string> FileSystem::ReadAll(const Path& path) {
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, Open(path));
  std::string text(file->size(), '\0');
  GW_RETURN_IF_ERROR(file->Read(0, text.size(), text.data()));
  return text;
}

absl::Status FileSystem::WriteAll(const Path& path, std::string_view text) {
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, Create(path));
  GW_RETURN_IF_ERROR(file->Append(text));
  return file->Sync();
}

}  // namespace gradwire::server
