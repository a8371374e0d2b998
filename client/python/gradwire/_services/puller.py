"""Gets all the shards of a model to offer the same version, and then receives it.

Shards may be at different versions for a moment, so no tensor is read until they match.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gradwire._services import merge_shards
from gradwire._services.shards import Shards
from gradwire._transport import messages
from gradwire._transport.connection import Scope, expect
from gradwire._transport.interface import Meter, Placement, Stream, Upload
from gradwire._transport.progress import Progress
from gradwire.errors import AccessError, ConflictError, NotFoundError
from gradwire.results import ModelInfo, Version
from gradwire.v1 import reduce_pb2, weights_pb2

# Seconds to wait for a shard that is behind. Shards finish a round at about the same time, so one
# that lags for longer may be stuck.
_PATIENCE_WITH_LAG = 0.5


@dataclasses.dataclass(frozen=True)
class Order:
    """What to pull. Most fields are the arguments of `Client.pull`."""

    name: str
    version: Version | int | None = None
    have: Version | int | None = None
    wait: float = 0
    names: Sequence[str] = ()
    encoding: int = 0
    progress: Progress = False
    # If set, a model with a different id is refused before anything is written.
    model_id: str = ""
    # The caller is training the model, so it tells shards that stay behind to catch up.
    trains: bool = False
    # Gets the parts of shards that stay apart, before any is told to catch up. It returns True if
    # it has brought them together in another way.
    reunite: Callable[[Shards, Sequence[ModelInfo]], bool] | None = None
    # These are as in PullRequest. Only a transport that has deltas may set `base`.
    base: Version | int | None = None
    holds: int = 0


def catch_up(shards: Shards, shard: int, part: ModelInfo, ahead: ModelInfo) -> ModelInfo:
    """Asks a lagging shard to advance to `ahead`'s version number. Returns what it then holds."""
    request = reduce_pb2.CatchUpRequest(
        model=part.name, number=ahead.version.number, steps=ahead.steps
    )
    response = shards[shard].ask("Reduce/CatchUp", request, reduce_pb2.CatchUpResponse)
    level: ModelInfo = messages.result_of(response.model)
    return level


