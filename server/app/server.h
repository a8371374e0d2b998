#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/app/options.h"
#include "server/rpc/listener.h"

namespace gradwire::server {

// Every part of the server, wired together. It serves from Start until it is destroyed.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options);
  ~Server();

  const std::string& address() const { return listener_->address(); }

  // Timeouts happen here, so call it every few hundredths of a second.
  void Tick();

 private:
  explicit Server(const Options& options);

  void MakeRoom();
  ServerStatus Describe() const;

  MemoryBudget memory_;
  std::unique_ptr<Aggregator> aggregator_;
  ThreadPool executor_;
  Environment environment_;
  ModelStore models_;
  Reducers reducers_;
  TableStore tables_;
  Calls calls_;
  Backend backend_;
  Signal::Subscription shortages_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace gradwire::server
