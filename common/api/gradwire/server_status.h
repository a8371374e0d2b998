// What a server reports of itself. protos/gradwire/v1/admin.proto explains each field.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/model.h"
#include "gradwire/table.h"

namespace gradwire {

struct HostMemory {
  uint64_t limit_bytes = 0;
  uint64_t reserved_bytes = 0;
  uint64_t resident_bytes = 0;
  uint64_t peak_resident_bytes = 0;
  uint64_t table_limit_bytes = 0;
  uint64_t table_bytes = 0;
};

struct GpuMemory {
  uint64_t allocated_bytes = 0;
  uint64_t reserved_bytes = 0;
};

struct OpenRound {
  std::string tag;
  Seconds age{};
  uint32_t size = 0;
  std::vector<std::string> arrived;
  std::vector<std::string> awaited;
};

struct ModelStatus {
  ModelInfo model;
  bool configured = false;
  std::vector<std::string> members;
  std::optional<OpenRound> open_round;
  uint64_t saved_version = 0;
  std::string save_error;
  uint64_t closed_rounds = 0;
};

struct SavedModel {
  ModelInfo model;
  // The checkpoint's folder, on the server.
  std::string path;
};

struct GroupStatus {
  std::string name;
  std::vector<std::string> members;
  uint64_t closed_rounds = 0;
  uint32_t open_rounds = 0;
  std::optional<OpenRound> oldest_open_round;
};

struct ServerStatus {
  std::string release;
  std::string device;
  uint32_t threads = 0;
  HostMemory host_memory;
  std::optional<GpuMemory> gpu_memory;
  uint32_t open_streams = 0;
  std::vector<ModelStatus> models;
  std::vector<GroupStatus> groups;
  std::vector<TableInfo> tables;
};

}  // namespace gradwire
