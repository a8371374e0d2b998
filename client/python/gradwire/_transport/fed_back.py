"""The source that applies error feedback to a tensor on the host. `Residuals` makes them."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradwire._transport import codec
from gradwire._transport.interface import Encoded, Source
from gradwire.v1 import tensor_pb2


class FedBack(Encoded):
    """A source that adds its residual to its values as it encodes them in INT8.

    Encoding updates the residual, so it must happen only once. The encoded pieces are kept, and a
    retry sends them again. The native transport does all that itself, in place of `encoded`.
    """

    # The native transport encodes consecutive tensors together. It keeps their chunks here, on the
    # first of them, for a retry.
    kept: Any = None

    def __init__(self, source: Source, residual: codec.Array | None) -> None:
        self.spec, self.read = source.spec, source.read
        self.address: int = getattr(source, "address", 0)
        if residual is None or residual.size != math.prod(self.spec.shape):
            residual = np.zeros(math.prod(self.spec.shape), np.float32)
        self.residual: codec.Array = residual
        self._made: list[memoryview] = []
        self._rest = _encode(source, residual)
        # An attempt that has failed may still be encoding, on one of gRPC's threads.
        self._lock = threading.Lock()

    def encoded(self, encoding: int) -> Iterator[memoryview]:
        for index in itertools.count():
            with self._lock:
                if index == len(self._made):
                    self._made += itertools.islice(self._rest, 1)
            if index == len(self._made):
                return
            yield self._made[index]


def _encode(source: Source, residual: codec.Array) -> Iterator[memoryview]:
    """Encodes `source`. This is a generator, so the source is not read until it is being sent."""
    yield from codec.encode(source.spec, tensor_pb2.ENCODING_INT8, source.read(), residual)
