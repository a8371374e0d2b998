// Lays out the memory of the version that a step makes, for Stepper.
#pragma once

#include <algorithm>
#include <vector>

#include "server/reduce/round/round.h"
#include "server/reduce/training/plan.h"

namespace gradwire::server {

// The new memory of one version. It has the tensors that the step reduces or that workers have
// written, and all small ones. The version shares the others with the one before.
class VersionMemory {
 public:
  // The arguments must outlive this object.
  VersionMemory(const Plan& plan, Round::Work& work, Round::Work& writes);

  uint64_t bytes() const { return bytes_; }
  // Returns the version's tensors, and sets `current` and `output` in every reduction. Throws as
  // Reservation::Allocate does.
  std::vector<Buffer> Allocate(const Bundle& current, Reservation& reservation,
                               const BufferPool& pool) const;

 private:
  bool IsWritten(uint32_t place) const { return std::ranges::binary_search(writes_.places, place); }

  const Plan& plan_;
  Round::Work& work_;
  Round::Work& writes_;
  uint64_t block_bytes_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace gradwire::server
