"""Configures a model's optimizer and round policy on the server, for the training code."""

from __future__ import annotations

from gradwire._services.options import TrainingOptions
from gradwire._services.shards import Shards
from gradwire._transport import messages
from gradwire.errors import ConflictError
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
            options.get("combine", "mean"),
            options.get("max_norm"),
            options.get("max_weight"),
        ),
        max_staleness=options.get("max_staleness"),
        clip_norm=options.get("clip_norm"),
        max_steps=messages.count("max_steps", options.get("max_steps")),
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
