"""Detects *writes*: changes that a script makes to its weights outside the optimizer.

An example is clamping. `Trainee` sends the written tensors with the next step, so that the server
applies the same change.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch

from gradwire._services.shards import Shards
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import TorchSlot, host_copy
from gradwire._torch.digest import digests_on_devices
from gradwire._transport import dtypes
from gradwire._transport.interface import addresses_of

# The prefix that marks a tensor's values, "value/NAME", in a bundle that otherwise holds gradients
# or optimizer state.
VALUE = "value/"


def is_sent_every_step(slot: Slot) -> bool:
    """Returns whether this is a buffer that every step sends, so that writes need no tracking."""
    return slot.spec.is_buffer and dtypes.is_reducible(slot.spec)


class _Group:
    """A list of slots, sorted once by what `Writes` does with each."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.owners = [slot for slot in slots if not slot.spec.alias_of]
        values = {slot.spec.name: slot.value for slot in self.owners}
        self.versioned = [
            (slot.spec.name, _counting(slot))
            for slot in self.owners
            if not slot.value.is_inference()
        ]
        self.unversioned = {name: 0 for name, value in values.items() if value.is_inference()}
        self.floats = {
            s.spec.name: s.value for s in self.owners if dtypes.is_float_or_complex(s.spec)
        }
        watched = [slot for slot in self.owners if not is_sent_every_step(slot)]
        self.on_host = [slot for slot in watched if _is_on_host(slot)]
        self.on_device = [slot for slot in watched if not _is_on_host(slot)]
        self.watched = self.on_host + self.on_device
        self.names = [slot.spec.name for slot in self.watched]
        self.addresses = addresses_of(self.on_host)
        # If tensors overlap, filling one changes another after its checksum was found.
        starts = addresses_of(self.owners)
        spans = sorted(
            (at, at + v.nbytes) for at, v in zip(starts, values.values(), strict=True) if at
        )
        self.overlaps = any(a[1] > b[0] for a, b in itertools.pairwise(spans))


class Writes:
    """Remembers a checksum of each tensor as it was when last synced with the server.

    `masks` is set if this worker's weights may be older than the server's, or rounded by
    compression. The class then also keeps a copy of each tensor that the script writes to during
    training, so that a step can send only the elements that changed.
    """

    def __init__(self, masks: bool, shards: Shards) -> None:
        self._masks, self._checksums = masks, shards[0].transport.checksums
        self._gather = shards.gather
        # Each step looks at the same two lists: all the slots, and those that its reply has filled.
        self._sort = functools.lru_cache(3)(_Group)
        # A device has another kind of checksum than the host. Those of its kind are negative.
        self._digests: dict[str, int] = {}
        self._versions: dict[str, int] = {}
        self._copies: dict[str, torch.Tensor] = {}
        # The names of the tensors that the script has ever written to between two steps.
        self.written_between_steps: set[str] = set()

    def forget_slots(self) -> None:
        """Lets go of the slots seen so far, which hold on to the memory of replaced tensors."""
        self._sort.cache_clear()

    def note_current(self, slots: Iterable[Slot], received: dict[int, int] | None = None) -> None:
        """Records the tensors' current values as the baseline that the server also has.

        `received` has the checksums that a reply has just found, by address. They save a pass.
        """
        group = self._sort(tuple(slots))
        self._digests.update(zip(group.names, self._digests_of(group, received), strict=True))
        self._versions |= group.unversioned
        self._versions |= {name: value._version for name, value in group.versioned}
        for name in self.written_between_steps & group.floats.keys() if self._masks else ():
            self._copies[name] = host_copy(group.floats[name])

    def forget(self, names: Iterable[str]) -> None:
        """Makes these tensors count as written, because the server's values have moved on."""
        for name in names:
            self._digests.pop(name, None)

    def find(self, slots: Iterable[Slot]) -> list[Slot]:
        """Returns the tensors that differ from the baseline, except buffers sent at every step."""
        group = self._sort(tuple(slots))
        known, now = list(map(self._digests.get, group.names)), self._digests_of(group)
        pairs = () if known == now else zip(group.watched, known, now, strict=True)
        own = [s.spec.name for s, a, b in pairs if a != b and not self._has_only_moved(s, a)]
        if not (written := {name for names in self._gather("writes", own) for name in names}):
            return []
        return [slot for slot in group.owners if slot.spec.name in written]

    def _digests_of(self, group: _Group, received: dict[int, int] | None = None) -> list[int]:
        found: list[Any] = (
            list(map(received.get, group.addresses)) if received and not group.overlaps else [None]
        )
        on_host = self._checksums(group.on_host) if None in found else found
        return on_host + _device_digests(group.on_device)

    def _has_only_moved(self, slot: Slot, known: int | None) -> bool:
        """Returns whether the tensor has its baseline's values, on the other side of the bus."""
        if known is None or (known >= 0) == _is_on_host(slot):
            return False
        return [known] == (self._checksums([slot]) if known >= 0 else _device_digests([slot]))

    def was_assigned(self, slot: Slot) -> bool:
        """Returns whether the tensor was assigned to since the baseline, even with equal values.

        `load_state_dict` is the usual cause.
        """
        return self._versions.get(slot.spec.name) != _version_of(slot)

    def for_step(self, name: str, values: torch.Tensor) -> Slot:
        """Returns the slot that sends a write. Elements known to be unwritten are sent as NaN."""
        before = self._copies.get(name)
        if before is not None and (before.shape, before.dtype) == (values.shape, values.dtype):
            unwritten = complex(math.nan, math.nan) if values.is_complex() else math.nan
            values = values.masked_fill(values == before, unwritten)
        return TorchSlot(VALUE + name, values, is_buffer=True)


def _is_on_host(slot: Slot) -> bool:
    return bool(slot.value.is_cpu)


def _device_digests(slots: list[Slot]) -> list[int]:
    return [~digest for digest in digests_on_devices([slot.value for slot in slots])]


def _counting(slot: Slot) -> Any:
    """Returns the tensor whose version counts assignments: a DTensor, and not its shard."""
    return getattr(slot, "whole", slot.value)


def _version_of(slot: Slot) -> int:
    return 0 if slot.value.is_inference() else int(_counting(slot)._version)
