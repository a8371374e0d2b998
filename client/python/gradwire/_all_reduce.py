from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from gradwire import _joined, _messages, _notices
from gradwire._parts import Assembly, cut
from gradwire._placement import Destination, Into, NewTensors
from gradwire._progress import Progress, meters_for
from gradwire._shards import GroupMemory, Shards
from gradwire._tensors import (
    Slot,
    Tensors,
    address_of,
    choose_framework,
    copy_of,
    framework_of,
    new_slot,
    slots_of,
)
from gradwire._transport import Meter, Source, Spec, Upload
from gradwire.errors import ConflictError
from gradwire.results import Outcome, Reduced
from gradwire.v1 import reduce_pb2

# Each brings the shards that are behind up to those that were ahead. More than one is rare.
_MOST_CATCH_UPS = 4


@dataclasses.dataclass
class AllReduce:
    """One call."""

    shards: Shards
    header: reduce_pb2.AllReduceHeader
    memory: GroupMemory
    encoding: int
    error_feedback: bool

    def run(self, tensors: Tensors, into: Tensors | None, progress: Progress) -> Reduced:
        slots = slots_of(tensors, tie_dicts=False)
        if into is None:
            return self._run(slots, _like(slots), progress)
        targets = slots_of(into, writable=True, tie_dicts=False)
        with _kept_from(targets, slots) as kept:
            return self._run(kept, Into(targets, fill_all=False), progress)

    def _run(self, slots: list[Slot], destination: Destination, progress: Progress) -> Reduced:
        shards, header = self.shards, self.header
        self._assembly = Assembly(destination, len(shards))
        # A tag says which round is meant. Without one, only their numbers tie shards' rounds.
        counts_rounds = shards.several and not header.tag
        header.after_round = self.memory.last_round if counts_rounds else 0
        sent = slots if header.contributor.weight else []
        fed_back = self.encoding if self.error_feedback else 0

        def contribute(shard: int) -> dict[str, Any]:
            with self.memory.residuals.fed_into(cut(sent, shard, len(shards)), fed_back) as parts:
                return self._exchange(shard, header, parts, ups[shard], downs[shard])

        with (
            meters_for(progress, "up", "down") as (up, down),
            _notices.in_round(shards, "group", header.group),
        ):
            ups, downs = _joined.meters(up, len(shards)), _joined.meters(down, len(shards))
            results = shards.each(contribute)
        if counts_rounds:
            self._bring_level(results)
        skipped = any(
            each["outcome"] is Outcome.SKIPPED or each["round"].total_weight == 0
            for each in results
        )
        if not skipped:
            self._assembly.check_same_tensors("their results")
        reduced = Reduced({} if skipped else destination.tensors or {})
        vars(reduced).update(_joined.result(results))
        self.memory.residuals.note(reduced.outcome)
        return reduced

    def _exchange(
        self,
        shard: int,
        header: reduce_pb2.AllReduceHeader,
        parts: Sequence[Source] = (),
        up: Meter | None = None,
        down: Meter | None = None,
    ) -> dict[str, Any]:
        request = reduce_pb2.AllReduceRequest(header=header)
        request.header.group = self.shards.name_on(shard, header.group)
        upload = Upload(request, parts, self.encoding, up, overlap=header.round.overlap)
        connection, place = self.shards[shard], self._assembly.placement(shard)
        kind = reduce_pb2.AllReduceResponse
        response = connection.retry(
            lambda: connection.exchange("Reduce/AllReduce", upload, kind, place, down)
        )
        return _messages.fields_of(response.result)

    def _bring_level(self, results: list[dict[str, Any]]) -> None:
        """A worker who comes as a round closes may be in it on one shard and miss it on another.

        It then takes an empty seat in the later round on the others too.
        """
        numbers = [result["round"].number for result in results]
        empty = self.header
        empty.contributor.weight = 0

        def catch_up(shard: int) -> None:
            if numbers[shard] > empty.after_round:
                return
            later = self._exchange(shard, empty)["round"]
            numbers[shard] = later.number
            if later.total_weight > 0:
                results[shard]["round"] = later
            # If all were behind alike, as after a shard's restart, the earlier result stands.
            elif later.workers != results[shard]["round"].workers:
                raise self._out_of_step()

        for _ in range(_MOST_CATCH_UPS + 1):
            self.memory.last_round = max(numbers)
            if min(numbers) == max(numbers):
                return
            empty.after_round = max(numbers) - 1
            empty.contributor.request_id = self.shards[0].request_id(None)
            self.shards.each(catch_up)
        raise self._out_of_step()

    def _out_of_step(self) -> ConflictError:
        return ConflictError(
            f"the shards of group {self.header.group!r} gave the results of different rounds: try "
            "again, or give each round a tag",
            "SHARDS_DIFFER",
        )


@contextlib.contextmanager
def _kept_from(targets: list[Slot], slots: list[Slot]) -> Iterator[list[Slot]]:
    """Copies those that the result overwrites, because a retry must send the same values.

    After a failure it puts them back, for the caller's own retry.
    """
    overwritten = {address_of(target) for target in targets}
    kept = [
        copy_of(slot) if not slot.spec.alias_of and address_of(slot) in overwritten else slot
        for slot in slots
    ]
    try:
        yield kept
    except BaseException:
        for slot, copy in zip(slots, kept, strict=True):
            if copy is not slot and 0 not in slot.spec.shape:
                memory = slot.open()
                memory[:] = copy.read()
                slot.commit(memory)
        raise


def _like(slots: list[Slot]) -> NewTensors:
    """Each result is of the kind that was sent, and on its device."""
    by_name = {slot.spec.name: slot for slot in slots}

    def allocate(spec: Spec) -> Slot:
        if not slots:
            return new_slot(spec, choose_framework(None))
        model = by_name.get(spec.name, slots[0])
        return new_slot(spec, framework_of(model), getattr(model.value, "device", "cpu"))

    return NewTensors(allocate)
