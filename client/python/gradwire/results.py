"""The values that the client's calls return.

Most classes mirror the protobuf message of the same name, whose .proto file documents every field.
Durations are in seconds.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Version:
    """Identifies one state of a model's weights. The same pair never stands for other weights.

    `number` rises with every push and every step. `epoch` is a random string that changes whenever
    numbers could be used again, as after a crash. It is not a pass over a dataset.
    """

    number: int
    epoch: str = ""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Describes one version of a model, without its tensors.

    kept_versions: The version numbers that can still be pulled.
    steps: The number of optimizer steps applied so far.
    id: Chosen when the model is created, to tell it from another model of the same name.
    schedule: The position of the learning rate schedule, as the workers last reported it.
    """

    name: str
    version: Version
    metadata: dict[str, str]
    tensor_count: int
    size_bytes: int
    kept_versions: list[int]
    steps: int
    id: str
    schedule: dict[str, float] = field(default_factory=dict)


class _AboutModel:
    """A mixin that adds shortcuts to a result that has a `model` field."""

    model: ModelInfo

    @property
    def version(self) -> Version:
        return self.model.version

    @property
    def metadata(self) -> dict[str, str]:
        return self.model.metadata


@dataclass(frozen=True, kw_only=True)
class PushResult(_AboutModel):
    """The result of `Client.push`. `model` describes the version that was published.

    If `expected` was not the current version, `accepted` is False and `model` describes the current
    version instead.
    """

    accepted: bool
    model: ModelInfo


@dataclass(frozen=True, kw_only=True)
class Snapshot(_AboutModel):
    """The result of `Client.pull`: one version of a model, with its tensors by name."""

    model: ModelInfo
    tensors: dict[str, Any]


class Outcome(str, enum.Enum):
    """What became of a contribution to a round. Each member equals its name in lower case.

    APPLIED: It was counted, and the round has closed.
    ACCEPTED: It is held for a round that is still open.
    STALE: It was not counted, usually because it was computed on too old a version.
    NOT_FINITE: It was not counted, because it holds a NaN or an infinity.
    FINISHED: It was not counted, because the model has reached `max_steps`.
    LATE: It was not counted, usually because its all-reduce round had already closed.
    SKIPPED: The round closed and changed nothing, because its total weight was 0 or its result was
        not finite.
    PARTIAL: Only part of it was counted: some slices with overlap, or some shards.
    """

    APPLIED = "applied"
    ACCEPTED = "accepted"
    STALE = "stale"
    NOT_FINITE = "not_finite"
    FINISHED = "finished"
    LATE = "late"
    SKIPPED = "skipped"
    PARTIAL = "partial"

    __str__ = str.__str__


@dataclass(frozen=True, kw_only=True)
class RoundRecord:
    """Describes a closed round, in which the server combined the workers' contributions.

    metrics: Each metric's weighted mean over the workers that sent it.
    gradient_norm: The norm of the combined gradient before clipping. None if nothing was stepped.
    summed_on_arrival: Memory was short, so contributions were summed in the order of their arrival
        instead of in name order.
    partial_workers: The `workers` whose contributions were counted only in part.
    weights: For each of `workers`, the weight with which its contribution counted.
    norms: For each of `workers`, the norm of its contribution as it was sent, without buffers.
    outliers: The `workers` whose norm or weight was far above the others'.
    """

    number: int
    closed_at: datetime
    duration: float
    workers: list[str]
    total_weight: float
    metrics: dict[str, float]
    gradient_norm: float | None
    summed_on_arrival: bool
    partial_workers: list[str]
    weights: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    outliers: list[str] = field(default_factory=list)


class _AboutRound:
    """A mixin that adds shortcuts to a result that has `outcome` and `round` fields."""

    outcome: Outcome
    round: RoundRecord | None

    @property
    def applied(self) -> bool:
        return self.outcome is Outcome.APPLIED

    @property
    def workers(self) -> list[str]:
        """The names of the round's workers, sorted. Empty if `round` is None."""
        return self.round.workers if self.round else []


@dataclass(frozen=True, kw_only=True)
class StepResult(_AboutModel, _AboutRound):
    """The result of a training step. `reason` says why, if it did not count as it was sent."""

    outcome: Outcome
    reason: str
    model: ModelInfo
    round: RoundRecord | None


