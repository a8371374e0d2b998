#include "server/aggregator/named_state.h"

#include <ATen/ops/empty.h>

#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

#include "server/aggregator/device_stream.h"

namespace gradwire::server {
namespace {

using Keys = std::array<std::string_view, kSlotCount>;

// torch.optim's key for each Slot, with one row for each alternative of Algorithm, in order.
constexpr std::array<Keys, std::variant_size_v<Algorithm>> kKeys = {{
    {"momentum_buffer", "", ""},
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    {"momentum_buffer", "square_avg", "grad_avg"},
    {"", "sum", ""},
}};

TensorSpec SpecOf(std::string_view key, const TensorSpec& parameter) {
  const std::string name = std::string(key) + "/" + parameter.name;
  if (key == "step") return {name, DataType::kInt64};
  return {.name = name,
          .dtype = SumType(parameter.dtype),
          .shape = parameter.shape,
          .part = parameter.part};
}

// Returns true for a 16-bit parameter, whose state includes float32 master weights.
bool IsNarrow(const Parameter& parameter) {
  return parameter.spec->dtype != SumType(parameter.spec->dtype);
}

void Read(Device& device, const at::Tensor& values, uint64_t offset, size_t size, std::byte* to) {
  device.Run([&](DeviceStream& /*stream*/) {
    const int64_t width = values.element_size();
    const int64_t count = static_cast<int64_t>(size) / width;
    HostView(to, count, values.scalar_type())
        .copy_(values.narrow(0, static_cast<int64_t>(offset) / width, count));
  });
}

// Like Read, but reads the master weights minus the published ones, which are in `current`. Loaded
// beside other weights, that difference does little harm, whereas master weights would replace
// them.
void ReadUnpublished(Device& device, const at::Tensor& master, DataType dtype,
                     const std::byte* current, uint64_t offset, size_t size, std::byte* to) {
  Read(device, master, offset, size, to);
  device.Run([&](DeviceStream& /*stream*/) {
    const int64_t count = static_cast<int64_t>(size) / master.element_size();
    const std::byte* published = current + offset / master.element_size() * SizeOf(RealType(dtype));
    HostView(to, count, master.scalar_type())
        .sub_(HostView(published, count, ScalarTypeOf(RealType(dtype))))
        .nan_to_num_(0, 0, 0);
  });
}

// The state tensors that were sent for one parameter, as indices into the TensorList.
struct Sent {
  std::optional<size_t> step;
  std::optional<size_t> master;
  std::optional<size_t> unpublished;
  std::array<std::optional<size_t>, kSlotCount> slots;
};

std::vector<Sent> Match(std::span<const Parameter> parameters, const Training& training,
                        const TensorList& tensors) {
  std::unordered_map<std::string, size_t> unused;
  for (size_t i = 0; i < tensors.size; ++i) unused[tensors.spec(i).name] = i;
  std::vector<Sent> matched;
  for (const Parameter& parameter : parameters) {
    const auto take = [&](std::string_view key) -> std::optional<size_t> {
      const TensorSpec spec = SpecOf(key, *parameter.spec);
      const auto found = unused.extract(spec.name);
      if (!found) return std::nullopt;
      if (tensors.spec(found.mapped()) == spec) return found.mapped();
      throw WrongState(spec.name, "must be " + std::string(NameOf(spec.dtype)) +
                                      (key == "step" ? ", a scalar" : ", shaped as its parameter"));
    };
    const Algorithm& algorithm = training.groups[parameter.group].algorithm;
    const Keys& keys = kKeys.at(algorithm.index());
    const bool counts_steps = !std::holds_alternative<Sgd>(algorithm);
    Sent& sent = matched.emplace_back(counts_steps ? take("step") : std::nullopt, take("master"),
                                      take("unpublished"));
    for (size_t slot = 0; slot < kSlotCount; ++slot) {
      if (keys[slot].empty()) continue;
      sent.slots[slot] = take(keys[slot]);
      const bool lacks_slot = sent.step && !sent.slots[slot] && SlotsOf(algorithm)[slot];
      if (lacks_slot || (counts_steps && !sent.step && sent.slots[slot])) {
        throw WrongState(SpecOf(lacks_slot ? keys[slot] : "step", *parameter.spec).name,
                         "is missing");
      }
    }
  }
  if (unused.empty()) return matched;
  throw WrongState(unused.begin()->first, "is no state of this model's optimizer");
}

int64_t StepsOf(const TensorList& tensors, const Sent& sent) {
  int64_t steps = 0;
  if (!sent.step) return steps;
  tensors.read(*sent.step, 0, sizeof steps, reinterpret_cast<std::byte*>(&steps));
  if (steps >= 0 && steps < int64_t{1} << 53) return steps;
  throw WrongState(tensors.spec(*sent.step).name, "is no count of steps");
}

// With `adds`, the tensor is added to `target`.
void Load(const Device& device, const TensorList& tensors, size_t index, const at::Tensor& target,
          bool adds = false) {
  const auto slice = static_cast<int64_t>(device.slice_elements());
  for (int64_t first = 0; first < target.numel(); first += slice) {
    const int64_t count = std::min(slice, target.numel() - first);
    const at::Tensor values = at::empty({count}, target.scalar_type());
    tensors.read(index, first * target.element_size(), values.nbytes(),
                 static_cast<std::byte*>(values.data_ptr()));
    const at::Tensor part = target.narrow(0, first, count);
    adds ? part.add_(values.to(part.device())) : part.copy_(values);
  }
}

}  // namespace

TensorList NameState(Device& device, std::span<const Parameter> parameters,
                     const Training& training, std::span<const ParameterState> states) {
  // Names and values are stored separately, so that a copy of the list can keep the names without
  // keeping the state alive.
  const auto names =
      std::make_shared<std::vector<std::pair<std::string_view, const TensorSpec*>>>();
  struct Value {
    at::Tensor tensor;
    int64_t steps;
    // The parameter whose published weights are subtracted from `tensor`, if any.
    std::optional<std::pair<DataType, const std::byte*>> published;
  };
  const auto values = std::make_shared<std::vector<Value>>();
  for (size_t i = 0; i < states.size(); ++i) {
    const ParameterState& state = states[i];
    const auto add = [&](std::string_view key, const at::Tensor& tensor) {
      names->emplace_back(key, parameters[i].spec);
      values->push_back({tensor, state.steps, std::nullopt});
    };
    const Algorithm& algorithm = training.groups[state.group].algorithm;
    if (training.sparse_steps) {
      add("unpublished", state.master);
      values->back().published = {parameters[i].spec->dtype, parameters[i].current};
    } else if (IsNarrow(parameters[i])) {
      add("master", state.master);
    }
    // As in torch.optim, only Adagrad has state before its first step.
    const bool is_sgd = std::holds_alternative<Sgd>(algorithm);
    if (is_sgd ? !state.has_momentum
               : state.steps == 0 && !std::holds_alternative<Adagrad>(algorithm))
      continue;
    if (!is_sgd) add("step", {});
    for (size_t slot = 0; slot < kSlotCount; ++slot) {
      if (state.slots[slot].defined()) add(kKeys.at(algorithm.index())[slot], state.slots[slot]);
    }
  }
  return {names->size(),
          [names](size_t i) { return SpecOf((*names)[i].first, *(*names)[i].second); },
          [&device, values](size_t i, uint64_t offset, size_t size, std::byte* to) {
            const auto& [tensor, steps, published] = (*values)[i];
            if (published) {
              return ReadUnpublished(device, tensor, published->first, published->second, offset,
                                     size, to);
            }
            if (tensor.defined()) return Read(device, tensor, offset, size, to);
            std::memcpy(to, &steps, sizeof steps);
          }};
}

void CheckNamedState(std::span<const Parameter> parameters, const Training& training,
                     const TensorList& tensors) {
  for (const Sent& sent : Match(parameters, training, tensors)) StepsOf(tensors, sent);
}

void LoadNamedState(Device& device, std::span<const Parameter> parameters, const Training& training,
                    const TensorList& tensors, std::span<ParameterState> states) {
  const std::vector<Sent> matched = Match(parameters, training, tensors);
  std::vector<int64_t> steps(matched.size());
  std::ranges::transform(matched, steps.begin(), std::bind_front(StepsOf, tensors));
  device.Run([&](DeviceStream& stream) {
    // Allocate first, so that a failure changes nothing. The missing slots are ones that were sent
    // but that the current settings do not use, as when a schedule has set momentum to 0.
    std::vector<std::pair<at::Tensor*, at::Tensor>> added;
    for (size_t i = 0; i < states.size(); ++i) {
      for (size_t slot = 0; slot < kSlotCount; ++slot) {
        if (!matched[i].slots[slot] || states[i].slots[slot].defined()) continue;
        added.emplace_back(&states[i].slots[slot], AllocateState(device, parameters[i]));
      }
    }
    for (auto& [slot, tensor] : added) *slot = std::move(tensor);
    for (size_t i = 0; i < states.size(); ++i) {
      const Sent& sent = matched[i];
      ParameterState& state = states[i];
      state.steps = steps[i];
      state.has_momentum = sent.slots[kMomentum].has_value();
      state.peaks = {};
      for (size_t slot = 0; slot < kSlotCount; ++slot) {
        if (const std::optional<size_t> index = sent.slots[slot]) {
          Load(device, tensors, *index, state.slots[slot]);
        } else if (state.slots[slot].defined()) {
          state.slots[slot].fill_(InitialValue(training.groups[state.group].algorithm));
        }
      }
      if (training.sparse_steps) {
        LoadMaster(device, stream, parameters[i], state.master);
        if (sent.unpublished) Load(device, tensors, *sent.unpublished, state.master, /*adds=*/true);
      }
      if (!sent.master || !IsNarrow(parameters[i])) continue;
      Load(device, tensors, *sent.master, state.master);
      // Master weights that do not round to the model's weights belong to another model, so the
      // model's weights replace them.
      ReconcileMaster(device, stream, parameters[i].spec->dtype, parameters[i].current,
                      state.master);
    }
  });
}

}  // namespace gradwire::server
