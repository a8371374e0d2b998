// Adds up the squares of each worker's values in one slice, while the slice is summed. The round's
// record has their roots as the workers' norms.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "server/reduce/aggregator.h"

namespace gradwire::server {

class SeatSquares {
 public:
  // Makes room for the seats of these terms. It invalidates the results of TotalOf.
  void Cover(const std::vector<Term>& terms);
  // Returns where a kernel on the host adds the term's squares, or null if the term has no seat.
  double* TotalOf(const Term& term) { return term.seat ? &totals_[*term.seat] : nullptr; }
  // Adds the squares of some of a term's values. It does not wait for the device.
  void Add(const Term& term, const at::Tensor& values);
  // Waits for the device, and returns the totals by seat.
  std::vector<double> Finish() &&;

 private:
  std::vector<double> totals_;
  // The norms that are still on the device, and the seat of each.
  std::vector<at::Tensor> norms_;
  std::vector<uint32_t> seats_;
};

}  // namespace gradwire::server
