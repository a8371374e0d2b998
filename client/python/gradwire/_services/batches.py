"""The public `Batches` class, which prefetches samples from a replay on background threads."""

from __future__ import annotations

import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gradwire._transport import messages
from gradwire._transport.connection import Connection
from gradwire.results import Batch

# With two calls at once, the server gathers one batch while the client copies the other.
_FETCHERS = 2


class Batches:
    """An endless iterable of samples, which are fetched while the earlier ones are in use.

    `Replay.batches` creates it. If a seed is given, it rises by 1 with each batch. `beta` may be
    changed at any time, and a DataLoader's worker processes follow it.
    """

    def __init__(
        self,
        connection: Connection,
        sample: Callable[..., Batch],
        prefetch: int,
        options: dict[str, Any],
    ) -> None:
        if prefetch < 1:
            raise messages.invalid(f"prefetch cannot be {prefetch}: use 1 or more, or call sample")
        self.beta: float = options.pop("beta", 0)
        self._seed: int | None = options.pop("seed", None)
        self._connection, self._sample = connection, sample
        self._prefetch, self._options = prefetch, options

    def __iter__(self) -> Iterator[Batch]:
        # Use a separate connection, so that closing it can end a sample call that is waiting.
        connection = self._connection.branch()
        (first, stride), count = self._reader(), min(self._prefetch, _FETCHERS)
        # The fetchers take turns, so a seed gives the same batches in the same order.
        fetchers = [
            _Fetcher(
                functools.partial(self._sample_number, connection),
                itertools.count(first + index * stride, count * stride),
                ahead=len(range(index, self._prefetch, count)),
            )
            for index in range(count)
        ]
        try:
            for fetcher in itertools.cycle(fetchers):
                yield fetcher.take()
        finally:
            connection.close()
            for fetcher in fetchers:
                fetcher.wake()

    def _reader(self) -> tuple[int, int]:
        """Returns this process's index among the processes that read batches, and their number."""
        return 0, 1

    def _sample_number(self, connection: Connection, number: int) -> Batch:
        seed = None if self._seed is None else self._seed + number
        return self._sample(connection, beta=self.beta, seed=seed, **self._options)


class _Fetcher:
    """A thread that samples the batches with these numbers, up to `ahead` before they are taken."""

    def __init__(self, sample: Callable[[int], Batch], numbers: Iterator[int], ahead: int) -> None:
        self._ready: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
        self._places = threading.Semaphore(ahead)
        threading.Thread(target=self._run, args=(sample, numbers), daemon=True).start()

    def take(self) -> Batch:
        if isinstance(batch := self._ready.get(), Exception):
            raise batch
        self._places.release()
        return batch

    def wake(self) -> None:
        """Lets the thread make another call, which ends it if its connection is closed."""
        self._places.release()

    def _run(self, sample: Callable[[int], Batch], numbers: Iterator[int]) -> None:
        try:
            for number in numbers:
                self._places.acquire()
                self._ready.put(sample(number))
        except Exception as error:
            self._ready.put(error)
