"""Lists the tensors of a module that is being trained, and fills them from the server's replies.

`Replica` uses both classes. A *slot* is a tensor wrapped with its name, type and shape for the
transport. *Extra state* is what a module's `get_extra_state` returns.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch

from gradwire._tensors import extra_state, torch_slots
from gradwire._tensors.convert import tied
from gradwire._tensors.placement import Into, owner_of
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import assign, host_copy, new_slot, plain_name, slot_of_entry
from gradwire._torch import start_hooks
from gradwire._torch.placing import on_devices_of
from gradwire._transport.interface import Spec, Target


class ModuleTensors:
    """A module's tensors, as slots keyed by their names on the server.

    These are normally the entries of `state_dict()`. If a hook makes `state_dict()` return derived
    tensors, which could not receive gradients, the module's own parameters and buffers are used
    instead, under their own names.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = torch_slots.unwrapped(module)
        self.slots: dict[str, Slot] = {}
        # The submodules that have extra state, by the `state_dict` key of that state.
        self.extras: dict[str, torch.nn.Module] = {}
        self._fingerprint: list[object] | None = None

    def refresh(self, parameters: Iterable[torch.Tensor], known: dict[str, Spec]) -> bool:
        """Inspects the module again, and returns True if `slots` was rebuilt.

        `parameters` are the optimizer's parameters, and `known` has the specs that the server
        stores.
        """
        if moved := torch_slots.fingerprint(self.module) != self._fingerprint:
            self._own = tied([slot_of_entry(*each) for each in self._entries(parameters).items()])
            self._fingerprint = torch_slots.fingerprint(self.module)
        if not (moved or self.extras):
            return False
        slots = list(self._own)
        for key, owner in self.extras.items():
            value, spec = owner.get_extra_state(), known.get(key + extra_state.SUFFIX)
            value = host_copy(value) if isinstance(value, torch.Tensor) else value
            slots.append(slot_of_entry(key, value, spec.shape[0] if spec else 0))
        self.slots = {slot.spec.name: slot for slot in slots}
        return True

    def set(self, name: str, values: torch.Tensor) -> None:
        """Assigns `values` to the tensor or extra state that the server calls `name`."""
        if extra_state.is_encoded(name):
            owner = self.extras[name.removesuffix(extra_state.SUFFIX)]
            set_extra_state(owner, extra_state.decode(name, values))
        elif name in self.extras:
            set_extra_state(self.extras[name], values.clone())
        else:
            assign(self.slots[name].value, values)

    def is_extra(self, name: str) -> bool:
        return name in self.extras or extra_state.is_encoded(name)

    def _entries(self, parameters: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the tensors of `state_dict()`, or the module's own if hooks have replaced any."""
        # `state_dict()` comes first, because it makes FSDP2 put its DTensors back.
        saved = torch_slots.state_of(self.module)
        own, self.extras = own_entries(self.module)
        tensors = {k: v for k, v in saved.items() if not k.endswith(extra_state.KEY)}
        ours, theirs = set(map(id, own.values())), set(map(id, tensors.values()))
        is_direct = ours & set(map(id, parameters)) <= theirs <= ours
        return tensors if is_direct and self.extras.keys() <= saved.keys() else own


def own_entries(
    module: torch.nn.Module,
) -> tuple[dict[str, torch.Tensor], dict[str, torch.nn.Module]]:
    """Returns what `state_dict()` would hold if the module had no hooks.

    The first dict has the tensors. The second has the submodules with extra state, by its key.
    """
    own, extras = {}, {}
    for path, each in module.named_modules(remove_duplicate=False):
        prefix = plain_name(f"{path}." if path else "")
        for name, tensor in (*each._parameters.items(), *each._buffers.items()):
            if tensor is not None and name not in each._non_persistent_buffers_set:
                own[prefix + name] = tensor
        if _has_extra_state(each):
            extras[prefix + extra_state.KEY] = each
    return own, extras


def set_extra_state(module: torch.nn.Module, value: Any) -> None:
    module.set_extra_state(on_devices_of(value, module.get_extra_state()))


def run_load_hooks(module: torch.nn.Module) -> None:
    """Runs the user's `load_state_dict` post-hooks, after weights were loaded in another way.

    A module may use such a hook to update something that it derives from its weights.
    """
    for each in reversed(list(module.modules())):
        for hook in start_hooks.users_load_hooks(each):
            hook(each, torch.nn.modules.module._IncompatibleKeys([], []))


def _has_extra_state(module: torch.nn.Module) -> bool:
    return all(
        getattr(type(module), method) is not getattr(torch.nn.Module, method)
        for method in ("get_extra_state", "set_extra_state")
    )


class IntoTensors(Into):
    """A destination that fills a training module's tensors in place.

    Extra state, and buffers whose shape has changed, are received into temporary tensors and
    assigned in `finish`. Tensors whose `id` is in `foreign` belong to another optimizer, and are
    left alone. If `replaced` is given, it receives the old values of each tensor that changes.
    """

    def __init__(
        self,
        tensors: ModuleTensors,
        fill_all: bool,
        foreign: Collection[int],
        replaced: dict[str, torch.Tensor] | None = None,
    ) -> None:
        super().__init__(tensors.slots.values(), fill_all)
        self._tensors, self._foreign, self._replaced = tensors, foreign, replaced
        self._apart: dict[str, Any] = {}
        self.filled: set[str] = set()

    @property
    def reshaped(self) -> bool:
        """Whether the bundle had extra state, or a buffer whose shape has changed."""
        return bool(self._apart)

    def finish(self) -> None:
        for name, values in self._apart.items():
            before = self._slots[name].value
            if before.shape != values.shape or not torch.equal(before.cpu(), values):
                if self._replaced is not None:
                    self._replaced[name] = host_copy(before)
                self._tensors.set(name, values)

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Any:
        self._apart, self.filled = {}, set()
        return super()._place(specs, tensors)

    def _needs(self, slot: Slot) -> bool:
        # A file may have no extra state, in which case the module keeps its current extra state.
        return self._fill_all and not self._tensors.is_extra(slot.spec.name)

    def _target_for(self, spec: Spec, slot: Slot) -> Target | None:
        name = owner_of(slot.spec)
        if self._tensors.is_extra(name) or (slot.spec.is_buffer and slot.spec.shape != spec.shape):
            apart = new_slot(spec, "cpu")
            self._apart.setdefault(name, apart.value)
            self.filled.add(name)
            return apart
        super()._target_for(spec, slot)
        if id(slot.value) in self._foreign:
            return None
        self.filled.add(name)
        return slot if self._replaced is None else _Remembering(slot, self._replaced)


class _Remembering:
    """A target that saves a tensor's old values in `replaced` before overwriting them.

    The copy is dropped if the new values are equal, so that a frozen base model is not held twice.
    """

    def __init__(self, slot: Slot, replaced: dict[str, torch.Tensor]) -> None:
        self._slot, self._replaced = slot, replaced

    def part(self, first: int, stop: int) -> Target:
        self._remember()
        return self._slot.part(first, stop)

    def open(self) -> memoryview:
        self._remember()
        return self._slot.open()

    def commit(self, memory: memoryview) -> None:
        self._slot.commit(memory)
        if torch.equal(self._replaced[name := self._slot.spec.name], self._slot.value.cpu()):
            del self._replaced[name]

    def _remember(self) -> None:
        if (name := self._slot.spec.name) not in self._replaced:
            # Several shards' threads may race here. `setdefault` keeps the first copy, which was
            # made before any thread wrote to the tensor.
            self._replaced.setdefault(name, host_copy(self._slot.value))
