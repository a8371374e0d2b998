// Finds workers whose gradients keep pointing against the others', as when their signs are flipped.
// Such values are of the usual size, so a median or a trimmed mean alone removes little of them.
// docs/bad-workers.md gives the rule.
#pragma once

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/reduce/round/round.h"

namespace gradwire::server {

// Follows the robust rounds of one model or group. It compares only signs, so that no worker can
// sway it with large values.
class OppositionFinder {
 public:
  // Samples the gradients of a round that is about to close, and sets each Seat::opposes.
  void Review(Round& round);

  // How one worker's signs compare with the others'. A pair is its sign and another worker's for
  // the same element, neither of them zero.
  struct Tally {
    uint64_t elements = 0;
    uint64_t pairs = 0;
    // The pairs that are equal, less those that differ.
    int64_t balance = 0;
  };

 private:
  void Judge(Combine combine);

  uint64_t rounds_ = 0;
  // Since the last verdict.
  absl::flat_hash_map<std::string, Tally> tallies_;
  absl::flat_hash_set<std::string> opponents_;
};

}  // namespace gradwire::server
