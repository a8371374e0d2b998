"""The calls behind `Client.evict`, `list_checkpoints` and `rollback`, also after a crash."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace

import xxhash

from gradwire._services import merge_shards, weights_calls
from gradwire._services.shards import Shards
from gradwire._transport import messages
from gradwire.errors import Error, NotFoundError
from gradwire.results import KeptCheckpoint, ModelInfo, RolledBack, Version
from gradwire.v1 import admin_pb2, tensor_pb2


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
    send = functools.partial(_send, shards, name, request_id, attempt, target.version.number)
    if shards.several:
        shards.each(lambda shard: send(shard, verify_only=True))
    model = weights_calls.align_shard_versions(shards, shards.each(send))
    return RolledBack(model=model, checkpoint=target)


def undo_crash(held: Version, shards: Shards, parts: Sequence[ModelInfo]) -> bool:
    """If a shard has lost steps in a crash, takes all back to their newest common checkpoint.

    `held` is this worker's version. Returns False if no shard has, or there is no such checkpoint.
    Any number of workers may call it at once: they send one request id, so each shard acts once.
    """
    lead = max(parts, key=lambda part: part.version.number)

    def has_crashed(shard: int) -> bool:
        part, lag = parts[shard], lead.version.number - parts[shard].version.number
        # Only a crash leaves a shard at the number that its epoch kept: see common/base/epochs.h.
        is_restored = part.version.epoch.split(".")[2:3] == [str(part.version.number)]
        # A shard that is late with a round is behind too, but by one version only.
        is_new_epoch = shards.id_on(shard, held.epoch) not in ("", part.version.epoch)
        return is_restored and part.steps < lead.steps and (lag > 1 or is_new_epoch)

    if not (crashed := list(filter(has_crashed, range(len(parts))))):
        return False
    name, epochs = merge_shards.whole_name(lead.name), merge_shards.model(parts).version.epoch
    # This is ChecksumOf in common/codec/checksum.h, so that workers in C++ send the same id.
    hashed = xxhash.xxh3_64_intdigest(epochs.encode()).to_bytes(8, "little")
    request_id = f"crash-{xxhash.xxh3_64_intdigest(hashed)}"
    send = functools.partial(_send, shards, name, request_id, shards[0].new_attempt())
    try:
        number = _choose(shards, name, lead.steps, None).version.number
        shards.each(lambda shard: send(number, shard, verify_only=True))
    except Error as error:
        if error.reason not in ("VERSION_NOT_KEPT", "NO_STATE_FOLDER"):
            raise
        return False
    # Another worker may have seen other checkpoints, so the first shard's answer names the target.
    first = send(number, 0)
    number = int(first.metadata.get(merge_shards.PUSH_KEY, str(number)).rpartition("/")[2])
    weights_calls.align_shard_versions(
        shards, shards.each(lambda shard: send(number, shard) if shard else first)
    )
    warnings.warn(
        f"shard {crashed[0]} of model {name!r} had fallen back to step {parts[crashed[0]].steps} "
        f"after a crash, so all shards go back to their checkpoint of step {first.steps}",
        stacklevel=2,
    )
    return True


def _send(
    shards: Shards,
    name: str,
    request_id: str,
    attempt: tensor_pb2.Attempt,
    number: int,
    shard: int,
    verify_only: bool = False,
) -> ModelInfo:
    """Takes one shard back to its checkpoint of version `number`."""
    request = admin_pb2.RollbackRequest(
        model=shards.name_on(shard, name),
        version=number,
        request_id=request_id,
        attempt=attempt,
        metadata={merge_shards.PUSH_KEY: f"{request_id}/{number}"} if shards.several else None,
        verify_only=verify_only,
    )
    response = shards[shard].ask("Admin/Rollback", request, admin_pb2.RollbackResponse)
    part: ModelInfo = messages.result_of(response.model)
    return part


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
