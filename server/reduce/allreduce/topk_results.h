// Packs the result of an all-reduce for the tensors that every worker has sent as top-k tensors.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/reduce/environment.h"
#include "server/reduce/round/round.h"
#include "server/runtime/download.h"

namespace gradwire::server {

// Tracks the form in which one round's sparse tensors were sent.
class TopKResults {
 public:
  // Call it for each contribution that counts, before it takes its seat.
  void Note(const Contribution& contribution);
  // Returns true if Pack has work to do.
  bool any() const;

  // Returns the finished `result` of `round` with top-k tensors in place of their rows. They are
  // charged to `room`, which the rows have paid for. Await it on the executor.
  Task<absl::StatusOr<BundleView>> Pack(Executor& executor, Round& round, BundleView result,
                                        std::span<Reservation> room) const;

 private:
  // For each sparse tensor's name, whether every sender has sent it as a top-k tensor.
  absl::flat_hash_map<std::string, bool> packs_;
};

}  // namespace gradwire::server