class Reduced(dict[str, Any], _AboutRound):
    """The result of `Client.all_reduce`: a dict from names to the combined tensors.

    It also has `outcome`, `reason` and `round`, as a `StepResult` does. If the outcome is
    "skipped", the dict is empty.
    """

    reason: str

    @property
    def tensors(self) -> dict[str, Any]:
        return self


@dataclass(frozen=True, kw_only=True)
class QueueSettings:
    """The settings that only a queue has. See `Client.queue`."""

    drop_oldest: bool
    group_timeout: float = 600.0


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """The settings that only a replay has. `uniform` means that priorities are ignored."""

    alpha: float
    uniform: bool = False


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """The settings of a queue or a replay. Exactly one of `queue` and `replay` is set.

    `capacity` counts items or rows. A `max_bytes` of 0 means that only the server's --table-memory
    limits the table's bytes.
    """

    capacity: int
    max_bytes: int
    durable: bool
    queue: QueueSettings | None
    replay: ReplaySettings | None


@dataclass(frozen=True, kw_only=True)
class TableInfo:
    """The settings and counters of a queue or a replay. Counts are in items or rows.

    `added` always equals `size + removed + dropped`. `size` includes the items that are `lent` to
    consumers, those that are `set_aside` after too many failed deliveries, and those whose group is
    `incomplete`. `sampled` counts the rows that have been sampled from a replay since the server
    started.

    `dropped` is the sum of three counts:

    dropped_overflow: Dropped or overwritten to make room.
    dropped_stale: Dropped by a drain with `not_older_than`.
    dropped_expired: Dropped because their group stayed incomplete.
    """

    name: str
    settings: TableSettings
    size: int
    size_bytes: int
    added: int
    removed: int
    dropped: int
    lent: int
    set_aside: int = 0
    sampled: int = 0
    incomplete: int = 0
    dropped_overflow: int = 0
    dropped_stale: int = 0
    dropped_expired: int = 0


class Collated(NamedTuple):
    """The result of `collate`.

    tensors: Each field's values, stacked along a new first dimension, and padded along the second.
    masks: For each field that is not a scalar, booleans of the shape (items, longest length). They
        are False where the field is padded.
    """

    tensors: dict[str, Any]
    masks: dict[str, Any]


class Batch(NamedTuple):
    """A sample from a replay.

    tensors: Each column's sampled rows, stacked along the first dimension.
    ids: The rows' ids, as int64, for `Replay.update_priorities`.
    weights: The rows' importance weights, as float32.
    """

    tensors: dict[str, Any]
    ids: Any
    weights: Any


@dataclass(frozen=True, kw_only=True)
class HostMemory:
    """The server's use of host memory.

    `reserved_bytes` counts against `limit_bytes`, which is the server's --memory-limit. The tables'
    share of it, `table_bytes`, also counts against `table_limit_bytes`.
    """

    limit_bytes: int
    reserved_bytes: int
    resident_bytes: int
    peak_resident_bytes: int
    table_limit_bytes: int
    table_bytes: int


@dataclass(frozen=True, kw_only=True)
class GpuMemory:
    """The GPU memory that the server's tensors occupy, and that its allocator has reserved."""

    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True, kw_only=True)
class OpenRound:
    """A round that is still collecting contributions.

    tag: Empty, except in a tagged all-reduce.
    size: The number of contributions that closes the round, or 0 if the round is elastic.
    arrived: The workers that have contributed.
    awaited: The members that the round is still waiting for.
    timeout: The age at which the round stops waiting.
    """

    tag: str
    age: float
    size: int
    arrived: list[str]
    awaited: list[str]
    timeout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """One model's entry in a `ServerStatus`.

    configured: Whether the model has an optimizer on the server.
    saved_version: The number of the version that a crash would go back to, or 0 if none is saved.
    save_error: Why the last checkpoint failed, if it did.
    metrics: The newest value of each of the first 64 metrics that the model's rounds have had.
    gradient_norm: The norm of the last gradient that was stepped, before clipping.
    saved_age: The time since `saved_version` was written, or loaded at startup.
    held_versions: Versions that are no longer kept, but stay in memory because readers use them.
    subscribers: The number of the version that each subscriber holds, by its worker name.
    evicted: The names of the workers that have been evicted.
    """

    model: ModelInfo
    configured: bool
    members: list[str]
    open_round: OpenRound | None
    saved_version: int
    save_error: str
    closed_rounds: int
    metrics: dict[str, float] = field(default_factory=dict)
    gradient_norm: float | None = None
    saved_age: float | None = None
    held_versions: list[int] = field(default_factory=list)
    subscribers: dict[str, int] = field(default_factory=dict)
    evicted: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class SavedModel(_AboutModel):
    """The result of `Client.checkpoint`.

    `path` is the checkpoint's folder on the server. With shards, it lists each shard's folder,
    separated by commas.
    """

    model: ModelInfo
    path: str


