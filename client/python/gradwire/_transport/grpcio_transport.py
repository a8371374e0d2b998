"""Implements the transport of `interface.py` on grpcio, for installations without the extension.

It is meant to stay plain: what makes transfers fast is written once, in C++. Tensors are sent and
received one chunk at a time, so a transfer needs little extra memory.
"""

from __future__ import annotations

import math
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import grpc
import xxhash

from gradwire._transport import codec, process, spec_lists
from gradwire._transport.dtypes import size_in_bytes
from gradwire._transport.interface import (
    Decoding,
    Encoded,
    Headers,
    Meter,
    Placement,
    Response,
    Source,
    Spec,
    Target,
    Upload,
)
from gradwire._transport.interrupts import DeferSignals
from gradwire._transport.settings import Settings
from gradwire._transport.status import error_for
from gradwire.errors import Error, UnavailableError
from gradwire.v1 import tensor_pb2, weights_pb2

_PREFIX = "/gradwire.v1."
_CHUNK_BYTES = 2 << 20
_OVERLAP_CHUNK_ELEMENTS = 256 << 10


class GrpcTransport:
    """Implements `Transport` on a grpcio channel."""

    name: Literal["native", "grpcio"] = "grpcio"

    def __init__(self, settings: Settings, token: str) -> None:
        options = list(_channel_options(settings).items())
        if settings.tls:
            credentials = grpc.ssl_channel_credentials(*settings.tls._read())
            channel = grpc.secure_channel(settings.address, credentials, options)
        else:
            channel = grpc.insecure_channel(settings.address, options)
        self._channel = process.keep_from_children(channel)
        self.set_token(token)

    def probe(self, timeout: float) -> None:
        request = weights_pb2.ListModelsRequest(page_size=1).SerializeToString()
        call = self._channel.unary_unary(_PREFIX + "Weights/ListModels")
        try:
            call(request, timeout=timeout, wait_for_ready=True, metadata=self._headers)
        except grpc.RpcError as failure:
            raise _translate(failure) from None

    def set_token(self, token: str) -> None:
        self._headers = [("authorization", f"Bearer {token}")] if token else []

    def close(self) -> None:
        self._channel.close()

    def checksums(self, sources: Sequence[Source]) -> list[int]:
        return [0 if 0 in s.spec.shape else xxhash.xxh3_64_intdigest(s.read()) for s in sources]

    def call(self, method: str, upload: Upload, headers: Headers = ()) -> _Stream:
        if upload.tensors is None and not upload.preface:
            # A stream of requests would cost grpcio another thread.
            request = upload.request.SerializeToString()
            return _Stream(self._start("unary_stream", method, request, headers), _Outbox())
        stream = self.open(method, headers)
        stream.send(upload)
        stream.end_sending()
        return stream

    def open(self, method: str, headers: Headers = ()) -> _Stream:
        outbox = _Outbox()
        return _Stream(self._start("stream_stream", method, outbox.messages(), headers), outbox)

    def _start(
        self, kind: str, method: str, requests: bytes | Iterator[bytes], headers: Headers
    ) -> Any:
        metadata = [*self._headers, *headers]
        try:
            return getattr(self._channel, kind)(_PREFIX + method)(requests, metadata=metadata)
        except ValueError:
            raise UnavailableError("the connection was closed") from None


class _Outbox:
    """The queue of a call's uploads, which gRPC reads on its own thread. None ends the queue."""

    def __init__(self) -> None:
        self._uploads: queue.SimpleQueue[Upload | None] = queue.SimpleQueue()
        self.put = self._uploads.put
        self.failure: Exception | None = None

    def messages(self) -> Iterator[bytes]:
        try:
            for messages in map(_messages, iter(self._uploads.get, None)):
                yield from messages
        except Exception as failure:
            # Keep the exception for the receiver to raise: gRPC would only log it, and report
            # UNKNOWN. The call still ends, because the server refuses a truncated bundle.
            self.failure = failure


