#include "server/aggregator/torch_pass.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "server/aggregator/device_stream.h"
#include "server/aggregator/integers.h"
#include "server/aggregator/packing.h"
#include "server/aggregator/slices.h"
#include "server/aggregator/votes.h"

namespace gradwire::server {
namespace {

// GPU memory held in reserve during a step. It is enough for the trial steps of a few slices, and
// for the reductions' temporaries.
constexpr int64_t kSpareBytes = 32 << 20;
// How often a slice is attempted if it runs out of device memory once the step is under way.
constexpr int kAttempts = 50;
constexpr std::chrono::milliseconds kPauseForMemory{100};

// Returns the address of an element of a flat tensor on the host.
std::byte* AddressIn(const at::Tensor& tensor, int64_t element) {
  return static_cast<std::byte*>(tensor.data_ptr()) + element * tensor.itemsize();
}

class TorchPass final : public Pass {
 public:
  TorchPass(Device& device, std::vector<Reduction> reductions, std::span<ParameterState> states,
            const Training& training)
      : device_(device),
        floats_per_element_(CountFloatsPerElement(reductions)),
        reductions_(AsReal(std::move(reductions))),
        states_(states),
        training_(training),
        slices_(CutIntoSlices(reductions_, device.slice_elements())) {
    if (states.empty() || !device.id().is_cuda()) return;
    spare_ = WithAten([&] { return device.Allocate(kSpareBytes, at::kByte); });
  }

  size_t slice_count() const override { return slices_.size(); }

  End SliceEnd(size_t slice) const override {
    const Piece& last = slices_[slice].pieces.back();
    return {last.reduction,
            static_cast<uint64_t>(last.first + last.count) / floats_per_element_[last.reduction]};
  }

  void Measure(size_t index) override {
    Slice& slice = slices_[index];
    if (slice.gradient_elements == 0) return;
    device_.Run([&](DeviceStream& stream) {
      if (training_.clip_norm > 0) {
        slice.kept_sums = device_.Allocate(slice.gradient_elements, slice.gradient_type);
      }
      SumGradients(stream, slice);
    });
  }

  bool MayOverflow(double gradient_bound) const override {
    return !std::ranges::all_of(slices_,
                                [&](const Slice& slice) { return IsSafe(slice, gradient_bound); });
  }

  bool Try(size_t index, double gradient_scale, double gradient_bound) override {
    Slice& slice = slices_[index];
    if (IsSafe(slice, gradient_bound)) return true;
    bool sound = false;
    device_.Run([&](DeviceStream& stream) {
      sound = TryOnCopies(stream, slice, ScaledSums(stream, slice, gradient_scale));
    });
    slice.tried = sound && slice.kept_sums.defined();
    return sound;
  }

  void Apply(size_t index, double gradient_scale, const Presence* presence) override {
    Slice& slice = slices_[index];
    for (Piece& piece : slice.pieces) {
      if (presence == nullptr) break;
      piece.narrowed =
          std::make_unique<Reduction>(Narrowed(reductions_[piece.reduction], *presence));
      piece.idle = piece.narrowed->terms.empty();
    }
    // Slices that have been stepped cannot be undone, so the step must finish. If memory runs out,
    // free the reserve and retry, and after that wait between attempts.
    for (int attempt = 1; !ApplyUnlessFull(slice, gradient_scale, attempt < kAttempts); ++attempt) {
      const std::scoped_lock lock(spare_mutex_);
      if (!std::exchange(spare_, {}).defined()) std::this_thread::sleep_for(kPauseForMemory);
      device_.ReleaseUnusedMemory();
    }
    for (Piece& piece : slice.pieces) piece.narrowed.reset();
    slice.kept_sums.reset();
  }

  bool has_changed_state() const override { return std::ranges::any_of(slices_, &Slice::stepped); }

  double GradientNorm() const override {
    double norm = 0;
    for (const Slice& slice : slices_) norm = std::hypot(norm, slice.norm);
    return norm;
  }

  std::vector<double> SquaresBySeat() const override {
    std::vector<double> squares;
    for (const Slice& slice : slices_) {
      squares.resize(std::max(squares.size(), slice.seat_squares.size()));
      for (size_t seat = 0; seat < slice.seat_squares.size(); ++seat)
        squares[seat] += slice.seat_squares[seat];
    }
    return squares;
  }

