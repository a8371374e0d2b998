"""The public `collate` function, which turns a queue's items into one padded batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gradwire._services.loan import Item
from gradwire._services.queue import Names, names_of
from gradwire._tensors.placement import mismatch
from gradwire._transport import messages
from gradwire.results import Collated


def collate(
    items: Iterable[Item], *, pad: Mapping[str, float] | None = None, left: Names = ()
) -> Collated:
    """Stacks the fields of `items`, and pads each to its longest first dimension.

    The items must have the same fields, and a field must have the same type and the same other
    dimensions in all of them. No items give no tensors.

    pad: The value to pad with, by field. Other fields are padded with zeros.
    left: The fields to pad before their values, and not after them.
    """
    if not isinstance(pad := {} if pad is None else pad, Mapping):
        raise messages.invalid(f'pad cannot be {pad!r}: give a dict, such as {{"tokens": 0}}')
    left, batch = names_of("left", left), Collated({}, {})
    if not (listed := list(items)):
        return batch
    for name in *pad, *left:
        if name not in listed[0].tensors:
            raise messages.invalid(f"the items have no field {name!r}: take it out of pad and left")
    for item in listed[1:]:
        _check_alike(listed[0], item)
    for name, first in listed[0].tensors.items():
        values = [item.tensors[name] for item in listed]
        library = np if isinstance(first, np.ndarray) else sys.modules["torch"]
        if not first.shape:
            batch.tensors[name] = library.stack(values)
            continue
        longest = max(map(len, values))
        zeros = np.zeros if library is np else first.new_zeros
        stacked = zeros((len(values), longest, *first.shape[1:]), dtype=first.dtype)
        mask = zeros((len(values), longest), dtype=bool)
        if name in pad:
            stacked[...] = _padding(name, pad[name], zeros((), dtype=first.dtype))
        for row, value in enumerate(values):
            start = longest - len(value) if name in left else 0
            stacked[row, start : start + len(value)] = value
            mask[row, start : start + len(value)] = True
        batch.tensors[name], batch.masks[name] = stacked, mask
    return batch


def _check_alike(first: Item, item: Item) -> None:
    if differing := first.tensors.keys() ^ item.tensors.keys():
        raise mismatch(
            f"only one of items {first.id} and {item.id} has the field {min(differing)!r}: "
            "drain with `fields`, to get those that all have"
        )
    for name, ours in first.tensors.items():
        theirs = item.tensors[name]
        if (ours.dtype, ours.ndim, ours.shape[1:]) != (theirs.dtype, theirs.ndim, theirs.shape[1:]):
            raise mismatch(
                f"field {name!r} is {ours.dtype} {tuple(ours.shape)} in item {first.id} and "
                f"{theirs.dtype} {tuple(theirs.shape)} in item {item.id}: "
                "only its first dimension may differ"
            )


def _padding(name: str, value: float, scalar: Any) -> Any:
    """Writes `value` to `scalar`. A float may be rounded, but an integer must not wrap around."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        scalar[...] = value
        if value is not None and (not isinstance(scalar.item(), int) or scalar.item() == value):
            return scalar
    raise messages.invalid(
        f"field {name!r} cannot be padded with {value!r}: give a number that {scalar.dtype} holds"
    )
