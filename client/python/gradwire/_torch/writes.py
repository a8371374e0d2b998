"""Detects *writes*: changes that a script makes to its weights outside the optimizer.

An example is clamping. `Trainee` sends the written tensors with the next step, so that the server
applies the same change.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import TorchSlot, host_copy
from gradwire._torch.digest import digests
from gradwire._transport import dtypes

# The prefix that marks a tensor's values, "value/NAME", in a bundle that otherwise holds gradients
# or optimizer state.
VALUE = "value/"


def is_sent_every_step(slot: Slot) -> bool:
    """Returns whether this is a buffer that every step sends, so that writes need no tracking."""
    return slot.spec.is_buffer and dtypes.is_reducible(slot.spec)


class Writes:
    """Remembers a checksum of each tensor as it was when last synced with the server.

    `masks` is set if this worker's weights may be older than the server's, or rounded by
    compression. The class then also keeps a copy of each tensor that the script writes to during
    training, so that a step can send only the elements that changed.
    """

    def __init__(self, masks: bool) -> None:
        self._masks = masks
        self._digests: dict[str, int] = {}
        self._versions: dict[str, int] = {}
        self._copies: dict[str, torch.Tensor] = {}
        # The names of the tensors that the script has ever written to between two steps.
        self.written_between_steps: set[str] = set()

    def note_current(self, slots: Iterable[Slot]) -> None:
        """Records the tensors' current values as the baseline that the server also has."""
        slots = [slot for slot in slots if not slot.spec.alias_of]
        self._digests.update((slot.spec.name, digest) for slot, digest in _digests_of(slots))
        for slot in slots:
            name = slot.spec.name
            self._versions[name] = _version_of(slot)
            if (
                self._masks
                and name in self.written_between_steps
                and dtypes.is_float_or_complex(slot.spec)
            ):
                self._copies[name] = host_copy(slot.value)

    def find(self, slots: Iterable[Slot]) -> list[Slot]:
        """Returns the tensors that differ from the baseline, except buffers sent at every step."""
        return [s for s, digest in _digests_of(slots) if self._digests.get(s.spec.name) != digest]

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


def _digests_of(slots: Iterable[Slot]) -> Iterable[tuple[Slot, int]]:
    """Returns the tensors whose writes are tracked, each with its checksum."""
    tracked = [slot for slot in slots if not (slot.spec.alias_of or is_sent_every_step(slot))]
    return zip(tracked, digests(tracked), strict=True)


def _version_of(slot: Slot) -> int:
    return 0 if slot.value.is_inference() else int(slot.value._version)