  void Commit() override {
    std::vector<bool> stepped(reductions_.size());
    for (const Slice& slice : slices_) {
      for (const Piece& piece : slice.pieces) {
        if (!piece.idle) stepped[piece.reduction] = true;
        const std::optional<size_t> parameter = reductions_[piece.reduction].parameter;
        if (!parameter) continue;
        // A parameter's pieces are in order, so its first piece resets the bounds. An idle piece
        // keeps its old values, whose bounds are no longer known.
        Peaks& peaks = states_[*parameter].peaks;
        const Peaks after = piece.idle ? Peaks() : piece.after;
        if (piece.first == 0) peaks = after;
        peaks.weights = std::max(peaks.weights, after.weights);
        for (size_t slot = 0; slot < kSlotCount; ++slot)
          peaks.slots[slot] = std::max(peaks.slots[slot], after.slots[slot]);
      }
    }
    for (size_t i = 0; i < reductions_.size(); ++i) {
      const Reduction& reduction = reductions_[i];
      if (!reduction.parameter || (!stepped[i] && reduction.elements > 0)) continue;
      ParameterState& state = states_[*reduction.parameter];
      ++state.steps;
      state.has_momentum |= SlotsOf(training_.groups[state.group].algorithm)[kMomentum];
    }
  }

 private:
  // Pieces are stepped in one batch if they agree in parameter group, step count, `has_momentum`
  // and type.
  using BatchKey = std::tuple<size_t, int64_t, bool, DataType>;

  // The values that the optimizer works on. They are views of one piece's range of its parameter,
  // or else packed copies of some pieces of one batch.
  struct Operands {
    std::vector<Piece*> pieces;
    bool packed = false;
    at::Tensor weights;
    at::Tensor gradients;
    std::array<at::Tensor, kSlotCount> slots;
  };

  // Applies the slice. Returns false if the device ran out of memory before any state changed, and
  // `may_repeat` allows a retry. Other failures throw.
  bool ApplyUnlessFull(Slice& slice, double gradient_scale, bool may_repeat) try {
    device_.Run([&](DeviceStream& stream) {
      for (const Piece& piece : slice.pieces) {
        if (!piece.idle && !IsGradient(reductions_[piece.reduction])) Combine(stream, piece);
      }
      if (slice.gradient_elements > 0 && states_.empty()) StoreSums(stream, slice);
      if (slice.gradient_elements > 0 && !states_.empty()) Step(stream, slice, gradient_scale);
      for (const Piece& piece : slice.pieces) {
        if (piece.idle) CarryOver(piece);
      }
    });
    return true;
  } catch (const DeviceFull&) {
    if (!may_repeat || states_.empty() || slice.stepped) throw;
    return false;
  }

  // Writes an all-reduce's results.
  void StoreSums(DeviceStream& stream, Slice& slice) const {
    const at::Tensor sums = SumGradients(stream, slice);
    for (const Piece& piece : slice.pieces) {
      const Reduction& reduction = ReductionOf(piece);
      if (piece.idle || !IsGradient(reduction)) continue;
      const at::Tensor sum = sums.narrow(0, piece.offset, piece.count);
      // No element is larger than the norm, apart from its rounding.
      const bool fits = 2 * slice.norm < LargestOf(reduction.dtype);
      if (!fits) MakeFinite(stream, reduction, piece, sum);
      Store(stream, piece, sum);
    }
  }

  void Step(DeviceStream& stream, Slice& slice, double gradient_scale) const {
    const at::Tensor sums = ScaledSums(stream, slice, gradient_scale);
    const auto is_bounded = [&](Piece& piece) {
      // No element is larger than the norm.
      const std::optional<Peaks> after = Predict(piece, slice.norm * gradient_scale);
      piece.after = after.value_or(Peaks());
      return after.has_value();
    };
    if (!slice.tried && !std::ranges::all_of(slice.pieces, is_bounded) &&
        !TryOnCopies(stream, slice, sums)) {
      for (Piece& piece : slice.pieces) piece.idle |= ReductionOf(piece).parameter.has_value();
    }
    std::vector<Operands> operands = OperandsOf(slice, sums);
    for (Operands& each : operands) {
      const Piece& piece = *each.pieces.front();
      if (each.packed || StateOf(piece).master.defined()) continue;
      // Without master weights, copy the current weights into the next version's memory, and step
      // them there.
      CarryOver(piece);
      each.weights = HostRun(ReductionOf(piece).output, piece);
    }
    const std::map<BatchKey, Batch> batches = BatchesOf(stream, operands);
    slice.stepped = true;
    for (const auto& [key, batch] : batches) Update(training_.groups[std::get<0>(key)], batch);
    for (const Operands& each : operands) {
      const Piece& piece = *each.pieces.front();
      if (each.packed) {
        StorePacked(each);
      } else if (StateOf(piece).master.defined()) {
        Store(stream, piece, each.weights);
      }
    }
  }

