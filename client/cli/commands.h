// The subcommands of the `gradwire` program that work on a running server. main.cc parses the
// flags, connects, and calls one of these functions, which print their results to standard output.
#pragma once

#include <cstdint>
#include <string>

#include "gradwire/client.h"

namespace gradwire::cli {

// `gradwire status`: prints the server's memory, models, groups and tables.
absl::Status PrintStatus(const Client& client, bool json);

// The arguments of `gradwire history`.
struct HistoryOptions {
  std::string model;
  uint64_t after_round = 0;
  bool json = false;
  bool csv = false;
  bool follow = false;
  // If set, this metric is plotted instead of listing the rounds. An empty name selects a default
  // metric, preferably loss or reward.
  std::optional<std::string> plot;
};
// `gradwire history`: prints a model's closed rounds.
absl::Status PrintHistory(const Client& client, const HistoryOptions& options);

// The arguments of `gradwire push` and `gradwire pull`.
struct FileOptions {
  std::string model;
  std::string file;
  // These two apply only to a push.
  bool partial = false;
  uint32_t keep_versions = 0;
  // These two apply only to a pull. Version 0 means the newest.
  uint64_t version = 0;
  uint64_t max_file_bytes = 5'000'000'000;
};
// `gradwire push`: publishes safetensors files as a model's next version.
absl::Status PushFile(const Client& client, const FileOptions& options);
// `gradwire pull`: writes a model to safetensors files.
absl::Status PullFile(const Client& client, const FileOptions& options);

// `gradwire checkpoint`: makes the server save `model`, or every model if `model` is empty.
absl::Status Checkpoint(const Client& client, const std::string& model);
// `gradwire delete`: deletes the model called `name`, or the table if `table` is true.
absl::Status Delete(const Client& client, const std::string& name, bool table);

// `gradwire evict`: removes a worker from a model, or with `undo` lets it in again.
absl::Status Evict(const Client& client, const std::string& model, const std::string& worker,
                   bool undo);
// `gradwire rollback`: takes a model back to a checkpoint, and says how to undo that.
absl::Status Rollback(const Client& client, const std::string& model,
                      const RollbackOptions& options);
// `gradwire rollback --list`: prints a model's checkpoints.
absl::Status PrintCheckpoints(const Client& client, const std::string& model);

}  // namespace gradwire::cli
