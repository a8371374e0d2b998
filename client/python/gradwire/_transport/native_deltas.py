"""Makes and applies deltas, through the `_native` extension. The grpcio transport has none.

A delta holds the elements of a tensor that differ from an earlier version, and a checksum of the
result. Importing this module raises ImportError if the extension is not installed.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import gradwire._transport._native as _native
from gradwire._transport.interface import Source, Sparse, Spec, addresses_of
from gradwire._transport.native_bundles import layout_of
from gradwire._transport.status import error_for
from gradwire.v1 import tensor_pb2


class InMemory(NamedTuple):
    spec: Spec
    memory: bytes | memoryview

    def read(self) -> memoryview:
        return memoryview(self.memory)


class SentCopy:
    """A host copy of the tensors that this client last pushed to one model on one server.

    Hold `lock` from `advance` until its result has been sent, because that may point into the copy.
    """

    def __init__(self) -> None:
        self._copy = _native.new_sent_copy()
        self.lock = threading.Lock()

    def advance(self, sources: Sequence[Source], partial: bool) -> list[Source]:
        """Returns `sources`, with a delta in place of each tensor that has one, and copies them."""
        specs, addresses = tuple([source.spec for source in sources]), addresses_of(sources)
        try:
            layout = layout_of(specs, 0)
        except _native.Failure as failure:
            raise error_for(*failure.args) from None
        if not partial:
            _native.keep_only(self._copy, layout)
        updates = _native.advance_copy(self._copy, layout, 0, addresses, False)
        for index, spec in enumerate(specs):
            # Reading such a tensor makes a copy, so they are read one at a time, and only once.
            if not (addresses[index] or spec.alias_of or 0 in spec.shape):
                memory = [sources[index].read()]
                updates[index] = _native.advance_copy(self._copy, layout, index, memory, True)[0]
        deltas = {s.name: u for s, u in zip(specs, updates, strict=True) if isinstance(u, bytes)}
        sent = list(sources)
        for index, (spec, update) in enumerate(zip(specs, updates, strict=True)):
            if delta := deltas.get(spec.alias_of or spec.name):
                sent[index] = InMemory(_delta_spec(spec, len(delta)), delta)
            elif update:
                sent[index] = InMemory(spec, update)
        return sent


class Patch:
    """One server's deltas and whole tensors, checked and ready to be written.

    `received` has the address of each tensor as it was sent, or 0 for one that needs no writing.
    The caller keeps that memory alive. Raises InvalidArgumentError if a delta is malformed.
    """

    def __init__(self, sent: tuple[Spec, ...], received: list[int]) -> None:
        try:
            self._patch = _native.new_patch(layout_of(sent, 0), received)
        except _native.Failure as failure:
            raise error_for(*failure.args) from None

    def apply(self, first: int, tensors: Sequence[int | memoryview]) -> list[int]:
        """Writes the tensors from index `first` on, except those at address 0.

        Returns the indices of those that their deltas do not fit, which are left as they were.
        """
        return _native.apply_patch(self._patch, first, tensors)


def _delta_spec(dense: Spec, size: int) -> Spec:
    sparse = Sparse(tensor_pb2.SPARSE_FORM_DELTA, dense.dtype, dense.shape)
    return dense._replace(dtype=tensor_pb2.DATA_TYPE_UINT8, shape=(size,), sparse=sparse)
