import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from gradwire.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class QueueSettings(_message.Message):
    __slots__ = ("drop_oldest", "group_timeout")
    DROP_OLDEST_FIELD_NUMBER: _ClassVar[int]
    GROUP_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    drop_oldest: bool
    group_timeout: _duration_pb2.Duration
    def __init__(self, drop_oldest: _Optional[bool] = ..., group_timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ReplaySettings(_message.Message):
    __slots__ = ("alpha", "uniform")
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    UNIFORM_FIELD_NUMBER: _ClassVar[int]
    alpha: float
    uniform: bool
    def __init__(self, alpha: _Optional[float] = ..., uniform: _Optional[bool] = ...) -> None: ...

class TableSettings(_message.Message):
    __slots__ = ("capacity", "max_bytes", "durable", "queue", "replay")
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    capacity: int
    max_bytes: int
    durable: bool
    queue: QueueSettings
    replay: ReplaySettings
    def __init__(self, capacity: _Optional[int] = ..., max_bytes: _Optional[int] = ..., durable: _Optional[bool] = ..., queue: _Optional[_Union[QueueSettings, _Mapping]] = ..., replay: _Optional[_Union[ReplaySettings, _Mapping]] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("name", "settings", "size", "size_bytes", "added", "removed", "dropped", "lent", "set_aside", "sampled", "incomplete", "dropped_overflow", "dropped_stale", "dropped_expired")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    LENT_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_FIELD_NUMBER: _ClassVar[int]
    DROPPED_OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    DROPPED_STALE_FIELD_NUMBER: _ClassVar[int]
    DROPPED_EXPIRED_FIELD_NUMBER: _ClassVar[int]
    name: str
    settings: TableSettings
    size: int
    size_bytes: int
    added: int
    removed: int
    dropped: int
    lent: int
    set_aside: int
    sampled: int
    incomplete: int
    dropped_overflow: int
    dropped_stale: int
    dropped_expired: int
    def __init__(self, name: _Optional[str] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., size: _Optional[int] = ..., size_bytes: _Optional[int] = ..., added: _Optional[int] = ..., removed: _Optional[int] = ..., dropped: _Optional[int] = ..., lent: _Optional[int] = ..., set_aside: _Optional[int] = ..., sampled: _Optional[int] = ..., incomplete: _Optional[int] = ..., dropped_overflow: _Optional[int] = ..., dropped_stale: _Optional[int] = ..., dropped_expired: _Optional[int] = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("table", "settings")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    table: str
    settings: TableSettings
    def __init__(self, table: _Optional[str] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ...) -> None: ...

class CreateTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: TableInfo
    def __init__(self, table: _Optional[_Union[TableInfo, _Mapping]] = ...) -> None: ...

class GetTableRequest(_message.Message):
    __slots__ = ("table", "wait", "size_bytes", "group_size")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    table: str
    wait: _duration_pb2.Duration
    size_bytes: int
    group_size: int
    def __init__(self, table: _Optional[str] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., size_bytes: _Optional[int] = ..., group_size: _Optional[int] = ...) -> None: ...

class GetTableResponse(_message.Message):
    __slots__ = ("table", "has_room")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    HAS_ROOM_FIELD_NUMBER: _ClassVar[int]
    table: TableInfo
    has_room: bool
    def __init__(self, table: _Optional[_Union[TableInfo, _Mapping]] = ..., has_room: _Optional[bool] = ...) -> None: ...

class ListTablesRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListTablesResponse(_message.Message):
    __slots__ = ("tables", "next_page_token")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
    next_page_token: str
    def __init__(self, tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteTableRequest(_message.Message):
    __slots__ = ("table", "attempt")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    table: str
    attempt: _tensor_pb2.Attempt
    def __init__(self, table: _Optional[str] = ..., attempt: _Optional[_Union[_tensor_pb2.Attempt, _Mapping]] = ...) -> None: ...

class DeleteTableResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PutHeader(_message.Message):
    __slots__ = ("table", "request_id", "wait", "metadata", "produced_by", "worker", "attempt", "group", "group_size")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PRODUCED_BY_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    table: str
    request_id: str
    wait: _duration_pb2.Duration
    metadata: _containers.ScalarMap[str, str]
    produced_by: _tensor_pb2.Version
    worker: str
    attempt: _tensor_pb2.Attempt
    group: str
    group_size: int
    def __init__(self, table: _Optional[str] = ..., request_id: _Optional[str] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., metadata: _Optional[_Mapping[str, str]] = ..., produced_by: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., worker: _Optional[str] = ..., attempt: _Optional[_Union[_tensor_pb2.Attempt, _Mapping]] = ..., group: _Optional[str] = ..., group_size: _Optional[int] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("header", "chunk", "priorities")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    header: PutHeader
    chunk: _tensor_pb2.TensorChunk
    priorities: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, header: _Optional[_Union[PutHeader, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ..., priorities: _Optional[_Iterable[float]] = ...) -> None: ...

class PutResponse(_message.Message):
    __slots__ = ("first_id", "table")
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    first_id: int
    table: TableInfo
    def __init__(self, first_id: _Optional[int] = ..., table: _Optional[_Union[TableInfo, _Mapping]] = ...) -> None: ...

class DrainHeader(_message.Message):
    __slots__ = ("table", "max_items", "min_items", "wait", "not_older_than", "lease", "set_aside", "having", "lacking", "fields", "newest_first")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    MAX_ITEMS_FIELD_NUMBER: _ClassVar[int]
    MIN_ITEMS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    NOT_OLDER_THAN_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_FIELD_NUMBER: _ClassVar[int]
    HAVING_FIELD_NUMBER: _ClassVar[int]
    LACKING_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIRST_FIELD_NUMBER: _ClassVar[int]
    table: str
    max_items: int
    min_items: int
    wait: _duration_pb2.Duration
    not_older_than: _tensor_pb2.Version
    lease: _duration_pb2.Duration
    set_aside: bool
    having: _containers.RepeatedScalarFieldContainer[str]
    lacking: _containers.RepeatedScalarFieldContainer[str]
    fields: FieldNames
    newest_first: bool
    def __init__(self, table: _Optional[str] = ..., max_items: _Optional[int] = ..., min_items: _Optional[int] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., not_older_than: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., lease: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., set_aside: _Optional[bool] = ..., having: _Optional[_Iterable[str]] = ..., lacking: _Optional[_Iterable[str]] = ..., fields: _Optional[_Union[FieldNames, _Mapping]] = ..., newest_first: _Optional[bool] = ...) -> None: ...

class FieldNames(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("header", "acknowledge", "release", "add_to", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ADD_TO_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: DrainHeader
    acknowledge: _containers.RepeatedScalarFieldContainer[int]
    release: _containers.RepeatedScalarFieldContainer[int]
    add_to: int
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, header: _Optional[_Union[DrainHeader, _Mapping]] = ..., acknowledge: _Optional[_Iterable[int]] = ..., release: _Optional[_Iterable[int]] = ..., add_to: _Optional[int] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("id", "metadata", "produced_by", "deliveries", "group", "group_size")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PRODUCED_BY_FIELD_NUMBER: _ClassVar[int]
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    id: int
    metadata: _containers.ScalarMap[str, str]
    produced_by: _tensor_pb2.Version
    deliveries: int
    group: str
    group_size: int
    def __init__(self, id: _Optional[int] = ..., metadata: _Optional[_Mapping[str, str]] = ..., produced_by: _Optional[_Union[_tensor_pb2.Version, _Mapping]] = ..., deliveries: _Optional[int] = ..., group: _Optional[str] = ..., group_size: _Optional[int] = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ("item", "chunk", "end", "added_to")
    ITEM_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ADDED_TO_FIELD_NUMBER: _ClassVar[int]
    item: Item
    chunk: _tensor_pb2.TensorChunk
    end: bool
    added_to: int
    def __init__(self, item: _Optional[_Union[Item, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ..., end: _Optional[bool] = ..., added_to: _Optional[int] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("table", "batch_size", "beta", "min_size", "wait", "encoding", "seed")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    MIN_SIZE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    table: str
    batch_size: int
    beta: float
    min_size: int
    wait: _duration_pb2.Duration
    encoding: _tensor_pb2.Encoding
    seed: int
    def __init__(self, table: _Optional[str] = ..., batch_size: _Optional[int] = ..., beta: _Optional[float] = ..., min_size: _Optional[int] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., encoding: _Optional[_Union[_tensor_pb2.Encoding, str]] = ..., seed: _Optional[int] = ...) -> None: ...

class SampleResponse(_message.Message):
    __slots__ = ("ids", "weights", "chunk")
    IDS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    weights: _containers.RepeatedScalarFieldContainer[float]
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., weights: _Optional[_Iterable[float]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class UpdatePrioritiesRequest(_message.Message):
    __slots__ = ("table", "ids", "priorities")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    priorities: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ..., priorities: _Optional[_Iterable[float]] = ...) -> None: ...

class UpdatePrioritiesResponse(_message.Message):
    __slots__ = ("gone",)
    GONE_FIELD_NUMBER: _ClassVar[int]
    gone: int
    def __init__(self, gone: _Optional[int] = ...) -> None: ...
