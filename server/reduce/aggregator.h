// The interface to the arithmetic of a round: summing the workers' tensors and stepping the
// optimizer. The code in server/reduce calls it, and server/aggregator implements it on LibTorch.
//
// This header uses only the standard library, so that the implementation builds without the rest of
// the server. Failures are therefore reported as exceptions: the ones below, or any other
// std::exception. Call these methods on the executor's threads, never on gRPC's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/codec/format.h"
#include "gradwire/server_status.h"
#include "gradwire/training.h"

namespace gradwire::server {

// Thrown when the device is out of memory.
struct DeviceFull : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Thrown when the device has failed permanently and can run nothing more in this process.
struct DeviceLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Thrown when optimizer state does not match the model's optimizer. `what()` is the rest of a
// sentence that starts with the tensor's name, such as "is missing".
struct WrongState : std::runtime_error {
  WrongState(std::string name, const std::string& fault)
      : std::runtime_error(fault), tensor(std::move(name)) {}

  std::string tensor;
};

// A read-only list of tensors whose bytes may be on a device or a disk. Specs are made on demand,
// because the specs of many small tensors can take more memory than their data.
struct TensorList {
  size_t size = 0;
  std::function<TensorSpec(size_t index)> spec;
  // Copies a byte range of a tensor to `to`, or throws. The range must not split an element.
  std::function<void(size_t index, uint64_t offset, size_t bytes, std::byte* to)> read;
};

// Returns the type used for the sums, master weights and optimizer state of a float or complex
// tensor. Master weights are the optimizer's own full-precision copy of a parameter.
constexpr DataType SumType(DataType dtype) {
  return dtype == DataType::kFloat64 || IsComplex(dtype) ? dtype : DataType::kFloat32;
}

// Returns the type of a tensor's running result in a round that is folded.
constexpr DataType FoldedType(DataType dtype) { return IsFloat(dtype) ? SumType(dtype) : dtype; }

// One input of a Reduction: a worker's values for one tensor, still in their wire encoding. They
// are aligned for their type, unless the encoding has blocks. The worker may be able to change them
// at any time, so a pass trusts no earlier check of them, and never writes to them.
struct Term {
  const std::byte* wire = nullptr;
  Format format;
  double weight = 1;
  // The index of the term's contribution in Presence::seats. If unset, the term is always present.
  std::optional<uint32_t> seat;
};

// Which contributions have uploaded a given slice. It is needed when a round with overlap has lost
// a worker in the middle of its upload.
struct Presence {
  std::vector<bool> seats;
  // The total weight of the contributions that are present. It replaces a gradient's divisor.
  double weight = 0;
};

// Combines a tensor so that no single worker decides it. Each term has one vote.
//
// A gradient's element gets the trimmed mean of the terms' values times their weights. Any other
// element gets the median, and of two middle values the one nearer to its current value. A NaN
// there is a vote for the current value. Without Reduction::current, the current value is zero and
// a NaN has no vote.
struct Vote {
  // The voters that have no term. They vote for a gradient of zero, or else for the current value.
  uint32_t absent = 0;
  // For a gradient, how many of the lowest values are dropped, and how many of the highest.
  uint32_t trim = 0;
};

// Describes how a round combines the workers' values for one tensor, and where the result goes.
struct Reduction {
  // The terms are added in this order. There is at least one.
  std::vector<Term> terms;
  uint64_t elements = 0;
  // The element type of `output`. `output` may point to the first term's memory, or to `current`.
  DataType dtype = DataType::kFloat32;
  std::byte* output = nullptr;
  // If set, floats get their weighted sum divided by this value, and integers get their maximum. If
  // unset, both get their sum. Booleans always get their logical OR.
  std::optional<double> divisor;
  // A buffer (in PyTorch's sense, such as batch-norm statistics) is summed in float64, so that a
  // value that every worker shares never drifts. Non-finite values are left out. An element with no
  // finite value keeps its value from `current`, if `current` is set.
  bool is_buffer = false;
  // True if every worker has sent this buffer. An infinity that they all share is then taken to be
  // intentional, and is kept in the result.
  bool from_everyone = true;
  // In the result of Aggregator::Combine for any other float tensor, a worker's non-finite values
  // count as zero. A result that overflows `dtype` is clamped to its range, unless this is true.
  bool may_overflow = false;
  // If set, the combined value is the gradient of the parameter with this index, and `output`
  // receives the weights in `current` after the optimizer's step.
  std::optional<size_t> parameter;
  const std::byte* current = nullptr;
  // If set, a vote takes the place of the mean, the maximum or the merge of writes.
  std::optional<Vote> vote;
};

// The arithmetic of one round, cut into slices that fit the cache. Different slices may run
// concurrently. A sweep calls one of Measure, Try and Apply for every slice.
class Pass {
 public:
  // The position just after a slice's last element.
  struct End {
    size_t reduction;
    uint64_t element;
  };

