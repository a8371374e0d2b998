"""Encodes packs on their device, and copies each to the host while the one before is being sent."""

from __future__ import annotations

import bisect
import collections
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradwire._tensors.device import codec, streams
from gradwire._tensors.device.packs import Format, Pack, format_of, host_buffer
from gradwire._tensors.device.runs import Run
from gradwire._transport.codec import beyond_float32_error, encoding_for
from gradwire._transport.interface import Encoded, Source


def replace(sources: Sequence[Source], runs: dict[int, Run], asked: int) -> list[Source]:
    """Returns `sources`, with a `PackedSource` at each index of `runs`."""
    replaced = list(sources)
    senders: dict[Format, _Sender] = {}
    for index, run in runs.items():
        spec = sources[index].spec
        form = format_of(run, spec, encoding_for(spec, asked))
        if form not in senders:
            senders[form] = _Sender(form)
        replaced[index] = PackedSource(sources[index], run, senders[form])
    for device in {form.device for form in senders}:
        streams.record(device).synchronize()
    return replaced


class PackedSource(Encoded):
    """A source whose wire bytes are slices of packs."""

    def __init__(self, source: Source, run: Run, sender: _Sender) -> None:
        self.spec, self.read = source.spec, source.read
        self._run, self._sender = run, sender
        self._slices = list(sender.add(self.spec.name, run))

    def encoded(self, encoding: int) -> Iterator[memoryview]:
        for index, where in self._slices:
            yield self._sender.wire(index)[where]

    def feed_back(self, residual: torch.Tensor | None) -> torch.Tensor:
        """Makes INT8 add `residual`, or zeros if it does not fit. Returns the tensor to keep."""
        size, device = self._run.size, self._run.tensor.device
        if residual is None or (len(residual), residual.device) != (size, device):
            with streams.on_side_stream(device):
                residual = torch.zeros(size, dtype=torch.float32, device=device)
        first = 0
        for index, _ in self._slices:
            owed = self._sender.residuals[index]
            stop = first + self._sender.packs[index].runs[len(owed)].size
            owed.append(Run(residual, first, stop))
            first = stop
        return residual


class _Sender:
    """The packs of one upload that have one format. Thread-safe."""

    def __init__(self, form: Format) -> None:
        self._form = form
        self.packs: list[Pack] = []
        # With error feedback, the residual of each run of each pack.
        self.residuals: dict[int, list[Run]] = collections.defaultdict(list)
        # Where each tensor starts, as a pack's index and an element in it, and its name.
        self._starts: list[tuple[int, int, str]] = []
        # Encoding updates the residuals, so it must happen only once. A retry sends these again.
        self._fed_back: dict[int, torch.Tensor] = {}
        self._copies: dict[int, tuple[memoryview, Any]] = {}
        # An attempt that has failed may still be sending, on one of gRPC's threads.
        self._lock = threading.Lock()

    def add(self, name: str, run: Run) -> Iterator[tuple[int, slice]]:
        """Adds a tensor, and yields each pack that it is in, with its bytes there."""
        while run.size:
            if not self.packs or self.packs[-1].is_full:
                self.packs.append(self._form.new_pack())
            start, size, run = self.packs[-1].add(run)
            self._starts.append((len(self.packs) - 1, start, name))
            yield len(self.packs) - 1, self._form.wire_slice(start, size)

    def wire(self, index: int) -> memoryview:
        """Returns a pack's wire bytes, and starts to copy the next pack."""
        with self._lock:
            wanted = range(index, min(index + 2, len(self.packs)))
            self._copies = {each: self._copies.get(each) or self._copy(each) for each in wanted}
            memory, copied = self._copies[index]
        copied.synchronize()
        return memory

    def _copy(self, index: int) -> tuple[memoryview, Any]:
        device = self._form.device
        with streams.on_side_stream(device), torch.inference_mode():
            wire = self._fed_back[index] if index in self._fed_back else self._encode(index)
            buffer, memory = host_buffer(device)
            buffer[: len(wire)].copy_(wire, non_blocking=True)
            return memory, streams.record(device)

    def _encode(self, index: int) -> torch.Tensor:
        pack, (device, dtype, encoding, has_base) = self.packs[index], self._form
        flat = pack.gather(torch.empty(pack.size, dtype=dtype, device=device))
        if has_base:
            runs = [run.of(run.base) for run in pack.runs if run.base is not None]
            bases = pack.gather(host_buffer(device)[0].view(dtype)[: pack.size], runs)
            torch.sub(bases.to(device, non_blocking=True), flat, out=flat)
        if not encoding:
            return flat.view(torch.uint8)
        if dtype is torch.float64:
            self._check_range(index, flat)
        if not (owed := self.residuals.get(index)):
            return codec.encode(encoding, flat)
        residual = pack.gather(torch.empty_like(flat, dtype=torch.float32), owed)
        self._fed_back[index] = codec.encode(encoding, flat, residual)
        pack.scatter(residual, owed)
        return self._fed_back[index]

    def _check_range(self, index: int, flat: torch.Tensor) -> None:
        beyond = flat.abs().nan_to_num_(0, 0) > torch.finfo(torch.float32).max
        if beyond.any():
            after = bisect.bisect(self._starts, (index, int(beyond.byte().argmax()) + 1))
            raise beyond_float32_error(self._starts[after - 1][2])