class _Stream:
    """Implements `Stream` on one grpcio call."""

    def __init__(self, call: Any, outbox: _Outbox) -> None:
        self._call, self._outbox = process.keep_from_children(call), outbox
        self._peeked: list[bytes] = []

    def send(self, upload: Upload) -> None:
        self._outbox.put(upload)

    def end_sending(self) -> None:
        self._outbox.put(None)

    def peek(self, kind: type[Response]) -> Response | None:
        if (message := self._next()) is None:
            return None
        self._peeked.append(message)
        _Inbox(response := kind(), message, self._next)
        return response

    def receive(
        self,
        kind: type[Response],
        place: Placement[Response] | None,
        meter: Meter | None = None,
        checksums: dict[int, int] | None = None,
    ) -> Response | None:
        if (message := self._next()) is None:
            return None
        if place is None:
            return kind.FromString(message)
        response = kind()
        inbox = _Inbox(response, message, self._next)
        if inbox.has_bundle:
            specs, encodings = inbox.read_specs()
            inbox.fill(specs, encodings, place(response, specs), meter)
        return response

    def close(self) -> None:
        if not process.is_forked():
            with DeferSignals():
                self._call.cancel()
                self._outbox.put(None)

    def _next(self) -> bytes | None:
        """Returns the next serialized message, or None if the call has ended successfully."""
        if self._peeked:
            return self._peeked.pop()
        with DeferSignals(self._call.cancel):
            try:
                message: bytes | None = next(self._call, None)
                return message
            except grpc.RpcError as error:
                raise self._outbox.failure or _translate(error) from None


def _translate(failure: Any) -> Error:
    reason = dict(failure.trailing_metadata() or ()).get("gradwire-reason")
    return error_for(failure.code().name, reason, failure.details() or "")


def _wire_size(spec: Spec, encoding: int) -> int:
    if spec.alias_of:
        return 0
    return codec.encoded_size(encoding, math.prod(spec.shape)) if encoding else size_in_bytes(spec)


def _messages(upload: Upload) -> Iterator[bytes]:
    """Yields the messages of an upload. Each tensor is read and encoded only when it is needed."""
    request, tensors, asked, meter, preface, overlap, await_tensor, afterword = upload
    yield from (message.SerializeToString() for message in preface)
    header = request.SerializeToString()
    if tensors is None:
        yield header
        return
    specs = tuple(tensor.spec for tensor in tensors)
    done, total = 0, sum(_wire_size(spec, codec.encoding_for(spec, asked)) for spec in specs)
    floats = Spec("", tensor_pb2.DATA_TYPE_FLOAT32, (_OVERLAP_CHUNK_ELEMENTS,))
    size = _wire_size(floats, asked) if overlap else _CHUNK_BYTES
    pieces = _pieces(tensors, asked, await_tensor)
    chunks, lists = _joined(pieces, size), spec_lists.pack_specs(specs, asked)[:]
    while lists or done < total:
        message: Any = type(request).FromString(header)
        message.chunk.MergeFromString(lists.pop(0) if lists else b"")
        message.chunk.data = data = b"" if lists else next(chunks)
        header, done = b"", done + len(data)
        message.chunk.last = not lists and done == total
        if meter:
            meter(done, total)
        yield message.SerializeToString()
    if afterword:
        yield afterword().SerializeToString()


def _pieces(
    tensors: Sequence[Source], asked: int, await_tensor: Callable[[int], int] | None
) -> Iterator[memoryview]:
    """Yields the tensors' wire bytes in order, in pieces of any size."""
    for index, tensor in enumerate(tensors):
        if await_tensor:
            await_tensor(index)
        if (spec := tensor.spec).alias_of or 0 in spec.shape:
            continue
        encoding = codec.encoding_for(spec, asked)
        if isinstance(tensor, Encoded):
            yield from tensor.encoded(encoding)
        elif encoding:
            yield from codec.encode(spec, encoding, tensor.read())
        else:
            yield tensor.read()


def _joined(pieces: Iterator[memoryview], size: int) -> Iterator[bytes]:
    """Yields the bytes of `pieces`, `size` at a time, and then the rest."""
    chunk: list[memoryview] = []
    room = size
    for piece in pieces:
        while len(piece) > room:
            yield b"".join([*chunk, piece[:room]])
            piece, chunk, room = piece[room:], [], size
        chunk.append(piece)
        room -= len(piece)
    yield b"".join(chunk)


