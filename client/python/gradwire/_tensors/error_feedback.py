"""Error feedback for INT8 and top-k, used by training steps and all-reduces.

What compression leaves out of a tensor, called its residual, is added to the next values that are
sent under the same name.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradwire._tensors import topk
from gradwire._transport import codec
from gradwire._transport.fed_back import FedBack
from gradwire._transport.interface import Encoded, Source, Spec
from gradwire.results import ModelInfo, Outcome
from gradwire.v1 import tensor_pb2

_INT8 = tensor_pb2.ENCODING_INT8


class Residuals:
    """The residuals of the tensors that a worker sends to one model or group.

    Thread-safe: if two calls send the same tensor at once, one of them starts from a zero residual.
    """

    def __init__(self) -> None:
        # True if the tensors are the drifts of local steps, whose top-k residuals fade.
        self.of_drifts = False
        self._by_place: dict[tuple[str, int], codec.Array] = {}
        self._on_device: dict[tuple[str, int], Any] = {}
        self._lineage: tuple[str, int] | None = None

    def follow(self, model: ModelInfo) -> None:
        """Drops the residuals if anything but steps has changed the model since the last call.

        They belong to the weights that a push, a restore or a rollback has replaced.
        """
        lineage = model.version.epoch, model.version.number - model.steps
        if self._lineage not in (None, lineage):
            self.note(Outcome.STALE)
        self._lineage = lineage

    def note(self, outcome: Outcome) -> None:
        """Drops the residuals if a contribution was not counted, so none of it counts later."""
        if outcome not in (Outcome.APPLIED, Outcome.ACCEPTED):
            self._by_place.clear()
            self._on_device.clear()

    def take(self, name: str) -> list[tuple[int, codec.Array]]:
        """Removes a tensor's residual, and returns each of its parts with its first element."""
        places = [place for place in self._by_place if place[0] == name and place[1] >= 0]
        return [(place[1], self._by_place.pop(place)) for place in places]

    def copy(self) -> Residuals:
        """Returns a copy of those on the host, for an upload that may be withdrawn."""
        other = Residuals()
        other._lineage = self._lineage
        other._by_place = {place: each.copy() for place, each in self._by_place.items()}
        return other

    @contextlib.contextmanager
    def fed_into(self, sources: Sequence[Source], encoding: int) -> Iterator[Sequence[Source]]:
        """Yields `sources` with error feedback applied, for one upload and its retries.

        Unless `encoding` is INT8 or TOPK, the sources are unchanged. So are the rows of a sparse
        tensor, because the next upload has other rows.
        """
        if encoding == codec.TOPK:
            left: dict[tuple[str, int], codec.Array] = {}
            pairs = zip(sources, topk.worth_packing(sources), strict=True)
            yield [self._largest_of(each, left) if packs else each for each, packs in pairs]
            self._by_place.update(left)
            return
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
            FedBack(source, self._by_place.pop(_place_of(source.spec), None))
            if codec.encoding_for(source.spec, encoding)
            and not (source.spec.alias_of or source.spec.sparse or isinstance(source, Encoded))
            else source
            for source in sources
        ]
        yield fed
        # An exception skips this and drops the residuals: the contribution may not have counted.
        kept = (each for each in fed if isinstance(each, FedBack))
        self._by_place.update((_place_of(each.spec), each.residual) for each in kept)
        self._on_device.update(on_device)

    def _largest_of(self, source: Source, left: dict[tuple[str, int], codec.Array]) -> Source:
        """Returns a top-k tensor for `source`, and moves its residual to `left`."""
        from gradwire._transport import native_topk

        place, size = _place_of(source.spec), math.prod(source.spec.shape)
        residual = self._by_place.pop(place, None)
        if residual is None or residual.size != size:
            residual = np.zeros(size, np.float32)
        left[place] = residual
        return native_topk.pack(source, residual, self.of_drifts)


def _place_of(spec: Spec) -> tuple[str, int]:
    """Returns the key of a residual: the tensor's name, and the first element of the part."""
    # A part with no elements may start where another does, and must not take its residual.
    if 0 in spec.shape:
        return spec.name, -1
    return spec.name, spec.part.first_element if spec.part else 0
