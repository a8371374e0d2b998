"""Pushes and pulls, on slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradwire import _messages
from gradwire._connection import Connection
from gradwire._placement import Destination
from gradwire._progress import Progress, meters_for
from gradwire._transport import Source, Spec, Target, Upload
from gradwire.errors import ConflictError
from gradwire.results import ModelInfo, PushResult
from gradwire.v1 import weights_pb2


def push(
    connection: Connection,
    tensors: Sequence[Source],
    encoding: int = 0,
    progress: Progress = False,
    request_id: str | None = None,
    **fields: Any,
) -> PushResult:
    request_id = connection.request_id(request_id)
    header = _messages.build(weights_pb2.PushHeader, request_id=request_id, **fields)
    with meters_for(progress, up=f"push {header.model}") as (meter, _):
        upload = Upload(weights_pb2.PushRequest(header=header), tensors, encoding, meter)
        response = connection.retry(
            lambda: connection.exchange("Weights/Push", upload, weights_pb2.PushResponse)
        )
    return PushResult(**_messages.fields_of(response))


def pull(
    connection: Connection,
    destination: Destination,
    wait: float = 0,
    progress: Progress = False,
    model_id: str = "",
    **fields: Any,
) -> ModelInfo:
    """With a `model_id`, a model that has another is refused before anything is written."""
    request = _messages.build(weights_pb2.PullRequest, **fields)
    countdown = _messages.Countdown(wait)

    def place(
        response: weights_pb2.PullResponse, specs: tuple[Spec, ...]
    ) -> Sequence[Target | None]:
        if model_id not in ("", response.model.id):
            raise model_replaced(request.model)
        return destination.place(response, specs)

    def attempt() -> weights_pb2.PullResponse:
        countdown.set(request.wait)
        kind = weights_pb2.PullResponse
        return connection.exchange("Weights/Pull", Upload(request), kind, place, meter)

    with meters_for(progress, down=f"pull {request.model}") as (_, meter):
        info: ModelInfo = _messages.result_of(connection.retry(attempt).model)
    return info


def model_replaced(model: str) -> ConflictError:
    return ConflictError(
        f"model {model!r} is not the one that this worker was training: the server restarted or "
        "the model was deleted. This worker's weights are unchanged: push them, or pull the new "
        "ones, and start again",
        "MODEL_REPLACED",
    )
