"""Divides a loader's batches among the ranks, and starts at whatever step the run has reached.

Every worker puts an epoch's batches in the same order. A *turn* has one batch for each rank. A step
has as many turns as the framework accumulates, and never spans two epochs. While a rank has no
worker, the others take several batches in some turns.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import random
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from gradwire import InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from typing import Protocol

    class Place(Protocol):
        """What `Shares` reads from a `Run`."""

        workers: int
        steps: int
        part: tuple[int, int] | None


class Shares:
    """One worker's view of a training loader. Other attributes are those of the loader.

    It yields one batch a turn, which `epoch`, `turn` and `is_real` then describe. `extra` has this
    worker's further batches of that turn.
    """

    def __init__(
        self, loader: Any, run: Place, accumulation: int, max_steps: int | None, seed: int
    ) -> None:
        self._loader, self._run, self._max_steps = loader, run, max_steps or math.inf
        self.accumulation = accumulation
        self.epoch = self.turn = 0
        # False for a batch that only keeps this worker in step, as in the last turn of an epoch.
        self.is_real = True
        self.extra: list[Any] = []
        # True from a step that did not move the run forward until the next batch.
        self.must_repeat = False
        # The epoch that the script or the framework is in, which is behind after a late start.
        self._pass = 0
        self._source: _Stream | _Order = _Stream(loader, seed)
        try:
            self._batches: float = len(loader)
        except TypeError:
            if not max_steps:
                raise InvalidArgumentError(
                    "the training data has no length, so the run has no end: set max_steps"
                ) from None
            self._batches, self.turns = math.inf, max_steps * accumulation
        else:
            drops_last = getattr(getattr(loader, "batch_sampler", None), "drop_last", False)
            self.turns = (math.floor if drops_last else math.ceil)(self._batches / run.workers)
            if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
                self._source = _Order(loader, seed)
        if not self.turns:
            raise InvalidArgumentError(
                f"the training data has too few batches for a step of {run.workers} workers: use a "
                "smaller batch size"
            )

    def __len__(self) -> int:
        return self.turns

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.turns / self.accumulation)

    @property
    def step(self) -> int:
        """The number of steps that come before the step of the current batch."""
        return self.epoch * self.steps_per_epoch + self.turn // self.accumulation

    @property
    def ends_step(self) -> bool:
        return (self.turn + 1) % self.accumulation == 0 or self.turn + 1 == self.turns

    def checksum(self) -> int:
        """Returns a number that differs between workers that divide the data differently."""
        length = self.turns if self._batches < math.inf else None
        facts = self._run.workers, length, self.accumulation, _integers(self._source.first())
        return zlib.crc32(repr(facts).encode())

    def set_epoch(self, epoch: int) -> None:
        self._pass = epoch

    def note_step(self) -> None:
        """Call this once the run's step count has followed the step of the current batch."""
        self.must_repeat = self._run.steps <= self.step

    def __iter__(self) -> Iterator[Any]:
        """Yields what is left of the run's epoch, or nothing if the run has finished this pass."""
        run, epoch = self._run, self._run.steps // self.steps_per_epoch
        batches, turn, number, part = None, 0, self._pass, run.part
        while epoch <= number:
            if self.must_repeat:
                self.must_repeat = False
                batches, turn, epoch = None, 0, run.steps // self.steps_per_epoch
            if turn % self.accumulation == 0:
                # The run is ahead if this worker is new, or has missed rounds.
                due = (run.steps - epoch * self.steps_per_epoch) * self.accumulation
                if due > turn or part != run.part:
                    batches, turn, part = None, max(due, turn), run.part
            if turn >= self.turns or run.steps >= self._max_steps:
                break
            (index, count), start = part or (0, run.workers), turn * run.workers
            places = range(start + (index - start) % count, self.turns * run.workers, count)
            if batches is None:
                batches = self._source.open(epoch, places)
            own = range(places.start, start + run.workers, count)
            batch, *extra = (next(batches) for _ in own)
            self.extra = [e for e, at in zip(extra, own[1:], strict=True) if at < self._batches]
            self.epoch, self.turn = epoch, turn
            self.is_real = part is not None and places.start < self._batches
            turn += 1
            if turn == self.turns:
                # A loop that counts its batches never asks for the one after the last.
                self._pass = number + 1
            yield batch
        self._pass = number + 1


