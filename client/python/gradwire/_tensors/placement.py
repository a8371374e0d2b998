"""Destinations, which decide where the tensors of an incoming bundle are written.

A bundle is a list of tensor specs followed by the tensors' bytes. A call passes a destination's
`place` method to the transport, which calls it with the specs before it writes any bytes.
"""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradwire._tensors.slots import Slot
from gradwire._transport.dtypes import describe
from gradwire._transport.interface import Spec, Target
from gradwire.errors import InvalidArgumentError


class Destination:
    """The base class of destinations. Subclasses implement `_place`.

    `specs` and `tensors` are None until a bundle starts to arrive, and then describe that bundle.
    """

    # True if the targets are memory that the caller is using, which must not be left half written.
    in_place = False
    specs: tuple[Spec, ...] | None = None
    tensors: dict[str, Any] | None = None
    _targets: Sequence[Target | None] = ()

    def place(self, _response: object, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
        """Returns a target for each spec, or None for a tensor that needs no writing."""
        # Training receives the same specs object at every step, so the targets are reused.
        if specs is not self.specs:
            tensors: dict[str, Any] = {}
            self._targets = self._place(specs, tensors)
            self.specs, self.tensors = specs, tensors
        return self._targets

    def finish(self) -> None:
        """Called once the whole bundle has arrived."""

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        """Returns the targets for `specs`, and adds the tensors that they fill to `tensors`."""
        raise NotImplementedError


class NewTensors(Destination):
    """Receives a bundle into newly allocated tensors. Tied names share one tensor object."""

    def __init__(self, allocate: Callable[[Spec], Slot]) -> None:
        # The cache gives every shard the same tensor, even if they list tensors in different
        # orders.
        self._allocate = functools.cache(allocate)

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        slots = [None if spec.alias_of else self._allocate(spec) for spec in specs]
        for spec, slot in zip(specs, slots, strict=True):
            tensors[spec.name] = slot.value if slot else tensors[spec.alias_of]
        return slots


class Into(Destination):
    """Receives a bundle into the caller's own tensors, which are given as slots.

    It refuses a bundle that has a tensor with no matching slot. With `fill_all`, it also refuses a
    bundle that would leave a slot unfilled.
    """

    in_place = True

    def __init__(self, slots: Iterable[Slot], fill_all: bool) -> None:
        self._slots = {slot.spec.name: slot for slot in slots}
        self._fill_all = fill_all

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        # Maps each of the caller's tensors to the server's tensor that fills it. Aliases are
        # resolved on both sides.
        sources: dict[str, str] = {}
        targets: dict[str, Target] = {}
        for spec in specs:
            if (slot := self._slots.get(spec.name)) is None:
                raise missing_locally_error(spec.name, self._slots)
            ours, theirs = owner_of(slot.spec), owner_of(spec)
            target = self._target_for(spec, slot)
            tensors[spec.name] = slot.value
            if ours not in sources:
                sources[ours] = theirs
                if target:
                    add_target(targets, theirs, target)
            elif sources[ours] != theirs:
                raise tied_only_here(spec.name, sources[ours])
        for name, slot in self._slots.items():
            if self._needs(slot) and owner_of(slot.spec) not in sources:
                raise missing_on_server_error(name, tensors)
        return [targets.get(spec.name) for spec in specs]

    def _needs(self, slot: Slot) -> bool:
        """Returns whether it is an error for the bundle to leave `slot` unfilled."""
        return self._fill_all

    def _target_for(self, spec: Spec, slot: Slot) -> Target | None:
        if (slot.spec.dtype, slot.spec.shape) != (spec.dtype, spec.shape):
            raise spec_differs_error(spec, slot.spec)
        return slot


def add_target(targets: dict[str, Target], name: str, target: Target) -> None:
    """Sets the target for the tensor `name`. If it already has one, both will be filled."""
    targets[name] = _Both(targets[name], target) if name in targets else target


class _Both:
    """A target that fills two targets, for tensors that are tied on the server but not here."""

    def __init__(self, first: Target, second: Target) -> None:
        self._first, self._second = first, second

    def part(self, first: int, stop: int) -> Target:
        return _Both(self._first.part(first, stop), self._second.part(first, stop))

    def open(self) -> memoryview:
        return self._first.open()

    def commit(self, memory: memoryview) -> None:
        self._first.commit(memory)
        copy = self._second.open()
        copy[:] = memory
        self._second.commit(copy)


def first_of(target: Target) -> Target:
    """Returns the target that `open` leads to, which is `target` unless that fills several."""
    return first_of(target._first) if isinstance(target, _Both) else target


def owner_of(spec: Spec) -> str:
    """Returns the name of the tensor that holds this spec's bytes, following an alias."""
    return spec.alias_of or spec.name


def missing_locally_error(name: str, ours: Iterable[str]) -> InvalidArgumentError:
    """Returns the error for a tensor that the server has and the caller lacks."""
    return mismatch(f"the server's model has {name!r} and this one does not{_nearest(name, ours)}")


def missing_on_server_error(name: str, theirs: Iterable[str]) -> InvalidArgumentError:
    """Returns the error for a tensor that the caller has and the server lacks."""
    return mismatch(f"this model has {name!r} and the server's does not{_nearest(name, theirs)}")


def spec_differs_error(theirs: Spec, ours: Spec) -> InvalidArgumentError:
    return mismatch(
        f"tensor {theirs.name!r} is {describe(theirs)} on the server and {describe(ours)} here: "
        "build the same model, or use another name, or remove the server's with `gradwire delete`"
    )


def tied_only_here(name: str, other: str) -> InvalidArgumentError:
    return mismatch(
        f"tensors {name!r} and {other!r} are tied here but not on the server: load them untied, "
        "or push this model"
    )


def _nearest(name: str, names: Iterable[str]) -> str:
    found = difflib.get_close_matches(name, list(names), n=1, cutoff=0.3)
    return f"; the nearest name is {found[0]!r}" if found else ""


def mismatch(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(message, "TENSOR_MISMATCH")
