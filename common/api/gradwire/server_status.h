// The types in which a server reports its state, as Client::GetStatus returns it. They mirror the
// messages in protos/gradwire/v1/admin.proto.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/model.h"
#include "gradwire/table.h"
#include "gradwire/training.h"

namespace gradwire {

// The server's use of main memory.
struct HostMemory {
  // The server's --memory-limit, and how much is counted against that limit.
  uint64_t limit_bytes = 0;
  uint64_t reserved_bytes = 0;
  // The process's resident set size, currently and at its highest.
  uint64_t resident_bytes = 0;
  uint64_t peak_resident_bytes = 0;
  // The server's --table-memory, and the part of `reserved_bytes` that tables use.
  uint64_t table_limit_bytes = 0;
  uint64_t table_bytes = 0;
};

// The server's use of GPU memory: the bytes that tensors occupy, and the bytes that LibTorch's
// allocator has reserved from the driver.
struct GpuMemory {
  uint64_t allocated_bytes = 0;
  uint64_t reserved_bytes = 0;
};

// A round that is still collecting contributions from workers.
struct OpenRound {
  // Empty unless the round belongs to a tagged all-reduce.
  std::string tag;
  Seconds age{};
  // The number of contributions that closes the round. 0 means that the round is elastic: it waits
  // for the current members.
  uint32_t size = 0;
  // The workers that have contributed.
  std::vector<std::string> arrived;
  // The members that the round still waits for.
  std::vector<std::string> awaited;
  // The age at which the round stops waiting.
  Seconds timeout{};
};

// The state of one model and of its training.
struct ModelStatus {
  ModelInfo model;
  // Whether the model has training settings: an optimizer and a round policy.
  bool configured = false;
  // The workers that have joined the model and are still connected.
  std::vector<std::string> members;
  std::optional<OpenRound> open_round;
  // The number of the version that a crash would go back to, or 0 if none is saved.
  uint64_t saved_version = 0;
  // Why the last checkpoint failed. Empty if it did not fail.
  std::string save_error;
  uint64_t closed_rounds = 0;
  // The newest value of each of the first 64 metrics that the model's rounds have had.
  Metrics metrics;
  // The norm of the last gradient that was stepped, before clipping.
  std::optional<double> gradient_norm;
  // The time since `saved_version` was written, or loaded at startup. Unset if none is saved.
  std::optional<Seconds> saved_age;
  // The versions that are no longer kept, but stay in memory because readers are still using them.
  std::vector<uint64_t> held_versions;
  // The number of the version that each subscriber holds, by its worker name.
  std::map<std::string, uint64_t> subscribers;
  // The names of the workers that have been evicted.
  std::vector<std::string> evicted;
};

// The result of saving a checkpoint.
struct SavedModel {
  ModelInfo model;
  // The checkpoint's folder, on the server.
  std::string path;
};

// One checkpoint that the server keeps.
struct KeptCheckpoint {
  // The model as it was saved.
  ModelInfo model;
  // The number of the last round that had closed.
  uint64_t round = 0;
  // Unset if an earlier release wrote the checkpoint.
  std::optional<std::chrono::system_clock::time_point> saved_at;
  // The metrics of that round.
  Metrics metrics;
  // True if a rollback has undone the steps that led to it.
  bool undone = false;
  // The workers that were outliers between the last rollback and this checkpoint.
  std::vector<std::string> outliers;
  // True if a rollback with no target may choose it. Such a rollback takes the newest candidate.
  bool candidate = false;
};

// The result of a rollback.
struct RolledBack {
  // The new version, which has the checkpoint's weights.
  ModelInfo model;
  KeptCheckpoint checkpoint;
};

// The state of one group, which is a name under which workers all-reduce tensors with no model.
struct GroupStatus {
  std::string name;
  std::vector<std::string> members;
  uint64_t closed_rounds = 0;
  uint32_t open_rounds = 0;
  std::optional<OpenRound> oldest_open_round;
};

// The state of a whole server.
struct ServerStatus {
  // The server's Gradwire release, such as "0.1.0".
  std::string release;
  // "cpu" or "cuda:N".
  std::string device;
  uint32_t threads = 0;
  HostMemory host_memory;
  // Unset if the server runs on the CPU.
  std::optional<GpuMemory> gpu_memory;
  uint32_t open_streams = 0;
  std::vector<ModelStatus> models;
  std::vector<GroupStatus> groups;
  std::vector<TableInfo> tables;
};

}  // namespace gradwire
