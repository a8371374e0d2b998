"""The public `ReplayWriter` class, which batches single rows into puts to a replay."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwire._services.table import Table
from gradwire._tensors.convert import slots_of
from gradwire._transport import dtypes, messages
from gradwire._transport.interface import Spec, bytes_of
from gradwire.errors import Error, InvalidArgumentError


class ReplayWriter:
    """Collects rows, and puts them into a replay a batch at a time. `Replay.writer` creates it.

    A `with` block flushes the writer at the end. It is not thread-safe.
    """

    def __init__(self, replay: Table, batch_size: int, compression: messages.Compression) -> None:
        messages.encoding(compression)
        self._replay = replay
        self._batch_size = batch_size
        self._compression = compression
        # The columns of the first row, which every later row must match.
        self._specs: dict[str, Spec] = {}
        self._rows: list[dict[str, bytes]] = []
        self._priorities: list[float] = []
        # The request id of a put that has not succeeded yet. Its retry uses the same id.
        self._failed_request: str | None = None

    def add(self, row: Mapping[str, Any], priority: float | None = None) -> None:
        """Copies one row into the current batch, and puts the batch if it is full.

        Every row must have the same columns as the first. If this method raises, the row was not
        added. When a put fails, the writer keeps the batch, unless the replay can never accept it.
        The next call sends that batch again, and raises if that fails too.
        """
        if priority is not None:
            priority = messages.number("priority", priority)
            if not 0 <= priority < math.inf:
                raise messages.invalid(f"the priority is {priority}: give a finite one, 0 or more")
        copied = self._copy(row)
        # A failed batch must be sent again unchanged, so that it counts once. Also, one put must
        # have a priority for every row or for none.
        if self._failed_request or bool(self._priorities) == (priority is None):
            self.flush()
        self._rows.append(copied)
        self._priorities += [] if priority is None else [priority]
        if len(self._rows) >= self._batch_size:
            try:
                self.flush()
            except Error:
                if not self._rows:
                    raise

    def flush(self) -> None:
        """Puts the collected rows. A failure keeps them, unless the replay can never take them."""
        if not self._rows:
            return
        self._failed_request = self._replay._connection.request_id(self._failed_request)
        try:
            self._replay._put(
                [_Column(spec, self._rows) for spec in self._specs.values()],
                self._priorities,
                compression=self._compression,
                request_id=self._failed_request,
            )
        except Error as error:
            if not isinstance(error, InvalidArgumentError) and error.reason != "TOO_OLD":
                raise
            message = f"{error}. The writer has given up these {len(self._rows)} rows"
            self._specs, self._rows, self._priorities, self._failed_request = {}, [], [], None
            raise type(error)(message, error.reason) from None
        self._rows, self._priorities, self._failed_request = [], [], None

    def __enter__(self) -> ReplayWriter:
        return self

    def __exit__(self, _kind: object, failure: object, _traceback: object) -> None:
        # After Ctrl-C or a put's error, another attempt would only keep the program from ending.
        put_failed = self._failed_request and isinstance(failure, Error)
        if not (put_failed or isinstance(failure, KeyboardInterrupt)):
            self.flush()

    def _copy(self, row: Mapping[str, Any]) -> dict[str, bytes]:
        """Checks a row against the first row's columns, and returns a copy of each one's bytes."""
        if not isinstance(row, Mapping):
            raise messages.invalid('a row is a dict of its columns, such as {"obs": obs}')
        slots = slots_of({k: self._widened(k, v) for k, v in row.items()}, tie_dicts=False)
        specs = {slot.spec.name: slot.spec for slot in slots}
        self._specs = self._specs or specs
        if specs != self._specs:
            name = next(k for k in specs | self._specs if specs.get(k) != self._specs.get(k))
            now, first = (
                dtypes.describe(s[name]) if name in s else "missing" for s in (specs, self._specs)
            )
            raise InvalidArgumentError(
                f"column {name!r} is {now} in this row and {first} in the first: give every row "
                "the same columns, types and shapes, and write a float as 0.0, not 0",
                "TENSOR_MISMATCH",
            )
        return {slot.spec.name: bytes_of(slot).tobytes() for slot in slots}

    def _widened(self, name: str, value: Any) -> Any:
        """Casts a Python number to its float column's type: a reward may be 0.5 and then 0."""
        spec = self._specs.get(name)
        if spec and isinstance(value, int | float) and dtypes.name_of(spec).startswith("float"):
            return np.array(value, dtypes.name_of(spec))
        return value


class _Column:
    """A source for the transport that stacks one column of the collected rows."""

    def __init__(self, row: Spec, rows: list[dict[str, bytes]]) -> None:
        self.spec = row._replace(shape=(len(rows), *row.shape))
        self._rows = rows

    def read(self) -> memoryview:
        return memoryview(b"".join([row[self.spec.name] for row in self._rows]))
