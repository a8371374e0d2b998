"""Implements the transport of `interface.py` on grpcio. Each `Connection` has one.

Tensors are sent and received one chunk at a time, so a transfer needs little extra memory.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from gradwire._transport import codec, framing, process
from gradwire._transport.dtypes import size_in_bytes
from gradwire._transport.interface import (
    Decoding,
    Encoded,
    Meter,
    Placement,
    Response,
    Spec,
    Target,
    Upload,
)
from gradwire._transport.interrupts import DeferSignals
from gradwire.errors import Error, UnavailableError
from gradwire.v1 import tensor_pb2

_PREFIX = "/gradwire.v1."


class GrpcTransport:
    """Implements `Transport` on a channel. `translate` converts gRPC's errors to the client's."""

    def __init__(
        self,
        channel: grpc.Channel,
        headers: Sequence[tuple[str, str]],
        translate: Callable[[Any], Error],
    ) -> None:
        self._headers = headers
        self._translate = translate
        # With no serializers, messages are plain bytes.
        self._send_one = functools.cache(channel.unary_stream)
        self._send_many = functools.cache(channel.stream_stream)

    def call(self, method: str, upload: Upload) -> _Stream:
        frames = _frames(upload)
        first = next(frames)
        # Send a single message as a unary request. It looks the same on the wire, and a stream of
        # requests would cost gRPC another thread.
        if first.last:
            return _Stream(
                self._send_one(_PREFIX + method)(first.message, metadata=self._headers),
                self._translate,
            )
        return self.open(method, itertools.chain([first], frames), None)

    def open(self, method: str, *queued: Iterator[framing.Frame] | None) -> _Stream:
        """Starts a streaming call with `queued` already in its outbox. None ends the requests."""
        outbox = _Outbox()
        for frames in queued:
            outbox.put(frames)
        return _Stream(
            self._send_many(_PREFIX + method)(outbox.messages(), metadata=self._headers),
            self._translate,
            outbox,
        )


class _Outbox:
    """The queue of a call's uploads, which gRPC reads on its own thread. None ends the queue."""

    def __init__(self) -> None:
        self._uploads: queue.SimpleQueue[Iterator[framing.Frame] | None] = queue.SimpleQueue()
        self.put = self._uploads.put
        self.failure: Exception | None = None

    def messages(self) -> Iterator[bytes]:
        try:
            for frames in iter(self._uploads.get, None):
                yield from map(operator.attrgetter("message"), frames)
        except Exception as failure:
            # Keep the exception for the receiver to raise: gRPC would only log it, and report
            # UNKNOWN. The call still ends, because the server refuses a truncated bundle.
            self.failure = failure


class _Stream:
    """Implements `Stream` on one grpcio call."""

    def __init__(
        self, call: Any, translate: Callable[[Any], Error], outbox: _Outbox | None = None
    ) -> None:
        self._call = process.keep_from_children(call)
        self._translate = translate
        self._outbox = outbox or _Outbox()
        self._peeked: list[bytes] = []

    def send(self, upload: Upload) -> None:
        self._outbox.put(_frames(upload))

    def end_sending(self) -> None:
        self._outbox.put(None)

    def peek(self, kind: type[Response]) -> Response | None:
        if (message := self._next()) is None:
            return None
        self._peeked.append(message)
        response = kind()
        if _Inbox(response, message, self._next).has_bundle:
            getattr(response, "chunk").last = True  # noqa: B009
        return response

    def receive(
        self, kind: type[Response], place: Placement[Response] | None, meter: Meter | None = None
    ) -> Response | None:
        if (message := self._next()) is None:
            return None
        if place is None:
            return kind.FromString(message)
        response = kind()
        inbox = _Inbox(response, message, self._next)
        if inbox.has_bundle:
            getattr(response, "chunk").last = True  # noqa: B009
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
                raise self._outbox.failure or self._translate(error) from None


def _chunk_field(message: Message) -> int:
    return int(message.DESCRIPTOR.fields_by_name["chunk"].number)


def _wire_size(spec: Spec, encoding: int) -> int:
    if spec.alias_of:
        return 0
    return codec.encoded_size(encoding, math.prod(spec.shape)) if encoding else size_in_bytes(spec)


def _frames(upload: Upload) -> Iterator[framing.Frame]:
    """Yields the messages of an upload. Each tensor is read and encoded only when it is needed."""
    request, tensors, asked, meter, preface, overlap = upload
    for message in preface:
        yield framing.Frame(message.SerializeToString(), 0, last=False)
    header = request.SerializeToString()
    if tensors is None:
        yield framing.Frame(header, 0, last=True)
        return
    specs = tuple(tensor.spec for tensor in tensors)
    encodings = tuple(codec.encoding_for(spec, asked) for spec in specs)

    def pieces() -> Iterator[memoryview]:
        for tensor, spec, encoding in zip(tensors, specs, encodings, strict=True):
            if spec.alias_of or 0 in spec.shape:
                continue
            if isinstance(tensor, Encoded):
                yield from tensor.encoded(encoding)
            elif not encoding:
                yield tensor.read()
            else:
                yield from codec.encode(spec, encoding, tensor.read())

    spec_lists = framing.pack_specs(specs, encodings)
    done, total = 0, sum(map(_wire_size, specs, encodings)) if meter else 0
    floats = Spec("", tensor_pb2.DATA_TYPE_FLOAT32, (framing.OVERLAP_CHUNK_ELEMENTS,))
    size = _wire_size(floats, asked) if overlap else framing.CHUNK_BYTES
    for frame in framing.frames(header, _chunk_field(request), spec_lists, pieces(), size):
        if meter:
            meter(done := done + frame.size, total)
        yield frame


class _Inbox:
    """Reads one incoming bundle, and merges the other fields of its messages into `response`."""

    def __init__(
        self, response: Message, first: bytes, next_message: Callable[[], bytes | None]
    ) -> None:
        self._response = response
        self._next_message = next_message
        self._report: Callable[[], None] = lambda: None
        self._received = 0
        self._specs, self._data, self._last = b"", memoryview(b""), False
        self.has_bundle = self._accept(first)

    def read_specs(self) -> tuple[tuple[Spec, ...], tuple[int, ...]]:
        """Reads messages until all specs have arrived. Returns the specs and their encodings."""
        lists = [self._specs]
        while not self._data and not self._last:
            self._advance()
            lists.append(self._specs)
        return framing.unpack_specs(b"".join(lists))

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
        # Free the previous message first, so that the next one reuses its memory, which is still in
        # the cache.
        self._data = memoryview(b"")
        if self._last or not (message := self._next_message()) or not self._accept(message):
            raise UnavailableError("the server ended the call in the middle of a bundle")
        self._report()

    def _accept(self, message: bytes) -> bool:
        """Makes `message` the current message, and returns whether it has a chunk."""
        fields, chunk = framing.split(message, _chunk_field(self._response))
        self._response.MergeFromString(fields)
        if chunk:
            self._specs, self._data, self._last = chunk
            self._received += len(chunk.data)
        return chunk is not None
