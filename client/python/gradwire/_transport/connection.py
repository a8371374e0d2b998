"""The connection to one server, and the request ids, errors and retries that all calls share.

The modules in `_services` and `_torch` make every RPC through a `Connection`.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from gradwire import _programs, errors
from gradwire._transport import messages, process
from gradwire._transport.credentials import read_token
from gradwire._transport.finalizer import finalizer
from gradwire._transport.interface import (
    Headers,
    Meter,
    Placement,
    Response,
    Stream,
    Transport,
    Upload,
)
from gradwire._transport.interrupts import DeferSignals
from gradwire._transport.settings import Settings
from gradwire._transport.weak_set import WeakSet
from gradwire.v1 import tensor_pb2

T = TypeVar("T")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
# These reasons do not count toward `retry_timeout`, because the server is alive. BUSY means that it
# has no room for the upload yet. After NO_SESSION, the retry does without shared memory.
_REASONS_TO_REPEAT = {"BUSY", "NO_SESSION"}
_RETRIED_REASONS = {"SHUTTING_DOWN", "READER_TOO_SLOW", "IDLE", *_REASONS_TO_REPEAT}


class Scope:
    """A set of calls that can be cancelled together, such as one operation's calls to all shards.

    A call belongs to the scope that its thread had entered when the call started.
    """

    _entered = threading.local()

    def __init__(self) -> None:
        self.cancelled = False
        self._streams: list[Stream] = []

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, self._entered.scope = self.current(), self
        try:
            yield
        finally:
            self._entered.scope = outer

    @classmethod
    def current(cls) -> Scope | None:
        return getattr(cls._entered, "scope", None)

    @classmethod
    def track(cls, stream: Stream) -> Stream:
        """Adds `stream` to this thread's scope, if any. A cancelled scope closes it at once."""
        if scope := cls.current():
            scope._streams.append(stream)
            if scope.cancelled:
                stream.close()
        return stream

    def cancel(self) -> None:
        self.cancelled = True
        for stream in self._streams[:]:
            stream.close()


