// Helpers for the pass in torch_pass.cc. They cut a round's reductions into slices, each small
// enough to be processed in one go, and sum the reductions' terms.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "server/aggregator/device_stream.h"
#include "server/aggregator/seat_squares.h"
#include "server/aggregator/update.h"
#include "server/reduce/aggregator.h"

namespace gradwire::server {

// A contiguous range of one reduction's elements. It starts at a boundary of the encoding's blocks.
struct Piece {
  size_t reduction;
  int64_t first;
  int64_t count;
  // For a gradient, the offset of this piece in its slice's buffer of sums.
  int64_t offset;
  // Replaces the pass's reduction when the terms of some workers are missing from this slice.
  std::unique_ptr<const Reduction> narrowed;
  // True if the piece is neither summed nor stepped, because it has no terms or would overflow.
  bool idle = false;
  // For a gradient, bounds on this range of the parameter's weights and state after the step.
  Peaks after;
  // True if the piece is idle because its slice's sum was not finite.
  bool overflowed = false;
};

// The unit of work of a pass: consecutive pieces, whose gradients are all summed in one type.
struct Slice {
  std::vector<Piece> pieces;
  uint64_t elements = 0;
  int64_t gradient_elements = 0;
  at::ScalarType gradient_type = at::kFloat;
  double norm = 0;
  // The sum of the squares of each seat's gradients in this slice.
  std::vector<double> seat_squares;
  // With clipping, the summed gradients, which Measure keeps for Apply.
  at::Tensor kept_sums;
  // True if a trial step of `kept_sums` did not overflow. The trial has set each piece's `after`.
  // A trial of sums that were not kept proves nothing, because the terms may change after it.
  bool tried = false;
  // True once the real step has begun, after which the slice cannot be run again.
  bool stepped = false;
};

// Returns true for the real reductions that go through a slice's buffer of sums: those of
// parameters, and an all-reduce's floats other than buffers.
inline bool IsGradient(const Reduction& reduction) {
  return IsFloat(reduction.dtype) && !reduction.is_buffer;
}

std::vector<uint64_t> CountFloatsPerElement(const std::vector<Reduction>& reductions);
// Rewrites each complex reduction as a real one with twice as many elements.
std::vector<Reduction> AsReal(std::vector<Reduction> reductions);
// Cuts the reductions, in order, into slices of at most `capacity` elements.
std::vector<Slice> CutIntoSlices(const std::vector<Reduction>& reductions, uint64_t capacity);
// Returns `reduction` without the terms of absent workers, and with its divisor adjusted.
Reduction Narrowed(Reduction reduction, const Presence& presence);

// Sets `sum` to the weighted sum of the piece's terms, divided by the reduction's divisor, or to
// their trimmed mean if the reduction has a vote. With `finite_only`, the workers' non-finite
// values count as zero in a sum. `squares` may be null.
void Sum(DeviceStream& stream, const Reduction& reduction, const Piece& piece, at::Tensor sum,
         SeatSquares* squares = nullptr, bool finite_only = false);
// Does what Sum does with a kernel of AggregatorOptions, at the piece's offset in `sums`, and
// returns the sum of the results' squares. Returns nullopt, and does nothing, if no kernel applies.
std::optional<double> SumWithKernel(const Device& device, const Reduction& reduction,
                                    const Piece& piece, const at::Tensor& sums,
                                    SeatSquares& squares);
// Computes again, in float64, those of the slice's `seat_squares` that have overflowed float32.
void MendSeatSquares(DeviceStream& stream, const std::vector<Reduction>& reductions, Slice& slice);
// Takes a gradient's `sum`, and mends it as Reduction::may_overflow says, if it does not fit the
// reduction's type.
void MakeFinite(DeviceStream& stream, const Reduction& reduction, const Piece& piece,
                const at::Tensor& sum);
// Takes the `mean` that Sum computed for a buffer, and recomputes its non-finite elements from the
// finite terms alone. Reduction::is_buffer says what happens if there are none.
void LeaveOutNonFinite(DeviceStream& stream, const Reduction& reduction, const Piece& piece,
                       const at::Tensor& mean);
// Returns the L2 norm, avoiding overflow and underflow in the squares. `squares` is their sum, if
// it is already known.
double Norm(const at::Tensor& values, std::optional<double> squares);
// Returns the largest finite value of a real floating-point type.
double LargestOf(DataType dtype);

}  // namespace gradwire::server
