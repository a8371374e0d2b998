"""The leader's view of a connection, on which the ranks' shares stand in for every bundle."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from gradwire import errors
from gradwire._transport.connection import Connection
from gradwire._transport.interface import Headers, Placement, Spec, Stream, Target, Upload
from gradwire.v1 import tensor_pb2

T = TypeVar("T")


class Held(NamedTuple):
    """A reply that a server holds for the ranks. `specs` have the whole tensors' shapes."""

    key: str
    specs: tuple[Spec, ...]


class Leading(Connection):
    """The leader's connection for one call of a team. It sends and receives only empty bundles.

    shares: The key of the shares that replace an upload, or "" if there are none.
    repeats: True if the team has made this call before.
    """

    def __init__(self, inner: Connection, shares: str, repeats: bool) -> None:
        self._inner, self._shares, self._repeats = inner, shares, repeats
        # The last reply that had a bundle.
        self.held: Held | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def renew(self, error: errors.Error) -> None:
        self._inner.renew(error)

    def _next_sequence(self) -> int:
        return self._inner._next_sequence()

    def retry(
        self, attempt: Callable[[], T], server: str = "", of: tensor_pb2.Attempt | None = None
    ) -> T:
        if self._repeats and of is not None and of.client:
            of.is_retry = True
        return self._inner.retry(attempt, server, of)

    def open(self, method: str, upload: Upload | None = None, headers: Headers = ()) -> Stream:
        # An abandoned call may still be answered, so each has a key of its own.
        key = secrets.token_hex(16)
        own = [("gradwire-hold", key)]
        if self._shares:
            own.append(("gradwire-shares", self._shares))
        return cast(Stream, _Holding(self._inner.open(method, upload, [*headers, *own]), self, key))


class _Holding:
    """A stream that gives a reply's specs to the connection, and shows its user an empty bundle."""

    def __init__(self, stream: Stream, connection: Leading, key: str) -> None:
        self._stream, self._connection, self._key = stream, connection, key

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def receive(self, kind: Any, place: Placement[Any] | None, *_: object) -> Any:
        def note(response: Any, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
            self._connection.held = Held(self._key, tuple(map(Spec.whole, specs)))
            if place:
                place(response, ())
            return [None] * len(specs)

        return self._stream.receive(kind, place and note)
