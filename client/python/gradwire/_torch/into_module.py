"""Loads a version of a model into a module, with the same result as its `load_state_dict`.

`Client` uses this to pull into a module, and `Replica` to load a model that was pushed in another
form than training needs.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradwire._tensors import extra_state, placement, torch_slots
from gradwire._tensors.device.runs import Run, run_of
from gradwire._tensors.placement import Destination, owner_of
from gradwire._tensors.torch_slots import TorchSlot, new_slot, plain_name, slot_of
from gradwire._torch import start_hooks
from gradwire._torch.module_tensors import own_entries, run_load_hooks, set_extra_state
from gradwire._torch.placing import on_devices_of
from gradwire._transport import dtypes
from gradwire._transport.interface import Spec, Target

_Module = torch.nn.Module


class IntoModule(Destination):
    """A destination that receives tensors directly into a module's memory where that is safe.

    Tensors that the module's own loading code may change or reject are received into temporary
    tensors, which `finish` passes to `load_state_dict`.

    With `fill_all`, the bundle must cover every tensor of the module. With `convert`, a tensor of
    another type is converted instead of refused. With `dtensors`, a DTensor receives this rank's
    shard instead of being refused.
    """

    def __init__(
        self, module: _Module, *, fill_all: bool, convert: bool = True, dtensors: bool = False
    ) -> None:
        self._slot_of = slot_of if dtensors else TorchSlot
        self._module = torch_slots.unwrapped(module)
        self._fill_all, self._convert = fill_all, convert

    def _survey(self, specs: tuple[Spec, ...]) -> None:
        """Inspects the module's tensors and hooks.

        This is put off until a bundle arrives, because most of a sampler's pulls find no new
        version.
        """
        state = self._module.state_dict(keep_vars=True)
        self._metadata = getattr(state, "_metadata", None)
        self._keys = {plain_name(key): key for key in state}
        self._entries = {plain_name(key): value for key, value in state.items()}
        names, self._extras = {_key_of(spec.name) for spec in specs}, None
        if not names <= self._entries.keys():
            # If a module's `state_dict` hooks derive new tensors, training stores the module's own
            # parameters and buffers instead. `_extras` is not None for such a bundle.
            tensors, extras = own_entries(self._module)
            if names <= tensors.keys() | extras.keys():
                self._entries, self._extras = tensors | dict.fromkeys(names & extras.keys()), extras
        self._tensors = [*self._module.parameters(), *self._module.buffers()]
        own = set(map(id, self._tensors))
        self._own = {
            name: self._slot_of(name, value)
            for name, value in self._entries.items()
            if id(value) in own and not torch.nn.parameter.is_lazy(value)
        }
        # `custom` has the name prefixes of submodules that run their own code when they load.
        # `one_sided` has those among them with no `state_dict` hook: their loading code may change
        # values in a way that saving does not mirror, so they are not filled in place.
        custom, one_sided = [], []
        self._has_post_hooks = False
        for path, each in self._module.named_modules(remove_duplicate=False):
            self._has_post_hooks |= bool(start_hooks.users_load_hooks(each))
            if self._extras is None and _customizes_load(each):
                custom.append(prefix := plain_name(f"{path}." if path else ""))
                one_sided += [] if each._state_dict_hooks else [prefix]
        self._custom, self._load_only_prefixes = tuple(custom), tuple(one_sided)

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        self._survey(specs)
        # If the load may still be refused, the module is not written to until that is decided.
        self._ties = self._ties_only_here(specs)
        self._may_fail = self._check(specs)
        self.in_place = not (self._may_fail or self._ties)
        targets: dict[str, Target] = {}
        apart: dict[str, TorchSlot] = {}
        filled = set()
        for spec in specs:
            slot = self._own.get(spec.name)
            if slot and self.in_place and not spec.name.startswith(self._load_only_prefixes):
                if slot.identity() not in filled:
                    same = slot.spec.dtype == spec.dtype
                    target = slot if same else _Converted(slot, slot.value.dtype, spec)
                    placement.add_target(targets, owner_of(spec), target)
                filled.add(slot.identity())
            elif not (slot := apart.get(owner_of(spec))):
                slot = apart[owner_of(spec)] = new_slot(spec, "cpu")
                placement.add_target(targets, owner_of(spec), slot)
            tensors[spec.name] = slot.value
        self._needs_load = bool(apart or self._custom or self._has_post_hooks)
        return [targets.get(spec.name) for spec in specs]

    def _check(self, specs: tuple[Spec, ...]) -> bool:
        """Raises if the bundle cannot fit the module.

        Returns True if there is a mismatch that a submodule's own loading code may still accept.
        """
        theirs = {_key_of(spec.name): spec for spec in specs}
        # A file stores a tied tensor under only one name. `_twins` maps each name that is missing
        # for this reason to the name that was sent.
        sent = {slot.identity(): name for name, slot in self._own.items() if name in theirs}
        self._twins = {
            name: sent[slot.identity()]
            for name, slot in self._own.items()
            if name not in theirs and slot.identity() in sent
        }
        doubtful = False
        for name in [*theirs, *(self._entries if self._fill_all else ())]:
            if fault := self._fault_in(name, theirs):
                if not name.startswith(self._custom):
                    raise fault()
                doubtful = True
        return doubtful

    def _fault_in(self, name: str, theirs: dict[str, Spec]) -> Callable[[], Exception] | None:
        """Returns a function that builds the error for a mismatch in `name`, or None if it fits.

        The error is built only if it is raised, because searching for the nearest name is slow.
        """
        if name not in self._entries:
            return lambda: placement.missing_locally_error(name, self._entries)
        value = self._entries[name]
        if name.endswith(extra_state.KEY) or name in self._twins:
            return None
        if (spec := theirs.get(name)) is None:
            return lambda: placement.missing_on_server_error(name, theirs)
        if torch.nn.parameter.is_lazy(value):
            return None
        ours = (self._own.get(name) or torch_slots.slot_of_entry(name, value)).spec
        if ours.shape != spec.shape or not (self._convert or ours.dtype == spec.dtype):
            return lambda: placement.spec_differs_error(spec, ours)
        return None

    def _ties_only_here(self, specs: tuple[Spec, ...]) -> list[tuple[str, str]]:
        """Returns the pairs of names that share memory in the module but not on the server."""
        firsts: dict[object, Spec] = {}
        pairs = []
        for spec in specs:
            if (slot := self._own.get(spec.name)) and 0 not in spec.shape + slot.spec.shape:
                first = firsts.setdefault(slot.identity(), spec)
                if owner_of(first) != owner_of(spec):
                    pairs.append((spec.name, first.name))
        return pairs

    def finish(self) -> None:
        assert self.tensors is not None
        if not self._needs_load:
            return
        for name, other in self._ties:
            ours, theirs = self.tensors[name], self.tensors[other]
            if slot_of(name, ours).read() != slot_of(other, theirs).read():
                raise placement.mismatch(
                    f"tensors {name!r} and {other!r} are tied here but not on the server, where "
                    "their values differ: load them untied, or push this model"
                )
        received = extra_state.decode_all(self.tensors)
        received |= {name: received[twin] for name, twin in self._twins.items()}
        if self._extras is not None:
            return self._assign(received, self._extras)
        extra = {k: v for k, v in self._entries.items() if k.endswith(extra_state.KEY)}
        received = on_devices_of(received, extra)
        if self._fill_all:
            # A file may have no extra state, in which case the module keeps its current extra
            # state.
            received = extra | received
        state: Any = collections.OrderedDict(
            (
                self._keys.get(name, name),
                value.detach() if isinstance(value, torch.Tensor) else value,
            )
            for name, value in received.items()
        )
        state._metadata = self._metadata
        self._load(state)
        self.tensors |= {name: self._entries[name] for name in self._own if name in self.tensors}

    def _assign(self, received: dict[str, Any], extras: dict[str, _Module]) -> None:
        """Copies values directly into the module's own tensors, without `load_state_dict`."""
        for name, value in received.items():
            if name in extras:
                set_extra_state(extras[name], value)
            elif value is not (own := self._entries[name]):
                torch_slots.assign(own, value.to(own.dtype))
        run_load_hooks(self._module)

    def _load(self, state: dict[str, Any]) -> None:
        """Calls `load_state_dict`, and undoes a failure that `_check` had found possible."""
        ready = [each for each in self._tensors if not torch.nn.parameter.is_lazy(each)]
        before = [(each, torch_slots.host_copy(each)) for each in ready if self._may_fail]
        try:
            # An override of `load_state_dict` may not accept `strict`, so it is passed only if
            # needed.
            self._module.load_state_dict(state, **({} if self._fill_all else {"strict": False}))
        except BaseException as error:
            for tensor, values in before:
                torch_slots.assign(tensor, values)
            if isinstance(error, RuntimeError):
                raise placement.mismatch(
                    f"the server's model does not fit this one: build the same model. {error}"
                ) from error
            raise


