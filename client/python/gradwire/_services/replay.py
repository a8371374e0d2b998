"""The public `Replay` class, which is the client's handle to a replay buffer on the server."""

from __future__ import annotations

import functools
import math
import reprlib
import sys
from typing import Any

import numpy as np

from gradwire._services.batches import Batches
from gradwire._services.replay_writer import ReplayWriter
from gradwire._services.table import NUMBERS_PER_MESSAGE, Table
from gradwire._tensors.convert import Framework, Tensors, choose_framework, new_slot, slots_of
from gradwire._tensors.placement import NewTensors
from gradwire._transport import messages
from gradwire._transport.connection import Connection
from gradwire._transport.interface import Upload
from gradwire._transport.progress import Progress
from gradwire.results import Batch
from gradwire.v1 import data_pb2


class Replay(Table):
    """A replay buffer: rows that all have the same columns, and are sampled with replacement.

    `Client.replay` creates it.
    """

    def put(
        self,
        columns: Tensors,
        priorities: Any = None,
        *,
        compression: messages.Compression = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> int:
        """Adds one row for each index of the columns' first dimension. Returns the first row's id.

        The first put fixes the replay's columns. Without `priorities`, the rows get the highest
        priority so far. A put that has the same `request_id` as one of this worker's recent puts
        adds nothing.
        """
        return self._put(
            slots_of(columns, tie_dicts=False),
            () if priorities is None else _numbers("priorities", priorities, np.float64),
            compression=compression,
            request_id=request_id,
            progress=progress,
        )

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0,
        min_size: int = 1,
        wait: float = 0,
        seed: int | None = None,
        compression: messages.Compression = None,
        encoding: messages.Compression = None,
        framework: Framework | None = None,
    ) -> Batch:
        """Draws `batch_size` rows, each with a probability proportional to priority ** alpha.

        beta: The exponent of the importance weights.
        min_size: Wait up to `wait` seconds for the replay to hold this many rows, and raise
            ConflictError if it does not.
        compression: How to compress the tensors on the wire. `encoding` is the protocol's name for
            the same setting; give only one of them.
        """
        request = messages.build(
            data_pb2.SampleRequest,
            table=self.name,
            batch_size=batch_size,
            beta=beta,
            min_size=min_size,
            seed=seed,
            encoding=messages.one_encoding(encoding, compression),
        )
        countdown, chosen = messages.Countdown(wait), choose_framework(framework)
        columns = NewTensors(lambda spec: new_slot(spec, chosen))

        def attempt() -> data_pb2.SampleResponse:
            countdown.set(request.wait)
            kind = data_pb2.SampleResponse
            return self._connection.exchange("Data/Sample", Upload(request), kind, columns.place)

        response = self._connection.retry(attempt)
        numbers = [np.array(response.ids[:], np.int64), np.array(response.weights[:], np.float32)]
        if chosen == "torch":
            numbers = [sys.modules["torch"].from_numpy(array) for array in numbers]
        return Batch(columns.tensors or {}, *numbers)

    def update_priorities(self, ids: Any, priorities: Any) -> int:
        """Sets rows' priorities. Returns how many were skipped because they were overwritten."""
        ids = _numbers("ids", ids, np.int64)
        priorities = _numbers("priorities", priorities, np.float64)
        if len(ids) != len(priorities):
            raise messages.invalid(
                f"there are {len(priorities)} priorities for {len(ids)} rows: give one for each"
            )
        gone = 0
        for first in range(0, len(ids), NUMBERS_PER_MESSAGE):
            page = slice(first, first + NUMBERS_PER_MESSAGE)
            request = messages.build(
                data_pb2.UpdatePrioritiesRequest,
                table=self.name,
                ids=ids[page],
                priorities=priorities[page],
            )
            kind = data_pb2.UpdatePrioritiesResponse
            gone += self._connection.ask("Data/UpdatePriorities", request, kind).gone
        return gone

    def writer(
        self, batch_size: int = 256, *, compression: messages.Compression = None
    ) -> ReplayWriter:
        """Returns a writer that collects single rows, and puts them `batch_size` at a time."""
        return ReplayWriter(self, batch_size, compression)

    def batches(
        self, batch_size: int, *, prefetch: int = 2, wait: float = math.inf, **options: Any
    ) -> Batches:
        """Returns an endless iterable of samples, which fetches `prefetch` batches ahead.

        `options` are passed to `sample`. Unless the framework is NumPy, the result is a PyTorch
        IterableDataset.
        """
        kind = Batches
        if choose_framework(options.get("framework")) == "torch":
            from gradwire._services.dataset import BatchDataset as kind
        sample = functools.partial(_sample_on, self.name, batch_size)
        return kind(self._connection, sample, prefetch, {"wait": wait, **options})


def _sample_on(name: str, batch_size: int, connection: Connection, **options: Any) -> Batch:
    return Replay(connection, name).sample(batch_size, **options)


def _numbers(keyword: str, values: Any, dtype: Any) -> list[Any]:
    """Converts a list, an array, or a tensor of any type and device to a flat list of numbers."""
    try:
        listed = values.reshape(-1).tolist() if hasattr(values, "tolist") else list(values)
        numbers: list[Any] = (
            np.array(listed or np.empty(0, dtype))
            .astype(dtype, casting="same_kind")
            .reshape(-1)
            .tolist()
        )
    except (TypeError, ValueError):
        kind = "integers" if dtype is np.int64 else "numbers"
        raise messages.invalid(f"{keyword} must be {kind}, not {reprlib.repr(values)}") from None
    return numbers
