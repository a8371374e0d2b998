"""Implements the transport of `interface.py` on the C++ client, through the `_native` extension.

Importing it raises ImportError if the extension is not installed. The caller's own thread sends and
receives. Only an upload with overlap has a thread of its own.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import gradwire._transport._native as _native
from gradwire._transport import process, spec_lists
from gradwire._transport.interface import (
    Headers,
    Meter,
    Placement,
    Response,
    Source,
    Upload,
    addresses_of,
)
from gradwire._transport.interrupts import DeferSignals
from gradwire._transport.native_bundles import Filler, Sender, layout_of, parse_layout
from gradwire._transport.settings import Settings
from gradwire._transport.status import error_for
from gradwire._transport.tls import Tls
from gradwire._transport.weak_set import WeakSet
from gradwire.errors import UnavailableError

T = TypeVar("T")


class NativeTransport:
    """Implements `Transport` on a connection of the C++ client."""

    name: Literal["native", "grpcio"] = "native"

    def __init__(self, settings: Settings, token: str) -> None:
        tls = settings.tls or Tls()
        paths = [os.path.expanduser(path or "") for path in (tls.ca, tls.cert, tls.key)]
        ca, cert, key = map(os.fsencode, paths)
        self._connection: _native.Connection | None = _translated(
            lambda: _native.connect(
                settings.address.encode(),
                settings.keepalive,
                min(settings.stream_window, 1 << 30),
                settings.shared_memory,
                settings.tls is not None,
                ca,
                cert,
                key,
                (tls.server_name or "").encode(),
            )
        )
        self._streams: WeakSet[_Stream] = WeakSet()
        self.set_token(token)

    def probe(self, timeout: float) -> None:
        _translated(lambda: _native.probe(_alive(self._connection), timeout))

    def set_token(self, token: str) -> None:
        if connection := self._connection:
            _native.set_token(connection, token.encode())

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            _native.disconnect(connection)
        # A stream that someone still holds would keep the socket open.
        for stream in self._streams:
            stream.close()

    def checksums(self, sources: Sequence[Source]) -> list[int]:
        specs, addresses = tuple([source.spec for source in sources]), addresses_of(sources)
        if all(addresses):
            return _native.checksums(layout_of(specs, 0), addresses)
        # The others are read one at a time, because reading makes a copy.
        in_place = [source for source, address in zip(sources, addresses, strict=True) if address]
        found = iter(self.checksums(in_place))
        return [
            next(found) if a else _checksum_of_copy(s)
            for s, a in zip(sources, addresses, strict=True)
        ]

    def call(self, method: str, upload: Upload, headers: Headers = ()) -> _Stream:
        (stream := self.open(method, headers)).send(upload, last=True)
        return stream

    def open(self, method: str, headers: Headers = ()) -> _Stream:
        pairs = " ".join(map("=".join, headers)).encode()
        call = _translated(lambda: _native.start(_alive(self._connection), method.encode(), pairs))
        self._streams.add(stream := _Stream(call))
        return stream


class _Stream:
    """Implements `Stream` on one call. An upload with tensors is sent by the next `receive`."""

    def __init__(self, call: _native.Call) -> None:
        self._call: _native.Call | None = call
        # The upload that waits for `receive`, and whether it is the last.
        self._due: tuple[Upload, bool] | None = None
        self._peeked: tuple[bytes, _native.Download | None] | None = None
        self._filler: Filler | None = None
        self._receiving = threading.Lock()

    def send(self, upload: Upload, last: bool = False) -> None:
        if upload.tensors is not None:
            self._due = upload, last
        elif call := self._usable():
            with DeferSignals(self.close):
                _translated(lambda: _send(call, upload, last))

    def end_sending(self) -> None:
        if call := self._usable():
            with DeferSignals(self.close):
                _native.end_sending(call)

    def peek(self, kind: type[Response]) -> Response | None:
        self._peeked = self._exchange(self._next)
        return kind.FromString(self._peeked[0]) if self._peeked else None

    def receive(
        self,
        kind: type[Response],
        place: Placement[Response] | None,
        meter: Meter | None = None,
        checksums: dict[int, int] | None = None,
    ) -> Response | None:
        def read(call: _native.Call) -> Response:
            fields, download = self._next(call)
            response = kind.FromString(fields)
            if place is None or download is None:
                return response
            fields, packed = _native.read_specs(download)
            response.MergeFromString(fields)
            _native.begin_download(download, parse_layout(packed), checksums is not None)
            specs, encodings = spec_lists.unpack_specs(packed)
            targets, filler = place(response, specs), self._filler
            if not (filler and filler.specs is specs and filler.targets is targets):
                filler = Filler(specs, targets)
            filler.fill(download, encodings, meter)
            fields, found = _native.end_download(download, meter)
            response.MergeFromString(fields)
            if checksums is not None:
                checksums.update(filler.by_address(found))
                # Only a training step asks for checksums, and it fills the same targets each time.
                self._filler = filler
            return response

        return self._exchange(read)

    def close(self) -> None:
        if (call := self._call) and not process.is_forked():
            _native.cancel(call)
            self._call = self._due = self._peeked = self._filler = None

    def _usable(self) -> _native.Call | None:
        process.check_not_forked()
        return self._call

    def _next(self, call: _native.Call) -> tuple[bytes, _native.Download | None]:
        peeked, self._peeked = self._peeked, None
        return peeked or _native.read(call)

    def _exchange(self, read: Callable[[_native.Call], T]) -> T | None:
        """Sends the upload that is due, and calls `read`. Returns None if the call has ended."""
        call = _alive(self._usable())
        with DeferSignals(self.close):
            if not self._receiving.acquire(blocking=False):
                raise RuntimeError("another thread, or a signal handler, is already in this call")
            try:
                due, self._due = self._due, None
                return _send_and_read(call, *due, read) if due else read(call)
            except _native.Ended:
                _translated(lambda: _native.finish(call))
                return None
            except _native.Failure as failure:
                raise error_for(*failure.args) from None
            finally:
                self._receiving.release()


def _send_and_read(
    call: _native.Call, upload: Upload, last: bool, read: Callable[[_native.Call], T]
) -> T | None:
    """Once this returns or raises, nothing reads the upload's tensors any more."""
    failures: list[BaseException] = []

    def send() -> None:
        try:
            _send(call, upload, last)
        except BaseException as failure:
            failures.append(failure)
            _native.cancel(call)

    def join() -> None:
        if thread and thread.ident:
            thread.join()

    thread = None
    try:
        if upload.overlap:
            (thread := threading.Thread(target=send, name="gradwire-upload", daemon=True)).start()
        else:
            _send(call, upload, last)
        return read(call)
    except _native.Ended:
        join()
        _native.finish(call)
        return None
    except BaseException:
        _native.cancel(call)
        raise
    finally:
        join()
        if failures:
            raise failures.pop() from None


def _send(call: _native.Call, upload: Upload, last: bool) -> None:
    for message in upload.preface:
        _native.write(call, message.SerializeToString(), False)
    if upload.tensors is None:
        return _native.write(call, upload.request.SerializeToString(), last)
    Sender(call, upload).send()
    if upload.afterword:
        _native.write(call, upload.afterword().SerializeToString(), False)
    if last:
        _native.end_sending(call)


def _checksum_of_copy(source: Source) -> int:
    if 0 in source.spec.shape:
        return 0
    return _native.checksums(layout_of((source.spec,), 0), [source.read()])[0]


def _alive(handle: T | None) -> T:
    if handle is None:
        raise UnavailableError("the call was cancelled")
    return handle


def _translated(work: Callable[[], T]) -> T:
    try:
        return work()
    except _native.Failure as failure:
        raise error_for(*failure.args) from None
