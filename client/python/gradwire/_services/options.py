"""Typed sets of keyword arguments that several methods or overloads of `Client` share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from gradwire._tensors.convert import Framework
from gradwire._transport.messages import Combine, Compression, Reply
from gradwire._transport.progress import Progress
from gradwire.results import Version

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class TrainingOptions(TypedDict, total=False):
    """The options of `Client.optimizer`, which documents them."""

    step_on: Literal["server", "workers"] | None
    workers: int | None
    min_workers: int | None
    timeout: float | None
    sum: bool
    overlap: bool
    combine: Combine
    max_norm: float | None
    max_weight: float | None
    max_staleness: int | None
    clip_norm: float | None
    max_steps: int | None
    compression: Compression
    reply_encoding: Compression
    reply: Reply
    replace: bool
    metadata: Mapping[str, str] | None
    keep_versions: int | None
    progress: Progress
    process_group: ProcessGroup | None


class LocalStepsOptions(TrainingOptions, total=False):
    """The options of `Client.local_steps`, which documents them."""

    fragments: int
    delay: int


def streams(options: Mapping[str, Any]) -> bool:
    """Returns whether these options of `Client.local_steps` ask for fragments or a delay."""
    return bool(options.get("delay")) or options.get("fragments") not in (None, 1)


class PullOptions(TypedDict, total=False):
    """The options of `Client.pull`, which documents them."""

    wait: float
    version: Version | int | None
    names: Iterable[str]
    compression: Compression
    encoding: Compression
    framework: Framework | None
    progress: Progress
