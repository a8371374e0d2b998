"""One provisional exchange, which runs on a thread of its own and never touches the module.

Each tensor has one *spare* on the host. A gradient is copied there and sent from there, so its
checksum is that of the bytes that left. The new weights then arrive in the same spare, which is
safe because the server steps no element before it has received that element's gradient.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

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
        self._slots: dict[Spec, TorchSlot] = {}
        self.reply = Assembly(self, shards)

    def slot_for(self, spec: Spec, pinned: bool = False) -> TorchSlot:
        if (slot := self._slots.get(spec)) is None:
            with torch.inference_mode(False):
                values = new_slot(spec, "cpu").value
                slot = TorchSlot(
                    spec.name, values.pin_memory() if pinned else values, spec.is_buffer
                )
            self._slots[spec] = slot
        return slot

    def _place(self, specs: tuple[Spec, ...], tensors: dict[str, Any]) -> Sequence[Target | None]:
        return [None if spec.alias_of else self.slot_for(spec) for spec in specs]


class _Snapshot:
    """The values that one tensor had when it was offered."""

    def __init__(self, spare: TorchSlot) -> None:
        self.spare = spare
        self.is_offered = False
        # For a tensor on a GPU, the event that follows its copy.
        self.copied: Any = None
        self._checksum: int | None = None
        self._lock = threading.Lock()

    def is_there(self) -> bool:
        return self.is_offered and (self.copied is None or self.copied.query())

    def checksum(self) -> int:
        """It is taken before any part of the tensor leaves, and so before the reply replaces it."""
        with self._lock:
            if self._checksum is None:
                if self.copied:
                    self.copied.synchronize()
                self._checksum = _checksum(self.spare)
            return self._checksum


class Exchange:
    """Sends the tensors whose spares are `sent` in that order, each once it has been offered."""

    def __init__(
        self,
        calls: StepCalls,
        header: reduce_pb2.StepHeader,
        held: ModelInfo,
        sent: Sequence[TorchSlot],
        reply: Assembly,
    ) -> None:
        self.header, self.held, self._calls = header, held, calls
        self._snapshots = [_Snapshot(spare) for spare in sent]
        self._by_name = {each.spare.spec.name: each for each in self._snapshots}
        # It guards `_confirmation`, `_withdrawn` and each snapshot's `is_offered`.
        self._changed = threading.Condition()
        self._confirmation: reduce_pb2.StepRequest | None = None
        self._withdrawn = False
        # At least this many of the first snapshots have their checksum, and so may leave.
        self._ready = 0
        self._outcome: tuple[list[reduce_pb2.StepResponse], Residuals] | Exception = _withdrawn()
        self._thread = threading.Thread(
            target=self._run, args=(sent, reply), name="gradwire-early", daemon=True
        )
        self._thread.start()

    def offer(self, name: str, values: torch.Tensor, factor: float | None = None) -> None:
        """Copies `values`, times `factor`, and lets them leave. It does not wait for a GPU."""
        snapshot, values = self._by_name[name], values.detach()
        if values.shape != snapshot.spare.spec.shape or values.layout is not torch.strided:
            raise ValueError(f"tensor {name!r} has changed its form")
        has_streams = values.device.type == streams.device_type()
        # On a GPU the copy is queued behind the kernels that compute the values.
        snapshot.spare.value.copy_(values if factor is None else values * factor, has_streams)
        if has_streams:
            snapshot.copied = streams.record(values.device)
        else:
            # The copy is still in the cache.
            snapshot.checksum()
        with self._changed:
            snapshot.is_offered = True
            self._changed.notify_all()

    def has_sent(self, sources: Sequence[Source]) -> bool:
        """Returns whether exactly these tensors were offered, with the bytes that they have now."""
        offered = {each.spare.spec for each in self._snapshots if each.is_offered}
        return (
            self._thread.is_alive()
            and len(sources) == len(self._snapshots)
            and {each.spec for each in sources} == offered
            and all(_checksum(each) == self._by_name[each.spec.name].checksum() for each in sources)
        )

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
            # A failure's traceback refers to this object.
            self._outcome = _withdrawn()
            for snapshot in self._snapshots:
                if snapshot.copied:
                    snapshot.copied.synchronize()

    def _run(self, sent: Sequence[TorchSlot], reply: Assembly) -> None:
        try:
            self._outcome = self._calls.run_provisionally(
                self.header, self.held, sent, reply, self._await_tensor, self._await_confirmation
            )
        except Exception as failure:
            self._outcome = failure

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._withdrawn or condition())
            if self._withdrawn:
                raise _withdrawn()

    def _await_tensor(self, index: int) -> int:
        """Each shard's thread calls it, when the tensors before `index` are ready."""
        snapshots = self._snapshots
        self._wait_until(lambda: snapshots[index].is_offered)
        ready = max(self._ready, index)
        while ready == index or (ready < len(snapshots) and snapshots[ready].is_there()):
            snapshots[ready].checksum()
            ready += 1
        self._ready = ready
        return ready

    def _await_confirmation(self) -> reduce_pb2.StepRequest:
        self._wait_until(lambda: self._confirmation is not None)
        assert self._confirmation is not None
        return self._confirmation


def _withdrawn() -> Exception:
    return ClosedError("the exchange was withdrawn")


def _checksum(source: Source) -> int:
    # Unlike the function for one buffer, `update` lets other threads run.
    hasher = xxhash.xxh3_64()
    hasher.update(b"" if 0 in source.spec.shape else source.read())
    return hasher.intdigest()
