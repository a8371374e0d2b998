import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from gradwire.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ModelInfo(_message.Message):
    __slots__ = ("name", "version", "metadata", "tensor_count", "size_bytes", "kept_versions", "steps", "id", "schedule")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ScheduleEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    TENSOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEPT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: _tensor_pb2.Version
    metadata: _containers.ScalarMap[str, str]
    tensor_count: int
    size_bytes: int
    kept_versions: _containers.RepeatedScalarFieldContainer[int]
    steps: int
    id: str
    schedule: _containers.ScalarMap[str, float]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., metadata: _Optional[_Mapping[str, str]] = ..., tensor_count: _Optional[int] = ..., size_bytes: _Optional[int] = ..., kept_versions: _Optional[_Iterable[int]] = ..., steps: _Optional[int] = ..., id: _Optional[str] = ..., schedule: _Optional[_Mapping[str, float]] = ...) -> None: ...

class PushHeader(_message.Message):
    __slots__ = ("model", "expected", "metadata", "partial", "keep_versions", "request_id", "worker", "attempt")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    KEEP_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    model: str
    expected: _tensor_pb2.Version
    metadata: _containers.ScalarMap[str, str]
    partial: bool
    keep_versions: int
    request_id: str
    worker: str
    attempt: _tensor_pb2.Attempt
    def __init__(self, model: _Optional[str] = ..., expected: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., metadata: _Optional[_Mapping[str, str]] = ..., partial: _Optional[bool] = ..., keep_versions: _Optional[int] = ..., request_id: _Optional[str] = ..., worker: _Optional[str] = ..., attempt: _Optional[_Union[_tensor_pb2.Attempt, _Mapping]] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: PushHeader
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, header: _Optional[_Union[PushHeader, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class PushResponse(_message.Message):
    __slots__ = ("accepted", "model")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    model: ModelInfo
    def __init__(self, accepted: _Optional[bool] = ..., model: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("model", "version", "have", "wait", "names", "encoding", "worker", "base", "holds")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HAVE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: _tensor_pb2.Version
    have: _tensor_pb2.Version
    wait: _duration_pb2.Duration
    names: _containers.RepeatedScalarFieldContainer[str]
    encoding: _tensor_pb2.Encoding
    worker: str
    base: _tensor_pb2.Version
    holds: int
    def __init__(self, model: _Optional[str] = ..., version: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., have: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., names: _Optional[_Iterable[str]] = ..., encoding: _Optional[_Union[_tensor_pb2.Encoding, str]] = ..., worker: _Optional[str] = ..., base: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., holds: _Optional[int] = ...) -> None: ...

class PullResponse(_message.Message):
    __slots__ = ("model", "chunk")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    model: ModelInfo
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, model: _Optional[_Union[ModelInfo, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: ModelInfo
    def __init__(self, model: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models", "next_page_token")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    next_page_token: str
    def __init__(self, models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteModelRequest(_message.Message):
    __slots__ = ("model", "attempt", "created", "worker")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    model: str
    attempt: _tensor_pb2.Attempt
    created: _tensor_pb2.Version
    worker: str
    def __init__(self, model: _Optional[str] = ..., attempt: _Optional[_Union[_tensor_pb2.Attempt, _Mapping]] = ..., created: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., worker: _Optional[str] = ...) -> None: ...

class DeleteModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
