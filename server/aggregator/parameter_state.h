// The optimizer's state for one parameter, and the functions with which the optimizer in
// torch_aggregator.cc allocates it and keeps its master weights up to date.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <string>

#include "server/aggregator/device.h"
#include "server/aggregator/update.h"

namespace gradwire::server {

// One parameter's optimizer state, as flat tensors on the device. The tensors of a complex
// parameter have two floats for each element.
struct ParameterState {
  std::string name;
  Shape shape;
  size_t group = 0;
  // The index of the algorithm in the Algorithm variant.
  size_t algorithm = 0;
  int64_t steps = 0;
  bool has_momentum = false;
  Peaks peaks;
  // The master weights: the full-precision copy on the device that the optimizer steps. It is
  // undefined when the published weights themselves serve as that copy.
  at::Tensor master;
  std::array<at::Tensor, kSlotCount> slots;
};

// Allocates one uninitialized state tensor for the parameter.
at::Tensor AllocateState(const Device& device, const Parameter& parameter);

// Returns how many parameter-sized tensors the result of NewState would hold. `earlier` may be
// null.
size_t CountStateTensors(const Device& device, const Parameter& parameter, const Training& training,
                         const ParameterState* earlier);

// Returns the state for a parameter. It shares the tensors of `earlier` that still apply, and does
// not modify them. `earlier` may be null. The caller must load the master weights.
ParameterState NewState(const Device& device, const Parameter& parameter, const Training& training,
                        const ParameterState* earlier);

// Copies `parameter.current` into `master`. It allocates nothing.
void LoadMaster(const Device& device, DeviceStream& stream, const Parameter& parameter,
                const at::Tensor& master);

// Copies `current` into only the elements of `master` that do not round to it. The other elements
// keep their extra precision. With `before`, it copies those in which `current` differs from that.
void ReconcileMaster(const Device& device, DeviceStream& stream, DataType dtype,
                     const std::byte* current, const at::Tensor& master,
                     const std::byte* before = nullptr);

}  // namespace gradwire::server
