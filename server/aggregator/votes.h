// Takes the votes on tensors other than gradients: buffers, integers and writes. Vote in
// aggregator.h gives the rules. This runs on the host, where the values and the results are.
#pragma once

#include <cstdint>

#include "server/reduce/aggregator.h"

namespace gradwire::server {

// Writes `count` elements of a real reduction's output, starting at `first`.
void VoteOnHost(const Reduction& reduction, Vote vote, uint64_t first, uint64_t count);

// Implements Aggregator::MergeWrites for a reduction with a vote.
void VoteOnWrites(const Reduction& writes, Vote vote);

}  // namespace gradwire::server