class Puller:
    """One attempt at a pull.

    `agree` reads only the first message of each shard's response, which names the version, until
    all shards offer the same version. Then `receive` reads the tensors. Cancelling the scope in
    which a puller was made ends its calls.
    """

    def __init__(self, shards: Shards, order: Order) -> None:
        self._shards, self._order = shards, order
        self._scope = Scope.current() or Scope()
        self._streams: dict[int, Stream] = {}
        # The version that each shard offers. Shards that lack the model have no entry.
        self._parts: dict[int, ModelInfo] = {}
        # `_parts` as it was at the previous `_ask_again`.
        self._before: dict[int, ModelInfo] = {}
        # The shards whose response includes tensors.
        self._sending: set[int] = set()
        self._not_found: dict[int, NotFoundError] = {}

    @property
    def has_tensors(self) -> bool:
        """After `agree`, False if the order's `have` is still the newest version."""
        return bool(self._sending)

    def agree(self, wait: messages.Countdown) -> ModelInfo:
        shards = self._shards
        shards.each(lambda shard: self._ask(shard, self._order.have, wait))
        if not self._parts:
            raise shards.label_error(0, self._not_found[0])
        if len(self._parts) == len(shards) and not self._sending:
            return merge_shards.model(self._in_order())
        deadline = time.monotonic() + shards[0].retry_timeout
        while not (self._match() and len(self._sending) == len(shards)):
            self._raise_if_shards_cannot_match(patient=time.monotonic() < deadline)
            self._ask_again()
        return merge_shards.model(self._in_order())

    def receive(
        self,
        placement: Callable[[int], Placement[Any]],
        meter: Meter | None = None,
        on_received: Callable[[int], None] | None = None,
    ) -> None:
        """Reads all shards' tensors. Both callbacks take a shard's number."""
        meters = merge_shards.meters(meter, len(self._shards))

        def receive_from(shard: int) -> None:
            stream = Scope.track(self._streams[shard])
            expect(stream.receive(weights_pb2.PullResponse, placement(shard), meters[shard]))
            if on_received:
                on_received(shard)

        self._shards.each(receive_from)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def _in_order(self) -> list[ModelInfo]:
        return [part for _, part in sorted(self._parts.items())]

    def _match(self) -> bool:
        """Returns whether every shard offers a part of the same version."""
        return len(self._parts) == len(self._shards) and merge_shards.match(self._in_order())

    def _ask(self, shard: int, have: Version | int | None, wait: messages.Countdown) -> None:
        """Starts or restarts the pull on one shard, and records what its first message says."""
        shards, order = self._shards, self._order
        request = messages.build(
            weights_pb2.PullRequest,
            model=shards.name_on(shard, order.name),
            version=shards.version_on(shard, order.version),
            have=shards.version_on(shard, have),
            names=order.names,
            encoding=order.encoding,
            worker=shards[shard].worker,
            base=shards.version_on(shard, order.base),
            holds=order.holds,
        )
        wait.set(request.wait)
        if earlier := self._streams.get(shard):
            earlier.close()
        self._parts.pop(shard, None)
        self._sending.discard(shard)
        stream = self._streams[shard] = shards[shard].open("Weights/Pull", Upload(request))
        with self._scope.entered():
            Scope.track(stream)
        try:
            first = expect(stream.peek(weights_pb2.PullResponse))
        except NotFoundError as error:
            if error.reason != "MODEL_NOT_FOUND":
                raise
            self._not_found[shard] = error
            return
        if order.model_id and first.model.id != shards.id_on(shard, order.model_id):
            raise model_replaced(order.name)
        self._parts[shard] = messages.result_of(first.model)
        if first.HasField("chunk"):
            self._sending.add(shard)

    def _raise_if_shards_cannot_match(self, patient: bool) -> None:
        """Raises if waiting cannot make the shards match. `patient` is False after the deadline."""
        if missing := set(range(len(self._shards))) - self._parts.keys():
            # If the others are at version 1, the push that creates the model may be in progress.
            if not patient or {part.version.number for part in self._parts.values()} != {1}:
                raise part_missing(min(missing), self._order.name)
        elif not self._match() and (not patient or self._order.version is not None):
            raise merge_shards.shards_differ(self._in_order())

    def _ask_again(self) -> None:
        """Waits briefly for the lagging shards. Once all match, asks for any missing tensors."""
        parts, match = dict(self._parts), self._match()
        lead = max(parts.values(), key=lambda part: part.version.number)
        one_push = merge_shards.of_one_push([*parts.values()])
        # If the shards hold different pushes and nothing has changed, wait on all of them: the
        # shard with the highest number may be the one that a push has not reached yet.
        everyone = not one_push and parts == self._before
        self._before = parts

        def is_stuck(shard: int) -> bool:
            held = parts[shard].version if shard in parts else None
            if match and shard not in self._sending:
                self._ask(shard, None, messages.Countdown(0))
            if not everyone and held and held.number == lead.version.number:
                return False
            self._ask(shard, held, messages.Countdown(_PATIENCE_WITH_LAG))
            return bool(held) and self._parts.get(shard) == parts[shard]

        stuck = [shard for shard, stays in enumerate(self._shards.each(is_stuck)) if stays]
        if stuck and self._order.trains and one_push:
            # A worker that may only contribute waits for another client to do this.
            with contextlib.suppress(AccessError):
                self._bring_together(stuck, lead)

    def _bring_together(self, stuck: Sequence[int], lead: ModelInfo) -> None:
        shards, parts, reunite = self._shards, self._in_order(), self._order.reunite
        if reunite and len(parts) == len(shards):
            # A shard that has just moved on may show that another worker is doing this.
            if not merge_shards.of_one_push(parts):
                return
            if reunite(shards, parts):
                shards.each(lambda shard: self._ask(shard, None, messages.Countdown(0)))
                return
        for shard in stuck:
            part = self._parts[shard]
            level, number = catch_up(shards, shard, part, lead), part.version.number
            if level.version.number - number > 1 and part.steps < lead.steps:
                warnings.warn(
                    f"shard {shard} of model {self._order.name!r} had fallen back to version "
                    f"{number}, probably after a crash. Its part continues from there, and the "
                    f"other shards' parts from version {lead.version.number}",
                    stacklevel=2,
                )


def part_missing(shard: int, model: str) -> NotFoundError:
    return NotFoundError(
        f"shard {shard} has no part of model {model!r}, perhaps because it restarted with no "
        "state: check the list of servers, or push the whole model again, or delete it",
        "MODEL_NOT_FOUND",
    )


def model_replaced(model: str) -> ConflictError:
    return ConflictError(
        f"model {model!r} is not the one that this worker was training: the server restarted or "
        "the model was deleted. Nothing of it was loaded: push this worker's weights, or pull the "
        "new ones, and start again",
        "MODEL_REPLACED",
    )
