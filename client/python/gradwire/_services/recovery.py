"""The calls behind `Client.evict`, `list_checkpoints` and `rollback`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradwire._services import merge_shards, weights_calls
from gradwire._services.shards import Shards
from gradwire._transport import messages
from gradwire.errors import NotFoundError
from gradwire.results import KeptCheckpoint, ModelInfo, RolledBack, Version
from gradwire.v1 import admin_pb2


def evict(shards: Shards, name: str, worker: str, undo: bool) -> bool:
    def evict_on(shard: int) -> bool:
        model = shards.name_on(shard, name)
        request = messages.build(admin_pb2.EvictRequest, model=model, worker=worker, undo=undo)
        return shards[shard].ask("Admin/Evict", request, admin_pb2.EvictResponse).was_member

    return any(shards.each(evict_on))


def list_checkpoints(shards: Shards, name: str) -> list[KeptCheckpoint]:
    """Lists the checkpoints of which every shard has its part."""

    def list_on(shard: int) -> dict[int, KeptCheckpoint]:
        kind = admin_pb2.ListCheckpointsResponse
        request = messages.build(
            admin_pb2.ListCheckpointsRequest, model=shards.name_on(shard, name)
        )
        kept = shards[shard].ask("Admin/ListCheckpoints", request, kind).checkpoints
        return {each.model.version.number: messages.result_of(each) for each in kept}

    lists = shards.each(list_on)
    numbers = sorted(set(lists[0]).intersection(*lists))
    common = ([each[number] for each in lists] for number in numbers)
    return [_merged(parts) for parts in common if merge_shards.match([p.model for p in parts])]


def _merged(parts: Sequence[KeptCheckpoint]) -> KeptCheckpoint:
    return replace(
        parts[0],
        model=merge_shards.model([part.model for part in parts]),
        undone=any(part.undone for part in parts),
        outliers=sorted({worker for part in parts for worker in part.outliers}),
        candidate=all(part.candidate for part in parts),
    )


def rollback(
    shards: Shards, name: str, steps: int | None, version: Version | int | None
) -> RolledBack:
    target = _choose(shards, name, steps, version)
    request_id, attempt = shards[0].request_id(None), shards[0].new_attempt()

    def send(shard: int, verify_only: bool = False) -> ModelInfo:
        request = admin_pb2.RollbackRequest(
            model=shards.name_on(shard, name),
            version=target.version.number,
            request_id=request_id,
            attempt=attempt,
            metadata={merge_shards.PUSH_KEY: request_id} if shards.several else None,
            verify_only=verify_only,
        )
        response = shards[shard].ask("Admin/Rollback", request, admin_pb2.RollbackResponse)
        part: ModelInfo = messages.result_of(response.model)
        return part

    if shards.several:
        shards.each(lambda shard: send(shard, verify_only=True))
    model = weights_calls.align_shard_versions(shards, shards.each(send))
    return RolledBack(model=model, checkpoint=target)


def _choose(
    shards: Shards, name: str, steps: int | None, version: Version | int | None
) -> KeptCheckpoint:
    if steps is not None and version is not None:
        raise messages.invalid("a rollback has one target: give steps or version")
    kept = list_checkpoints(shards, name)
    if (asked := messages.version(version)) is not None:
        wanted = f"of version {asked.number}"
        kept = [
            each
            for each in kept
            if each.version.number == asked.number and asked.epoch in ("", each.version.epoch)
        ]
    elif steps is not None:
        wanted, most = f"with at most {steps} steps", messages.number("steps", steps)
        kept = [each for each in kept if not each.undone and each.model.steps <= most]
    else:
        wanted = "from before its current state and before any outlier"
        kept = [each for each in kept if each.candidate]
    if not kept:
        raise NotFoundError(
            f"model {name!r} has no checkpoint {wanted}: choose one from `list_checkpoints`",
            "VERSION_NOT_KEPT",
        )
    return kept[-1]
