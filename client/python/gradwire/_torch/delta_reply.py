"""Receives the reply to a step that takes deltas, and applies it to the worker's weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradwire._services.pending_version import PendingVersion
from gradwire._services.shards import Shards
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import owner_of
from gradwire._tensors.torch_slots import part_of
from gradwire._transport.interface import Placement, Spec, Target
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire.v1 import reduce_pb2


class DeltaReply:
    """Holds the deltas back until every shard has answered, so that a retry applies none twice."""

    def __init__(self, shards: Shards, weights: Assembly, write: UninterruptedWrite) -> None:
        self._pending, self._weights, self._write = PendingVersion(shards), weights, write
        # The number of the version that each shard has sent.
        self._numbers: dict[int, int] = {}

    def placement(self, shard: int) -> Placement[Any]:
        def place(
            reply: reduce_pb2.StepResponse, specs: tuple[Spec, ...]
        ) -> Sequence[Target | None]:
            number = self._numbers[shard] = reply.version_number
            begin = functools.partial(self._write.begin, number)
            return self._pending.placement(shard, self._weights, begin)(reply, specs)

        return place

    def write(self, synced: Mapping[str, torch.Tensor]) -> bool:
        """Returns False if a tensor did not hold what its delta starts from.

        The delta of a tensor in `synced` starts from there, and not from the target's own values.
        """

        def rewind(sent: Sequence[Spec], targets: Sequence[Target | None]) -> None:
            bases = {owner_of(spec): synced[spec.name] for spec in sent if spec.name in synced}
            for spec, target in zip(sent, targets, strict=True):
                if target and spec.sparse and (base := bases.get(spec.name)) is not None:
                    first = spec.part.first_element if spec.part else 0
                    values = part_of(spec.name, base, first, first + math.prod(spec.sparse.shape))
                    if len(memory := target.open()) == len(known := values.read()):
                        memory[:] = known
                        target.commit(memory)

        for shard in self._numbers:
            self._pending.check(shard)
        return not self._pending.write(self._weights, self._begin, rewind if synced else None)

    def _begin(self) -> None:
        for number in self._numbers.values():
            self._write.begin(number)
