"""Copies packs to their device and decodes them there, while the next one is being received."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradwire._tensors.device import codec, streams
from gradwire._tensors.device.packs import Format, Pack, format_of, host_buffer
from gradwire._tensors.device.runs import Run
from gradwire._transport.interface import Decoding, Spec, Target


def replace(
    targets: Sequence[Target | None], runs: dict[int, Run], specs: Sequence[Spec]
) -> list[Any]:
    """Returns `targets`, with one that fills packs at each index of `runs`. They serve once."""
    replaced: list[Any] = list(targets)
    receiver = _Receiver(list(runs.values()))
    for index, run in runs.items():
        replaced[index] = _PackedTarget(specs[index], run, receiver)
    return replaced


class _PackedTarget(Decoding):
    def __init__(self, spec: Spec, run: Run, receiver: _Receiver) -> None:
        self._spec, self._run, self._receiver = spec, run, receiver

    def buffers(self, encoding: int) -> Iterator[memoryview]:
        return self._receiver.buffers(self._run, format_of(self._run, self._spec, encoding))


class _Receiver:
    """Fills one open pack for each format. The bundle's last run flushes them all."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs_left = len(runs)
        self._open: dict[Format, tuple[Pack, torch.Tensor, memoryview]] = {}
        devices = {run.tensor.device for run in runs}
        self._callers = {device: streams.current_on(device) for device in devices}
        # The last work on each device, which is at first the caller's own.
        self._last = {device: streams.record(device) for device in devices}

    def buffers(self, run: Run, form: Format) -> Iterator[memoryview]:
        # This makes autograd refuse a graph that was built on the old values.
        torch.autograd.graph.increment_version(run.tensor)
        while run.size:
            if form not in self._open:
                self._open[form] = form.new_pack(), *host_buffer(form.device)
            pack, _, memory = self._open[form]
            start, size, run = pack.add(run)
            yield memory[form.wire_slice(start, size)]
            if pack.is_full:
                self._flush(form)
        self._runs_left -= 1
        if not self._runs_left:
            for each in list(self._open):
                self._flush(each)
            for event in self._last.values():
                event.synchronize()

    def _flush(self, form: Format) -> None:
        pack, buffer, _ = self._open.pop(form)
        device, dtype, encoding, _ = form
        # This wait also keeps pinned buffers from piling up behind a busy device.
        self._last[device].synchronize()
        with streams.on_side_stream(device), torch.inference_mode():
            wire = buffer[: form.wire_size(pack.size)].to(device, non_blocking=True)
            pack.scatter(codec.decode(encoding, wire, dtype) if encoding else wire.view(dtype))
            self._last[device] = streams.record(device)
        # If the call fails before its last pack, the caller's next work must still follow this one.
        self._last[device].wait(self._callers[device])
