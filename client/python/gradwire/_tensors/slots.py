"""Defines `Slot`, and implements it for NumPy arrays. `torch_slots.py` does so for PyTorch.

A slot wraps a caller's tensor so that the transport can read or fill its bytes.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from gradwire._tensors.device.runs import Run, run_of
from gradwire._transport import dtypes
from gradwire._transport.interface import Divisible, Spec, Target


class Slot(Divisible, Target, Protocol):
    """A caller's tensor, `value`, wrapped as both a source and a target for the transport."""

    spec: Spec
    value: Any

    def part(self, first: int, stop: int) -> Slot: ...

    def identity(self) -> Hashable:
        """Returns a key that is equal for two views of the same elements, such as tied weights."""


class ArraySlot:
    """A slot for a NumPy array. A contiguous array in native byte order is used without a copy."""

    def __init__(self, name: str, value: Any) -> None:
        self.value = value
        type_number = dtypes.number_of(value.dtype.name, name)
        self.spec = Spec(name, type_number, value.shape)

    @property
    def address(self) -> int:
        is_plain = self.value.flags.c_contiguous and self.value.dtype.isnative
        return int(self.value.ctypes.data) if is_plain else 0

    @staticmethod
    def note_filled(targets: Sequence[ArraySlot]) -> None:
        pass

    def identity(self) -> Hashable:
        return self.value.ctypes.data, self.value.strides, self.value.shape, self.value.dtype

    def part(self, first: int, stop: int) -> Slot:
        slot_of = functools.partial(ArraySlot, self.spec.name)
        if self.value.flags.c_contiguous:
            return slot_of(self.value.reshape(-1)[first:stop])
        return ScatteredRun(slot_of, self.value, first, stop)

    def read(self) -> memoryview:
        plain = np.ascontiguousarray(self.value, self.value.dtype.newbyteorder("="))
        return plain.reshape(-1).view(np.uint8).data

    def open(self) -> memoryview:
        return self.read()

    def commit(self, memory: memoryview) -> None:
        if not (self.value.flags.c_contiguous and self.value.dtype.isnative):
            plain = np.frombuffer(memory, self.value.dtype.newbyteorder("="))
            self.value[...] = plain.reshape(self.spec.shape)


class ScatteredRun:
    """A slot for the elements [first, stop) of a tensor that is not contiguous.

    Such a run has no flat view, so it is read and written through a copy of the rows that it
    touches. `slot_of` makes a slot for those rows.
    """

    # Neighbouring runs may share a row, and `commit` rewrites whole rows.
    _lock = threading.Lock()

    def __init__(self, slot_of: Callable[[Any], Slot], value: Any, first: int, stop: int) -> None:
        row = math.prod(value.shape[1:])
        self._slot_of, self._first = slot_of, first % row
        self._rows = slot_of(value[first // row : -(-stop // row)])
        self.value, self.identity = self._rows.value, self._rows.identity
        self.spec = self._rows.spec._replace(shape=(stop - first,))
        start = dtypes.size_in_bytes(self.spec._replace(shape=(self._first,)))
        self._bytes = slice(start, start + dtypes.size_in_bytes(self.spec))

    def part(self, first: int, stop: int) -> Slot:
        return ScatteredRun(self._slot_of, self.value, self._first + first, self._first + stop)

    def run(self) -> Run | None:
        rows = run_of(self._rows)
        return rows and rows.part(self._first, self._first + self.spec.shape[0])

    def read(self) -> memoryview:
        return self._rows.read()[self._bytes]

    def open(self) -> memoryview:
        return memoryview(bytearray(self._bytes.stop - self._bytes.start))

    def commit(self, memory: memoryview) -> None:
        with self._lock:
            rows = self._rows.read()
            rows[self._bytes] = memory
            self._rows.commit(rows)
