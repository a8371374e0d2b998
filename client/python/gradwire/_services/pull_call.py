"""Writes one version of a model into a destination, from whole tensors or from deltas.

`Client.pull` and the training code call `pull`. A subscription downloads a version with `fetch`,
and writes it later with `load`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradwire._services.pending_version import PendingVersion
from gradwire._services.puller import Order, Puller
from gradwire._services.shards import Shards
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import Destination
from gradwire._transport import messages
from gradwire._transport.dtypes import size_in_bytes
from gradwire._transport.interface import Meter, Placement, Spec, Target
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.progress import meters_for
from gradwire.errors import NotFoundError
from gradwire.results import ModelInfo, Version

# More names than this might not fit in a request, so a refill then asks for every tensor.
_MOST_NAMES_TO_REFILL = 2048


class Fetched(NamedTuple):
    """A version that has been downloaded, and not yet written."""

    model: ModelInfo
    pending: PendingVersion


def pull(
    shards: Shards, order: Order, destination: Destination, write: UninterruptedWrite | None = None
) -> ModelInfo:
    """Pulls a model into `destination`, with retries, and returns the model's description.

    If `order.have` is still the newest version, `destination` is left untouched. A caller that
    needs signals postponed beyond the end of the pull passes a `write` that it has already entered.
    """
    if write is None:
        have = order.have.number if isinstance(order.have, Version) else order.have
        with (write := UninterruptedWrite(have)):
            return pull(shards, order, destination, write)
    countdown = messages.Countdown(order.wait)

    def attempt() -> ModelInfo:
        # Once an attempt has begun to overwrite the tensors, the caller no longer holds `have`. It
        # may still take deltas, whose checksums show which tensors they no longer fit.
        begun = destination.specs is not None
        again = dataclasses.replace(order, have=None) if begun else order
        assembly = Assembly(destination, len(shards))
        return _Writer(shards, assembly, write, write.meter(meter)).pull(again, countdown)

    with meters_for(order.progress, down=f"pull {order.name}") as (_, meter):
        model = shards.retry(attempt)
    if destination.specs is not None:
        write.begin(model.version.number)
        write.note_whole()
        destination.finish()
    return model


def fetch(
    shards: Shards, order: Order, on_start: Callable[[PendingVersion], None]
) -> Fetched | None:
    """Downloads a version into memory of its own. Returns None if `order.have` is the newest."""
    countdown = messages.Countdown(order.wait)

    def attempt() -> Fetched | None:
        with contextlib.closing(Puller(shards, order)) as puller:
            model = puller.agree(countdown)
            if not puller.has_tensors:
                return None
            on_start(pending := PendingVersion(shards))
            puller.receive(pending.placement, on_received=pending.check)
            return Fetched(model, pending)

    return shards.retry(attempt)


def load(
    shards: Shards, order: Order, fetched: Fetched, assembly: Assembly, write: UninterruptedWrite
) -> tuple[ModelInfo, int]:
    """Writes a fetched version, and pulls the tensors that its deltas do not fit.

    Returns the version then held, which is a later one if the server's was gone by then, and the
    size of those tensors. The caller calls the destination's `finish`.
    """
    writer = _Writer(shards, assembly, write, None)
    missed = set(fetched.pending.write(assembly, writer.beginning(fetched.model)))
    model, size = fetched.model, 0
    if missed:
        specs = assembly.destination.specs or ()
        size = sum(size_in_bytes(spec) for spec in specs if spec.name in missed)
        model = shards.retry(lambda: writer.refill(order, fetched.model, sorted(missed)))
    write.begin(model.version.number)
    write.note_whole()
    return model, size


class _Writer(NamedTuple):
    """Writes versions to one destination. Its methods make a single attempt."""

    shards: Shards
    assembly: Assembly
    write: UninterruptedWrite
    meter: Meter | None

    def pull(self, order: Order, wait: messages.Countdown) -> ModelInfo:
        assembly, destination = self.assembly, self.assembly.destination
        with contextlib.closing(Puller(self.shards, order)) as puller:
            model = puller.agree(wait)
            if not puller.has_tensors:
                return model
            if not order.base:

                def place(shard: int) -> Placement[Any]:
                    number = model.version.number
                    return self.write.placement(
                        assembly.placement(shard), destination, lambda _: number
                    )

                puller.receive(place, self.meter)
                return model
            pending, begin = PendingVersion(self.shards), self.beginning(model)
            puller.receive(
                lambda shard: pending.placement(shard, assembly, begin), self.meter, pending.check
            )
        missed = pending.write(assembly, begin)
        return self.refill(order, model, missed) if missed else model

    def refill(self, order: Order, model: ModelInfo, missed: Sequence[str]) -> ModelInfo:
        """Pulls the whole of the tensors in `missed`. Returns the version then held."""
        names = missed if len(missed) <= _MOST_NAMES_TO_REFILL else order.names
        same = Assembly(_SameTargets(self.assembly.destination), len(self.shards))
        try:
            again = Order(order.name, model.version, names=names)
            return self._replace(assembly=same).pull(again, messages.Countdown(0))
        except NotFoundError as error:
            if error.reason != "VERSION_NOT_KEPT" or order.version is not None:
                raise
        # The model has moved on meanwhile, so only the whole of its newest version will do.
        return self.pull(dataclasses.replace(order, have=None, base=None), messages.Countdown(0))

    def beginning(self, model: ModelInfo) -> Callable[[], None]:
        """Returns the function to call once the targets are known, before any is written."""
        destination, number = self.assembly.destination, model.version.number
        return lambda: self.write.begin(number) if destination.in_place else None


class _SameTargets(Destination):
    """Receives some of the tensors that another destination has placed, into the same targets."""

    def __init__(self, placed: Destination) -> None:
        specs = placed.specs or ()
        self.in_place = placed.in_place
        self._by_name = dict(zip([s.name for s in specs], placed.place(None, specs), strict=True))

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        return [self._by_name[spec.name] for spec in specs]
