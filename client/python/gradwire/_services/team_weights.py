"""Pushes and pulls that the ranks of a team make together. They also serve a single process."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from gradwire._services import pull_call, weights_calls
from gradwire._services.puller import Order
from gradwire._services.shards import Shards
from gradwire._services.together import Transfer
from gradwire._tensors.placement import Destination
from gradwire._transport.interface import Divisible
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.progress import Progress
from gradwire.results import ModelInfo, PushResult


def push(
    shards: Shards,
    name: str,
    tensors: Sequence[Divisible],
    *,
    encoding: int = 0,
    progress: Progress = False,
    request_id: str | None = None,
    **fields: Any,
) -> PushResult:
    """Works like `weights_calls.push`."""
    if shards.is_team:
        # A team may repeat the whole call, which must then have the same id.
        request_id = shards[0].request_id(request_id)

    def work(alone: Shards, own: Transfer) -> PushResult:
        options = {"encoding": own.encoding, "progress": own.progress, **fields}
        return weights_calls.push(alone, name, own.sent, request_id=request_id, **options)

    refusable = fields.get("expected") is not None
    transfer = Transfer(tensors, encoding=encoding, progress=progress, may_be_refused=refusable)
    return shards.together("push", work, transfer)


def pull(
    shards: Shards,
    order: Order,
    into: Destination,
    write: UninterruptedWrite | None = None,
) -> ModelInfo:
    """Works like `pull_call.pull`."""
    if not shards.is_team:
        return pull_call.pull(shards, order, into, write)
    if write is None:
        with (write := UninterruptedWrite(None)):
            return pull(shards, order, into, write)

    def work(alone: Shards, own: Transfer) -> ModelInfo:
        # Once an attempt has begun to overwrite the tensors, the ranks no longer hold `have`.
        have = order.have if into.specs is None else None
        return pull_call.pull(
            alone, dataclasses.replace(order, have=have, progress=False), own.into
        )

    transfer = Transfer(
        into=into, progress=order.progress, write=write, version_of=lambda m: m.version.number
    )
    model = shards.together("pull", work, transfer)
    if into.specs is not None:
        write.note_whole()
        into.finish()
    return model
