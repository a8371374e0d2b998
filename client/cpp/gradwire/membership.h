// Membership, which tells the server that a worker is alive and takes part in rounds. Get one from
// Client::JoinModel or Client::JoinGroup. An Optimizer holds its own.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace gradwire {

namespace internal {
class Connection;
class Shards;
}  // namespace internal
namespace v1 {
class JoinRequest;
}  // namespace v1

// Keeps a worker a member of a model or an all-reduce group for as long as this object lives.
// Rounds wait for members, and stop waiting for a member that dies. After a lost connection, the
// worker rejoins automatically.
class Membership {
 public:
  Membership(Membership&&) noexcept;
  Membership& operator=(Membership&&) noexcept;
  ~Membership();

  // Returns the members' names as the server last reported them, in sorted order.
  std::vector<std::string> members() const;
  // Returns OK while the membership lasts. Otherwise returns why it ended, for example because
  // another worker joined under the same name.
  absl::Status status() const;

 private:
  friend class Client;
  friend class Optimizer;
  friend class Team;
  class State;

  Membership();

  // Sends `request` to every shard, under the shard's name for its model or group. `on_refresh` is
  // called on another thread with each JoinResponse.refresh_from.
  static absl::StatusOr<Membership> Join(const internal::Shards& shards,
                                         const v1::JoinRequest& request,
                                         const std::function<void(uint64_t)>& on_refresh = nullptr);

  // Records that this worker has started training. The server already knows that, but must be told
  // again when the worker rejoins after a lost connection.
  void NoteTraining();

  // Each shard has its own Join call, and so its own State.
  std::vector<std::shared_ptr<State>> states_;
};

}  // namespace gradwire
