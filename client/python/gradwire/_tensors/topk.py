"""Which tensors travel as top-k tensors, and how those in a reply reach their dense targets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradwire._transport import codec
from gradwire._transport.interface import Placement, Source, Spec, Target
from gradwire.errors import UnsupportedError
from gradwire.v1 import tensor_pb2

# As kLargestSentWhole in common/codec/topk.h.
_LARGEST_SENT_WHOLE = 64
NEEDS_NATIVE = (
    "topk needs the native transport, and this client uses grpcio: install the "
    "package with its extension, or choose another compression"
)


def worth_packing(sources: Sequence[Source]) -> list[bool]:
    """Returns whether to pack each source. The others are sent exactly."""
    tied = {source.spec.alias_of for source in sources}
    return [
        bool(codec.encoding_for(spec, tensor_pb2.ENCODING_INT8))
        and not (spec.alias_of or spec.sparse or spec.name in tied or 0 in spec.shape)
        and math.prod(spec.part.shape if spec.part else spec.shape) > _LARGEST_SENT_WHOLE
        for spec in (source.spec for source in sources)
    ]


class Expanding:
    """Shows a placement the dense specs of a reply's top-k tensors, and expands their bytes."""

    def __init__(self, place: Placement[Any]) -> None:
        self._place = place
        # The last specs that had no top-k tensor. Training receives the same object at every step.
        self._plain: tuple[Spec, ...] = ()

    def place(self, response: Any, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
        if specs is self._plain or not any(map(_is_topk, specs)):
            self._plain = specs
            return self._place(response, specs)
        dense = tuple(spec.dense() if _is_topk(spec) else spec for spec in specs)
        return [
            _Expansion(spec, target) if target and _is_topk(spec) else target
            for spec, target in zip(specs, self._place(response, dense), strict=True)
        ]


class _Expansion:
    """A target for the bytes of a top-k tensor, which fills the target of the dense one."""

    def __init__(self, spec: Spec, target: Target) -> None:
        self._spec, self._target = spec, target

    def part(self, first: int, stop: int) -> Target:
        raise TypeError("a top-k tensor is expanded as a whole")

    def open(self) -> memoryview:
        return memoryview(bytearray(self._spec.shape[0]))

    def commit(self, memory: memoryview) -> None:
        try:
            from gradwire._transport import native_topk
        except ImportError:
            raise UnsupportedError(f"other workers use topk. {NEEDS_NATIVE}") from None
        native_topk.expand(self._spec.dense(), memory, dense := self._target.open())
        self._target.commit(dense)


def _is_topk(spec: Spec) -> bool:
    return spec.sparse is not None and spec.sparse.form == tensor_pb2.SPARSE_FORM_TOPK
