import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from gradwire.v1 import data_pb2 as _data_pb2
from gradwire.v1 import weights_pb2 as _weights_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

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
    __slots__ = ("tag", "age", "size", "arrived", "awaited")
    TAG_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    tag: str
    age: _duration_pb2.Duration
    size: int
    arrived: _containers.RepeatedScalarFieldContainer[str]
    awaited: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tag: _Optional[str] = ..., age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., size: _Optional[int] = ..., arrived: _Optional[_Iterable[str]] = ..., awaited: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("model", "configured", "members", "open_round", "saved_version", "save_error", "closed_rounds")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CONFIGURED_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    OPEN_ROUND_FIELD_NUMBER: _ClassVar[int]
    SAVED_VERSION_FIELD_NUMBER: _ClassVar[int]
    SAVE_ERROR_FIELD_NUMBER: _ClassVar[int]
    CLOSED_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    model: _weights_pb2.ModelInfo
    configured: bool
    members: _containers.RepeatedScalarFieldContainer[str]
    open_round: OpenRound
    saved_version: int
    save_error: str
    closed_rounds: int
    def __init__(self, model: _Optional[_Union[_weights_pb2.ModelInfo, _Mapping]] = ..., configured: _Optional[bool] = ..., members: _Optional[_Iterable[str]] = ..., open_round: _Optional[_Union[OpenRound, _Mapping]] = ..., saved_version: _Optional[int] = ..., save_error: _Optional[str] = ..., closed_rounds: _Optional[int] = ...) -> None: ...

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
