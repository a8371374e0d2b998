"""Hands over one version of a model a whole tensor at a time, in bounded memory.

`Client.iter_tensors` creates a stream. A background thread runs one pull, and allocates each tensor
only when the caller has nearly reached it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradwire._services.puller import Order, Puller
from gradwire._services.shards import Shards
from gradwire._tensors import extra_state
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import Destination, owner_of
from gradwire._tensors.slots import Slot
from gradwire._transport import dtypes, messages, process
from gradwire._transport.connection import Scope
from gradwire._transport.finalizer import finalizer
from gradwire._transport.interface import Spec, Target
from gradwire._transport.interrupts import DeferSignals
from gradwire.errors import ClosedError
from gradwire.results import ModelInfo, Version

# The download runs ahead of the caller by this many bytes, or by one tensor if that is more.
_BYTES_AHEAD = 32 << 20
# How often a thread that waits for the caller looks whether its call was cancelled.
_LOOK_FOR_CANCEL_AFTER = 0.1


class TensorStream(Iterator[tuple[str, Any]]):
    """An iterator of (name, tensor) over one version of a model, which `model` describes.

    Each tensor is new, and the stream does not keep it. Tied names follow each other, and share one
    tensor. Close a stream that is not read to its end, or use it in a `with` block.
    """

    def __init__(self, shards: Shards, order: Order, allocate: Callable[[Spec], Slot]) -> None:
        self._feed = _Feed(shards, allocate)
        self._close = finalizer(self, self._feed.close)
        self._ready: collections.deque[tuple[str, Any]] = collections.deque()
        try:
            self.model: ModelInfo = self._feed.start(order)
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> Version:
        return self.model.version

    def __next__(self) -> tuple[str, Any]:
        if not self._ready:
            self._ready += extra_state.decode_all(self._feed.take()).items()
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def close(self) -> None:
        """Ends the download."""
        self._close()

    def __enter__(self) -> TensorStream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Feed(Destination):
    """The pull's destination, and what its threads share with the caller's."""

    def __init__(self, shards: Shards, allocate: Callable[[Spec], Slot]) -> None:
        self._shards, self._allocate = shards, allocate
        self._scope = Scope()
        self._changed = threading.Condition()
        self._model: ModelInfo | None = None
        self._failure: BaseException | None = None
        # The tensors that have bytes of their own, where each starts in the model, and its names.
        self._owners: list[Spec] = []
        self._starts: list[int] = []
        self._names: dict[str, list[str]] = {}
        # The index of the caller's next tensor. Those from it on may have a slot.
        self._next = 0
        self._slots: dict[int, Slot] = {}
        self._filled: collections.Counter[int] = collections.Counter()

    def start(self, order: Order) -> ModelInfo:
        """Starts the pull, and returns its version once the specs have arrived."""
        threading.Thread(target=self._run, args=[order], name="gradwire-pull", daemon=True).start()
        with self._changed:
            self._await(lambda: bool(self._starts))
            assert self._model
            return self._model

    def take(self) -> dict[str, Any]:
        """Returns the next tensor under each of its names, or nothing after the last."""
        process.check_not_forked()
        with self._changed:
            if (index := self._next) == len(self._owners):
                return {}
            spec = self._owners[index]
            self._await(lambda: self._filled[index] == math.prod(spec.shape))
            slot = self._slots.pop(index, None) or self._allocate(spec)
            self._next += 1
            self._changed.notify_all()
            return dict.fromkeys(self._names[spec.name], slot.value)

    def close(self) -> None:
        if not process.is_forked():
            with DeferSignals(), self._changed:
                self._failure = ClosedError("the stream is closed: call `iter_tensors` again")
                self._slots.clear()
                self._filled.clear()
                self._scope.cancel()
                self._changed.notify_all()

    def open_slot(self, index: int) -> Slot:
        """Waits until the caller is near tensor `index`, and returns its slot."""
        with self._changed:
            while True:
                self._shards[0].check_open()
                if self._failure:
                    raise self._failure
                ahead = self._starts[index + 1] - self._starts[self._next]
                if index == self._next or ahead <= _BYTES_AHEAD:
                    break
                self._changed.wait(_LOOK_FOR_CANCEL_AFTER)
            if index not in self._slots:
                self._slots[index] = self._allocate(self._owners[index])
            return self._slots[index]

    def note_filled(self, index: int, elements: int) -> None:
        with self._changed:
            if not self._failure:
                self._filled[index] += elements
                self._changed.notify_all()

    def _await(self, done: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: done() or self._failure)
        if self._failure and not done():
            raise self._failure

    def _run(self, order: Order) -> None:
        shards, wait = self._shards, messages.Countdown(order.wait)

        def attempt() -> None:
            with self._changed:
                # A retry goes on with the same version, and skips the tensors that were taken.
                same = self._model.version if self._model and self._starts else order.version
                self.specs = None
                self._slots.clear()
                self._filled.clear()
            again = dataclasses.replace(order, version=same)
            with contextlib.closing(Puller(shards, again)) as puller:
                self._model = puller.agree(wait)
                puller.receive(Assembly(self, len(shards)).placement)

        try:
            with self._scope.entered():
                shards.retry(attempt)
        except BaseException as failure:
            with self._changed:
                self._failure = self._failure or failure
                self._changed.notify_all()

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        with self._changed:
            if not self._starts:
                self._owners = [spec for spec in specs if not spec.alias_of]
                for spec in specs:
                    dtypes.name_of(spec)
                    self._names.setdefault(owner_of(spec), []).append(spec.name)
                self._starts = [0, *itertools.accumulate(map(dtypes.size_in_bytes, self._owners))]
                self._changed.notify_all()
            due = {
                spec.name: _DueTensor(self, index, math.prod(spec.shape))
                for index, spec in enumerate(self._owners)
                if index >= self._next and 0 not in spec.shape
            }
        return [due.get(spec.name) for spec in specs]


class _DueTensor:
    """A target for some elements of a tensor that gets its memory only when it is opened."""

    def __init__(self, feed: _Feed, index: int, size: int, first: int = 0) -> None:
        self._feed, self._index, self._size, self._first = feed, index, size, first
        self._opened: Target | None = None

    def part(self, first: int, stop: int) -> Target:
        return _DueTensor(self._feed, self._index, stop - first, self._first + first)

    def open(self) -> memoryview:
        slot = self._feed.open_slot(self._index)
        self._opened = slot.part(self._first, self._first + self._size)
        return self._opened.open()

    def commit(self, memory: memoryview) -> None:
        assert self._opened
        self._opened.commit(memory)
        self._opened = None
        self._feed.note_filled(self._index, self._size)