class Connection:
    """A connection to one server, with helpers that make and retry calls. Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.address, self.worker = settings.address, settings.worker
        self.retry_timeout = settings.retry_timeout
        self.closed = threading.Event()
        self._branches: WeakSet[Connection] = WeakSet()
        self._lock = threading.Lock()
        self._client, self._sequence = secrets.randbits(64) | 1, 0
        self._token = settings.token
        self._pems = settings.tls._read() if settings.tls else None
        self._new_transport = _choose_transport()
        process.note_use_of_grpc()
        # The list is changed in place, because the finalizer holds it. Its last entry is in use.
        self._transports = [self._new_transport(settings, self._token)]
        self.close = finalizer(self, _close, self._transports, self.closed, self._branches)

    @property
    def transport(self) -> Transport:
        return self._transports[-1]

    def rename(self, worker: str) -> None:
        """Changes the worker's name. Call it before any call has used the old one."""
        self._settings, self.worker = dataclasses.replace(self._settings, worker=worker), worker

    def renew(self, error: errors.Error) -> None:
        """Reloads the token file and the TLS files after a failure, in case they were rotated."""
        settings = self._settings
        # Errors are ignored, because a file may be half written. The next failure reads it again.
        with DeferSignals(), self._lock, contextlib.suppress(errors.InvalidArgumentError):
            if settings.token_file:
                self._token = read_token(settings.token_file)
                self.transport.set_token(self._token)
            lost = not error.reason and not self.closed.is_set()
            if lost and settings.tls and (pems := settings.tls._read()) != self._pems:
                self._transports.append(self._new_transport(settings, self._token))
                self._pems = pems
                self._transports.pop(0).close()

    def is_worth_retrying(self, error: errors.Error) -> bool:
        if error.reason == "BAD_TOKEN":
            # During a rotation, the file and the server may get the new token at different times.
            return self._settings.token_file is not None
        if error.reason:
            return error.reason in _RETRIED_REASONS
        return isinstance(error, errors.UnavailableError)

    def __reduce__(self) -> tuple[type[Connection], tuple[Settings]]:
        """Makes a copied or unpickled connection, as in a spawned process, connect on its own."""
        return Connection, (self._settings,)

    def branch(self) -> Connection:
        """Opens another connection to the server. Closing this one also closes the new one."""
        self._branches.add(branch := copy.copy(self))
        self.check_open()
        return branch

    def await_server(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the server to answer a probe, and raises otherwise."""
        try:
            self.transport.probe(timeout)
        except errors.Error as error:
            if isinstance(error, errors.UnsupportedError | errors.TimedOutError):
                raise errors.UnavailableError(
                    f"no Gradwire server answered at {self.address} within {timeout:g} s: "
                    f"{_how_to_start()}. If one is running, check the address, its --listen, and "
                    f"that both ends agree on TLS ({error})"
                ) from None
            if error.reason == "BAD_TOKEN" or not self.is_worth_retrying(error):
                raise error from None

    def new_attempt(self) -> tensor_pb2.Attempt:
        """Returns the stamp for a new request, by which the server recognizes its retries."""
        return tensor_pb2.Attempt(client=self._client, sequence=self._next_sequence())

    def _next_sequence(self) -> int:
        with DeferSignals(), self._lock:
            self._sequence = sequence = max(self._sequence + 1, time.time_ns() // 1000)
        return sequence

    def request_id(self, given: str | None) -> str:
        """Returns `given`, or a new id of the form CLIENT-SEQUENCE if `given` is None."""
        return f"{self._client:x}-{self._next_sequence()}" if given is None else given

    def identify(self, given: str | None) -> dict[str, Any]:
        """Returns the `worker`, `request_id` and `attempt` fields that identify a request.

        If `given` came from `request_id`, the request keeps the sequence number in that id, and is
        marked as a retry.
        """
        request_id = self.request_id(given)
        client, _, sequence = str(request_id).partition("-")
        if client == f"{self._client:x}" and sequence.isdecimal():
            attempt = tensor_pb2.Attempt(
                client=self._client, sequence=int(sequence), is_retry=given is not None
            )
        else:
            attempt = self.new_attempt()
        return {"worker": self.worker, "request_id": request_id, "attempt": attempt}

    def check_open(self) -> None:
        """Raises if the process was forked, the connection closed or the scope cancelled."""
        process.check_not_forked()
        if self.closed.is_set() or ((scope := Scope.current()) and scope.cancelled):
            raise errors.ClosedError("the client is closed: call gradwire.connect again") from None

    def open(self, method: str, upload: Upload | None = None, headers: Headers = ()) -> Stream:
        """Starts a call that sends only `upload`.

        With no upload, the call stays open for `send`.
        """
        self.check_open()
        transport, stream = self.transport, None
        try:
            with DeferSignals():
                stream = (
                    transport.call(method, upload, headers)
                    if upload
                    else transport.open(method, headers)
                )
                return Scope.track(stream)
        except BaseException as failure:
            if stream:
                stream.close()
            if isinstance(failure, errors.UnavailableError):
                self.check_open()
            raise

    def exchange(
        self,
        method: str,
        upload: Upload,
        kind: type[Response],
        place: Placement[Response] | None = None,
        meter: Meter | None = None,
    ) -> Response:
        """Makes one attempt at a call that returns a single response or a single bundle."""
        with DeferSignals(), contextlib.closing(self.open(method, upload)) as stream:
            return expect(stream.receive(kind, place, meter))

    def retry(
        self, attempt: Callable[[], T], server: str = "", of: tensor_pb2.Attempt | None = None
    ) -> T:
        """Calls `attempt` until it succeeds, fails permanently, or `retry_timeout` runs out.

        server: How the error describes the lost server, if it may be another than this one.
        of: The request's Attempt field. Its `is_retry` is set before each retry.
        """
        retries = Retries(self, server)
        while True:
            try:
                return attempt()
            except errors.Error as error:
                retries.wait_or_raise(error)
                if of is not None and of.client:
                    of.is_retry = True

    def call(
        self,
        method: str,
        upload: Upload,
        kind: type[Response],
        place: Placement[Response] | None = None,
        meter: Meter | None = None,
        *,
        of: tensor_pb2.Attempt | None = None,
        retry: bool = True,
    ) -> Response:
        """Like `exchange`, but with retries unless `retry` is False. `of` is as in `retry`."""
        attempt = functools.partial(self.exchange, method, upload, kind, place, meter)
        return self.retry(attempt, of=of) if retry else attempt()

    def ask(self, method: str, request: Message, kind: type[Response]) -> Response:
        """Makes a call that carries no tensors, with retries, and returns its response."""
        return self.call(method, Upload(request), kind, of=getattr(request, "attempt", None))

    def delete(self, method: str, request: Any, kind: type[Message]) -> None:
        """Makes a delete call, with retries. NotFoundError on a retry counts as success."""
        request.attempt.CopyFrom(self.new_attempt())

        def attempt() -> None:
            # An earlier attempt may have deleted the object, and only its response was lost.
            gone = [errors.NotFoundError] if request.attempt.is_retry else []
            with contextlib.suppress(*gone):
                self.exchange(method, Upload(request), kind)

        self.retry(attempt, of=request.attempt)

    def list_all(self, method: str, request: Any, kind: type[Message], field: str) -> list[Any]:
        """Fetches every page of a list call, and returns the entries of `field` as results."""
        found: list[Any] = []
        while True:
            page: Any = self.ask(method, request, kind)
            found += map(messages.result_of, getattr(page, field))
            request.page_token = page.next_page_token
            if not request.page_token:
                return found

    def follow(self, method: str, request: Message, kind: type[Response]) -> Iterator[Response]:
        """Yields the responses of a streaming call, and restarts the call after an outage.

        A restart sends `request` again, so the caller can update it to resume where it left off.
        """
        retries = Retries(self)
        while True:
            try:
                with contextlib.closing(self.open(method, Upload(request))) as stream:
                    while (response := stream.receive(kind, None)) is not None:
                        retries.note_progress()
                        yield response
                return
            except errors.Error as error:
                retries.wait_or_raise(error)


class Retries:
    """Decides whether to retry the failed attempts of one call, and backs off between them."""

    def __init__(self, connection: Connection, server: str = "") -> None:
        self._connection = connection
        self._server = server or f"the server at {connection.address}"
        self._failing_since: float | None = None
        self._pause = _FIRST_PAUSE
        self._started = time.monotonic()

    def note_progress(self) -> None:
        """Records that the server has answered, so that the next failure starts a new timeout."""
        self._failing_since = None

    def wait_or_raise(self, error: errors.Error) -> None:
        """Sleeps until the next attempt is due, or raises if the call should not be retried."""
        if not self._connection.is_worth_retrying(error):
            raise error
        self._connection.check_open()
        now, timeout = time.monotonic(), self._connection.retry_timeout
        # An attempt that outlasted the timeout must have reached the server, so its failure is a
        # new outage.
        if self._failing_since is None or (now - self._started > timeout and not error.reason):
            self._failing_since, self._pause = now, _FIRST_PAUSE
        if error.reason in _REASONS_TO_REPEAT:
            self._failing_since = now
        elif now - self._failing_since >= timeout:
            if error.reason:
                raise error
            raise errors.UnavailableError(
                f"lost {self._server}, and it was not back within "
                f"{timeout:g} s: check that it is running ({error})"
            ) from None
        # Jitter keeps workers that lost the server together from reconnecting together.
        # SystemRandom leaves the program's own random number generator untouched.
        with DeferSignals():
            self._connection.closed.wait(self._pause * random.SystemRandom().uniform(0.5, 1))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._connection.renew(error)
        self._started = time.monotonic()


def expect(response: T | None) -> T:
    """Returns `response`, or raises UnavailableError if the call ended without one."""
    if response is None:
        raise errors.UnavailableError("the server ended the call early")
    return response


def _choose_transport() -> Callable[[Settings, str], Transport]:
    """Returns the class that $GRADWIRE_TRANSPORT names, or else the fastest that is installed."""
    given = process.variable("GRADWIRE_TRANSPORT")
    if given not in ("", "native", "grpcio"):
        raise messages.invalid(
            f"GRADWIRE_TRANSPORT cannot be {given!r}: use 'native' or 'grpcio', or leave it unset"
        )
    if given != "grpcio":
        try:
            process.check_extension_fits()
            from gradwire._transport.native_transport import NativeTransport
        except ImportError as error:
            if given:
                raise errors.UnsupportedError(
                    "GRADWIRE_TRANSPORT is 'native', and this installation cannot load the "
                    "extension: run `pip install .` or `./dev build` in Gradwire's checkout, or "
                    f"unset the variable ({error})"
                ) from None
        else:
            return NativeTransport
    from gradwire._transport.grpcio_transport import GrpcTransport

    return GrpcTransport


def _close(
    transports: list[Transport], closed: threading.Event, branches: Iterable[Connection]
) -> None:
    if not process.is_forked():
        with DeferSignals():
            closed.set()
            for transport in transports[:]:
                transport.close()
            for branch in branches:
                branch.close()


def _how_to_start() -> str:
    """Says how to start a server with what is installed."""
    try:
        _programs.command("gradwire-server")
    except errors.Error as missing:
        return f"start one there. Here, {missing}"
    return "start gradwire-server there, or start one from this script with `gradwire.serve()`"