@dataclass(frozen=True, kw_only=True)
class KeptCheckpoint(_AboutModel):
    """One entry of `Client.list_checkpoints`. `model` describes the model as it was saved.

    round, metrics: The number and the metrics of the last round that had closed.
    saved_at: None if an earlier release wrote the checkpoint.
    undone: A rollback has undone the steps that led to it.
    outliers: The workers that were outliers between the last rollback and this checkpoint.
    candidate: A rollback with no target may choose it. Such a rollback takes the newest candidate.
    """

    model: ModelInfo
    round: int
    saved_at: datetime | None
    metrics: dict[str, float]
    undone: bool
    outliers: list[str]
    candidate: bool


@dataclass(frozen=True, kw_only=True)
class RolledBack(_AboutModel):
    """The result of `Client.rollback`. `model` is the new version, with `checkpoint`'s weights."""

    model: ModelInfo
    checkpoint: KeptCheckpoint


@dataclass(frozen=True, kw_only=True)
class GroupStatus:
    """One all-reduce group's entry in a `ServerStatus`."""

    name: str
    members: list[str]
    closed_rounds: int
    open_rounds: int
    oldest_open_round: OpenRound | None


@dataclass(frozen=True, kw_only=True)
class ServerStatus:
    """The result of `Client.status`. `gpu_memory` is None if the server runs on the CPU."""

    release: str
    device: str
    threads: int
    host_memory: HostMemory
    gpu_memory: GpuMemory | None
    open_streams: int
    models: list[ModelStatus]
    groups: list[GroupStatus]
    tables: list[TableInfo]


class WorkerEventKind(str, enum.Enum):
    """What a `WorkerEvent` reports. Each member equals its name in lower case.

    JOINED: The worker became a member.
    LEFT: The worker left, or its connection was lost.
    CONTRIBUTED: A contribution got its outcome.
    MISSED: A round waited for this member, and closed or timed out without it.
    TIMED_OUT: The worker waited in a round that timed out, so that nothing was applied.
    """

    JOINED = "joined"
    LEFT = "left"
    CONTRIBUTED = "contributed"
    MISSED = "missed"
    TIMED_OUT = "timed_out"

    __str__ = str.__str__


@dataclass(frozen=True, kw_only=True)
class WorkerEvent:
    """Something that a worker did, or failed to do.

    sequence: Rises with each event, though not by 1, and keeps rising after a server restart.
    round: The round's number or, if it did not close, that of the next round to close. It is 0 for
        a join or a leave.
    outcome: Set only for a contribution.
    lateness: How long the round had been waiting for the worker. None if the round has one seat, or
        if the worker did not wait for it.
    staleness: How many versions the gradient was behind the model.
    """

    sequence: int
    time: datetime
    worker: str
    kind: WorkerEventKind
    round: int
    outcome: Outcome | None
    lateness: float | None
    staleness: int | None


@dataclass(frozen=True, kw_only=True)
class ModelReader:
    """A client that pulls a model and does not train it, with the version of its last pull."""

    worker: str
    version: int
    pulled_at: datetime


@dataclass(frozen=True, kw_only=True)
class Activity:
    """The result of `Client.model_activity` and `Client.group_activity`.

    time: The server's clock, against which the other times can be measured.
    readers: Only a model has readers.
    rounds: Only a group's rounds are here. `Client.history` returns a model's.
    """

    time: datetime
    events: list[WorkerEvent]
    readers: list[ModelReader]
    rounds: list[RoundRecord]
