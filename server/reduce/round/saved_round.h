// The form in which an open round is written to a checkpoint. Round::Save produces it, and
// Round::Restore reads it.
#pragma once

#include <vector>

#include "server/reduce/aggregator.h"
#include "server/reduce/upload/contribution.h"

namespace gradwire::server {

// An open round that is saved at a clean stop, because it holds contributions that their workers
// will not send again. Its tensors have been folded into running results.
struct SavedRound {
  struct Seat {
    Contributor who;
    Disposition disposition;
    bool waits = false;
    std::vector<ParameterGroup> groups;
    uint64_t seniority = 0;
    Schedule schedule;
    double peak = 0;
    double claimed_weight = 0;
    double squares = 0;
  };
  // The running result for one of the model's tensors.
  struct Folded {
    uint32_t place = 0;
    bool is_write = false;
    double weight = 0;
  };

  std::vector<Seat> seats;
  // `folded[i]` describes tensor i of `tensors`.
  std::vector<Folded> folded;
  TensorList tensors;
};

}  // namespace gradwire::server