  // Returns bounds on the piece's values after the step, or nullopt if the step could overflow.
  std::optional<Peaks> Predict(const Piece& piece, double gradient_bound) const {
    if (!reductions_[piece.reduction].parameter || piece.idle) return Peaks();
    const ParameterState& state = StateOf(piece);
    const std::optional<Peaks> after =
        PeaksAfter(training_.groups[state.group], state.steps + 1, state.peaks, gradient_bound);
    const bool is_half = reductions_[piece.reduction].dtype == DataType::kFloat16;
    return after && is_half && after->weights > kLargestHalf ? std::nullopt : after;
  }

  bool IsSafe(const Slice& slice, double gradient_bound) const {
    return std::ranges::all_of(slice.pieces, [&](const Piece& piece) {
      return Predict(piece, gradient_bound).has_value();
    });
  }

  // Runs the step on copies, and records each piece's resulting peaks. Returns false if the step
  // makes a finite weight or moment non-finite.
  bool TryOnCopies(DeviceStream& stream, Slice& slice, const at::Tensor& sums) const {
    const std::vector<Operands> before = OperandsOf(slice, sums);
    std::vector<Operands> after = before;
    for (Operands& each : after) {
      each.weights = each.weights.clone();
      each.gradients = each.gradients.clone();
      for (at::Tensor& slot : each.slots) slot = slot.defined() ? slot.clone() : slot;
    }
    for (const auto& [key, batch] : BatchesOf(stream, after))
      Update(training_.groups[std::get<0>(key)], batch);

    bool sound = true;
    const auto measure = [&](const at::Tensor& was, const at::Tensor& is, bool is_squares) {
      const auto [least, most] = is.aminmax();
      const auto low = least.item<double>();
      const auto high = most.item<double>();
      const bool finite = std::isfinite(low) && std::isfinite(high);
      if (!finite) sound &= !was.isfinite().gt(is.isfinite()).any().item<bool>();
      // Report a negative square as unbounded, because a later step would take its square root.
      return finite && (!is_squares || low >= 0) ? std::max(-low, high) : INFINITY;
    };
    for (size_t i = 0; i < after.size(); ++i) {
      const at::ScalarType published = ScalarTypeOf(ReductionOf(*after[i].pieces.front()).dtype);
      Peaks peaks{measure(before[i].weights, after[i].weights.to(published), false)};
      for (size_t slot = 0; slot < kSlotCount; ++slot) {
        if (!after[i].slots[slot].defined()) continue;
        peaks.slots[slot] = measure(before[i].slots[slot], after[i].slots[slot], slot == kSquares);
      }
      for (Piece* piece : after[i].pieces) piece->after = peaks;
    }
    return sound;
  }

  // Returns the slice's summed gradients times `scale`, without modifying `slice.kept_sums`.
  at::Tensor ScaledSums(DeviceStream& stream, Slice& slice, double scale) const {
    at::Tensor sums = stream.Sums(slice.gradient_elements, slice.gradient_type);
    at::Tensor plain = slice.kept_sums.defined() ? slice.kept_sums : SumGradients(stream, slice);
    if (scale == 1) return plain;
    return at::mul_out(sums, plain, at::native::wrapped_scalar_tensor(scale));
  }