class _Inbox:
    """Reads one incoming bundle, and merges the other fields of its messages into `response`."""

    def __init__(
        self, response: Any, first: bytes, next_message: Callable[[], bytes | None]
    ) -> None:
        self._response = response
        self._next_message = next_message
        self._report: Callable[[], None] = lambda: None
        self._received = 0
        self._specs, self._data, self._last = b"", memoryview(b""), False
        self.has_bundle = self._accept(first)

    def read_specs(self) -> tuple[tuple[Spec, ...], tuple[int, ...]]:
        """Reads messages until all specs have arrived. Returns the specs and their encodings."""
        while not self._data and not self._last:
            self._advance()
        return spec_lists.unpack_specs(self._specs)

    def fill(
        self,
        specs: tuple[Spec, ...],
        encodings: tuple[int, ...],
        targets: Sequence[Target | None],
        meter: Meter | None,
    ) -> None:
        """Reads the rest of the bundle into `targets`, and skips tensors whose target is None."""
        if meter:
            total = sum(map(_wire_size, specs, encodings))
            self._report = lambda: meter(self._received, total)
            self._report()
        for spec, encoding, target in zip(specs, encodings, targets, strict=True):
            if spec.alias_of or 0 in spec.shape:
                continue
            if target is None:
                self._take(_wire_size(spec, encoding))
                continue
            if isinstance(target, Decoding):
                for memory in target.buffers(encoding):
                    self._copy_to(memory)
                continue
            memory = target.open()
            if encoding:
                codec.decode(spec, encoding, self._take, memory)
            else:
                self._copy_to(memory)
            target.commit(memory)
        while not self._last:
            self._advance()

    def _take(self, size: int) -> memoryview:
        """Consumes the next `size` bytes. They are copied only if they span messages."""
        if size > len(self._data):
            self._copy_to(joined := memoryview(bytearray(size)))
            return joined
        taken, self._data = self._data[:size], self._data[size:]
        return taken

    def _copy_to(self, memory: memoryview) -> None:
        while (size := len(self._data)) < len(memory):
            memory[:size] = self._data
            memory = memory[size:]
            self._advance()
        memory[:] = self._take(len(memory))

    def _advance(self) -> None:
        if self._last or not (message := self._next_message()) or not self._accept(message):
            raise UnavailableError("the server ended the call in the middle of a bundle")
        self._report()

    def _accept(self, serialized: bytes) -> bool:
        """Makes this the current message, and returns whether it has a chunk."""
        message = self._response.FromString(serialized)
        if has_chunk := bool(message.HasField("chunk")):
            self._data, self._last = memoryview(message.chunk.data), message.chunk.last
            self._received += len(self._data)
            message.chunk.data, message.chunk.last = b"", False
            self._specs += message.chunk.SerializeToString()
            message.chunk.CopyFrom(tensor_pb2.TensorChunk(last=True))
        self._response.MergeFrom(message)
        return has_chunk


def _channel_options(settings: Settings) -> dict[str, int | str]:
    """Returns the same options as the C++ client uses. transport.cc and connection.cc say why."""
    keepalive_ms = round(min(max(settings.keepalive * 1e3, 1), 1e9))
    window = min(max(settings.stream_window, _CHUNK_BYTES + (64 << 10)), 1 << 30)
    name = settings.tls.server_name if settings.tls else None
    return {
        **({"grpc.ssl_target_name_override": name} if name else {}),
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": window,
        "grpc.http2.max_frame_size": 4 << 20,
        "grpc.keepalive_time_ms": keepalive_ms,
        "grpc.keepalive_timeout_ms": keepalive_ms,
        "grpc.http2.ping_timeout_ms": min(6 * keepalive_ms, 10**9),
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.enable_http_proxy": 0,
        "grpc.enable_retries": 0,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 1000,
        "grpc.dns_min_time_between_resolutions_ms": 1000,
    }
