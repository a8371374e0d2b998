"""Hands the tensors of a bundle to the extension, for `native_transport.py`.

Consecutive tensors that have an address form a *run*, which the extension moves in one call. Any
other tensor is read or opened only when it is due.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gradwire._transport._native as _native
from gradwire._transport import codec, spec_lists
from gradwire._transport.dtypes import offset_of
from gradwire._transport.fed_back import FedBack
from gradwire._transport.interface import (
    Decoding,
    Encoded,
    Meter,
    Source,
    Spec,
    Target,
    Upload,
    addresses_of,
)
from gradwire.v1 import tensor_pb2


@functools.lru_cache(spec_lists.REMEMBERED_LISTS)
def layout_of(specs: tuple[Spec, ...], asked: int) -> _native.Layout:
    return parse_layout(b"".join(spec_lists.pack_specs(specs, asked)))


parse_layout = functools.lru_cache(spec_lists.REMEMBERED_LISTS)(_native.parse_layout)


def _runs(
    specs: Sequence[Spec], addresses: list[int], skipped: Sequence[object] = ()
) -> Iterator[slice | int]:
    """Yields each run, and the index of each other tensor, in order.

    Tensors with no bytes need no address, and nor do those that are None in `skipped`.
    """
    first = 0
    for index in [i for i, address in enumerate(addresses) if not address]:
        if specs[index].alias_of or 0 in specs[index].shape or (skipped and skipped[index] is None):
            continue
        if first < index:
            yield slice(first, index)
        yield index
        first = index + 1
    if first < len(specs) or not specs:
        yield slice(first, len(specs))


def _as_ready(runs: Iterator[slice | int], wait: Callable[[int], int]) -> Iterator[slice | int]:
    """Yields each of `runs` once its tensors have their values, in pieces if that is sooner."""
    for run in runs:
        if isinstance(run, int):
            wait(run)
            yield run
            continue
        first = run.start
        while first < run.stop:
            yield slice(first, first := min(wait(first), run.stop))


class Sender:
    """Sends the bundle of one upload."""

    def __init__(self, call: _native.Call, upload: Upload) -> None:
        self._tensors = upload.tensors or ()
        self._asked, self._meter = upload.encoding, upload.meter
        self._specs = tuple([tensor.spec for tensor in self._tensors])
        self._await_tensor = upload.await_tensor
        request, layout = upload.request.SerializeToString(), layout_of(self._specs, self._asked)
        self._upload = _native.begin_upload(call, request, layout, self._asked, upload.overlap)

    def send(self) -> None:
        """Returns once the bundle is on its way, or the call has ended."""
        addresses = addresses_of(self._tensors)
        runs = _runs(self._specs, addresses)
        for run in _as_ready(runs, self._await_tensor) if self._await_tensor else runs:
            if isinstance(run, slice):
                self._send_tensors(run, addresses[run])
            elif isinstance(tensor := self._tensors[run], FedBack) or not isinstance(
                tensor, Encoded
            ):
                self._send_tensors(slice(run, run + 1), [tensor.read()])
            else:
                self._send_pieces(tensor.encoded(codec.encoding_for(tensor.spec, self._asked)))
            if not _native.is_uploading(self._upload):
                return

    def _send_tensors(self, run: slice, memory: _native.Memory) -> None:
        tensors: Sequence[Source] = (
            self._tensors[run] if self._asked == tensor_pb2.ENCODING_INT8 else ()
        )
        fed = next((each for each in tensors if isinstance(each, FedBack)), None)
        if fed is None:
            _native.write_tensors(self._upload, run.start, memory, [], self._meter)
        elif fed.kept is None:
            residuals: _native.Memory = [
                t.residual.data if isinstance(t, FedBack) else 0 for t in tensors
            ]
            fed.kept = _native.write_tensors(
                self._upload, run.start, memory, residuals, self._meter
            )
        else:
            _native.write_chunks(self._upload, fed.kept, self._meter)

    def _send_pieces(self, pieces: Iterator[memoryview]) -> None:
        for piece in pieces:
            _native.write_bytes(self._upload, piece, self._meter)
            if not _native.is_uploading(self._upload):
                return


class Filler:
    """Fills one list of targets from bundles that have the same specs, as in training."""

    def __init__(self, specs: tuple[Spec, ...], targets: Sequence[Target | None]) -> None:
        self.specs, self.targets = specs, targets
        if len(specs) != len(targets):
            raise ValueError("each spec needs a target")
        self._addresses = addresses_of(targets)
        self._runs = list(_runs(specs, self._addresses, targets))
        self._in_place: dict[Any, list[Target | None]] = collections.defaultdict(list)
        # The address of each target's whole tensor.
        self._wholes = [0] * len(specs)
        for index, address in enumerate(self._addresses):
            if address and not specs[index].alias_of:
                self._in_place[type(targets[index])].append(targets[index])
                self._wholes[index] = address - offset_of(specs[index])

    def fill(
        self, download: _native.Download, encodings: Sequence[int], meter: Meter | None
    ) -> None:
        try:
            for run in self._runs:
                if isinstance(run, slice):
                    _native.fill_tensors(download, run.start, self._addresses[run], meter)
                elif isinstance(target := self.targets[run], Decoding):
                    for memory in target.buffers(encodings[run]):
                        _native.fill_bytes(download, memory, meter)
                elif target is not None:
                    _native.fill_tensors(download, run, [memory := target.open()], meter)
                    target.commit(memory)
        finally:
            for kind, targets in self._in_place.items():
                kind.note_filled(targets)

    def by_address(self, checksums: list[int]) -> dict[int, int]:
        """Returns the checksums of the targets that have an address, by their whole tensor's."""
        found = dict(zip(self._wholes, checksums, strict=True))
        found.pop(0, None)
        return found