  at::Tensor SumGradients(DeviceStream& stream, Slice& slice) const {
    at::Tensor sums = slice.kept_sums.defined()
                          ? slice.kept_sums
                          : stream.Sums(slice.gradient_elements, slice.gradient_type);
    std::optional<double> squares = 0;
    SeatSquares of_seats;
    for (const Piece& piece : slice.pieces) {
      const Reduction& reduction = ReductionOf(piece);
      if (!IsGradient(reduction)) continue;
      of_seats.Cover(reduction.terms);
      if (piece.idle) {
        sums.narrow(0, piece.offset, piece.count).zero_();
      } else if (const std::optional<double> more =
                     SumWithKernel(device_, reduction, piece, sums, of_seats)) {
        if (squares) *squares += *more;
      } else {
        Sum(stream, reduction, piece, sums.narrow(0, piece.offset, piece.count), &of_seats);
        squares.reset();
      }
    }
    slice.norm = Norm(sums, squares);
    // A slice that has overflowed is summed again without its terms, and keeps what they showed.
    if (std::ranges::none_of(slice.pieces, &Piece::overflowed)) {
      slice.seat_squares = std::move(of_seats).Finish();
      MendSeatSquares(stream, reductions_, slice);
    }
    // Skip the slice's gradients if their sum overflowed. With overlap, no Measure sweep has
    // checked for that beforehand.
    for (Piece& piece : slice.pieces) {
      piece.overflowed |= !std::isfinite(slice.norm) && ReductionOf(piece).parameter;
      piece.idle |= piece.overflowed;
    }
    return sums;
  }

  const Reduction& ReductionOf(const Piece& piece) const {
    return piece.narrowed ? *piece.narrowed : reductions_[piece.reduction];
  }

  // Copies the piece's current values to its output, or zeros if it has no current values.
  void CarryOver(const Piece& piece) const {
    const Reduction& reduction = reductions_[piece.reduction];
    const size_t size = SizeOf(reduction.dtype);
    if (reduction.current == nullptr) {
      std::memset(OutputOf(piece), 0, piece.count * size);
    } else if (reduction.current != reduction.output) {
      std::memcpy(OutputOf(piece), reduction.current + piece.first * size, piece.count * size);
    }
  }

  std::byte* OutputOf(const Piece& piece) const {
    const Reduction& reduction = reductions_[piece.reduction];
    return reduction.output + piece.first * SizeOf(reduction.dtype);
  }

  const ParameterState& StateOf(const Piece& piece) const {
    return states_[reductions_[piece.reduction].parameter.value_or(0)];
  }

  at::Tensor HostRun(const std::byte* tensor, const Piece& piece) const {
    const DataType dtype = reductions_[piece.reduction].dtype;
    return HostView(tensor + piece.first * SizeOf(dtype), piece.count, ScalarTypeOf(dtype));
  }

  BatchKey KeyOf(const Piece& piece) const {
    const ParameterState& state = StateOf(piece);
    return {state.group, state.steps, state.has_momentum, reductions_[piece.reduction].dtype};
  }

  // Returns the operands of the pieces that will be stepped, with their values before the step.
  std::vector<Operands> OperandsOf(Slice& slice, const at::Tensor& sums) const {
    std::vector<Operands> operands;
    std::map<BatchKey, std::vector<Piece*>> to_pack;
    for (Piece& piece : slice.pieces) {
      if (!reductions_[piece.reduction].parameter || piece.idle) continue;
      if (!device_.has_own_memory() && ShouldPack(piece)) {
        to_pack[KeyOf(piece)].push_back(&piece);
      } else {
        operands.push_back(ViewsOf(piece, sums));
      }
    }
    for (auto& [key, pieces] : to_pack) operands.push_back(PackedCopiesOf(std::move(pieces), sums));
    return operands;
  }

  Operands ViewsOf(Piece& piece, const at::Tensor& sums) const {
    const ParameterState& state = StateOf(piece);
    Operands views{.pieces = {&piece},
                   .weights = state.master.defined()
                                  ? state.master.narrow(0, piece.first, piece.count)
                                  : HostRun(ReductionOf(piece).current, piece),
                   .gradients = sums.narrow(0, piece.offset, piece.count)};
    const auto used = SlotsOf(training_.groups[state.group].algorithm);
    for (size_t slot = 0; slot < kSlotCount; ++slot) {
      if (used[slot]) views.slots[slot] = state.slots[slot].narrow(0, piece.first, piece.count);
    }
    return views;
  }

