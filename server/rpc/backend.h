// The server's state and settings as the RPC handlers see them. The Server builds one Backend, and
// every handler receives it as its first argument.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

#include "gradwire/server_status.h"
#include "server/data/table_store.h"
#include "server/reduce/reducers.h"
#include "server/rpc/call.h"
#include "server/rpc/requests.h"
#include "server/rpc/shares.h"
#include "server/rpc/stripes.h"
#include "server/rpc/tokens.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/memory_session.h"
#include "server/weights/model_store.h"

namespace gradwire::server {

// Refers to the server's components, which must outlive it.
struct Backend {
  Calls& calls;
  MemoryBudget& memory;
  ModelStore& models;
  Reducers& reducers;
  TableStore& tables;
  MemorySessions& sessions;
  StripeSets& stripes;
  Shares& shares;
  // Null if the server has no --state-dir.
  CheckpointStore* checkpoints;
  // Null if the server has no --token-file.
  const Tokens* tokens;
  // If true, a push is acknowledged before it is saved to disk.
  bool lazy_pushes;
  size_t max_tensors;
  uint64_t stream_window;
  // Returns the server-wide status, without the lists of models, groups and tables.
  std::function<ServerStatus()> describe;
  // The port that the Listener has bound.
  std::atomic<uint32_t> port = 0;
  AdminRequests admin_requests{memory};
  // The pushes that are being received or published, and so hold memory only for a while.
  std::atomic<size_t> open_pushes = 0;
};

}  // namespace gradwire::server
