"""Pushes, watches, lists and deletes models, on one server or on all of their shards.

`Client` and the training code call these functions. Pulls are in `pull_call.py`.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gradwire._services import merge_shards, puller
from gradwire._services.shards import Shards
from gradwire._tensors.device import packed
from gradwire._tensors.parts import cut
from gradwire._transport import messages
from gradwire._transport.interface import Divisible, Source, Upload
from gradwire._transport.progress import Progress, meters_for
from gradwire.errors import ConflictError, NotFoundError
from gradwire.results import ModelInfo, PushResult, Version
from gradwire.v1 import weights_pb2

if TYPE_CHECKING:
    from gradwire._transport.native_deltas import SentCopy


def push(
    shards: Shards,
    name: str,
    tensors: Sequence[Divisible],
    *,
    expected: Version | int | None = None,
    encoding: int = 0,
    progress: Progress = False,
    request_id: str | None = None,
    copies: Sequence[SentCopy] = (),
    **fields: Any,
) -> PushResult:
    """Publishes `tensors` as a new version. `fields` are further fields of the PushHeader.

    With shards and `expected`, the first shard decides: the others get the push only if it accepts.
    `copies` has what was last sent to each shard. If it is given, the tensors go as deltas.
    """
    identity = shards[0].identify(request_id)

    def push_on(shard: int) -> PushResult:
        header = messages.build(
            weights_pb2.PushHeader,
            model=shards.name_on(shard, name),
            expected=shards.version_on(shard, expected),
            **identity,
            **fields,
        )
        if shards.several:
            header.metadata[merge_shards.PUSH_KEY] = stamp
        parts, connection = cut(tensors, shard, len(shards)), shards[shard]
        request = weights_pb2.PushRequest(header=header)

        def send(sources: Sequence[Source]) -> PushResult:
            upload = Upload(request, packed(sources, encoding), encoding, meters[shard])
            response = connection.call(
                "Weights/Push", upload, weights_pb2.PushResponse, of=request.header.attempt
            )
            return PushResult(**messages.fields_of(response))

        # While another thread uses the copy, this push goes whole.
        if copies and copies[shard].lock.acquire(blocking=False):
            try:
                return send(copies[shard].advance(parts, header.partial))
            except ConflictError as error:
                # The server holds other values than the copy did, as after another client's push.
                if error.reason != "DELTA_MISMATCH":
                    raise
            finally:
                copies[shard].lock.release()
        return send(parts)

    stamp = f"{shards[0].worker}/{identity['request_id'] or shards[0].request_id(None)}"
    with meters_for(progress, up=f"push {name}") as (meter, _):
        meters = merge_shards.meters(meter, len(shards))
        if not shards.several:
            return push_on(0)
        _check_list(shards, name)
        first = None if expected is None else push_on(0)
        if first and not first.accepted:
            return PushResult(accepted=False, model=merge_shards.unstamped(first.model))
        results = shards.each(lambda shard: first if first and shard == 0 else push_on(shard))
    if all(result.accepted for result in results):
        return PushResult(
            accepted=True, model=align_shard_versions(shards, [result.model for result in results])
        )
    if results[0].version.number > 1:
        raise merge_shards.shards_differ([result.model for result in results])
    # The first shard had lost a model that another shard still holds. Undo the parts just created.
    shards.each(lambda shard: _delete_on(shards, shard, name) if results[shard].accepted else None)
    raise puller.part_missing(0, name)


def watch(shards: Shards, name: str) -> Iterator[ModelInfo]:
    """Yields the model's versions. With shards, yields only versions that all of them hold."""
    announced = None
    for first in _watch_on(shards, 0, name):
        number = first.version.number
        parts = [first, *(_await_part(shards, i, name, number) for i in range(1, len(shards)))]
        # Skip a mismatch. If the other shards have moved on, the first will announce that too.
        if merge_shards.match(parts) and (whole := merge_shards.model(parts)).version != announced:
            announced = whole.version
            yield whole


def list_models(shards: Shards) -> list[ModelInfo]:
    """Lists the models. With shards, lists only the models that have a part on every shard."""
    kind = weights_pb2.ListModelsResponse
    lists = shards.each(
        lambda shard: shards[shard].list_all(
            "Weights/ListModels", weights_pb2.ListModelsRequest(), kind, "models"
        )
    )
    if not shards.several:
        return lists[0]
    by_name: Mapping[str, list[ModelInfo]] = collections.defaultdict(list)
    for shard, parts in enumerate(lists):
        for part in parts:
            if part.name == shards.name_on(shard, name := merge_shards.whole_name(part.name)):
                by_name[name].append(part)
    return [
        merge_shards.model(parts)
        for _, parts in sorted(by_name.items())
        if len(parts) == len(shards)
    ]


def delete(shards: Shards, name: str) -> None:
    """Deletes a model from every shard. Raises NotFoundError only if no shard had it."""
    _check_list(shards, name)
    absences = shards.each(lambda shard: _delete_on(shards, shard, name))
    if absences[0] and all(absences):
        raise absences[0]


def delete_unless_in_use(shards: Shards, created: ModelInfo) -> None:
    """Deletes a model that this worker created but could not configure.

    The server keeps the model if it has a newer version, or if another worker is training it.
    """

    def delete_on(shard: int) -> None:
        version = shards.version_on(shard, created.version)
        _delete_on(shards, shard, created.name, created=version, worker=shards[0].worker)

    shards.each(delete_on)


def _delete_on(shards: Shards, shard: int, name: str, **fields: Any) -> NotFoundError | None:
    """Deletes one shard's part.

    If there is none, returns the NotFoundError instead of raising it.
    """
    request = messages.build(
        weights_pb2.DeleteModelRequest, model=shards.name_on(shard, name), **fields
    )
    try:
        shards[shard].delete("Weights/DeleteModel", request, weights_pb2.DeleteModelResponse)
    except NotFoundError as error:
        return error
    return None


def _watch_on(shards: Shards, shard: int, name: str) -> Iterator[ModelInfo]:
    request = messages.build(weights_pb2.WatchRequest, model=shards.name_on(shard, name))
    for news in shards[shard].follow("Weights/Watch", request, weights_pb2.WatchResponse):
        yield messages.result_of(news.model)


def _await_part(shards: Shards, shard: int, name: str, number: int) -> ModelInfo:
    """Waits until a shard's part has reached version `number`, and returns its description."""
    return next(part for part in _watch_on(shards, shard, name) if part.version.number >= number)


def _check_list(shards: Shards, name: str) -> None:
    """Raises if a server holds another part of the model than its place in the shard list implies.

    This runs before a change, so that a wrong list does not alter the shards that it lists
    correctly.
    """

    def check(shard: int) -> None:
        with contextlib.suppress(NotFoundError):
            _await_part(shards, shard, name, 0)

    if shards.several:
        shards.each(check)


def align_shard_versions(shards: Shards, parts: Sequence[ModelInfo]) -> ModelInfo:
    """Brings all shards up to the highest version number in `parts`, and merges the results.

    A push alone does not do that: shards whose numbers differed before it differ as much after it.
    """
    ahead = max(parts, key=lambda part: part.version.number)

    def align(shard: int) -> ModelInfo:
        # A shard that is receiving a worker's upload stays behind, until that worker tells it to
        # catch up.
        behind = parts[shard].version.number < ahead.version.number
        return puller.catch_up(shards, shard, parts[shard], ahead) if behind else parts[shard]

    return merge_shards.model(shards.each(align))
