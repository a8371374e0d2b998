"""Converts the modules, tensors, arrays and bytes that callers pass in to slots.

A slot wraps a tensor so that the transport can read or fill its bytes. PyTorch is imported only
when it is needed, so the client also works with NumPy alone.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeGuard

import numpy as np

from gradwire._tensors.slots import ArraySlot, Slot
from gradwire._transport import dtypes, messages
from gradwire._transport.interface import Spec
from gradwire.errors import InvalidArgumentError

if TYPE_CHECKING:
    import torch

Tensors: TypeAlias = "torch.nn.Module | Mapping[str, Any]"
Framework = Literal["torch", "numpy"]


def slots_of(
    tensors: Tensors, *, writable: bool = False, tie_dicts: bool = True, dtensors: bool = False
) -> list[Slot]:
    """Returns a slot for each tensor of a module or a dict, in order.

    writable: The slots will be filled, so refuse values that cannot be written in place.
    tie_dicts: Mark a dict's second name for the same elements as an alias, as is always done for a
        module. Turn it off for data, whose tensors share memory only by chance.
    dtensors: Take this rank's shard of each DTensor, instead of refusing it.
    """
    loaded = sys.modules.get("torch")
    if loaded:
        from gradwire._tensors import torch_slots

    of_module = False
    if is_module(tensors):
        of_module, tensors = True, torch_slots.state_of(tensors)
    if not isinstance(tensors, Mapping):
        raise messages.invalid(
            f"expected a module, or a dict from names to tensors, not a {type(tensors).__name__}: "
            'name a single tensor as in {"x": tensor}'
        )

    def slot_of(name: str, value: Any) -> Slot:
        if loaded and isinstance(value, loaded.Tensor):
            slot = (torch_slots.slot_of_entry if of_module else torch_slots.slot_of)(name, value)
            if isinstance(slot, torch_slots.ShardSlot) and not dtensors:
                problem = f"tensor {name!r} {torch_slots.NOT_FOR_DTENSORS}"
                raise InvalidArgumentError(problem, "INVALID_TENSOR")
            return slot
        if of_module:
            return torch_slots.slot_of_entry(name, value)
        if loaded and name.endswith("_extra_state") and not writable:
            return torch_slots.slot_of_entry(name, value)
        return ArraySlot(name, _array(name, value, writable))

    slots = [slot_of(_checked(name), value) for name, value in tensors.items()]
    return tied(slots) if tie_dicts or of_module else slots


def tied(slots: list[Slot]) -> list[Slot]:
    """Marks each slot that views the same elements as an earlier slot as an alias of that slot."""
    owners: dict[Hashable, str] = {}
    for slot in slots:
        if 0 not in getattr(getattr(slot, "whole", None), "shape", slot.spec.shape):
            owner = owners.setdefault(slot.identity(), slot.spec.name)
            if owner != slot.spec.name:
                slot.spec = slot.spec._replace(alias_of=owner)
    return slots


def is_module(tensors: object) -> TypeGuard[torch.nn.Module]:
    loaded = sys.modules.get("torch")
    return loaded is not None and isinstance(tensors, loaded.nn.Module)


def choose_framework(framework: Framework | None) -> Framework:
    """Validates `framework`. None means "torch" if PyTorch is installed, and otherwise "numpy"."""
    has_torch = "torch" in sys.modules or importlib.util.find_spec("torch") is not None
    if framework is None:
        return "torch" if has_torch else "numpy"
    if framework not in ("torch", "numpy"):
        raise messages.invalid(f"framework cannot be {framework!r}: use 'torch' or 'numpy'")
    if framework == "torch" and not has_torch:
        raise messages.invalid("PyTorch is not installed: install it, or use framework='numpy'")
    return framework


def framework_of(slot: Slot) -> Framework:
    return "numpy" if isinstance(slot, ArraySlot) else "torch"


def new_slot(spec: Spec, framework: Framework, device: Any = "cpu") -> Slot:
    """Allocates an uninitialized tensor or array for `spec`, and returns its slot."""
    if framework == "torch":
        from gradwire._tensors import torch_slots

        return torch_slots.new_slot(spec, device)
    try:
        dtype = np.dtype(dtypes.name_of(spec))
    except TypeError:
        raise InvalidArgumentError(
            f"tensor {spec.name!r} is {dtypes.name_of(spec)}, which NumPy lacks: "
            "use framework='torch', or import ml_dtypes first",
            "INVALID_TENSOR",
        ) from None
    return ArraySlot(spec.name, np.empty(spec.shape, dtype))


def address_of(slot: Slot) -> int:
    return int(slot.value.ctypes.data if isinstance(slot, ArraySlot) else slot.value.data_ptr())


def copies_of(slots: list[Slot]) -> dict[str, Slot]:
    """Returns a slot for a copy of each slot's tensor, on the same device, by name."""
    arrays = [slot for slot in slots if isinstance(slot, ArraySlot)]
    copies: dict[str, Slot] = {s.spec.name: ArraySlot(s.spec.name, s.value.copy()) for s in arrays}
    if tensors := {s.spec.name: s.value for s in slots if not isinstance(s, ArraySlot)}:
        from gradwire._tensors import torch_slots
        from gradwire._tensors.device import packs

        for name, copy in zip(tensors, packs.clone_all(tensors.values()), strict=True):
            copies[name] = torch_slots.TorchSlot(name, copy)
    for slot in slots:
        copies[slot.spec.name].spec = slot.spec
    return copies


def _checked(name: Any) -> str:
    if isinstance(name, str) and (name.isascii() or name.encode(errors="ignore").decode() == name):
        return name
    raise InvalidArgumentError(f"a tensor's name must be text, not {name!r}", "INVALID_TENSOR")


def _array(name: str, value: Any, writable: bool) -> Any:
    if isinstance(value, bytes | bytearray):
        value = np.frombuffer(value, np.uint8)
    if writable and not (isinstance(value, np.ndarray) and value.flags.writeable):
        problem = "cannot be written to: give a tensor or a writable array"
    else:
        try:
            if (array := np.asarray(value)).dtype.kind not in "OSU":
                return array
        except (TypeError, ValueError, RuntimeError):
            pass
        problem = (
            f"is a {type(value).__name__} that cannot be converted to an array of numbers: "
            "flatten a nested dict, stack a list, and encode text as bytes"
        )
    raise InvalidArgumentError(f"{name!r} {problem}", "INVALID_TENSOR")
