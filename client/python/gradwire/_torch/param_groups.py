"""Translates a torch.optim optimizer's settings into the protocol's `ParameterGroup` messages.

`Replica` sends them to configure the model, and `Trainee` sends the current settings with each
step.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradwire._tensors.placement import owner_of
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import local_of
from gradwire._transport import dtypes, messages
from gradwire.errors import UnsupportedError
from gradwire.v1 import reduce_pb2

# For each supported optimizer: its field in ParameterGroup, and the options that have the same name
# in torch.optim and in the protocol.
_ALGORITHMS: dict[type, tuple[str, list[str]]] = {
    torch.optim.SGD: ("sgd", ["momentum", "dampening", "nesterov"]),
    torch.optim.Adam: ("adam", ["eps", "amsgrad"]),
    torch.optim.AdamW: ("adamw", ["eps", "amsgrad"]),
    torch.optim.RMSprop: ("rmsprop", ["alpha", "eps", "momentum", "centered"]),
    torch.optim.Adagrad: ("adagrad", ["lr_decay", "initial_accumulator_value", "eps"]),
}
# Options that `_settings_of` translates individually.
_TRANSLATED = ["lr", "weight_decay", "maximize", "betas", "decoupled_weight_decay"]
# These options only select a kernel, and do not change the result.
_IGNORED = ["foreach", "fused", "capturable"]


def check_supported(optimizer: torch.optim.Optimizer) -> None:
    """Raises unless the server implements this optimizer and every option that it uses."""
    if lack := lack_for(optimizer):
        raise UnsupportedError(f"{lack}: wrap it with step_on='workers'")


def lack_for(optimizer: torch.optim.Optimizer) -> str | None:
    """Says what the server lacks to step this optimizer, or returns None if it lacks nothing."""
    name = type(optimizer).__name__
    if type(optimizer) not in _ALGORITHMS:
        known = ", ".join(kind.__name__ for kind in _ALGORITHMS)
        return f"the server has torch.optim's {known}, and not {name}"
    known_options = [*_ALGORITHMS[type(optimizer)][1], *_TRANSLATED, *_IGNORED]
    for option in optimizer.defaults:
        if option not in known_options and any(
            group.get(option) for group in optimizer.param_groups
        ):
            return f"the server's {name} has no option {option!r}"
    return None


def has_stepped(optimizer: torch.optim.Optimizer) -> bool:
    # Adagrad has state before its first step.
    entries = (each for each in optimizer.state.values() if isinstance(each, Mapping))
    return any(state and state.get("step", 1) > 0 for state in entries)


def structure_of(optimizer: torch.optim.Optimizer) -> list[object]:
    """Returns a value that changes whenever the server may have to be configured again."""
    return [
        (list(map(id, group["params"])), group.get("decoupled_weight_decay"))
        for group in optimizer.param_groups
    ]


def current_settings(optimizer: torch.optim.Optimizer) -> list[reduce_pb2.ParameterGroup]:
    """Returns each group's current settings without parameter names, as a step sends them."""
    return [_settings_of(optimizer, group) for group in optimizer.param_groups]


def parameter_groups(
    optimizer: torch.optim.Optimizer, slots: list[Slot], groups: list[reduce_pb2.ParameterGroup]
) -> tuple[list[reduce_pb2.ParameterGroup], dict[str, torch.Tensor]]:
    """Returns `groups` with their parameter names, and a map from those names to parameters."""
    specs = {id(slot.value): slot.spec for slot in slots if not slot.spec.is_buffer}
    stepped: dict[str, torch.Tensor] = {}
    trained_at: dict[object, str] = {}
    for number, (group, local) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        for parameter in local["params"]:
            if (spec := specs.get(id(own := local_of(parameter)))) is None:
                raise messages.invalid(
                    f"parameter group {number} holds a tensor of shape {tuple(parameter.shape)} "
                    "that is not the model's: put every trained parameter in one module, such as a "
                    "torch.nn.ModuleDict"
                )
            name = owner_of(spec)
            if parameter.requires_grad and own.numel():
                if (place := (own.device, own.data_ptr())) in trained_at:
                    raise messages.invalid(
                        f"the optimizer holds the memory of {trained_at[place]!r} twice, so "
                        "PyTorch would step it twice: tie weights by assigning the same Parameter, "
                        "and list that once"
                    )
                trained_at[place] = name
            if dtypes.is_float_or_complex(spec):
                group.names.append(name)
                if parameter.requires_grad or name not in stepped:
                    stepped[name] = parameter
            elif parameter.requires_grad:
                raise UnsupportedError(
                    f"parameter {spec.name!r} is {dtypes.name_of(spec)}, and the server steps "
                    "only floats of 16 bits or more, and complex numbers: use one of those types"
                )
    steppable = filter(dtypes.is_float_or_complex, specs.values())
    if stepped.keys() >= {owner_of(spec) for spec in steppable}:
        # The names of a very large model would not fit in one message, so the largest group is
        # described as "all remaining parameters" instead.
        largest = max(groups, key=lambda group: len(group.names))
        largest.ClearField("names")
        largest.all_remaining = True
    return groups, stepped


def _settings_of(
    optimizer: torch.optim.Optimizer, group: dict[str, Any]
) -> reduce_pb2.ParameterGroup:
    field, names = _ALGORITHMS[type(optimizer)]
    options = {name: group[name] for name in names}
    if field == "adagrad":
        # PyTorch uses the constructor's value for this option, and ignores the group's.
        options["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    if field in ("adam", "adamw"):
        options["beta1"], options["beta2"] = map(float, group["betas"])
        field = "adamw" if group.get("decoupled_weight_decay") else field
    return messages.build(
        reduce_pb2.ParameterGroup,
        learning_rate=float(group["lr"]),
        weight_decay=float(group["weight_decay"]),
        maximize=group["maximize"],
        **{field: options},
    )
