import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from gradwire.v1 import data_pb2 as _data_pb2
from gradwire.v1 import reduce_pb2 as _reduce_pb2
from gradwire.v1 import tensor_pb2 as _tensor_pb2
from gradwire.v1 import weights_pb2 as _weights_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerEventKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_EVENT_KIND_UNSPECIFIED: _ClassVar[WorkerEventKind]
    WORKER_EVENT_KIND_JOINED: _ClassVar[WorkerEventKind]
    WORKER_EVENT_KIND_LEFT: _ClassVar[WorkerEventKind]
    WORKER_EVENT_KIND_CONTRIBUTED: _ClassVar[WorkerEventKind]
    WORKER_EVENT_KIND_MISSED: _ClassVar[WorkerEventKind]
    WORKER_EVENT_KIND_TIMED_OUT: _ClassVar[WorkerEventKind]
WORKER_EVENT_KIND_UNSPECIFIED: WorkerEventKind
WORKER_EVENT_KIND_JOINED: WorkerEventKind
WORKER_EVENT_KIND_LEFT: WorkerEventKind
WORKER_EVENT_KIND_CONTRIBUTED: WorkerEventKind
WORKER_EVENT_KIND_MISSED: WorkerEventKind
WORKER_EVENT_KIND_TIMED_OUT: WorkerEventKind

class HostMemory(_message.Message):
    __slots__ = ("limit_bytes", "reserved_bytes", "resident_bytes", "peak_resident_bytes", "table_limit_bytes", "table_bytes")
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TABLE_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    limit_bytes: int
    reserved_bytes: int
    resident_bytes: int
    peak_resident_bytes: int
    table_limit_bytes: int
    table_bytes: int
    def __init__(self, limit_bytes: _Optional[int] = ..., reserved_bytes: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., peak_resident_bytes: _Optional[int] = ..., table_limit_bytes: _Optional[int] = ..., table_bytes: _Optional[int] = ...) -> None: ...

class GpuMemory(_message.Message):
    __slots__ = ("allocated_bytes", "reserved_bytes")
    ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    allocated_bytes: int
    reserved_bytes: int
    def __init__(self, allocated_bytes: _Optional[int] = ..., reserved_bytes: _Optional[int] = ...) -> None: ...

class ServerStatus(_message.Message):
    __slots__ = ("release", "device", "threads", "host_memory", "gpu_memory", "open_streams")
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    GPU_MEMORY_FIELD_NUMBER: _ClassVar[int]
    OPEN_STREAMS_FIELD_NUMBER: _ClassVar[int]
    release: str
    device: str
    threads: int
    host_memory: HostMemory
    gpu_memory: GpuMemory
    open_streams: int
    def __init__(self, release: _Optional[str] = ..., device: _Optional[str] = ..., threads: _Optional[int] = ..., host_memory: _Optional[_Union[HostMemory, _Mapping]] = ..., gpu_memory: _Optional[_Union[GpuMemory, _Mapping]] = ..., open_streams: _Optional[int] = ...) -> None: ...

class OpenRound(_message.Message):
    __slots__ = ("tag", "age", "size", "arrived", "awaited", "timeout")
    TAG_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    tag: str
    age: _duration_pb2.Duration
    size: int
    arrived: _containers.RepeatedScalarFieldContainer[str]
    awaited: _containers.RepeatedScalarFieldContainer[str]
    timeout: _duration_pb2.Duration
    def __init__(self, tag: _Optional[str] = ..., age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., size: _Optional[int] = ..., arrived: _Optional[_Iterable[str]] = ..., awaited: _Optional[_Iterable[str]] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("model", "configured", "members", "open_round", "saved_version", "save_error", "closed_rounds", "metrics", "gradient_norm", "saved_age", "held_versions", "subscribers", "evicted")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class SubscribersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CONFIGURED_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    OPEN_ROUND_FIELD_NUMBER: _ClassVar[int]
    SAVED_VERSION_FIELD_NUMBER: _ClassVar[int]
    SAVE_ERROR_FIELD_NUMBER: _ClassVar[int]
    CLOSED_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_NORM_FIELD_NUMBER: _ClassVar[int]
    SAVED_AGE_FIELD_NUMBER: _ClassVar[int]
    HELD_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    SUBSCRIBERS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    configured: bool
    members: _containers.RepeatedScalarFieldContainer[str]
    open_round: OpenRound
    saved_version: int
    save_error: str
    closed_rounds: int
    metrics: _containers.ScalarMap[str, float]
    gradient_norm: float
    saved_age: _duration_pb2.Duration
    held_versions: _containers.RepeatedScalarFieldContainer[int]
    subscribers: _containers.ScalarMap[str, int]
    evicted: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., configured: _Optional[bool] = ..., members: _Optional[_Iterable[str]] = ..., open_round: _Optional[_Union[OpenRound, _Mapping]] = ..., saved_version: _Optional[int] = ..., save_error: _Optional[str] = ..., closed_rounds: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., gradient_norm: _Optional[float] = ..., saved_age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., held_versions: _Optional[_Iterable[int]] = ..., subscribers: _Optional[_Mapping[str, int]] = ..., evicted: _Optional[_Iterable[str]] = ...) -> None: ...

