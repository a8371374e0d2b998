// Completes each round's record with the workers' weights and norms, and names the outliers.
// docs/bad-workers.md gives the rule.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "server/reduce/round/round.h"

namespace gradwire::server {

// Remembers the latest contributions to the rounds of one model or group, to know what is usual.
class OutlierFinder {
 public:
  // `seats` are those of a closed round whose arithmetic is done.
  void Complete(const std::vector<Round::Seat>& seats, RoundRecord& record);

 private:
  // One contribution. A value of 0 says nothing about what is usual.
  struct Sample {
    // Hashes of the worker's name, and of which tensors it sent.
    uint64_t worker = 0;
    uint64_t tensors = 0;
    double norm = 0;
    double weight = 0;
  };

  // `sorted` holds the round's values of `field` that are above 0. A value is far above them if it
  // is `factor` times what is known to be usual, or a hundred times a guess.
  bool IsFarAbove(const Sample& sample, double Sample::* field, const std::vector<double>& sorted,
                  double factor) const;

  // Outliers are left out, so that a bad worker does not become usual.
  std::deque<Sample> recent_;
};

}  // namespace gradwire::server