class _Converted:
    """A target that converts received values to the type of the tensor, or part, that it fills."""

    def __init__(self, target: Target, dtype: torch.dtype, sent: Spec) -> None:
        self._target, self._dtype, self._sent = target, dtype, sent

    def part(self, first: int, stop: int) -> Target:
        run = self._sent._replace(shape=(stop - first,))
        return _Converted(self._target.part(first, stop), self._dtype, run)

    def run(self) -> Run | None:
        return run_of(self._target)

    def open(self) -> memoryview:
        return new_slot(self._sent, "cpu").open()

    def commit(self, memory: memoryview) -> None:
        received = torch.frombuffer(memory, dtype=getattr(torch, dtypes.name_of(self._sent)))
        torch.frombuffer(converted := self._target.open(), dtype=self._dtype).copy_(received)
        self._target.commit(converted)


def _key_of(name: str) -> str:
    """Returns the `state_dict` key for a tensor's name on the server."""
    return name.removesuffix(extra_state.SUFFIX) if extra_state.is_encoded(name) else name


def _customizes_load(module: _Module) -> bool:
    """Returns whether the module has overrides or hooks that affect how its state is loaded."""
    kind = type(module)
    # Overrides inside torch.nn do not count: they only convert checkpoints of old PyTorch releases.
    overrides = not all(
        method.__module__.startswith("torch.nn.modules.")
        for method in (kind._load_from_state_dict, kind.load_state_dict)
    )
    return overrides or bool(module._load_state_dict_pre_hooks or module._state_dict_hooks)
