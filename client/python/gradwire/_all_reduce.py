from __future__ import annotations

from gradwire import _messages
from gradwire._connection import Connection
from gradwire._placement import Destination, Into, NewTensors
from gradwire._progress import Progress, meters_for
from gradwire._tensors import Slot, Tensors, choose_framework, framework_of, new_slot, slots_of
from gradwire._transport import Spec, Upload
from gradwire.results import Reduced
from gradwire.v1 import reduce_pb2


def all_reduce(
    connection: Connection,
    header: reduce_pb2.AllReduceHeader,
    tensors: Tensors,
    into: Tensors | None,
    encoding: int,
    progress: Progress,
) -> Reduced:
    slots = slots_of(tensors, tie_dicts=False)
    destination: Destination
    if into is None:
        destination = _like(slots)
    else:
        targets = slots_of(into, writable=True, tie_dicts=False)
        destination = Into(targets, fill_all=False)
    request = reduce_pb2.AllReduceRequest(header=header)
    sent = slots if header.contributor.weight else []
    kind = reduce_pb2.AllReduceResponse
    with meters_for(progress, "up", "down") as (up, down):
        upload = Upload(request, sent, encoding, up)
        response = connection.retry(
            lambda: connection.exchange("Reduce/AllReduce", upload, kind, destination.place, down)
        )
    reduced = Reduced(destination.tensors or {})
    vars(reduced).update(_messages.fields_of(response.result))
    return reduced


def _like(slots: list[Slot]) -> NewTensors:
    """Each result is of the kind that was sent, and on its device."""
    by_name = {slot.spec.name: slot for slot in slots}

    def allocate(spec: Spec) -> Slot:
        if not slots:
            return new_slot(spec, choose_framework(None))
        model = by_name.get(spec.name, slots[0])
        return new_slot(spec, framework_of(model), getattr(model.value, "device", "cpu"))

    return NewTensors(allocate)