  Operands PackedCopiesOf(std::vector<Piece*> pieces, const at::Tensor& sums) const {
    Operands copies{.pieces = std::move(pieces), .packed = true};
    const at::ScalarType type = sums.scalar_type();
    copies.weights = Pack(copies.pieces, type, [&](const Piece& piece) -> const std::byte* {
      const at::Tensor& master = StateOf(piece).master;
      return master.defined() ? AddressIn(master, piece.first)
                              : ReductionOf(piece).current + piece.first * at::elementSize(type);
    });
    copies.gradients = Pack(copies.pieces, type,
                            [&](const Piece& piece) { return AddressIn(sums, piece.offset); });
    const auto used = SlotsOf(training_.groups[StateOf(*copies.pieces.front()).group].algorithm);
    for (size_t slot = 0; slot < kSlotCount; ++slot) {
      if (!used[slot]) continue;
      copies.slots[slot] = Pack(copies.pieces, type, [&](const Piece& piece) {
        return AddressIn(StateOf(piece).slots[slot], piece.first);
      });
    }
    return copies;
  }

  // Copies stepped values back into the pieces' state, and into their outputs.
  void StorePacked(const Operands& copies) const {
    for (size_t slot = 0; slot < kSlotCount; ++slot) {
      if (!copies.slots[slot].defined()) continue;
      Unpack(copies.slots[slot], copies.pieces, [&](const Piece& piece) {
        return AddressIn(StateOf(piece).slots[slot], piece.first);
      });
    }
    const Piece& any = *copies.pieces.front();
    if (StateOf(any).master.defined()) {
      Unpack(copies.weights, copies.pieces,
             [&](const Piece& piece) { return AddressIn(StateOf(piece).master, piece.first); });
    }
    Unpack(copies.weights.to(ScalarTypeOf(ReductionOf(any).dtype)), copies.pieces,
           [&](const Piece& piece) { return OutputOf(piece); });
  }

  std::map<BatchKey, Batch> BatchesOf(DeviceStream& stream,
                                      const std::vector<Operands>& operands) const {
    std::map<BatchKey, Batch> batches;
    for (const Operands& each : operands) {
      const Piece& piece = *each.pieces.front();
      const ParameterState& state = StateOf(piece);
      const Algorithm& algorithm = training_.groups[state.group].algorithm;
      Batch& batch = batches[KeyOf(piece)];
      batch.step = state.steps + 1;
      if (NeedsStepTensor(algorithm) && !batch.step_tensor.defined()) {
        batch.step_tensor =
            each.gradients.new_full({}, static_cast<double>(batch.step), at::kFloat);
      }
      batch.first_momentum = !state.has_momentum;
      batch.weights.push_back(each.weights);
      batch.gradients.push_back(each.gradients);
      if (NeedsScratch(algorithm)) {
        batch.scratch.push_back(
            each.packed ? at::empty_like(each.gradients)
                        : stream.Spare(piece.offset + piece.count, each.gradients.scalar_type())
                              .narrow(0, piece.offset, piece.count));
      }
      for (size_t slot = 0; slot < kSlotCount; ++slot) {
        if (each.slots[slot].defined()) batch.slots[slot].push_back(each.slots[slot]);
      }
    }
    return batches;
  }

  // Writes the result of an integer tensor or a buffer.
  void Combine(DeviceStream& stream, const Piece& piece) const {
    const Reduction& reduction = ReductionOf(piece);
    if (reduction.vote) return VoteOnHost(reduction, *reduction.vote, piece.first, piece.count);
    if (!IsFloat(reduction.dtype)) {
      CombineIntegers(reduction, piece.first, piece.count);
      return;
    }
    const at::Tensor sum = stream.Spare(piece.count, at::kDouble);
    Sum(stream, reduction, piece, sum);
    LeaveOutNonFinite(stream, reduction, piece, sum);
    Store(stream, piece, sum);
  }

  void Store(DeviceStream& stream, const Piece& piece, const at::Tensor& values) const {
    stream.Store(values, reductions_[piece.reduction].dtype, OutputOf(piece));
  }

  Device& device_;
  const std::vector<uint64_t> floats_per_element_;
  const std::vector<Reduction> reductions_;
  const std::span<ParameterState> states_;
  const Training& training_;
  std::vector<Slice> slices_;
  // GPU memory that is given up when a slice finds none.
  std::mutex spare_mutex_;
  at::Tensor spare_;
};

}  // namespace

std::unique_ptr<Pass> NewTorchPass(Device& device, std::vector<Reduction> reductions,
                                   std::span<ParameterState> states, const Training& training) {
  return std::make_unique<TorchPass>(device, std::move(reductions), states, training);
}

}  // namespace gradwire::server
