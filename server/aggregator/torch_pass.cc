#include "server/aggregator/torch_pass.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/linalg_vector_norm.h>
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
#include "server/aggregator/slices.h"

namespace gradwire::server {
namespace {

// GPU memory held in reserve during a step. It is enough for the trial steps of a few slices, and
// for the reductions' temporaries.
constexpr int64_t kSpareBytes = 32 << 20;
// How often a slice is attempted if it runs out of device memory once the step is under way.
constexpr int kAttempts = 50;
constexpr std::chrono::milliseconds kPauseForMemory{100};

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
    device_.Run([&](DeviceStream& stream) {
      slice.tried = TryOnCopies(stream, slice, ScaledSums(stream, slice, gradient_scale));
    });
    return slice.tried;
  }

  void Apply(size_t index, double gradient_scale, const Presence* presence) override {
    Slice& slice = slices_[index];
    for (Piece& piece : slice.pieces) {
      if (presence == nullptr) break;
      piece.idle =
          piece.narrowed.emplace(Narrowed(reductions_[piece.reduction], *presence)).terms.empty();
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
  // Views of one piece's range of its parameter's weights and state.
  struct Operands {
    Piece* piece;
    at::Tensor weights;
    std::array<at::Tensor, kSlotCount> slots;
  };

  // Applies the slice. Returns false if the device ran out of memory before any state changed, and
  // `may_repeat` allows a retry. Other failures throw.
  bool ApplyUnlessFull(Slice& slice, double gradient_scale, bool may_repeat) try {
    device_.Run([&](DeviceStream& stream) {
      for (const Piece& piece : slice.pieces) {
        if (!piece.idle && !reductions_[piece.reduction].parameter) Combine(stream, piece);
      }
      if (slice.gradient_elements > 0) Step(stream, slice, gradient_scale);
      for (const Piece& piece : slice.pieces) {
        if (piece.idle) CarryOver(piece);
      }
    });
    return true;
  } catch (const DeviceFull&) {
    if (!may_repeat || states_.empty() || slice.stepped) throw;
    return false;
  }

  void Step(DeviceStream& stream, Slice& slice, double gradient_scale) const {
    const at::Tensor sums = ScaledSums(stream, slice, gradient_scale);
    // No element is larger than the norm.
    const double bound = slice.norm * gradient_scale;
    if (!slice.tried && IsSafe(slice, bound)) {
      for (Piece& piece : slice.pieces) piece.after = Predict(piece, bound).value_or(Peaks());
    } else if (!slice.tried && !TryOnCopies(stream, slice, sums)) {
      for (Piece& piece : slice.pieces) piece.idle |= ReductionOf(piece).parameter.has_value();
    }
    std::vector<Operands> operands = OperandsOf(slice);
    for (Operands& each : operands) {
      if (StateOf(*each.piece).master.defined()) continue;
      // Without master weights, copy the current weights into the next version's memory, and step
      // them there.
      CarryOver(*each.piece);
      each.weights = HostRun(ReductionOf(*each.piece).output, *each.piece);
    }
    const std::map<BatchKey, Batch> batches = BatchesOf(stream, operands, sums);
    slice.stepped = true;
    for (const auto& [key, batch] : batches) Update(training_.groups[std::get<0>(key)], batch);
    for (const Operands& each : operands) {
      if (StateOf(*each.piece).master.defined()) Store(stream, *each.piece, each.weights);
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
    const std::vector<Operands> before = OperandsOf(slice);
    std::vector<Operands> after = before;
    for (Operands& each : after) {
      each.weights = each.weights.clone();
      for (at::Tensor& slot : each.slots) slot = slot.defined() ? slot.clone() : slot;
    }
    for (const auto& [key, batch] : BatchesOf(stream, after, sums.clone()))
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
      Piece& piece = *after[i].piece;
      const at::ScalarType published = ScalarTypeOf(reductions_[piece.reduction].dtype);
      piece.after = {measure(before[i].weights, after[i].weights.to(published), false)};
      for (size_t slot = 0; slot < kSlotCount; ++slot) {
        if (!after[i].slots[slot].defined()) continue;
        piece.after.slots[slot] =
            measure(before[i].slots[slot], after[i].slots[slot], slot == kSquares);
      }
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
    for (const Piece& piece : slice.pieces) {
      const Reduction& reduction = ReductionOf(piece);
      if (!reduction.parameter) continue;
      at::Tensor sum = sums.narrow(0, piece.offset, piece.count);
      if (piece.idle) {
        sum.zero_();
      } else {
        Sum(stream, reduction, piece, sum);
      }
    }
    slice.norm = Norm(sums);
    // Skip the slice's gradients if their sum overflowed. With overlap, no Measure sweep has
    // checked for that beforehand.
    for (Piece& piece : slice.pieces)
      piece.idle |= !std::isfinite(slice.norm) && ReductionOf(piece).parameter;
    return sums;
  }

  const Reduction& ReductionOf(const Piece& piece) const {
    return piece.narrowed ? *piece.narrowed : reductions_[piece.reduction];
  }

  // Copies the piece's current values to its output, or zeros if it has no current values.
  void CarryOver(const Piece& piece) const {
    const Reduction& reduction = reductions_[piece.reduction];
    const size_t size = SizeOf(reduction.dtype);
    std::byte* output = reduction.output + piece.first * size;
    if (reduction.current == nullptr) {
      std::memset(output, 0, piece.count * size);
    } else if (reduction.current != reduction.output) {
      std::memcpy(output, reduction.current + piece.first * size, piece.count * size);
    }
  }

  const ParameterState& StateOf(const Piece& piece) const {
    return states_[reductions_[piece.reduction].parameter.value_or(0)];
  }

  at::Tensor HostRun(const std::byte* tensor, const Piece& piece) const {
    const DataType dtype = reductions_[piece.reduction].dtype;
    return HostView(tensor + piece.first * SizeOf(dtype), piece.count, ScalarTypeOf(dtype));
  }

  // Returns the operands of the pieces that will be stepped, with their values before the step.
  std::vector<Operands> OperandsOf(Slice& slice) const {
    std::vector<Operands> operands;
    for (Piece& piece : slice.pieces) {
      const Reduction& reduction = reductions_[piece.reduction];
      if (!reduction.parameter || piece.idle) continue;
      const ParameterState& state = StateOf(piece);
      Operands& each = operands.emplace_back(
          &piece, state.master.defined() ? state.master.narrow(0, piece.first, piece.count)
                                         : HostRun(reduction.current, piece));
      const auto used = SlotsOf(training_.groups[state.group].algorithm);
      for (size_t slot = 0; slot < kSlotCount; ++slot) {
        if (used[slot]) each.slots[slot] = state.slots[slot].narrow(0, piece.first, piece.count);
      }
    }
    return operands;
  }

  // Pieces are stepped in one batch if they agree in parameter group, step count and
  // `has_momentum`.
  using BatchKey = std::tuple<size_t, int64_t, bool>;

  std::map<BatchKey, Batch> BatchesOf(DeviceStream& stream, const std::vector<Operands>& operands,
                                      const at::Tensor& sums) const {
    std::map<BatchKey, Batch> batches;
    for (const Operands& each : operands) {
      const Piece& piece = *each.piece;
      const ParameterState& state = StateOf(piece);
      const Algorithm& algorithm = training_.groups[state.group].algorithm;
      Batch& batch = batches[{state.group, state.steps, state.has_momentum}];
      batch.step = state.steps + 1;
      if (NeedsStepTensor(algorithm) && !batch.step_tensor.defined())
        batch.step_tensor = sums.new_full({}, static_cast<double>(batch.step), at::kFloat);
      batch.first_momentum = !state.has_momentum;
      batch.weights.push_back(each.weights);
      batch.gradients.push_back(sums.narrow(0, piece.offset, piece.count));
      if (NeedsScratch(algorithm)) {
        batch.scratch.push_back(
            stream.Spare(sums.numel(), sums.scalar_type()).narrow(0, piece.offset, piece.count));
      }
      for (size_t slot = 0; slot < kSlotCount; ++slot) {
        if (each.slots[slot].defined()) batch.slots[slot].push_back(each.slots[slot]);
      }
    }
    return batches;
  }

  void Combine(DeviceStream& stream, const Piece& piece) const {
    const Reduction& reduction = ReductionOf(piece);
    if (!IsFloat(reduction.dtype)) {
      CombineIntegers(reduction, piece.first, piece.count);
      return;
    }
    const DataType dtype = reduction.is_buffer ? DataType::kFloat64 : SumType(reduction.dtype);
    const at::Tensor sum = stream.Spare(piece.count, ScalarTypeOf(dtype));
    Sum(stream, reduction, piece, sum);
    if (reduction.is_buffer) LeaveOutNonFinite(stream, reduction, piece, sum);
    Store(stream, piece, sum);
  }

  void Store(DeviceStream& stream, const Piece& piece, const at::Tensor& values) const {
    const Reduction& reduction = reductions_[piece.reduction];
    stream.Store(values, reduction.dtype, reduction.output + piece.first * SizeOf(reduction.dtype));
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
