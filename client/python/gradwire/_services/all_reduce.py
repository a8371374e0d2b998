"""Runs an all-reduce on one server or on shards.

The server matches untagged calls by a step number that each client counts. This module keeps that
count right across failures and retries.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from gradwire import errors
from gradwire._services import merge_shards, notices
from gradwire._services.shards import Shards
from gradwire._tensors.convert import (
    choose_framework,
)
from gradwire._tensors.device import packed
from gradwire._tensors.error_feedback import Residuals
from gradwire._tensors.parts import Assembly, cut
from gradwire._tensors.placement import Destination
from gradwire._tensors.rows import ReceivedRows, Rows
from gradwire._tensors.slots import Slot
from gradwire._transport import messages
from gradwire._transport.codec import TOPK
from gradwire._transport.connection import Connection, expect
from gradwire._transport.interface import (
    Divisible,
    Meter,
    Source,
    Spec,
    Stream,
    Target,
    Upload,
    bytes_of,
)
from gradwire._transport.interrupts import DeferSignals
from gradwire._transport.progress import Progress, meters_for
from gradwire.results import Outcome, Reduced
from gradwire.v1 import reduce_pb2

# After an error with one of these reasons, the server may have counted the contribution. Any other
# reason means that it refused the call, which then does not use up a step.
_MAY_HAVE_COUNTED = None, "ROUND_TIMED_OUT", "SHUTTING_DOWN", "IDLE", "TOO_OLD", "BAD_TOKEN"


@dataclasses.dataclass
class GroupState:
    """What a client remembers of a group from one call to the next."""

    residuals: Residuals = dataclasses.field(default_factory=Residuals)
    uncounted: notices.UncountedSteps = dataclasses.field(
        default_factory=lambda: notices.UncountedSteps("group")
    )
    # The step number of the next untagged call.
    step: int = 1
    # True until the first untagged result. A joining caller adopts the other workers' step.
    joining: bool = True
    # The checksum of the tensors of the last call, if it failed but may have been counted. A next
    # call with the same checksum repeats that step.
    unanswered: int | None = None
    # The last call to each shard, which is kept so that it can end normally. If it were cancelled,
    # the server would assume that the result was lost, and keep it.
    last_calls: dict[int, Stream] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class AllReduce:
    """One all-reduce call. Create it, and call `run` or `exchange` once."""

    shards: Shards
    header: reduce_pb2.AllReduceHeader
    memory: GroupState
    encoding: int
    error_feedback: bool
    # True once a result has begun to arrive.
    _answered = False
    # If the workers step, the checksum and the schedule that most of them sent to the first shard.
    agreed: tuple[int, dict[str, float]] = dataclasses.field(default_factory=lambda: (0, {}))

    def run(self, slots: list[Any], destination: Destination, progress: Progress) -> Reduced:
        """Runs the call under the right step number, and records what a failure means for it."""
        memory, header = self.memory, self.header
        if header.tag:
            return self.exchange(slots, destination, progress)
        if memory.unanswered is not None and memory.unanswered != _checksum(slots):
            memory.step += 1
        memory.unanswered = None
        header.step, header.joining = memory.step, memory.joining
        try:
            return self.exchange(slots, destination, progress)
        except BaseException as failure:
            reason = getattr(failure, "reason", None)
            if reason == "RESULT_GONE":
                memory.step = max(memory.step, header.step + 1)
            elif self._answered or reason in _MAY_HAVE_COUNTED:
                memory.unanswered = _checksum(slots)
            raise

    def exchange(
        self, slots: Sequence[Divisible | Rows], destination: Destination, progress: Progress
    ) -> Reduced:
        """Contributes to every shard, merges the results, and advances the step number."""
        shards, header, memory = self.shards, self.header, self.memory
        self._assembly = Assembly(destination, len(shards))
        sent = slots if header.contributor.weight else []
        fed_back = self.encoding if self.error_feedback or self.encoding == TOPK else 0

        def contribute(shard: int) -> dict[str, Any]:
            parts = packed(cut(sent, shard, len(shards)), self.encoding)
            with memory.residuals.fed_into(parts, fed_back) as fed:
                return self._exchange(shard, header, fed, ups[shard], downs[shard])

        model = header.worker_step.model
        with (
            meters_for(progress, "up", "down") as (up, down),
            notices.in_round(shards, "model" if model else "group", model or header.group),
        ):
            ups = merge_shards.meters(up, len(shards))
            downs = merge_shards.meters(down, len(shards))
            results = shards.each(contribute)
        steps = [result.pop("step") for result in results]
        self.agreed, *_ = [(result.pop("checksum"), result.pop("schedule")) for result in results]
        if min(steps) < max(steps) and header.round.size != 1:
            self._align_shard_steps(results, steps)
        skipped = any(
            each["outcome"] is Outcome.SKIPPED or each["round"].total_weight == 0
            for each in results
        )
        if not skipped:
            self._assembly.check_same_tensors("their results")
        reduced = Reduced({} if skipped else destination.tensors or {})
        if not skipped and (rows := self._assembly.rows()):
            reduced |= _sparse_results(rows, slots)
        vars(reduced).update(merge_shards.result(results, of_step=False))
        memory.residuals.note(reduced.outcome)
        if not header.tag:
            memory.step = max(max(steps) + 1, 0 if memory.joining else memory.step)
            memory.joining = False
        return reduced

    def _exchange(
        self,
        shard: int,
        header: reduce_pb2.AllReduceHeader,
        parts: Sequence[Source] = (),
        up: Meter | None = None,
        down: Meter | None = None,
    ) -> dict[str, Any]:
        """Sends `parts` to one shard, with retries, and returns the fields of its result."""
        request = reduce_pb2.AllReduceRequest(header=header)
        if (step := request.header.worker_step).model:
            step.model = self.shards.name_on(shard, step.model)
            step.model_id = self.shards.id_on(shard, step.model_id)
        else:
            request.header.group = self.shards.name_on(shard, header.group)
        upload = Upload(request, parts, self.encoding, up, overlap=header.round.overlap)
        connection, placement = self.shards[shard], self._assembly.placement(shard)

        def place(response: Any, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
            self._answered = True
            return placement(response, specs)

        def attempt() -> reduce_pb2.AllReduceResponse:
            with DeferSignals(), _left_to_end(connection, self.memory, shard) as stream:
                stream.send(upload)
                return expect(stream.receive(reduce_pb2.AllReduceResponse, place, down))

        response = connection.retry(attempt, of=request.header.contributor.attempt)
        return messages.fields_of(response.result)

    def _align_shard_steps(self, results: list[dict[str, Any]], steps: list[int]) -> None:
        """Gets the latest step's result from the shards that answered for an earlier step.

        A worker that joins as a round closes may be in that round on one shard, and miss it on
        another. It then sends an empty contribution to the later round on the shards where it is
        behind.
        """
        empty = reduce_pb2.AllReduceHeader()
        empty.CopyFrom(self.header)
        empty.contributor.CopyFrom(messages.contributor(self.shards[0].identify(None), 0, None))
        empty.step, empty.joining = max(steps), False

        def catch_up(shard: int) -> None:
            if steps[shard] == empty.step:
                return
            later = self._exchange(shard, empty)["round"]
            if later.total_weight > 0:
                results[shard]["round"] = later
            # If all workers were equally behind, as after a shard's restart, the later round is
            # empty and the earlier result stands.
            elif later.workers != results[shard]["round"].workers:
                raise errors.ConflictError(
                    f"the shards of group {empty.group!r} gave the results of different rounds: "
                    "try again, or give each round a tag",
                    "SHARDS_DIFFER",
                )

        self.shards.each(catch_up)


@contextlib.contextmanager
def _left_to_end(connection: Connection, memory: GroupState, shard: int) -> Iterator[Stream]:
    """Opens a call that is ended normally after the block, instead of being cancelled.

    A normal end tells the server that the whole result has arrived.
    """
    stream = connection.open("Reduce/AllReduce")
    try:
        yield stream
    except BaseException:
        stream.close()
        raise
    stream.end_sending()
    earlier, memory.last_calls[shard] = memory.last_calls.get(shard), stream
    if earlier:
        earlier.close()


def _sparse_results(rows: dict[str, list[ReceivedRows]], sent: Sequence[Any]) -> dict[str, Any]:
    """Returns a sparse tensor for each name, on the device of what was sent under that name."""
    choose_framework("torch")
    from gradwire._tensors.torch_rows import sparse_result

    own = {source.spec.name: getattr(source, "value", None) for source in sent}
    return {name: sparse_result(parts, own.get(name)) for name, parts in rows.items()}


def _checksum(slots: list[Slot]) -> int:
    hasher = xxhash.xxh3_64()
    for slot in slots:
        hasher.update(bytes_of(slot))
    return hasher.intdigest()