class _Stream:
    """Reads a loader that cannot seek, and drops the batches that are not this worker's."""

    def __init__(self, loader: Any, seed: int) -> None:
        self._loader, self._seed = loader, seed
        self._epoch, self._place, self._batches = 0, 0, self._endless(0)

    def first(self) -> Any:
        if isinstance(self._loader, Iterator):
            # It would not yield that batch again.
            return None
        return next(_Stream(self._loader, self._seed).open(0, range(1)))

    def open(self, epoch: int, places: range) -> Iterator[Any]:
        if epoch != self._epoch or places.start < self._place:
            self._epoch, self._place, self._batches = epoch, 0, self._endless(epoch)
        for place in places:
            while self._place <= place:
                # The stream may shuffle with the global generators.
                with _seeded(hash((self._seed, epoch, self._place)) % 2**32):
                    batch = next(self._batches)
                self._place += 1
            yield batch

    def _endless(self, epoch: int) -> Iterator[Any]:
        for number in itertools.count(epoch):
            _set_epoch(getattr(self._loader, "dataset", self._loader), number)
            is_empty = True
            for batch in self._loader:
                is_empty = False
                yield batch
            if is_empty:
                raise InvalidArgumentError(
                    "the training data is empty, or can be read only once: use a DataLoader "
                    "whose dataset can be read again"
                )


class _Order:
    """Puts a DataLoader's batches in the same order on every worker, and loads only some of them.

    It takes the place of the sampler in a copy of the loader.
    """

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        field = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._samplers = [getattr(loader, field)]
        while (inner := getattr(self._samplers[-1], "sampler", None)) is not None:
            self._samplers.append(inner)
        if any(getattr(each, "num_replicas", 1) > 1 for each in self._samplers):
            raise UnsupportedError(
                "the training data would be divided twice: remove the DistributedSampler"
            )
        generators = (getattr(each, "generator", None) for each in self._samplers)
        self._seeds = {g: g.initial_seed() for g in generators if isinstance(g, torch.Generator)}
        self._seed, self._loader = seed, copy.copy(loader)
        self._indices: list[Any] = []
        self._order = functools.lru_cache(1)(self._shuffle)
        # DataLoader refuses a new sampler that is assigned in the usual way.
        vars(self._loader).update({field: self, "in_order": True})

    def __iter__(self) -> Iterator[Any]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def first(self) -> Any:
        return self._order(0)[:16]

    def open(self, epoch: int, places: range) -> Iterator[Any]:
        """Returns the batches at `places`. Places beyond the last batch wrap around."""
        order = self._order(epoch)
        self._indices = [order[place % len(order)] for place in places]
        return iter(self._loader)

    def _shuffle(self, epoch: int) -> list[Any]:
        for each in self._loader.dataset, *self._samplers:
            _set_epoch(each, epoch)
        for generator, seed in self._seeds.items():
            generator.manual_seed((seed + epoch) % 2**64)
        with _seeded((self._seed + epoch) % 2**32):
            return list(self._samplers[0])


def _integers(value: Any) -> list[int]:
    """Returns the indices, tokens or labels in `value`. Other numbers may differ by rounding."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [number for each in value for number in _integers(each)]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _integers(value.reshape(-1)[:4096].tolist())
    return [value] if isinstance(value, int) else []


def _set_epoch(subject: Any, epoch: int) -> None:
    if hasattr(subject, "set_epoch"):
        subject.set_epoch(epoch)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators that a sampler may draw from, and then restores them."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
