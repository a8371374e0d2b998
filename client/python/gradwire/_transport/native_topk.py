"""Packs and expands top-k tensors, through the `_native` extension. The grpcio transport has none.

A top-k tensor holds the largest elements of each block, with a few bits each. Importing this module
raises ImportError if the extension is not installed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import gradwire._transport._native as _native
from gradwire._transport import codec
from gradwire._transport.interface import Source, Sparse, Spec
from gradwire._transport.native_deltas import InMemory
from gradwire._transport.status import error_for
from gradwire.v1 import tensor_pb2


def pack(source: Source, residual: codec.Array, is_drift: bool) -> Source:
    """Adds `source` to `residual`, and moves the largest elements from there into the result."""
    dense, memory = source.spec, source.read()
    with _layout(dense) as layout:
        packed = _native.pack_topk(layout, [memory], [residual.data], is_drift)
    sparse = Sparse(tensor_pb2.SPARSE_FORM_TOPK, dense.dtype, dense.shape)
    spec = dense._replace(dtype=tensor_pb2.DATA_TYPE_UINT8, shape=(len(packed),), sparse=sparse)
    return InMemory(spec, packed)


def expand(dense: Spec, packed: memoryview, memory: memoryview) -> None:
    """Fills `memory` with the tensor `dense`. Raises InvalidArgumentError if it is malformed."""
    with _layout(dense) as layout:
        _native.expand_topk(layout, packed, [memory])


@contextmanager
def _layout(dense: Spec) -> Iterator[_native.Layout]:
    spec = tensor_pb2.TensorSpec(name=dense.name, dtype=dense.dtype, shape=[math.prod(dense.shape)])  # type: ignore[arg-type]
    try:
        yield _native.parse_layout(tensor_pb2.TensorChunk(tensors=[spec]).SerializeToString())
    except _native.Failure as failure:
        raise error_for(*failure.args) from None
