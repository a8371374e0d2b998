"""The C++ extension, which client/native builds. Only `native_transport.py` and its parts use it.

Functions release the GIL while they wait or move bytes, and run signal handlers meanwhile. A
handler that raises cancels the call.
"""

from collections.abc import Sequence
from typing import NewType, TypeAlias

from gradwire._transport.interface import Meter

Connection = NewType("Connection", object)
Layout = NewType("Layout", object)
Call = NewType("Call", object)
Upload = NewType("Upload", object)
Chunks = NewType("Chunks", object)
Download = NewType("Download", object)
SentCopy = NewType("SentCopy", object)
Patch = NewType("Patch", object)
# A list with the address or the buffer of each tensor. The caller keeps the memory alive.
Memory: TypeAlias = Sequence[int | memoryview]

class Failure(Exception):
    """Its arguments are the name of the status code, the reason or "", and the message."""

class Ended(Exception):
    """A read has found that the call is over. `finish` gives the cause."""

def connect(
    address: bytes,
    keepalive: float,
    stream_window: int,
    shared_memory: bool,
    tls: bool,
    ca: bytes,
    cert: bytes,
    key: bytes,
    server_name: bytes,
    /,
) -> Connection: ...
def set_token(connection: Connection, token: bytes, /) -> None: ...
def probe(connection: Connection, timeout: float, /) -> None: ...
def disconnect(connection: Connection, /) -> None:
    """Cancels every call. The socket closes once the connection and its calls are dropped."""

def parse_layout(specs: bytes, /) -> Layout:
    """`specs` is a serialized TensorChunk."""

def checksums(layout: Layout, tensors: Memory, /) -> list[int]: ...
def start(connection: Connection, method: bytes, headers: bytes, /) -> Call: ...
def write(call: Call, request: bytes, last: bool, /) -> None: ...
def end_sending(call: Call, /) -> None: ...
def finish(call: Call, /) -> None: ...
def cancel(call: Call, /) -> None: ...

# client/native/upload.h describes these.
def begin_upload(
    call: Call, request: bytes, layout: Layout, encoding: int, overlap: bool, /
) -> Upload: ...
def write_tensors(
    upload: Upload, first: int, tensors: Memory, residuals: Memory, meter: Meter | None, /
) -> Chunks | None:
    """Returns the encoded chunks if there are residuals."""

def write_chunks(upload: Upload, chunks: Chunks, meter: Meter | None, /) -> None: ...
def write_bytes(upload: Upload, wire: memoryview, meter: Meter | None, /) -> None: ...
def is_uploading(upload: Upload, /) -> bool: ...

# client/native/download.h describes these. The first bytes that they return are response fields.
def read(call: Call, /) -> tuple[bytes, Download | None]: ...
def read_specs(download: Download, /) -> tuple[bytes, bytes]: ...
def begin_download(download: Download, layout: Layout, finds_checksums: bool, /) -> None: ...
def fill_tensors(
    download: Download, first: int, tensors: Memory, meter: Meter | None, /
) -> None: ...
def fill_bytes(download: Download, wire: memoryview, meter: Meter | None, /) -> None: ...
def end_download(download: Download, meter: Meter | None, /) -> tuple[bytes, list[int]]:
    """Also returns each tensor's checksum, if they were asked for."""

# client/cpp/sent_copy.h and client/cpp/patch.h describe these. They skip a tensor at address 0.
def new_sent_copy() -> SentCopy: ...
def keep_only(copy: SentCopy, layout: Layout, /) -> None: ...
def advance_copy(
    copy: SentCopy, layout: Layout, first: int, tensors: Memory, copies_all: bool, /
) -> list[bytes | memoryview | None]:
    """Returns each delta. With `copies_all`, a tensor that has none gets a view of its copy."""

def new_patch(sent: Layout, received: Memory, /) -> Patch: ...
def apply_patch(patch: Patch, first: int, tensors: Memory, /) -> list[int]: ...

# common/codec/topk.h describes these. The layout has one dense tensor, and each list one entry.
def pack_topk(dense: Layout, tensor: Memory, residual: Memory, is_drift: bool, /) -> bytes: ...
def expand_topk(dense: Layout, packed: memoryview, tensor: Memory, /) -> None: ...
