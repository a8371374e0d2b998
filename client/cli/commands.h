#pragma once

#include <cstdint>
#include <string>

#include "gradwire/client.h"

namespace gradwire::cli {

absl::Status PrintStatus(const Client& client, bool json);

struct HistoryOptions {
  std::string model;
  uint64_t after_round = 0;
  bool json = false;
  bool csv = false;
  bool follow = false;
  // A metric to draw. Empty: loss or reward.
  std::optional<std::string> plot;
};
absl::Status PrintHistory(const Client& client, const HistoryOptions& options);

struct FileOptions {
  std::string model;
  std::string file;
  // Push only.
  bool partial = false;
  uint32_t keep_versions = 0;
  // Pull only. Version 0 is the newest.
  uint64_t version = 0;
  uint64_t max_file_bytes = 5'000'000'000;
};
absl::Status PushFile(const Client& client, const FileOptions& options);
absl::Status PullFile(const Client& client, const FileOptions& options);

// With no name, every model.
absl::Status Checkpoint(const Client& client, const std::string& model);
absl::Status Delete(const Client& client, const std::string& name, bool table);

}  // namespace gradwire::cli
