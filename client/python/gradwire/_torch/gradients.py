"""What a worker sends to a round for each parameter: its gradient, or with local steps its drift.

A worker's *drift* is its parameters at the last sync minus its parameters now. Rounds treat it as a
gradient. A `Trainee` has one of these two classes.
"""

from __future__ import annotations

import torch

from gradwire._tensors.device.runs import Run, whole
from gradwire._tensors.rows import Rows
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_rows import SparseTensor
from gradwire._tensors.torch_slots import TorchSlot, gradient_of, host_copies
from gradwire._torch.replica import Replica
from gradwire._torch.server_state import Fetched
from gradwire._transport import dtypes
from gradwire._transport.interface import Divisible, Spec


class Gradients:
    """Sends the gradients that `backward` has left in the parameters."""

    # True if the script steps the parameters itself between exchanges.
    trains_alone = False

    def __init__(self) -> None:
        # Host copies of the parameters as they were at the last sync, if the script moves them.
        self.synced: dict[str, torch.Tensor] = {}

    def source_of(
        self, replica: Replica, slot: Slot, parameter: torch.Tensor
    ) -> Divisible | Rows | None:
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            return SparseTensor(slot.spec.name, gradient)
        return gradient_of(slot, parameter)

    def has_local_steps(self, replica: Replica) -> bool:
        return False

    def writes(self, replica: Replica) -> list[Slot]:
        """Returns the tensors that the script has changed, and that must be sent as values."""
        return replica.written()

    def take(self, replica: Replica, fetched: Fetched) -> None:
        """Loads the weights that were fetched with the optimizer's state."""
        replica.take(fetched.model, fetched.values)

    def note_sync(self, replica: Replica) -> None:
        """Called whenever the module has just been synced with the run."""


class Drifts(Gradients):
    """Sends each parameter's drift in place of its gradient."""

    trains_alone = True
    # The request id of a sync that raised an error, but that the server may have counted.
    failed_request: str | None = None

    def source_of(self, replica: Replica, slot: Slot, parameter: torch.Tensor) -> _Drift | None:
        then = self.synced.get(slot.spec.name)
        if then is None or then.shape != slot.value.shape:
            return None
        # A frozen parameter is skipped only if it is unchanged: it may have moved between the last
        # sync and being frozen.
        if not parameter.requires_grad and all(
            replica.shards.gather("frozen", torch.equal(then, slot.value.cpu()))
        ):
            return None
        return _Drift(slot.spec, slot.value.detach(), then)

    def has_local_steps(self, replica: Replica) -> bool:
        same = all(torch.equal(then, now.cpu()) for then, now in self._pairs(replica).values())
        return not all(replica.shards.gather("local steps", same))

    def writes(self, replica: Replica) -> list[Slot]:
        """Returns the changed tensors that have no drift, such as a parameter that is new."""
        pairs = self._pairs(replica)
        return replica.writes.find(s for s in replica.slots.values() if s.spec.name not in pairs)

    def take(self, replica: Replica, fetched: Fetched) -> None:
        """Loads the fetched version, and reapplies the local steps taken since the last sync."""
        pairs = self._pairs(replica).items()
        drifts = {name: now.detach().cpu() - then for name, (then, now) in pairs}
        super().take(replica, fetched)
        for name, drift in drifts.items():
            replica.tensors.set(name, fetched.values[name] + drift)

    def note_sync(self, replica: Replica) -> None:
        self.failed_request = None
        self.synced.clear()
        self.synced.update(host_copies(replica.stepped))

    def _pairs(self, replica: Replica) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Returns each parameter's value at the last sync and its value now, by name."""
        replica.refresh()
        return {
            name: (then, now)
            for name in replica.stepped
            if (then := self.synced.get(name)) is not None
            and then.shape == (now := replica.slots[name].value).shape
        }


class _Drift:
    """One parameter's drift, computed as it is sent so that only one is in memory at a time."""

    def __init__(self, spec: Spec, current: torch.Tensor, synced: torch.Tensor) -> None:
        self._current, self._synced = current, synced
        self._dtype = torch.promote_types(synced.dtype, torch.float32)
        self.spec = spec._replace(
            dtype=dtypes.number_of(str(self._dtype).removeprefix("torch."), spec.name)
        )

    @property
    def current(self) -> torch.Tensor:
        """The parameter, which is finite if its drift is."""
        return self._current

    def part(self, first: int, stop: int) -> _Drift:
        current, synced = (each.reshape(-1)[first:stop] for each in (self._current, self._synced))
        return _Drift(self.spec, current, synced)

    def run(self) -> Run:
        return whole(self._current, base=self._synced)

    @property
    def nbytes(self) -> int:
        return self._synced.numel() * self._dtype.itemsize

    def write_to(self, memory: torch.Tensor) -> torch.Tensor:
        """Computes the drift in `memory`, which is `nbytes` bytes on the host, and returns it."""
        out = memory.view(self._dtype).view(self._synced.shape)
        return torch.sub(self._synced.to(self._dtype), self._current.cpu(), out=out)

    def read(self) -> memoryview:
        memory = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        return TorchSlot(self.spec.name, self.write_to(memory)).read()
