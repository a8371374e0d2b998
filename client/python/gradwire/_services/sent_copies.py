"""Keeps what `push(delta=True)` last sent, from which the next such push finds its deltas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradwire._services.shards import Shards

if TYPE_CHECKING:
    from gradwire._transport.native_deltas import SentCopy


class SentCopies:
    """One client's copies, by the model's name."""

    def __init__(self) -> None:
        self._by_model: dict[str, list[SentCopy]] = {}

    def for_push(
        self, shards: Shards, model: str, delta: bool, partial: bool
    ) -> Sequence[SentCopy]:
        """Returns a copy for each shard, or none if the push is to send whole tensors."""
        if not (delta or partial):
            self.drop(model)
        if not (delta and shards.has_deltas):
            return ()
        from gradwire._transport.native_deltas import SentCopy

        # A name that is not text is refused later, with a better error than a dict gives.
        if (copies := self._by_model.get(str(model))) is None:
            copies = self._by_model[str(model)] = [SentCopy() for _ in shards]
        return copies

    def drop(self, model: str) -> None:
        self._by_model.pop(str(model), None)

    def clear(self) -> None:
        self._by_model.clear()
