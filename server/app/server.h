// Creates the server's components from its Options and connects them. main runs one Server.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/app/aggregator_loader.h"
#include "server/app/monitor.h"
#include "server/app/options.h"
#include "server/rpc/listener.h"
#include "server/storage/checkpointer.h"
#include "server/storage/rocks_journal.h"
#include "server/storage/state_folder.h"

namespace gradwire::server {

// Owns every component of the server. It serves requests from Start until Stop.
class Server {
 public:
  // Restores the saved state, if any, and opens the ports.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options);
  ~Server();

  const std::string& address() const { return listener_->address(); }
  // Returns null if there is no HTTP port.
  const Monitor* monitor() const { return monitor_.get(); }

  // Does the periodic work: timeouts, checkpoints, reloading tokens and freeing spare memory. Call
  // it every few tens of milliseconds.
  void Tick();
  // Ends every call and saves unsaved changes. Returns an error if any could not be saved.
  absl::Status Stop();

 private:
  Server(const Options& options, const AggregatorModule& module, std::unique_ptr<StateFolder> state,
         std::unique_ptr<Tokens> tokens);

  absl::Status Open(const Options& options);
  // Has open rounds check their timeouts and, if a reservation is waiting, frees memory for it.
  void MakeRoom();
  // Returns the server-wide status, without the lists of models, groups and tables.
  ServerStatus Describe() const;
  // Returns the full status for /metrics, without waiting for any model or group. Its counters
  // start from zero when this process starts.
  ServerStatus QuickStatus();

  // These are null without --state-dir and without --token-file, respectively.
  const std::unique_ptr<StateFolder> state_;
  const std::unique_ptr<Tokens> tokens_;
  Time tokens_read_at_;

  MemoryBudget memory_;
  std::unique_ptr<Aggregator> aggregator_;
  ThreadPool executor_;
  Environment environment_;
  ModelStore models_;
  Reducers reducers_;
  // Both are null without --state-dir.
  std::unique_ptr<RestorableJournal> journal_;
  std::unique_ptr<Checkpointer> checkpointer_;
  TableStore tables_;
  MemorySessions sessions_;
  StripeSets stripes_;
  Shares shares_;
  Calls calls_;
  Backend backend_;
  Signal::Subscription shortages_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Monitor> monitor_;
};

}  // namespace gradwire::server
