"""One provisional exchange, which runs on a thread of its own and never touches the module.

Each tensor has one *spare* on the host. A gradient is copied there and sent from there, so its
checksum is that of the bytes that left. The new weights then arrive in the same spare, which is
safe because the server steps no element before it has received that element's gradient.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from gradwire._tensors.device import streams
from gradwire._tensors.error_feedback import Residuals
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import Destination
from gradwire._tensors.torch_slots import TorchSlot, new_slot
from gradwire._torch.step_call import StepCalls
from gradwire._transport.interface import Source, Spec, Target
from gradwire._transport.interrupts import DeferSignals
from gradwire.errors import ClosedError
from gradwire.results import ModelInfo
from gradwire.v1 import reduce_pb2


class Spares(Destination):
    """The spares of a model's tensors, which are kept from step to step."""

    def __init__(self, shards: int) -> None:
        self._slots: dict[tuple[object, ...], TorchSlot] = {}
        self.reply = Assembly(self, shards)

    def slot_for(self, spec: Spec, pinned: bool = False) -> TorchSlot:
        if (slot := self._slots.get(spec[:3])) is None:
            with torch.inference_mode(False):
                slot = new_slot(spec, "cpu")
                slot = TorchSlot(spec.name, slot.value.pin_memory()) if pinned else slot
            slot = self._slots.setdefault(spec[:3], slot)
        return slot

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        return [None if spec.alias_of else self.slot_for(spec) for spec in specs]


class Exchange:
    """Sends the tensors of `specs` in that order, each as soon as it has been offered."""

    def __init__(
        self,
        calls: StepCalls,
        spares: Spares,
        header: reduce_pb2.StepHeader,
        held: ModelInfo,
        specs: Sequence[Spec],
    ) -> None:
        self.header, self.held, self.spares = header, held, spares
        self._calls = calls
        self._snapshots = {spec.name: _Snapshot(spec, self._await) for spec in specs}
        # It guards `_confirmation`, `_withdrawn` and the `slot` of each snapshot.
        self._changed = threading.Condition()
        self._confirmation: reduce_pb2.StepRequest | None = None
        self._withdrawn = False
        self._outcome: tuple[list[reduce_pb2.StepResponse], Residuals] | Exception = ClosedError(
            "the exchange was withdrawn"
        )
        self._thread = threading.Thread(target=self._run, name="gradwire-early", daemon=True)
        self._thread.start()

    def offer(self, name: str, values: torch.Tensor, factor: float | None = None) -> None:
        """Copies `values`, times `factor`, and lets them leave. It does not wait for a GPU."""
        snapshot, values = self._snapshots[name], values.detach()
        if values.shape != snapshot.spec.shape or values.layout is not torch.strided:
            raise ValueError(f"tensor {name!r} has changed its form")
        has_streams = values.device.type == streams.device_type()
        slot = self.spares.slot_for(snapshot.spec, pinned=values.is_cuda)
        # On a GPU the copy is queued behind the kernels that compute the values.
        slot.value.copy_(values if factor is None else values * factor, non_blocking=has_streams)
        snapshot.copied = streams.record(values.device) if has_streams else None
        with self._changed:
            snapshot.slot = slot
            self._changed.notify_all()

    def has_sent(self, sources: Sequence[Source]) -> bool:
        """Returns whether exactly these tensors were offered, with the bytes that they have now."""
        snapshots = self._snapshots
        if {each.spec for each in sources} != {s.spec for s in snapshots.values() if s.slot}:
            return False
        if len(sources) != len(snapshots) or not self._thread.is_alive():
            return False
        return all(_checksum(each) == snapshots[each.spec.name].checksum() for each in sources)

    def confirm(
        self, confirmation: reduce_pb2.StepRequest
    ) -> tuple[list[reduce_pb2.StepResponse], Residuals]:
        """Lets the contribution count, and waits for the replies. Raises if the exchange failed."""
        with DeferSignals(self.cancel):
            with self._changed:
                self._confirmation = confirmation
                self._changed.notify_all()
            self._thread.join()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def cancel(self) -> None:
        """Withdraws the contribution, unless it has counted. It does not wait."""
        with self._changed:
            self._withdrawn = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._calls.close()

    def close(self) -> None:
        """Cancels the exchange, and waits until nothing uses the spares or the calls."""
        with DeferSignals():
            self.cancel()
            self._thread.join()
            for snapshot in self._snapshots.values():
                if snapshot.copied:
                    snapshot.copied.synchronize()
            # The snapshots refer to this object.
            self._snapshots = {}

    def _run(self) -> None:
        sent = list(self._snapshots.values())
        try:
            self._outcome = self._calls.run_provisionally(
                self.header, self.held, sent, self.spares.reply, self._await_confirmation
            )
        except Exception as failure:
            self._outcome = failure

    def _wait_for(self, value: Callable[[], Any]) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._withdrawn or value() is not None)
            if self._withdrawn:
                raise ClosedError("the exchange was withdrawn")
            return value()

    def _await_confirmation(self) -> reduce_pb2.StepRequest:
        confirmation: reduce_pb2.StepRequest = self._wait_for(lambda: self._confirmation)
        return confirmation

    def _await(self, snapshot: _Snapshot) -> TorchSlot:
        slot: TorchSlot = snapshot.slot or self._wait_for(lambda: snapshot.slot)
        return slot


class _Snapshot:
    """A source for a tensor that may not exist yet. Reading it waits until it has been offered."""

    def __init__(self, spec: Spec, wait: Callable[[_Snapshot], TorchSlot]) -> None:
        self.spec, self._wait = spec, wait
        self.slot: TorchSlot | None = None
        # For a tensor on a GPU, the event that follows its copy.
        self.copied: Any = None
        self._checksum: int | None = None
        self._lock = threading.Lock()

    def checksum(self) -> int:
        """It is taken before any part of the tensor leaves, and so before the reply replaces it."""
        with self._lock:
            if self._checksum is None:
                assert self.slot
                if copied := self.copied:
                    copied.synchronize()
                self._checksum = _checksum(self.slot)
            return self._checksum

    def part(self, first: int, stop: int) -> Source:
        whole = self.read()
        size = len(whole) // math.prod(self.spec.shape)
        return _Part(self.spec._replace(shape=(stop - first,)), whole[first * size : stop * size])

    def read(self) -> memoryview:
        slot = self._wait(self)
        self.checksum()
        return slot.read()


class _Part(NamedTuple):
    spec: Spec
    memory: memoryview

    def read(self) -> memoryview:
        return self.memory


def _checksum(source: Source) -> int:
    # Unlike the function for one buffer, `update` lets other threads run.
    hasher = xxhash.xxh3_64()
    hasher.update(b"" if 0 in source.spec.shape else source.read())
    return hasher.intdigest()
