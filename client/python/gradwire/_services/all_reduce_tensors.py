"""Adapts the caller's side of `Client.all_reduce`: dense or sparse tensors, new or in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from gradwire._services.all_reduce import AllReduce
from gradwire._tensors import not_finite
from gradwire._tensors.convert import (
    Tensors,
    address_of,
    choose_framework,
    copies_of,
    framework_of,
    new_slot,
    slots_of,
)
from gradwire._tensors.placement import Into, NewTensors, mismatch
from gradwire._tensors.slots import Slot
from gradwire._transport.interface import Spec, Target
from gradwire._transport.progress import Progress
from gradwire.results import Outcome, Reduced


class Buffers(dict[str, Any]):
    """Marks tensors as buffers, which are averaged over only the workers that send them."""


def run(call: AllReduce, tensors: Tensors, into: Tensors | None, progress: Progress) -> Reduced:
    """Contributes `tensors`. The result has the forms that `Client.all_reduce` promises."""
    slots, rows = slots_of(_dense_in(tensors), tie_dicts=False), _rows_in(tensors)
    if isinstance(tensors, Buffers):
        for slot in slots:
            slot.spec = slot.spec._replace(is_buffer=True)
    new = _like([*slots, *rows])
    bad = not_finite.find([*slots, *rows]) if call.shards.several else ""
    nans = not_finite.spread([*slots, *rows]) if bad else None
    if into is None:
        reduced = call.run(nans or [*slots, *rows], new, progress)
    else:
        targets = slots_of(_dense_in(into), writable=True, tie_dicts=False)
        with _copy_overwritten_inputs(targets, slots) as kept:
            reduced = call.run(nans or [*kept, *rows], _IntoOrNew(targets, new), progress)
        _fill_across_layouts({slot.spec.name: slot.value for slot in targets}, into, reduced)
    if bad and reduced.outcome is Outcome.NOT_FINITE:
        reduced.reason = not_finite.reason(bad)
    sender = call.header.contributor
    call.memory.uncounted.note(call.header.group, sender.worker, reduced, sender.weight)
    if isinstance(into, MutableMapping):
        into.update({name: each for name, each in reduced.items() if into.get(name) is None})
    if isinstance(tensors, Mapping) and reduced.outcome is not Outcome.SKIPPED:
        reduced.update(
            {name: None for name in tensors.keys() - reduced.keys() if tensors[name] is None}
        )
    return reduced


class _IntoOrNew(Into):
    """Receives into the caller's tensors, and allocates those that only other workers sent."""

    def __init__(self, slots: list[Slot], new: NewTensors) -> None:
        super().__init__(slots, fill_all=False)
        self._new = new

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        ours = tuple(spec for spec in specs if spec.name in self._slots)
        others = tuple(spec for spec in specs if spec.name not in self._slots)
        targets = dict(zip(ours, super()._place(ours, tensors), strict=True))
        targets.update(zip(others, self._new._place(others, tensors), strict=True))
        return [targets[spec] for spec in specs]


def _is_sparse(value: object) -> bool:
    return getattr(value, "is_sparse", False) is True


def _dense_in(tensors: Tensors) -> Tensors:
    if not isinstance(tensors, Mapping):
        return tensors
    return {name: v for name, v in tensors.items() if v is not None and not _is_sparse(v)}


def _rows_in(tensors: Tensors) -> list[Any]:
    named = tensors.items() if isinstance(tensors, Mapping) else ()
    if not (sparse := [(name, value) for name, value in named if _is_sparse(value)]):
        return []
    from gradwire._tensors.torch_rows import SparseTensor

    return [SparseTensor(*each) for each in sparse]


def _fill_across_layouts(dense: dict[str, Any], into: Tensors, reduced: Reduced) -> None:
    """Copies the results that could not be received in place, because either side is sparse."""
    for name, result in reduced.items():
        target = dense.get(name, into.get(name) if isinstance(into, Mapping) else None)
        if target is None or target is result:
            continue
        if tuple(target.shape) != tuple(result.shape):
            raise mismatch(
                f"tensor {name!r} has the shape {tuple(result.shape)}, and `into` differs"
            )
        if _is_sparse(target):
            target.copy_(result if result.is_sparse else result.to_sparse(target.sparse_dim()))
        elif isinstance(target, np.ndarray):
            target[...] = result.cpu().to_dense().numpy()
        else:
            target.detach().copy_(result.to_dense())
        reduced[name] = target


@contextlib.contextmanager
def _copy_overwritten_inputs(targets: list[Slot], slots: list[Slot]) -> Iterator[list[Slot]]:
    """Yields `slots`, with a copy in place of each one that the result will overwrite.

    A retry must send the same values. After a failure the original values are restored, so that the
    caller can retry too.
    """
    overwritten = {address_of(target) for target in targets}
    copies = copies_of([s for s in slots if not s.spec.alias_of and address_of(s) in overwritten])
    kept = [copies.get(slot.spec.name, slot) for slot in slots]
    try:
        yield kept
    except BaseException:
        for slot, copy in zip(slots, kept, strict=True):
            if copy is not slot and 0 not in slot.spec.shape:
                memory = slot.open()
                memory[:] = copy.read()
                slot.commit(memory)
        raise


def _like(slots: list[Slot]) -> NewTensors:
    """Returns a destination that allocates each result in the framework and device of its input."""
    by_name = {slot.spec.name: slot for slot in slots}

    def allocate(spec: Spec) -> Slot:
        if not slots:
            return new_slot(spec, choose_framework(None))
        model = by_name.get(spec.name, slots[0])
        return new_slot(spec, framework_of(model), getattr(model.value, "device", "cpu"))

    return NewTensors(allocate)
