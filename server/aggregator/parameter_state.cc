#include "server/aggregator/parameter_state.h"

#include <ATen/ops/where.h>

#include <algorithm>

#include "server/aggregator/device_stream.h"

namespace gradwire::server {
namespace {

bool NeedsMaster(const Device& device, DataType dtype, const Training& training) {
  return device.has_own_memory() || dtype != SumType(dtype) || training.sparse_steps;
}

Shape FloatShapeOf(const TensorSpec& spec) {
  Shape shape = spec.shape;
  if (IsComplex(spec.dtype)) shape.push_back(2);
  return shape;
}

// Returns true if `earlier` has the same shape and algorithm, so that its state carries over.
bool Continues(const ParameterState* earlier, const Parameter& parameter,
               const Algorithm& algorithm) {
  return earlier != nullptr && earlier->shape == FloatShapeOf(*parameter.spec) &&
         earlier->algorithm == algorithm.index();
}

}  // namespace

at::Tensor AllocateState(const Device& device, const Parameter& parameter) {
  const DataType dtype = SumType(parameter.spec->dtype);
  return device.Allocate(parameter.elements * FloatsPerElement(dtype),
                         ScalarTypeOf(RealType(dtype)));
}

size_t CountStateTensors(const Device& device, const Parameter& parameter, const Training& training,
                         const ParameterState* earlier) {
  const Algorithm& algorithm = training.groups[parameter.group].algorithm;
  const bool continues = Continues(earlier, parameter, algorithm);
  const auto used = SlotsOf(algorithm);
  size_t count = NeedsMaster(device, parameter.spec->dtype, training) ? 1 : 0;
  for (size_t slot = 0; slot < kSlotCount; ++slot) {
    if (used[slot] || (continues && earlier->slots[slot].defined())) ++count;
  }
  return count;
}

ParameterState NewState(const Device& device, const Parameter& parameter, const Training& training,
                        const ParameterState* earlier) {
  const Algorithm& algorithm = training.groups[parameter.group].algorithm;
  const at::ScalarType type = ScalarTypeOf(RealType(SumType(parameter.spec->dtype)));
  const auto allocate = [&] { return AllocateState(device, parameter); };
  ParameterState state{parameter.spec->name, FloatShapeOf(*parameter.spec), parameter.group,
                       algorithm.index()};
  if (Continues(earlier, parameter, algorithm)) {
    state.steps = earlier->steps;
    state.has_momentum = earlier->has_momentum;
    // Keep unused slots too, because torch.optim resumes them when a schedule turns them on again.
    state.slots = earlier->slots;
  }
  const auto used = SlotsOf(algorithm);
  for (size_t slot = 0; slot < kSlotCount; ++slot) {
    at::Tensor& tensor = state.slots[slot];
    if (tensor.defined() && tensor.scalar_type() != type) tensor = allocate().copy_(tensor);
    if (!tensor.defined() && used[slot]) tensor = allocate().fill_(InitialValue(algorithm));
  }
  if (NeedsMaster(device, parameter.spec->dtype, training)) {
    const bool reusable = earlier != nullptr && earlier->shape == state.shape &&
                          earlier->master.defined() && earlier->master.scalar_type() == type;
    state.master = reusable ? earlier->master : allocate();
  }
  return state;
}

void LoadMaster(const Device& device, DeviceStream& stream, const Parameter& parameter,
                const at::Tensor& master) {
  const Format format{RealType(parameter.spec->dtype)};
  const auto slice = static_cast<int64_t>(device.slice_elements());
  for (int64_t first = 0; first < master.numel(); first += slice) {
    const int64_t count = std::min(slice, master.numel() - first);
    master.narrow(0, first, count)
        .copy_(stream.Load(parameter.current + format.Bytes(first), format, count,
                           master.scalar_type()));
  }
}

void ReconcileMaster(const Device& device, DeviceStream& stream, DataType dtype,
                     const std::byte* current, const at::Tensor& master, const std::byte* before) {
  const Format format{RealType(dtype)};
  const auto slice = static_cast<int64_t>(device.slice_elements());
  for (int64_t first = 0; first < master.numel(); first += slice) {
    const int64_t count = std::min(slice, master.numel() - first);
    const at::Tensor part = master.narrow(0, first, count);
    const at::ScalarType type = ScalarTypeOf(format.dtype);
    // The copy outlasts the next load, which may reuse the memory of this one.
    const at::Tensor known =
        before == nullptr ? part.to(type)
                          : stream.Load(before + format.Bytes(first), format, count, type).clone();
    const at::Tensor weights = stream.Load(current + format.Bytes(first), format, count, type);
    part.copy_(at::where(known.eq(weights), part, weights));
  }
}

}  // namespace gradwire::server
