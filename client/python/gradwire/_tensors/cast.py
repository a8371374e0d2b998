"""Reads tensors in another floating-point type than they have, for `push(dtype=)`.

Each tensor is converted on its own device and only when it is due, so there is never a second copy
of the model. This module imports PyTorch.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradwire._tensors import extra_state
from gradwire._tensors.device.runs import Run, run_of
from gradwire._tensors.torch_slots import TorchSlot
from gradwire._transport import dtypes, messages
from gradwire._transport.interface import Divisible, Source, Spec


def cast_all(sources: Sequence[Divisible], dtype: torch.dtype) -> list[Divisible]:
    """Returns `sources`, with those that `Module.to(dtype)` would convert sent as `dtype`."""
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise messages.invalid(
            f"dtype cannot be {dtype!r}: give a floating-point type such as torch.bfloat16"
        )

    def cast(source: Divisible) -> Divisible:
        spec = source.spec
        wanted = dtypes.number_of(str(dtype).removeprefix("torch."), spec.name)
        is_float = _torch_type(spec).is_floating_point
        if not is_float or spec.dtype == wanted or spec.name.endswith(extra_state.KEY):
            return source
        return _CastWhole(source, wanted)

    return [cast(source) for source in sources]


def read_as(run: Run, spec: Spec) -> memoryview:
    """Returns a host copy of the run's elements, in the type of `spec`."""
    flat = torch.empty(run.size, dtype=_torch_type(spec), device=run.tensor.device)
    views = run.of(run.tensor.detach()).views()
    pieces = flat.split_with_sizes([view.numel() for view in views])
    for piece, view in zip(pieces, views, strict=True):
        piece.view(view.shape).copy_(view)
    return TorchSlot(spec.name, flat.cpu()).read()


def _torch_type(spec: Spec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, dtypes.name_of(spec))
    return dtype


class _Cast:
    """A source with the values of another, in the protocol's type `dtype`."""

    def __init__(self, source: Source, dtype: int) -> None:
        self._source, self.spec = source, source.spec._replace(dtype=dtype)

    def run(self) -> Run | None:
        # A pack converts its runs to the type of their specs, on the device.
        return run_of(self._source)

    def read(self) -> memoryview:
        if run := self.run():
            return read_as(run, self.spec)
        # PyTorch takes only writable memory.
        memory = bytearray(self._source.read())
        values = torch.frombuffer(memory, dtype=_torch_type(self._source.spec))
        return TorchSlot(self.spec.name, values.to(_torch_type(self.spec))).read()


class _CastWhole(_Cast):
    """A `_Cast` that can be cut into parts."""

    def __init__(self, source: Divisible, dtype: int) -> None:
        super().__init__(source, dtype)
        self._whole = source

    def part(self, first: int, stop: int) -> Source:
        return _Cast(self._whole.part(first, stop), self.spec.dtype)
