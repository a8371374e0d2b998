"""Holds a downloaded version of a model, as deltas and whole tensors, until it is written.

A pull with `have` writes it at once, and a subscription does at its next update.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradwire._services.shards import Shards
from gradwire._tensors.device import packing
from gradwire._tensors.device.runs import run_of
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import first_of
from gradwire._tensors.slots import ArraySlot
from gradwire._transport.dtypes import size_in_bytes
from gradwire._transport.interface import Placement, Spec, Target, addresses_of

if TYPE_CHECKING:
    from gradwire._transport.native_deltas import Patch

# If a reply has deltas and at most this many bytes of whole tensors, nothing is written until all
# of it has arrived. A pull that fails then usually leaves the weights as they were.
_MOST_HELD_BACK = 16 << 20


class PendingVersion:
    """Receives each shard's reply into memory of its own, and later writes it to the targets."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._parts: dict[int, _Part] = {}

    @property
    def is_whole(self) -> bool:
        """Whether every shard's specs have arrived, and none is a delta."""
        parts = list(self._parts.values())
        return len(parts) == len(self._shards) and not any(part.has_deltas for part in parts)

    def placement(
        self, shard: int, direct: Assembly | None = None, begin: Callable[[], None] = lambda: None
    ) -> Placement[Any]:
        """Returns the callback with which to receive a shard's reply. Call `check` afterwards.

        With `direct`, whole tensors may go straight to their targets, after a call of `begin`.
        """

        def place(_response: object, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
            part = _Part(specs, holds_whole=direct is None)
            self._parts[shard] = part
            if direct is None or part.holds_whole:
                return part.staged
            targets = direct.targets(shard, part.dense)
            begin()
            return [staged or target for staged, target in zip(part.staged, targets, strict=True)]

        return packing(place)

    def check(self, shard: int) -> None:
        """Unpacks a shard's deltas. Raises InvalidArgumentError if one is malformed."""
        part = self._parts[shard]
        if self._shards.has_deltas and any(part.staged):
            from gradwire._transport.native_deltas import Patch

            part.patch = Patch(part.sent, addresses_of(part.staged))

    def write(
        self,
        assembly: Assembly,
        begin: Callable[[], None],
        prepare: Callable[[Sequence[Spec], Sequence[Target | None]], None] | None = None,
    ) -> list[str]:
        """Writes the version, after a call of `begin` once it is known to fit the targets.

        `prepare` first gets each shard's specs, as they were sent, and their targets.

        Returns the names of the tensors that did not hold what their deltas start from.
        """
        placed = [(part, assembly.targets(i, part.dense)) for i, part in self._parts.items()]
        begin()
        if prepare:
            for part, targets in placed:
                prepare(part.sent, targets)
        return sorted({name for part, targets in placed for name in part.write(targets)})


class _Part:
    """One shard's reply. `staged` has the bytes of each tensor that is held back."""

    def __init__(self, sent: tuple[Spec, ...], holds_whole: bool) -> None:
        self.sent, self.dense = sent, shared_specs(tuple(map(Spec.dense, sent)))
        sizes = [0 if spec.alias_of else size_in_bytes(spec) for spec in sent]
        whole = sum(size for spec, size in zip(sent, sizes, strict=True) if not spec.sparse)
        self.has_deltas = any(spec.sparse for spec in sent)
        self.holds_whole = holds_whole or (self.has_deltas and whole <= _MOST_HELD_BACK)
        self.staged = [
            ArraySlot(spec.name, np.empty(size, np.uint8))
            if not spec.alias_of and (spec.sparse or (size and self.holds_whole))
            else None
            for spec, size in zip(sent, sizes, strict=True)
        ]
        self.patch: Patch | None = None

    def write(self, targets: Sequence[Target | None]) -> list[str]:
        """Returns the names of the tensors that their deltas do not fit."""
        addresses = addresses_of(targets) if self.patch else [0] * len(targets)
        missed = self.patch.apply(0, addresses) if self.patch else []
        in_place: dict[Any, list[Target]] = collections.defaultdict(list)
        for index, (staged, target) in enumerate(zip(self.staged, targets, strict=True)):
            if staged is None or target is None:
                continue
            if addresses[index]:
                in_place[type(target)].append(target)
            elif not self.sent[index].sparse:
                (memory := target.open())[:] = staged.read()
                target.commit(memory)
            elif not self._apply_to_copy(index, target):
                missed.append(index)
        for kind, filled in in_place.items():
            kind.note_filled(filled)
        return [self.sent[index].name for index in missed]

    def _apply_to_copy(self, index: int, target: Target) -> bool:
        """Applies a delta to a tensor that is on a device, is strided, or has another type."""
        assert self.patch
        first = first_of(target)
        if read := getattr(first, "read", None):
            memory = read()
        elif run := run_of(first):
            from gradwire._tensors.cast import read_as

            memory = read_as(run, self.dense[index])
        else:
            return False
        if self.patch.apply(index, [memory]):
            return False
        target.commit(memory)
        return True


@functools.lru_cache(256)
def shared_specs(specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    """Returns the same object for equal specs, because a destination reuses targets by identity."""
    return specs
