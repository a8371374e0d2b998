"""The base class of `Queue` and `Replay`. The protocol calls both of them tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradwire._tensors.device import packed
from gradwire._transport import messages
from gradwire._transport.connection import Connection
from gradwire._transport.interface import Source, Upload
from gradwire._transport.progress import Progress, meters_for
from gradwire.errors import ConflictError
from gradwire.results import TableInfo
from gradwire.v1 import data_pb2

# The most ids or priorities that are sent in one message.
NUMBERS_PER_MESSAGE = 16384


class Table:
    """A handle to a queue or a replay on the server. Thread-safe."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = name

    def info(self) -> TableInfo:
        """Fetches the table's settings and counters from the server."""
        info: TableInfo = messages.result_of(self._get().table)
        return info

    def __len__(self) -> int:
        return self.info().size

    def __bool__(self) -> bool:
        return True

    def _get(self, **fields: Any) -> data_pb2.GetTableResponse:
        request = messages.build(data_pb2.GetTableRequest, table=self.name, **fields)
        return self._connection.ask("Data/GetTable", request, data_pb2.GetTableResponse)

    def _open(
        self, kind: str, capacity: int | None, max_bytes: int | None, durable: bool, **own: Any
    ) -> None:
        """Creates the table if necessary. With no settings, only checks that it exists as a `kind`.

        `kind` is "queue" or "replay", and `own` has the settings that are specific to that kind.
        """
        # `uniform` only repeats that alpha is 0, which does not count as a setting.
        given = [max_bytes, durable, *(value for key, value in own.items() if key != "uniform")]
        if capacity is None and not any(given):
            if (found := self._get().table.settings.WhichOneof("kind")) != kind:
                raise ConflictError(
                    f"table {self.name!r} is a {found}: open it with client.{found}",
                    "SETTINGS_CONFLICT",
                )
            return
        settings = messages.build(
            data_pb2.TableSettings,
            capacity=messages.whole(capacity),
            max_bytes=messages.whole(max_bytes),
            durable=durable,
            **{kind: own},
        )
        request = messages.build(data_pb2.CreateTableRequest, table=self.name, settings=settings)
        self._connection.ask("Data/CreateTable", request, data_pb2.CreateTableResponse)

    def _put(
        self,
        tensors: Sequence[Source],
        priorities: Sequence[float] = (),
        *,
        compression: messages.Compression,
        request_id: str | None,
        progress: Progress = False,
        wait: float = 0,
        **fields: Any,
    ) -> int:
        """Sends one put, with retries, and returns the first new id. `fields` go in its header."""
        connection, encoding = self._connection, messages.encoding(compression)
        header = messages.build(
            data_pb2.PutHeader,
            table=self.name,
            **connection.identify(request_id),
            **fields,
        )
        requests = [
            data_pb2.PutRequest(priorities=priorities[first : first + NUMBERS_PER_MESSAGE])
            for first in range(0, len(priorities) or 1, NUMBERS_PER_MESSAGE)
        ]
        requests[0].header.CopyFrom(header)
        countdown, sources = messages.Countdown(wait), packed(tensors, encoding)

        def attempt() -> data_pb2.PutResponse:
            countdown.set(requests[0].header.wait)
            upload = Upload(requests[-1], sources, encoding, meter, preface=requests[:-1])
            return connection.exchange("Data/Put", upload, data_pb2.PutResponse)

        with meters_for(progress, up=f"put {self.name}") as (meter, _):
            return connection.retry(attempt, of=requests[0].header.attempt).first_id
