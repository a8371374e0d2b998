"""Gathers runs of many tensors into one flat tensor, and scatters them back, in few kernels."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from gradwire._tensors.device.runs import Run
from gradwire._transport import dtypes
from gradwire._transport.codec import BLOCK, encoded_size
from gradwire._transport.interface import Spec
from gradwire.v1 import tensor_pb2

BUFFER_BYTES = 8 << 20
_MOST_PINNED = 16
_pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_CONVERTIBLE = torch.float32, torch.float16, torch.bfloat16, torch.float64


class Format(NamedTuple):
    """What all the runs of a pack have in common. `dtype` is their type on the wire."""

    device: torch.device
    dtype: torch.dtype
    encoding: int
    has_base: bool = False

    def wire_size(self, count: int) -> int:
        return encoded_size(self.encoding, count) if self.encoding else count * self.dtype.itemsize

    def wire_slice(self, start: int, count: int) -> slice:
        """Returns the place of `count` elements from `start` in a pack's wire bytes."""
        return slice(self.wire_size(start), self.wire_size(start + count))

    def new_pack(self) -> Pack:
        """Returns an empty pack whose wire bytes, and bases if it has any, fit in a host buffer."""
        block = BLOCK * self.dtype.itemsize
        if self.encoding and not self.has_base:
            # INT8 packs could be larger, but they would take more memory on the device.
            block = encoded_size(tensor_pb2.ENCODING_FP16, BLOCK)
        return Pack(BUFFER_BYTES // block * BLOCK, BLOCK if self.encoding else 1)


def format_of(run: Run, spec: Spec, encoding: int) -> Format:
    dtype = getattr(torch, dtypes.name_of(spec))
    return Format(run.tensor.device, dtype, encoding, run.base is not None)


class Pack:
    """Up to `capacity` elements of runs, each padded to a multiple of `unit` elements.

    With a unit of one block, no block mixes two tensors. A tensor's wire bytes are then a slice of
    the pack's, because a short block is encoded as a prefix of the padded one.
    """

    def __init__(self, capacity: int, unit: int) -> None:
        self._capacity, self._unit = capacity, unit
        self.runs: list[Run] = []
        self.size = 0

    @property
    def is_full(self) -> bool:
        return self.size == self._capacity

    def add(self, run: Run) -> tuple[int, int, Run]:
        """Adds as much of `run` as fits. Returns its start in the pack, its size, and the rest."""
        start, size = self.size, min(run.size, self._capacity - self.size)
        self.runs.append(run.part(0, size))
        self.size += size + -size % self._unit
        return start, size, run.part(size, run.size)

    def gather(self, flat: torch.Tensor, runs: Sequence[Run] = ()) -> torch.Tensor:
        """Fills `flat` from the pack's runs, or from others of the same sizes, and returns it."""
        pieces, views, padding = self._match(flat, runs or self.runs)
        if padding:
            torch._foreach_zero_([each.view(torch.uint8) for each in padding])
        copy_all(pieces, views)
        return flat

    def scatter(self, flat: torch.Tensor, runs: Sequence[Run] = ()) -> None:
        """The reverse of `gather`."""
        pieces, views, _ = self._match(flat, runs or self.runs)
        copy_all(views, pieces)

    def _match(self, flat: torch.Tensor, runs: Sequence[Run]) -> tuple[list[torch.Tensor], ...]:
        """Returns pieces of `flat`, the views of `runs` that they stand for, and the padding."""
        views: list[torch.Tensor | None] = []
        sizes = []
        for run in runs:
            for view in run.views():
                views.append(view)
                sizes.append(view.numel())
            if padding := -run.size % self._unit:
                views.append(None)
                sizes.append(padding)
        pairs = list(zip(flat.split_with_sizes(sizes), views, strict=True))
        return (
            [each if v.dim() == 1 else each.view(v.shape) for each, v in pairs if v is not None],
            [view for view in views if view is not None],
            [piece for piece, view in pairs if view is None],
        )


def copy_all(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    """Copies each source into its target. Flat tensors of the same types share kernels."""
    batches = collections.defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        if not (_is_flat(target) and _is_flat(source)):
            target.copy_(source)
        elif target.dtype is source.dtype:
            # Every type can be copied as bytes, and NaNs then keep their bits.
            batches[torch.uint8, torch.uint8].append(
                (target.view(torch.uint8), source.view(torch.uint8))
            )
        elif target.dtype in _CONVERTIBLE and source.dtype in _CONVERTIBLE:
            batches[target.dtype, source.dtype].append((target, source))
        else:
            target.copy_(source)
    for pairs in batches.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def clone_all(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Returns a copy of each tensor. Contiguous ones on a GPU share kernels."""
    clones = []
    batches = collections.defaultdict(list)
    for tensor in map(torch.Tensor.detach, tensors):
        if tensor.is_cpu or not tensor.is_contiguous():
            clones.append(tensor.clone())
        else:
            clones.append(torch.empty_like(tensor))
            batches[tensor.device].append((clones[-1].view(-1), tensor.view(-1)))
    for pairs in batches.values():
        copy_all(*zip(*pairs, strict=True))
    return clones


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.stride() == (1,) and not (tensor.is_conj() or tensor.is_neg())


def host_buffer(device: torch.device) -> tuple[torch.Tensor, memoryview]:
    """Returns `BUFFER_BYTES` of host memory, as a tensor and as a view.

    PyTorch reuses pinned memory once every view of it is gone and every copy has ended. If the
    transport is holding on to many buffers, further ones are pageable.
    """
    pin = device.type != "cpu" and len(_pinned) < _MOST_PINNED
    tensor = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pin)
    array = tensor.numpy()
    if pin:
        _pinned[id(array)] = array
    return tensor, array.data