class GroupStatus(_message.Message):
    __slots__ = ("name", "members", "closed_rounds", "open_rounds", "oldest_open_round")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    OPEN_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_OPEN_ROUND_FIELD_NUMBER: _ClassVar[int]
    name: str
    members: _containers.RepeatedScalarFieldContainer[str]
    closed_rounds: int
    open_rounds: int
    oldest_open_round: OpenRound
    def __init__(self, name: _Optional[str] = ..., members: _Optional[_Iterable[str]] = ..., closed_rounds: _Optional[int] = ..., open_rounds: _Optional[int] = ..., oldest_open_round: _Optional[_Union[OpenRound, _Mapping]] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("server", "model", "group", "table")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    server: ServerStatus
    model: ModelStatus
    group: GroupStatus
    table: _data_pb2.TableInfo
    def __init__(self, server: _Optional[_Union[ServerStatus, _Mapping]] = ..., model: _Optional[_Union[ModelStatus, _Mapping]] = ..., group: _Optional[_Union[GroupStatus, _Mapping]] = ..., table: _Optional[_Union[_data_pb2.TableInfo, _Mapping]] = ...) -> None: ...

class WorkerEvent(_message.Message):
    __slots__ = ("sequence", "time", "worker", "kind", "round", "outcome", "lateness", "staleness")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    LATENESS_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    time: _timestamp_pb2.Timestamp
    worker: str
    kind: WorkerEventKind
    round: int
    outcome: _reduce_pb2.Outcome
    lateness: _duration_pb2.Duration
    staleness: int
    def __init__(self, sequence: _Optional[int] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., worker: _Optional[str] = ..., kind: _Optional[_Union[WorkerEventKind, str]] = ..., round: _Optional[int] = ..., outcome: _Optional[_Union[_reduce_pb2.Outcome, str]] = ..., lateness: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., staleness: _Optional[int] = ...) -> None: ...

class ModelReader(_message.Message):
    __slots__ = ("worker", "version", "pulled_at")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PULLED_AT_FIELD_NUMBER: _ClassVar[int]
    worker: str
    version: int
    pulled_at: _timestamp_pb2.Timestamp
    def __init__(self, worker: _Optional[str] = ..., version: _Optional[int] = ..., pulled_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("time", "events", "readers", "rounds")
    TIME_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    time: _timestamp_pb2.Timestamp
    events: _containers.RepeatedCompositeFieldContainer[WorkerEvent]
    readers: _containers.RepeatedCompositeFieldContainer[ModelReader]
    rounds: _containers.RepeatedCompositeFieldContainer[_reduce_pb2.RoundRecord]
    def __init__(self, time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., events: _Optional[_Iterable[_Union[WorkerEvent, _Mapping]]] = ..., readers: _Optional[_Iterable[_Union[ModelReader, _Mapping]]] = ..., rounds: _Optional[_Iterable[_Union[_reduce_pb2.RoundRecord, _Mapping]]] = ...) -> None: ...

class GetActivityRequest(_message.Message):
    __slots__ = ("model", "group", "after_event", "after_round")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    AFTER_EVENT_FIELD_NUMBER: _ClassVar[int]
    AFTER_ROUND_FIELD_NUMBER: _ClassVar[int]
    model: str
    group: str
    after_event: int
    after_round: int
    def __init__(self, model: _Optional[str] = ..., group: _Optional[str] = ..., after_event: _Optional[int] = ..., after_round: _Optional[int] = ...) -> None: ...

class GetActivityResponse(_message.Message):
    __slots__ = ("activity",)
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    activity: Activity
    def __init__(self, activity: _Optional[_Union[Activity, _Mapping]] = ...) -> None: ...

class CheckpointRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class CheckpointResponse(_message.Message):
    __slots__ = ("model", "path")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    path: str
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., path: _Optional[str] = ...) -> None: ...

class ListCheckpointsRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class KeptCheckpoint(_message.Message):
    __slots__ = ("model", "round", "saved_at", "metrics", "undone", "outliers", "candidate")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SAVED_AT_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    UNDONE_FIELD_NUMBER: _ClassVar[int]
    OUTLIERS_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    round: int
    saved_at: _timestamp_pb2.Timestamp
    metrics: _containers.ScalarMap[str, float]
    undone: bool
    outliers: _containers.RepeatedScalarFieldContainer[str]
    candidate: bool
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., round: _Optional[int] = ..., saved_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., metrics: _Optional[_Mapping[str, float]] = ..., undone: _Optional[bool] = ..., outliers: _Optional[_Iterable[str]] = ..., candidate: _Optional[bool] = ...) -> None: ...

class ListCheckpointsResponse(_message.Message):
    __slots__ = ("checkpoints",)
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    checkpoints: _containers.RepeatedCompositeFieldContainer[KeptCheckpoint]
    def __init__(self, checkpoints: _Optional[_Iterable[_Union[KeptCheckpoint, _Mapping]]] = ...) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("model", "version", "request_id", "attempt", "metadata", "verify_only")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ONLY_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    request_id: str
    attempt: _tensor_pb2.Attempt
    metadata: _containers.ScalarMap[str, str]
    verify_only: bool
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., request_id: _Optional[str] = ..., attempt: _Optional[_Union[_tensor_pb2.Attempt, _Mapping]] = ..., metadata: _Optional[_Mapping[str, str]] = ..., verify_only: _Optional[bool] = ...) -> None: ...

class RollbackResponse(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ...) -> None: ...

class EvictRequest(_message.Message):
    __slots__ = ("model", "worker", "undo")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    model: str
    worker: str
    undo: bool
    def __init__(self, model: _Optional[str] = ..., worker: _Optional[str] = ..., undo: _Optional[bool] = ...) -> None: ...

class EvictResponse(_message.Message):
    __slots__ = ("was_member",)
    WAS_MEMBER_FIELD_NUMBER: _ClassVar[int]
    was_member: bool
    def __init__(self, was_member: _Optional[bool] = ...) -> None: ...

class GetIdentityRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetIdentityResponse(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    def __init__(self, worker: _Optional[str] = ...) -> None: ...
