"""Converts between PyTorch's sparse COO tensors and the rows that travel. See `rows.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradwire._tensors import rows
from gradwire._tensors.torch_slots import TorchSlot
from gradwire._transport import dtypes
from gradwire._transport.interface import Source, Spec


class SparseTensor(rows.Rows):
    """A sparse tensor to send. Its dense dimensions make up a row."""

    def __init__(self, name: str, value: torch.Tensor) -> None:
        self.value = value = value.detach().coalesce()
        self._width = max(math.prod(value.shape[value.sparse_dim() :]), 1)
        self._rows = value.values().cpu().reshape(-1, self._width)
        coordinates = value.indices().cpu()[:, : len(self._rows)]
        self._indices = coordinates.new_zeros(len(self._rows))
        for size, each in zip(value.shape, coordinates, strict=False):
            self._indices = self._indices * size + each
        self.spec = TorchSlot(name, self._rows).spec._replace(shape=tuple(value.shape))

    def sources(self, spec: Spec) -> list[Source]:
        first = spec.part.first_element if spec.part else 0
        stop = first + math.prod(spec.shape)
        bounds = [first // self._width, -(-stop // self._width)] if first < stop else [0, 0]
        kept = slice(*torch.searchsorted(self._indices, self._indices.new_tensor(bounds)).tolist())
        values = TorchSlot(spec.name, self._rows[kept])
        values.spec = rows.spec_of_rows(spec, *values.spec.shape)
        return [TorchSlot(f"indices/{spec.name}", self._indices[kept]), values]

    def read(self) -> memoryview:
        """Returns bytes that identify the values, for a checksum."""
        sources = self.sources(self.spec) if len(self._rows) else []
        return memoryview(b"".join(source.read() for source in sources))


def sparse_result(parts: Sequence[rows.ReceivedRows], like: Any) -> torch.Tensor:
    """Returns the coalesced tensor of the shards' rows, on the device of the tensor `like`."""
    (indices, memory), shape, width = rows.merged(parts), parts[0].whole.shape, parts[0].width
    values, device = _typed(memory, parts[0].whole), getattr(like, "device", "cpu")
    fitting = [count for count in range(1, len(shape) + 1) if math.prod(shape[count:]) == width]
    if not fitting:
        # Another language's client has chosen rows that are not slices of the tensor.
        dense = values.new_zeros(math.prod(shape) // width, width)
        return dense.index_copy_(0, torch.from_numpy(indices), values).view(shape).to(device)
    own = like.sparse_dim() if getattr(like, "is_sparse", False) else 0
    count = own if own in fitting else fitting[0]
    coordinates = torch.stack(torch.unravel_index(torch.from_numpy(indices), shape[:count]))
    return torch.sparse_coo_tensor(
        coordinates,
        values.view(-1, *shape[count:]),
        shape,
        device=device,
        is_coalesced=True,
        check_invariants=False,
    )


def write_rows(received: rows.ReceivedRows, tensor: torch.Tensor) -> None:
    """Overwrites the received rows of a dense tensor, within the sender's bounds."""
    if not len(received.indices):
        return
    (first, stop), width = received.bounds, received.width
    with torch.inference_mode(tensor.is_inference()):
        table = tensor.detach().contiguous().view(-1, width)
        indices = torch.from_numpy(received.indices).to(table.device)
        values = _typed(received.bytes, received.whole).to(table.device, copy=True)
        top, bottom = received.indices[[0, -1]].tolist()
        before, until = max(first - top * width, 0), stop - bottom * width
        values[0, :before] = table[top, :before]
        values[-1, until:] = table[bottom, until:]
        table.index_copy_(0, indices, values)
        if not tensor.is_contiguous():
            tensor.detach().copy_(table.view(tensor.shape))


def _typed(memory: Any, spec: Spec) -> torch.Tensor:
    """Returns a matrix of bytes as one of the spec's type."""
    dtype: torch.dtype = getattr(torch, dtypes.name_of(spec))
    if not len(memory):
        return torch.empty(0, memory.shape[1] // dtype.itemsize, dtype=dtype, device="cpu")
    return torch.from_numpy(memory).view(dtype)
