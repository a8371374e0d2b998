"""Training in which each worker takes several steps by itself and then syncs, as in DiLoCo.

A worker's *drift* is its parameters at the last sync minus its parameters now. The server treats
the drift as a gradient. This module needs PyTorch, so `import gradwire` does not load it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradwire._services.options import TrainingOptions
from gradwire._services.shards import Shards
from gradwire._tensors.device.runs import Run, whole
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import TorchSlot, host_copies
from gradwire._torch.optimizer import local_optimizer
from gradwire._torch.redirect import redirect_state_methods
from gradwire._torch.replica import Replica
from gradwire._torch.server_state import Fetched
from gradwire._torch.trainee import Trainee
from gradwire._transport import dtypes
from gradwire._transport.interface import Spec
from gradwire._transport.messages import Reply
from gradwire._transport.progress import Progress
from gradwire.results import StepResult, Version


class LocalSteps:
    """The outer optimizer of DiLoCo or federated averaging. Created by `Client.local_steps`.

    It keeps a copy of the trained parameters on the host, as they were at the last sync. If `pull`
    loads a newer version, the local steps taken since that sync are discarded.
    """

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
    ) -> None:
        local = local_optimizer(optimizer, name)
        self._trainee = _DriftTrainee(shards, name, module, local, options)
        self._last, self._connection = self._trainee.last, shards[0]
        redirect_state_methods(local, self)

    @property
    def version(self) -> Version:
        """The version of the weights that this worker holds."""
        return self._trainee.replica.held.version

    @property
    def steps(self) -> int:
        """The model's step count at `version`, or that of a checkpoint that was just loaded."""
        return self._trainee.resume.steps()

    @property
    def members(self) -> list[str]:
        """The names of the workers that are currently members of the model."""
        return self._trainee.membership.members

    def pull(self, *, wait: float = 0, progress: Progress = False) -> bool:
        """Loads the newest version, uncompressed, waiting up to `wait` seconds for a new one.

        Returns False if there was nothing to load, because this worker holds the newest version.
        """
        return self._trainee.pull(wait, progress)

    def state_dict(self) -> dict[str, Any]:
        """Returns the outer optimizer's state from the server. See `Optimizer.state_dict`."""
        return self._trainee.state.state_dict(self._trainee.optimizer, self._trainee.take)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the outer optimizer's state on the server. See `Optimizer.load_state_dict`."""
        self._trainee.state.load_state_dict(self._trainee.optimizer, state_dict)

    def close(self) -> None:
        """Leaves the model, so that no round waits for this worker. See `Optimizer.close`."""
        self._trainee.close()

    def __enter__(self) -> LocalSteps:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._trainee.close(send_changes=kind is None)

    def sync(
        self,
        *,
        weight: float = 1.0,
        metrics: Mapping[str, Any] | None = None,
        reply: Reply | None = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> StepResult:
        """Sends (last synced - current) as the gradient, and loads the server's answer.

        If a sync raised an error although the server had counted it, the next sync only loads the
        weights, so that no local step counts twice.
        """
        # PyTorch's schedulers warn unless this flag shows that the optimizer has stepped.
        self._trainee.optimizer._opt_called = True  # type: ignore[attr-defined]
        if request_id is None:
            request_id = self._connection.request_id(self._last.failed_request)
            self._last.failed_request = request_id
        return self._trainee.exchange(weight, metrics, reply, request_id, progress)


class _DriftTrainee(Trainee):
    """A `Trainee` that sends each parameter's drift in place of its gradient."""

    _trains_alone = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.last = self.replica.after_load = _LastSync()
        self.last(self.replica)

    def _has_local_steps(self) -> bool:
        return not all(torch.equal(then, now.cpu()) for then, now in self._pairs().values())

    def _own_writes(self) -> list[Slot]:
        """Returns the changed tensors that have no drift, and so must be sent as values.

        An example is a parameter that has been added since the last sync.
        """
        pairs = self._pairs()
        slots = self.replica.slots.values()
        return self.replica.writes.find(slot for slot in slots if slot.spec.name not in pairs)

    def take(self, fetched: Fetched) -> None:
        """Loads the fetched version, and reapplies the local steps taken since the last sync."""
        drifts = {name: now.detach().cpu() - then for name, (then, now) in self._pairs().items()}
        super().take(fetched)
        for name, drift in drifts.items():
            self.replica.tensors.set(name, fetched.values[name] + drift)

    def _note_exchange(self) -> None:
        self.last(self.replica)

    def _pairs(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Returns each parameter's value at the last sync and its value now, by name."""
        self.replica.refresh()
        return {
            name: (then, now)
            for name, now in self.replica.stepped.items()
            if (then := self.last.parameters.get(name)) is not None and then.shape == now.shape
        }

    def _gradient_of(self, slot: Slot, now: torch.Tensor) -> _Drift | None:
        then = self.last.parameters.get(slot.spec.name)
        if then is None or then.shape != now.shape:
            return None
        # A frozen parameter is skipped only if it is unchanged: it may have moved between the last
        # sync and being frozen.
        if not now.requires_grad and torch.equal(then, now.cpu()):
            return None
        return _Drift(slot.spec, now.detach(), then)


class _LastSync:
    """Host copies of the optimizer's parameters, as they were at the last sync."""

    def __init__(self) -> None:
        self.parameters: dict[str, torch.Tensor] = {}
        # The request id of a sync that raised an error, but that the server may have counted.
        self.failed_request: str | None = None

    def __call__(self, replica: Replica) -> None:
        """Takes new copies. Called whenever the module has just been synced with the server."""
        self.failed_request = None
        self.parameters.clear()
        self.parameters.update(host_copies(replica.stepped))


class _Drift:
    """One parameter's drift, computed as it is sent so that only one is in memory at a time."""

    def __init__(self, spec: Spec, current: torch.Tensor, synced: torch.Tensor) -> None:
        self._current, self._synced = current, synced
        self._dtype = torch.promote_types(synced.dtype, torch.float32)
        self.spec = spec._replace(
            dtype=dtypes.number_of(str(self._dtype).removeprefix("torch."), spec.name)
        )

    def part(self, first: int, stop: int) -> _Drift:
        current, synced = (each.reshape(-1)[first:stop] for each in (self._current, self._synced))
        return _Drift(self.spec, current, synced)

    def run(self) -> Run:
        return whole(self._current, base=self._synced)

    def read(self) -> memoryview:
        drift = self._synced.to(self._dtype) - self._current.to("cpu", self._dtype)
        return TorchSlot(self.spec.name, drift).read()
