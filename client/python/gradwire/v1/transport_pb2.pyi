from gradwire.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Invitation(_message.Message):
    __slots__ = ("socket", "client_key", "server_key", "port")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    CLIENT_KEY_FIELD_NUMBER: _ClassVar[int]
    SERVER_KEY_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    socket: str
    client_key: bytes
    server_key: bytes
    port: int
    def __init__(self, socket: _Optional[str] = ..., client_key: _Optional[bytes] = ..., server_key: _Optional[bytes] = ..., port: _Optional[int] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("upload", "region", "in_place", "consumed")
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    CONSUMED_FIELD_NUMBER: _ClassVar[int]
    upload: int
    region: int
    in_place: bool
    consumed: int
    def __init__(self, upload: _Optional[int] = ..., region: _Optional[int] = ..., in_place: _Optional[bool] = ..., consumed: _Optional[int] = ...) -> None: ...

class ShareMemoryRequest(_message.Message):
    __slots__ = ("released",)
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    released: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, released: _Optional[_Iterable[int]] = ...) -> None: ...

class ShareMemoryResponse(_message.Message):
    __slots__ = ("invitation", "grants", "dropped")
    INVITATION_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    invitation: Invitation
    grants: _containers.RepeatedCompositeFieldContainer[Grant]
    dropped: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, invitation: _Optional[_Union[Invitation, _Mapping]] = ..., grants: _Optional[_Iterable[_Union[Grant, _Mapping]]] = ..., dropped: _Optional[_Iterable[int]] = ...) -> None: ...

class StripeRequest(_message.Message):
    __slots__ = ("key", "number", "data")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    number: int
    data: bytes
    def __init__(self, key: _Optional[bytes] = ..., number: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class StripeResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class PutShareHeader(_message.Message):
    __slots__ = ("team", "sharded")
    TEAM_FIELD_NUMBER: _ClassVar[int]
    SHARDED_FIELD_NUMBER: _ClassVar[int]
    team: _tensor_pb2.TeamRank
    sharded: bool
    def __init__(self, team: _Optional[_Union[_tensor_pb2.TeamRank, _Mapping]] = ..., sharded: _Optional[bool] = ...) -> None: ...

class PutShareRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: PutShareHeader
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, header: _Optional[_Union[PutShareHeader, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...

class PutShareResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetShareRequest(_message.Message):
    __slots__ = ("team", "first", "stop")
    TEAM_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    team: _tensor_pb2.TeamRank
    first: _containers.RepeatedScalarFieldContainer[int]
    stop: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, team: _Optional[_Union[_tensor_pb2.TeamRank, _Mapping]] = ..., first: _Optional[_Iterable[int]] = ..., stop: _Optional[_Iterable[int]] = ...) -> None: ...

class GetShareResponse(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: _tensor_pb2.TensorChunk
    def __init__(self, chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ...) -> None: ...
