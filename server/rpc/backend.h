#pragma once

#include <cstddef>
#include <functional>

#include "gradwire/server_status.h"
#include "server/data/table_store.h"
#include "server/reduce/reducers.h"
#include "server/rpc/call.h"
#include "server/runtime/memory_budget.h"
#include "server/weights/model_store.h"

namespace gradwire::server {

// What the services work on.
struct Backend {
  Calls& calls;
  MemoryBudget& memory;
  ModelStore& models;
  Reducers& reducers;
  TableStore& tables;
  size_t max_tensors;
  // The server's own figures, without its models, groups and tables.
  std::function<ServerStatus()> describe;
};

}  // namespace gradwire::server
