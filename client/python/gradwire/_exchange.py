from __future__ import annotations

from collections.abc import Sequence
from typing import Generic

from google.protobuf.message import Message

from gradwire import _process
from gradwire._connection import Connection, expect
from gradwire._placement import Destination
from gradwire._transport import Meter, Response, Source, Stream


class Exchanges(Generic[Response]):
    """A Step or AllReduce call that carries one exchange after another. One thread at a time."""

    def __init__(self, connection: Connection, method: str, kind: type[Response]) -> None:
        self._connection = connection
        self._method = method
        self._kind = kind
        self._stream: Stream | None = None

    def attempt(
        self,
        request: Message,
        tensors: Sequence[Source],
        encoding: int,
        destination: Destination,
        meters: tuple[Meter | None, Meter | None],
    ) -> Response:
        try:
            stream = self._stream = self._stream or self._connection.open(self._method)
            stream.send(request, tensors, encoding, meters[0])
            return expect(stream.receive(self._kind, destination.place, meters[1]))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream and not _process.is_forked():
            stream.close()
