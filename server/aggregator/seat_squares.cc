#include "server/aggregator/seat_squares.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

namespace gradwire::server {

void SeatSquares::Cover(const std::vector<Term>& terms) {
  size_t seats = totals_.size();
  for (const Term& term : terms) seats = std::max<size_t>(seats, term.seat ? *term.seat + 1 : 0);
  totals_.resize(seats);
}

void SeatSquares::Add(const Term& term, const at::Tensor& values) {
  if (!term.seat) return;
  norms_.push_back(at::linalg_vector_norm(values));
  seats_.push_back(*term.seat);
}

std::vector<double> SeatSquares::Finish() && {
  if (norms_.empty()) return std::move(totals_);
  const at::Tensor on_host = at::stack(norms_).cpu().to(at::kDouble);
  const auto* norms = static_cast<const double*>(on_host.data_ptr());
  for (size_t i = 0; i < seats_.size(); ++i) totals_[seats_[i]] += norms[i] * norms[i];
  return std::move(totals_);
}

}  // namespace gradwire::server
