"""The calls behind `Client.history`, `status`, `checkpoint` and the two that report activity."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from gradwire._services import merge_shards
from gradwire._services.shards import Shards
from gradwire._transport import messages
from gradwire._transport.connection import Connection
from gradwire._transport.interface import Upload
from gradwire.errors import Error
from gradwire.results import Activity, ModelInfo, RoundRecord, SavedModel, ServerStatus
from gradwire.v1 import admin_pb2, reduce_pb2

# The other shards may close a round a little after the first one. A caller that follows the history
# therefore asks them this many times, with this many seconds in between.
_READS_OF_NEW_ROUND, _BETWEEN_READS = 20, 0.025


def history(shards: Shards, name: str, after_round: int, follow: bool) -> Iterator[RoundRecord]:
    """Yields the first shard's records of a model's rounds, and resumes after an outage."""
    model, kind = shards.name_on(0, name), reduce_pb2.HistoryRequest
    request = messages.build(kind, model=model, after_round=after_round, follow=follow)
    for page in shards[0].follow("Reduce/History", request, reduce_pb2.HistoryResponse):
        rounds = [messages.result_of(record) for record in page.rounds]
        if shards.several and rounds:
            rounds = list(_with_other_shards(shards, name, rounds, follow))
        for record in rounds:
            request.after_round = record.number
            yield record


def _with_other_shards(
    shards: Shards, name: str, rounds: list[RoundRecord], follow: bool
) -> Iterator[RoundRecord]:
    """Completes the first shard's records with what the other shards know of each worker.

    A round that some shard does not have, or cannot report now, gets no norms.
    """
    parts = {_identity(record): [record] for record in rounds}
    for shard in range(1, len(shards)):
        for record in _same_rounds(shards[shard], shards.name_on(shard, name), rounds, follow):
            parts.get(_identity(record), []).append(record)
    for records in parts.values():
        fields = merge_shards.of_workers(records, records[0].workers)
        if len(records) < len(shards):
            fields["norms"] = []
        # The first shard's norm covers only its own part of the gradient.
        yield dataclasses.replace(records[0], gradient_norm=None, **fields)


def _identity(record: RoundRecord) -> str:
    """Identifies a round across shards by more than its number, which a crash of one may shift."""
    return repr((record.number, record.workers, sorted(record.metrics.items())))


def _same_rounds(
    connection: Connection, model: str, rounds: list[RoundRecord], follow: bool
) -> Iterator[RoundRecord]:
    """Yields those records of `rounds` that one shard has. It stops if the shard is down."""
    request = reduce_pb2.HistoryRequest(model=model, after_round=rounds[0].number - 1)
    for read in range(_READS_OF_NEW_ROUND if follow else 1):
        time.sleep(_BETWEEN_READS if read else 0)
        try:
            with contextlib.closing(connection.open("Reduce/History", Upload(request))) as stream:
                while page := stream.receive(reduce_pb2.HistoryResponse, None):
                    for record in page.rounds:
                        request.after_round = record.number
                        yield messages.result_of(record)
                    if request.after_round >= rounds[-1].number:
                        return
        except Error:
            return


def status(connection: Connection) -> ServerStatus:
    """Collects one server's stream of status messages into a `ServerStatus`."""
    request = admin_pb2.GetStatusRequest()
    fields: dict[str, Any] = {}
    for part in connection.follow("Admin/GetStatus", request, admin_pb2.GetStatusResponse):
        if (kind := part.WhichOneof("part")) == "server":
            fields = {**messages.fields_of(part.server), "models": [], "groups": [], "tables": []}
        elif kind:
            fields[f"{kind}s"].append(messages.result_of(getattr(part, kind)))
    return ServerStatus(**fields)


def activity(shards: Shards, kind: str, name: str, **after: int) -> Activity:
    """Asks the first shard about a model or a group. `kind` is "model" or "group"."""
    target = {kind: shards.name_on(0, name)}
    request = messages.build(admin_pb2.GetActivityRequest, **target, **after)
    response = shards[0].ask("Admin/GetActivity", request, admin_pb2.GetActivityResponse)
    result: Activity = messages.result_of(response.activity)
    return result


def checkpoint(shards: Shards, name: str) -> SavedModel:
    """Saves a model on every shard, and tries again if they saved different versions."""
    paths = [""] * len(shards)

    def save(shard: int) -> ModelInfo:
        request = messages.build(admin_pb2.CheckpointRequest, model=shards.name_on(shard, name))
        saved = shards[shard].ask("Admin/Checkpoint", request, admin_pb2.CheckpointResponse)
        paths[shard] = saved.path
        part: ModelInfo = messages.result_of(saved.model)
        return part

    return SavedModel(model=shards.at_one_version(save), path=",".join(paths))


def models_awaiting(shards: Shards) -> set[str]:
    """Returns the names of the models whose open round is waiting for this worker."""
    return {
        merge_shards.whole_name(each.model.name)
        for each in status(shards[0]).models
        if each.open_round and shards[0].worker in each.open_round.awaited
    }
