"""Error feedback for INT8 compression, used by training steps and all-reduces.

The rounding error of each tensor, called its residual, is added to the next values that are sent
under the same name.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradwire._transport import codec
from gradwire._transport.interface import Encoded, Source, Spec
from gradwire.results import Outcome
from gradwire.v1 import tensor_pb2

_INT8 = tensor_pb2.ENCODING_INT8


class Residuals:
    """The residuals of the tensors that a worker sends to one model or group.

    Thread-safe: if two calls send the same tensor at once, one of them starts from a zero residual.
    """

    def __init__(self) -> None:
        self._by_place: dict[tuple[str, int], codec.Array] = {}
        self._on_device: dict[tuple[str, int], Any] = {}

    def note(self, outcome: Outcome) -> None:
        """Drops the residuals if a contribution was not counted, so none of it counts later."""
        if outcome not in (Outcome.APPLIED, Outcome.ACCEPTED):
            self._by_place.clear()
            self._on_device.clear()

    @contextlib.contextmanager
    def fed_into(self, sources: Sequence[Source], encoding: int) -> Iterator[Sequence[Source]]:
        """Yields `sources` with error feedback applied, for one upload and its retries.

        Unless `encoding` is INT8, the sources are unchanged.
        """
        if encoding != _INT8:
            yield sources
            return
        # A source on a device adds its residual there.
        on_device = {
            (place := _place_of(each.spec)): each.feed_back(self._on_device.pop(place, None))
            for each in sources
            if hasattr(each, "feed_back") and codec.encoding_for(each.spec, encoding)
        }
        fed = [
            _FedBack(source, self._by_place.pop(_place_of(source.spec), None))
            if codec.encoding_for(source.spec, encoding)
            and not (source.spec.alias_of or isinstance(source, Encoded))
            else source
            for source in sources
        ]
        yield fed
        # An exception skips this and drops the residuals: the contribution may not have counted.
        kept = (each for each in fed if isinstance(each, _FedBack))
        self._by_place.update((_place_of(each.spec), each.residual) for each in kept)
        self._on_device.update(on_device)


def _place_of(spec: Spec) -> tuple[str, int]:
    """Returns the key of a residual: the tensor's name, and the first element of the part."""
    # A part with no elements may start where another does, and must not take its residual.
    if 0 in spec.shape:
        return spec.name, -1
    return spec.name, spec.part.first_element if spec.part else 0


class _FedBack(Encoded):
    """A source that adds its residual to its values as it encodes them in INT8.

    Encoding updates the residual, so it must happen only once. The encoded pieces are kept, and a
    retry sends them again.
    """

    def __init__(self, source: Source, residual: codec.Array | None) -> None:
        self.spec, self.read = source.spec, source.read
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
    yield from codec.encode(source.spec, _INT8, source.read(), residual)
