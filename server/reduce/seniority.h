#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/reduce/roster.h"
#include "server/reduce/round.h"

namespace gradwire::server {

// Decides whose settings count when workers send different ones: those of the worker that has
// been in the most rounds since it joined. A restarted worker's scheduler thus changes nothing.
class Seniority {
 public:
  // Counts a closed round. Returns the settings to adopt, or null.
  const std::vector<ParameterGroup>* Count(const std::vector<Round::Seat>& seats,
                                           const Members& members);

 private:
  struct Tenure {
    uint64_t join = 0;
    uint64_t rounds = 0;
  };

  uint64_t RoundsOf(const std::string& worker, const Members& members) const;

  absl::flat_hash_map<std::string, Tenure> tenures_;
  std::string last_setter_;
};

}  // namespace gradwire::server
