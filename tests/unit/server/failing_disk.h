// A file system in memory that fails when it is told to, and forgets what was not synced.
#pragma once

#include <cstring>
#include <map>

#include "common/base/status_macros.h"
#include "server/storage/file_system.h"

namespace gradwire::server {

class FailingDisk final : public FileSystem {
 public:
  // The call after `calls` more fails, and unless `once`, so does every later one.
  void FailAfter(int calls, bool once) {
    calls_left_ = calls;
    once_ = once;
  }
  bool has_failed() const { return has_failed_; }
  void Mend() { calls_left_ = INT32_MAX; }
  // A disk may also have kept the names, and lost only files' contents.
  void CutPower(bool keep_names) { Forget(*root_, keep_names); }

  absl::StatusOr<std::shared_ptr<File>> Create(const Path& path) override {
    GW_ASSIGN_OR_RETURN(Node * folder, Find(path.parent_path()));
    return folder->names[path.filename()] = std::make_shared<Node>(*this);
  }
  absl::StatusOr<std::shared_ptr<File>> Open(const Path& path) override {
    GW_ASSIGN_OR_RETURN(Node * folder, Find(path.parent_path()));
    if (!folder->names.contains(path.filename())) return absl::NotFoundError(path.string());
    return folder->names[path.filename()];
  }
  absl::Status MakeFolder(const Path& path) override {
    GW_ASSIGN_OR_RETURN(Node * folder, Find(path.parent_path()));
    folder->names.try_emplace(path.filename(), std::make_shared<Node>(*this));
    return absl::OkStatus();
  }
  absl::StatusOr<std::vector<std::string>> List(const Path& path) override {
    const absl::StatusOr<Node*> folder = Find(path);
    std::vector<std::string> names;
    if (absl::IsNotFound(folder.status())) return names;
    GW_RETURN_IF_ERROR(folder.status());
    for (const auto& [name, node] : (*folder)->names) names.push_back(name);
    return names;
  }
  absl::Status Rename(const Path& from, const Path& to) override {
    GW_ASSIGN_OR_RETURN(Node * source, Find(from.parent_path()));
    GW_ASSIGN_OR_RETURN(Node * target, Find(to.parent_path()));
    const auto moved = source->names.extract(from.filename());
    if (!moved) return absl::NotFoundError(from.string());
    target->names[to.filename()] = moved.mapped();
    return absl::OkStatus();
  }
  absl::Status Link(const Path& from, const Path& to) override {
    GW_ASSIGN_OR_RETURN(Node * source, Find(from.parent_path()));
    GW_ASSIGN_OR_RETURN(Node * target, Find(to.parent_path()));
    if (!source->names.contains(from.filename())) return absl::NotFoundError(from.string());
    target->names[to.filename()] = source->names[from.filename()];
    return absl::OkStatus();
  }
  absl::Status Remove(const Path& path) override {
    const absl::StatusOr<Node*> folder = Find(path.parent_path());
    if (folder.ok()) (*folder)->names.erase(path.filename());
    return absl::IsNotFound(folder.status()) ? absl::OkStatus() : folder.status();
  }
  absl::Status SyncFolder(const Path& path) override {
    GW_ASSIGN_OR_RETURN(Node * folder, Find(path));
    folder->synced_names = folder->names;
    return absl::OkStatus();
  }

 private:
  struct Node final : File {
    explicit Node(FailingDisk& owner) : disk(owner) {}

    uint64_t size() const override { return bytes.size(); }
    absl::Status Read(uint64_t offset, size_t size, void* to) const override {
      GW_RETURN_IF_ERROR(disk.Count());
      if (offset + size > bytes.size()) return absl::DataLossError("cut short");
      std::memcpy(to, bytes.data() + offset, size);
      return absl::OkStatus();
    }
    absl::Status Append(std::string_view more) override {
      absl::Status status = disk.Count();
      bytes += status.ok() ? more : more.substr(0, more.size() / 2);
      return status;
    }
    absl::Status Sync() override {
      GW_RETURN_IF_ERROR(disk.Count());
      synced_bytes = bytes;
      return absl::OkStatus();
    }

    FailingDisk& disk;
    std::string bytes, synced_bytes;
    std::map<std::string, std::shared_ptr<Node>> names, synced_names;
  };

  absl::Status Count() {
    if (calls_left_-- > 0) return absl::OkStatus();
    if (once_) Mend();
    has_failed_ = true;
    return absl::ResourceExhaustedError("No space left on device");
  }

  absl::StatusOr<Node*> Find(const Path& path) {
    GW_RETURN_IF_ERROR(Count());
    Node* node = root_.get();
    for (const Path& name : path.relative_path()) {
      if (!node->names.contains(name)) return absl::NotFoundError(path.string());
      node = node->names[name].get();
    }
    return node;
  }

  static void Forget(Node& node, bool keep_names) {
    node.bytes = node.synced_bytes;
    if (!keep_names) node.names = node.synced_names;
    for (const auto& [name, child] : node.names) Forget(*child, keep_names);
  }

  const std::shared_ptr<Node> root_ = std::make_shared<Node>(*this);
  int calls_left_ = INT32_MAX;
  bool once_ = false;
  bool has_failed_ = false;
};

}  // namespace gradwire::server
