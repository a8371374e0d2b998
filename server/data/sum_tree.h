#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/tensor/buffer_pool.h"

namespace gradwire::server {

// Finds the leaf that a point falls in, with the leaves' masses laid end to end.
//
// A node's children fill one cache line, so ten million leaves are eight lines deep. Sums are added
// anew from the children, and so never drift.
class SumTree {
 public:
  static uint64_t BytesFor(uint64_t leaves);
  // All masses start at 0.
  SumTree(uint64_t leaves, const BufferPool& pool);

  double total() const { return levels_.back()[0]; }
  double mass(uint64_t leaf) const { return levels_.front()[leaf]; }

  // Masses are finite and not negative. Of two for one leaf, the later counts.
  void Set(std::span<const uint64_t> leaves, std::span<const double> masses);
  // Points are from 0 to `total`, which is above 0. A leaf with no mass is never found.
  std::vector<uint64_t> Find(std::vector<double> points) const;

 private:
  Buffer memory_;
  // From the leaves to the root.
  std::vector<double*> levels_;
};

}  // namespace gradwire::server
