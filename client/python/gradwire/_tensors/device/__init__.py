"""Sends and receives the tensors that are on a GPU. It leaves tensors on the host as they are.

A *pack* is a few MiB of tensors that are encoded together on the device, and cross the bus in one
copy. This file imports no PyTorch, and the modules that do are loaded only once a GPU is in use.

    streams     orders the copies after the caller's work, and before what follows.
    runs        describes the elements that a source or a target has on a device.
    packs       gathers runs into packs, and scatters them back.
    codec       encodes and decodes a pack.
    sending     copies packs to the host, one ahead of the transport.
    receiving   copies packs to the device, one behind the transport.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradwire._tensors.device import streams
from gradwire._tensors.device.runs import Run, run_of
from gradwire._transport.codec import TOPK
from gradwire._transport.interface import Placement, Source, Spec, Target


def packed(sources: Sequence[Source], encoding: int = 0) -> Sequence[Source]:
    """Returns `sources`, with those on a device replaced by ones that travel in packs.

    It waits for the work on this thread's current streams. The result serves one upload in
    `encoding`, and its retries. Top-k tensors are made on the host, from one source at a time.
    """
    if encoding == TOPK:
        return sources
    if not (runs := streams.device_type() and _runs(sources, [each.spec for each in sources])):
        return sources
    from gradwire._tensors.device import sending

    return sending.replace(sources, runs, encoding)


def packing(place: Placement[Any]) -> Placement[Any]:
    """Wraps `place`, so that the targets on a device are filled in packs."""

    def place_in_packs(response: Any, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
        targets = place(response, specs)
        if not (runs := streams.device_type() and _runs(targets, specs)):
            return targets
        from gradwire._tensors.device import receiving

        return receiving.replace(targets, runs, specs)

    return place_in_packs


def _runs(tensors: Sequence[object], specs: Sequence[Spec]) -> dict[int, Run]:
    """Returns the runs of the tensors that have bytes on a device, by their index."""
    kind = streams.device_type()
    return {
        index: run
        for index, (tensor, spec) in enumerate(zip(tensors, specs, strict=True))
        if not (spec.alias_of or 0 in spec.shape)
        and (run := run_of(tensor))
        and run.tensor.device.type == kind
    }
