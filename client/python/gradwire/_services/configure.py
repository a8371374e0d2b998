"""Configures a model's optimizer and round policy on the server, for the training code."""

from __future__ import annotations

from gradwire._services.options import TrainingOptions
from gradwire._services.shards import Shards
from gradwire._tensors.topk import NEEDS_NATIVE
from gradwire._transport import messages
from gradwire._transport.codec import TOPK
from gradwire.errors import ConflictError, UnsupportedError
from gradwire.v1 import reduce_pb2


def training_of(
    options: TrainingOptions, groups: list[reduce_pb2.ParameterGroup]
) -> reduce_pb2.Training:
    """Builds the Training message from the caller's options and parameter groups."""
    return messages.build(
        reduce_pb2.Training,
        groups=groups,
        round=messages.round_policy(
            options.get("workers"),
            options.get("min_workers"),
            options.get("timeout"),
            options.get("sum", False),
            options.get("overlap", False),
        ),
        max_staleness=options.get("max_staleness"),
        clip_norm=options.get("clip_norm"),
        max_steps=messages.count("max_steps", options.get("max_steps")),
        sparse_steps=has_sparse_steps(options),
    )


def has_sparse_steps(options: TrainingOptions) -> bool:
    """Returns whether the server is to publish few changes at each step, and reply with deltas."""
    return (
        messages.round_encoding(options.get("reply_encoding"), options.get("compression")) == TOPK
    )


def check_topk(shards: Shards, overlap: bool, *compressions: messages.Compression) -> None:
    """Raises if any of `compressions` is topk, and this client or its rounds cannot use that."""
    if TOPK not in map(messages.round_encoding, compressions):
        return
    if shards.is_team:
        raise UnsupportedError(
            "topk needs whole tensors, and the ranks of a team each move a share: choose another "
            "compression, or make each rank a worker of its own"
        )
    if shards[0].transport.name != "native":
        raise UnsupportedError(NEEDS_NATIVE)
    if overlap:
        raise messages.invalid(
            "topk chooses from whole tensors and replies after the whole round, so overlap has "
            "nothing to hide: leave one out"
        )


def configure(shards: Shards, name: str, training: reduce_pb2.Training, replace: bool) -> None:
    """Sends the settings to every shard. Raises ConflictError if the model has different ones.

    With `replace`, these settings take the place of the server's instead.
    """

    def configure_on(shard: int) -> reduce_pb2.ConfigureResponse:
        model, kind = shards.name_on(shard, name), reduce_pb2.ConfigureRequest
        request = messages.build(kind, model=model, training=training, replace=replace)
        if replace:
            request.attempt.CopyFrom(shards[shard].new_attempt())
        return shards[shard].ask("Reduce/Configure", request, reduce_pb2.ConfigureResponse)

    found = shards.each(configure_on)[0]
    # The server compares the algorithms, groups and round policy. The client compares the rest.
    theirs, ours = _limits(found.training), _limits(training)
    if differences := [f"{k}={v}, not {ours[k]}" for k, v in theirs.items() if v != ours[k]]:
        raise ConflictError(
            f"model {name!r} is configured already, with {differences[0]}: use the "
            "same settings, or pass replace=True to change them",
            "SETTINGS_CONFLICT",
        )


def _limits(training: reduce_pb2.Training) -> dict[str, float | None]:
    return {
        "clip_norm": training.clip_norm or None,
        "max_steps": training.max_steps or None,
        "max_staleness": training.max_staleness if training.HasField("max_staleness") else None,
    }
