#pragma once

#include <memory>

#include "server/data/table_store.h"
#include "server/storage/file_system.h"

namespace gradwire::server {

class RestorableJournal : public Journal {
 public:
  // Before the server listens.
  virtual absl::Status RestoreAll(TableStore& tables) = 0;
};

// On RocksDB, in `folder`, which is made only when there is a durable table. Changes that wait
// together are synced together. Destroying it writes those that are left.
std::unique_ptr<RestorableJournal> NewRocksJournal(const Path& folder);

}  // namespace gradwire::server
