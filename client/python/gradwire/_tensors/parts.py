"""Cuts outgoing tensors into one part for each shard, and reassembles the shards' replies.

A shard is one of several servers that share a model. Its part of a tensor is one run of the
elements, in row-major order.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

from gradwire._tensors.device import packing
from gradwire._tensors.device.runs import Run, run_of
from gradwire._tensors.placement import Destination, owner_of
from gradwire._tensors.rows import ReceivedRows, RowReceiver, Rows
from gradwire._tensors.topk import Expanding
from gradwire._transport.codec import BLOCK
from gradwire._transport.dtypes import offset_of
from gradwire._transport.interface import Divisible, Part, Placement, Source, Spec, Target
from gradwire.errors import ConflictError


def cut(
    sources: Sequence[Divisible | Rows],
    shard: int,
    shards: int,
    cut_as: Callable[[Spec], str | None] = owner_of,
) -> Sequence[Source]:
    """Returns the part of each source that belongs to shard number `shard` of `shards`.

    Which run a shard gets depends on a name. `cut_as` returns that name for a spec, or None to send
    the whole tensor to every shard.
    """
    if shards == 1 and not any(issubclass(kind, Rows) for kind in set(map(type, sources))):
        return cast(Sequence[Source], sources)
    parts: list[Source] = []
    for source in sources:
        name = cut_as(source.spec) if shards > 1 else None
        spec = source.spec if name is None else spec_on(shard, shards, source.spec, name)
        if isinstance(source, Rows):
            parts += source.sources(spec)
        else:
            parts.append(source if name is None else _SourcePart(source, spec))
    return parts


@functools.lru_cache(1 << 16)
def spec_on(shard: int, shards: int, spec: Spec, name: str) -> Spec:
    """Returns the spec of a shard's part of a tensor, by the rule in docs/shards.md.

    Stored models depend on this rule, so it must never change.
    """
    run = (shard + sum(name.encode())) % shards
    elements = math.prod(spec.shape)
    blocks = -(-elements // BLOCK)
    first, stop = (min(each * blocks // shards * BLOCK, elements) for each in (run, run + 1))
    return spec._replace(shape=(stop - first,), part=Part(spec.shape, first))


def _bounds(spec: Spec) -> tuple[int, int]:
    assert spec.part
    return spec.part.first_element, spec.part.first_element + spec.shape[0]


class _SourcePart:
    """A source for one shard's part of a tensor. The part is cut out only when it is read."""

    def __init__(self, whole: Divisible, spec: Spec) -> None:
        self._whole, self.spec = whole, spec
        start = getattr(whole, "address", 0)
        self.address = start and start + offset_of(spec)

    def run(self) -> Run | None:
        whole = run_of(self._whole)
        return whole and whole.part(*_bounds(self.spec))

    def read(self) -> memoryview:
        return self._whole.part(*_bounds(self.spec)).read()


class Assembly:
    """Directs each shard's reply into its parts of one destination's tensors. Thread-safe.

    Sparse tensors are kept apart, in `rows`. With `rows_as_dense`, the destination checks them too.
    """

    def __init__(self, destination: Destination, shards: int, rows_as_dense: bool = False) -> None:
        self.destination = destination
        self._lock = threading.Lock()
        # For each shard's last bundle: its specs, the whole tensors' specs, and its targets.
        self._specs: list[tuple[Spec, ...]] = [()] * shards
        self._wholes: list[tuple[Spec, ...]] = [()] * shards
        self._targets: list[Sequence[Target | None]] = [()] * shards
        self._receivers = [
            RowReceiver(
                destination.place if shards == 1 else functools.partial(self._place, shard),
                rows_as_dense,
            )
            for shard in range(shards)
        ]
        self._expanding = [Expanding(receiver.place) for receiver in self._receivers]

    def placement(self, shard: int) -> Placement[Any]:
        """Returns the placement callback with which to receive this shard's reply."""
        return packing(self._expanding[shard].place)

    def rows(self) -> dict[str, list[ReceivedRows]]:
        """Returns what the shards' last replies had of each sparse tensor."""
        found: dict[str, list[ReceivedRows]] = {}
        for receiver in self._receivers:
            for name, rows in receiver.received.items():
                rows.check()
                found.setdefault(name, []).append(rows)
        return found

    def targets(self, shard: int, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
        """Returns the targets of this shard's tensors, without gathering any into packs."""
        if len(self._specs) == 1:
            return self.destination.place(None, specs)
        return self._place(shard, None, specs)

    def check_same_tensors(self, what: str) -> None:
        """Raises unless all shards sent the same tensors. `what` names the replies in the error."""
        replies = [
            {
                *whole,
                *(rows.whole._replace(shape=(rows.width,)) for rows in receiver.received.values()),
            }
            for whole, receiver in zip(self._wholes, self._receivers, strict=True)
        ]
        first = replies[0]
        for whole in replies:
            if odd := first.symmetric_difference(whole):
                raise ConflictError(
                    f"only some shards have {min(spec.name for spec in odd)!r} in {what}, perhaps "
                    "because the only worker that sent it was lost during its upload: try again",
                    "SHARDS_DIFFER",
                )

    def _place(
        self, shard: int, _response: object, specs: tuple[Spec, ...]
    ) -> Sequence[Target | None]:
        # An empty bundle leaves an earlier result in place.
        if not specs and self.destination.specs is not None:
            return ()
        # Training receives the same specs object at every step, so the targets are reused.
        if specs is not self._specs[shard]:
            whole = tuple(map(Spec.whole, specs))
            with self._lock:
                known = self.destination.specs
                targets = self.destination.place(None, known if known and known == whole else whole)
            parts = [_part_of(*each, shard) for each in zip(targets, specs, strict=True)]
            self._specs[shard], self._wholes[shard], self._targets[shard] = specs, whole, parts
        return self._targets[shard]


def _part_of(target: Target | None, spec: Spec, shard: int) -> Target | None:
    if target is None or 0 in spec.shape:
        return None
    if spec.part:
        return target.part(*_bounds(spec))
    # The tensor is not cut, so every shard sends all of it. Only the first shard's copy is used.
    return target if shard == 0 else None
