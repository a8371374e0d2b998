"""Sparse tensors, which travel as rows and their indices. `torch_rows.py` is PyTorch's side.

In a bundle such a tensor is two: "indices/NAME", and directly after it the rows.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire._tensors.slots import ArraySlot
from gradwire._transport import dtypes
from gradwire._transport.interface import Placement, Source, Sparse, Spec, Target
from gradwire.errors import Error
from gradwire.v1 import tensor_pb2


class Rows(abc.ABC):
    """A sparse tensor to send. `spec` describes its dense form."""

    spec: Spec

    @abc.abstractmethod
    def sources(self, spec: Spec) -> list[Source]:
        """Returns the indices and the rows that reach into `spec`: the tensor, or a part."""


def spec_of_rows(dense: Spec, count: int, width: int) -> Spec:
    sparse = Sparse(tensor_pb2.SPARSE_FORM_UNSPECIFIED, dense.dtype, dense.shape)
    return dense._replace(shape=(count, width), sparse=sparse)


class ReceivedRows:
    """Some rows of a tensor, from one server. The elements outside `bounds` are not its own."""

    def __init__(self, spec: Spec) -> None:
        assert spec.sparse
        count, self.width = spec.shape
        shape, first = spec.part or (spec.sparse.shape, 0)
        self.whole = Spec(spec.name, spec.dtype, shape)
        self.bounds = first, first + math.prod(spec.sparse.shape)
        # The tensor's name, and those of its aliases.
        self.names = [spec.name]
        self.indices = np.empty(count, np.int64)
        row_bytes = dtypes.size_in_bytes(spec._replace(shape=(self.width,)))
        self.bytes = np.empty((count, row_bytes), np.uint8)

    def check(self) -> None:
        indices, (first, stop) = self.indices, self.bounds
        inside = (indices >= first // self.width) & (indices < -(-stop // self.width))
        if not (inside.all() and (np.diff(indices) > 0).all()):
            raise Error(f"the server sent rows that tensor {self.whole.name!r} does not have")


def merged(parts: Sequence[ReceivedRows]) -> tuple[Any, Any]:
    """Returns the indices and the bytes of a result's rows, given those from each shard."""
    indices = np.unique(np.concatenate([part.indices for part in parts]))
    rows = np.zeros((len(indices), parts[0].bytes.shape[1]), np.uint8)
    for part in parts:
        # Two shards may share a row. Each sends zeros for the other's elements.
        rows[np.searchsorted(indices, part.indices)] |= part.bytes
    return indices, rows


class RowReceiver:
    """Takes the sparse tensors out of one server's replies, and keeps the last in `received`.

    With `as_dense`, the destination is still shown their dense specs, but they are not filled.
    """

    def __init__(self, place: Placement[Any], as_dense: bool) -> None:
        self._place, self._as_dense = place, as_dense
        self.received: dict[str, ReceivedRows] = {}
        # The last specs that had no rows. The destination recognizes the same object.
        self._dense: tuple[Spec, ...] = ()

    def place(self, response: Any, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
        if specs and self.received:
            self.received = {}
        if specs is not self._dense and any(map(_is_rows, specs)):
            return self._place_rows(response, specs)
        self._dense = specs
        return self._place(response, specs)

    def _place_rows(self, response: Any, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
        targets: dict[int, Target | None] = {}
        shown = dict(enumerate(specs))
        for index, spec in enumerate(specs):
            if not spec.sparse:
                continue
            shown[index] = spec._replace(shape=spec.sparse.shape, sparse=None)
            if not self._as_dense:
                del shown[index]
            if spec.alias_of:
                self.received[spec.alias_of].names.append(spec.name)
                targets[index] = None
                continue
            rows = self.received[spec.name] = ReceivedRows(spec)
            targets[index - 1] = ArraySlot(spec.name, rows.indices)
            targets[index] = ArraySlot(spec.name, rows.bytes)
            del shown[index - 1]
        if (dense := tuple(shown.values())) != self._dense:
            self._dense = dense
        targets = dict(zip(shown, self._place(response, self._dense), strict=True)) | targets
        return [targets[index] for index in range(len(specs))]


def _is_rows(spec: Spec) -> bool:
    return spec.sparse is not None and spec.sparse.form == tensor_pb2.SPARSE_FORM_UNSPECIFIED