  virtual ~Pass() = default;

  virtual size_t slice_count() const = 0;
  // Returns where a slice ends. Slices are in the same order as the reductions.
  virtual End SliceEnd(size_t slice) const = 0;

  // An optional first sweep, which computes the gradient norm and changes no output or state.
  virtual void Measure(size_t slice) = 0;
  // Returns whether a step could make a weight or a moment non-finite, given that no scaled
  // gradient exceeds `gradient_bound` in magnitude. The check is cheap, and errs towards true.
  virtual bool MayOverflow(double gradient_bound) const = 0;
  // An optional sweep for when MayOverflow is true. It steps copies of the slice's weights and
  // state, and returns false if a value becomes non-finite.
  virtual bool Try(size_t slice, double gradient_scale, double gradient_bound) = 0;
  // Writes the slice's outputs, with its gradients multiplied by `gradient_scale`. If `presence` is
  // not null, the terms of absent contributions are left out. Elements with no remaining term, and
  // gradients whose sum or step overflows, get `current`, or zero if `current` is null.
  virtual void Apply(size_t slice, double gradient_scale, const Presence* presence) = 0;
  // Returns the gradient's norm before scaling. It is valid once Measure or Apply has covered every
  // slice.
  virtual double GradientNorm() const = 0;
  // Returns, by Term::seat, the sum of the squares of the gradients' values that the pass has read,
  // without their weights. The list ends with the last seat that has any.
  virtual std::vector<double> SquaresBySeat() const = 0;
  // Returns true if the optimizer has started to step any slice.
  virtual bool has_changed_state() const = 0;
  // Increments the optimizer's step counts. Call it after every slice has been applied.
  virtual void Commit() = 0;
};

// A model tensor that the optimizer steps. `group` is an index into Training::groups.
struct Parameter {
  const TensorSpec* spec = nullptr;
  uint64_t elements = 0;
  size_t group = 0;
  const std::byte* current = nullptr;
  // True if `current` did not come from this optimizer's last step, as after a push, so the master
  // weights must be reloaded from it.
  bool reload = false;
};

// One model's optimizer state. Only one call or pass may use it at a time.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Returns the host memory that Prepare and a pass would need. It runs no ATen operation, so any
  // thread may call it.
  virtual uint64_t HostBytes(std::span<const Parameter> parameters,
                             const Training& training) const = 0;
  // Allocates state for exactly these parameters, or throws and changes nothing. A parameter keeps
  // its existing state if its name, shape and algorithm are unchanged.
  virtual void Prepare(std::span<const Parameter> parameters, const Training& training) = 0;
  // Returns the pass that performs one step. `training` may differ from the settings given to
  // Prepare, provided that it needs no additional state. Every reduction but a buffer's must have a
  // `parameter`.
  virtual std::unique_ptr<Pass> Step(std::vector<Reduction> reductions,
                                     const Training& training) = 0;
  // Tells the optimizer that workers have overwritten the parameter's weights with `current`.
  // Master weights that still round to the new values keep their extra precision. If `before`
  // is not null, those are kept whose values are still as in `before`, with their unpublished
  // changes.
  virtual void NoteWrite(size_t parameter, DataType dtype, const std::byte* current,
                         const std::byte* before) = 0;

  // The next three methods take the parameters that were given to Prepare. State tensors have names
  // such as "exp_avg/fc.weight".
  //
  // State returns a list that can be read until the next call on this optimizer. The list points to
  // the parameters' specs and current weights, which must outlive it.
  virtual TensorList State(std::span<const Parameter> parameters, const Training& training) = 0;
  // Throws WrongState if SetState would.
  virtual void CheckState(std::span<const Parameter> parameters, const Training& training,
                          const TensorList& tensors) const = 0;
  // Replaces all state, or throws WrongState and changes nothing.
  virtual void SetState(std::span<const Parameter> parameters, const Training& training,
                        const TensorList& tensors) = 0;
};

// The entry point to the arithmetic. The server has one, which runs on one device.
class Aggregator {
 public:
  virtual ~Aggregator() = default;

  virtual std::unique_ptr<Optimizer> NewOptimizer() = 0;
  // Returns a pass for reductions that step no parameter, as in an all-reduce.
  virtual std::unique_ptr<Pass> Combine(std::vector<Reduction> reductions) = 0;
  // Merges writes, which are changes that workers made to their weights outside the optimizer.
  // `output` gets `current` with the terms' writes applied. StepRequest in reduce.proto gives the
  // rules.
  virtual void MergeWrites(const Reduction& writes) = 0;

  // Returns the largest number of elements in one slice.
  virtual uint64_t slice_elements() const = 0;
  // Returns "cpu" or "cuda:N".
  virtual std::string device() const = 0;
  // Returns nullopt on the CPU.
  virtual std::optional<GpuMemory> gpu_memory() const = 0;
};

}  // namespace gradwire::server
