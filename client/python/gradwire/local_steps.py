"""Needs PyTorch, so `import gradwire` leaves it out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradwire._messages import Reply
from gradwire._options import TrainingOptions
from gradwire._progress import Progress
from gradwire._shards import Shards
from gradwire._tensors import Slot, slots_of
from gradwire._torch_tensors import TorchSlot
from gradwire._training import Trainee
from gradwire._transport import Spec
from gradwire.results import StepResult
from gradwire.v1 import tensor_pb2


class LocalSteps(Trainee):
    """The outer optimizer of DiLoCo or federated averaging. Made by `Client.local_steps`.

    It keeps a copy of the trained parameters on the host, as they were at the last sync. A newer
    version that `pull` loads takes the place of the local steps since then.
    """

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
    ) -> None:
        super().__init__(shards, name, module, optimizer, options)
        self._synced: dict[str, torch.Tensor] = {}
        self._failed_request: str | None = None
        self._remember()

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

        After one that raised but was counted, the next only loads, so that nothing counts twice.
        """
        # A scheduler warns unless it sees this.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        if request_id is None:
            request_id = self._failed_request = self._shards[0].request_id(self._failed_request)
        result = self._exchange(self._drift_of, weight, metrics, reply, request_id, progress)
        self._remember()
        return result

    def _has_local_steps(self) -> bool:
        now = {slot.spec.name: slot.value for slot in slots_of(self._module)}
        return not all(torch.equal(then, now[name].cpu()) for name, then in self._synced.items())

    def _note_load(self) -> None:
        self._remember()

    def _remember(self) -> None:
        self._failed_request = None
        for slot in slots_of(self._module):
            if slot.spec.name in self._stepped:
                self._synced[slot.spec.name] = slot.value.detach().to("cpu", copy=True)

    def _drift_of(self, parameter: Slot) -> _Drift | None:
        synced = self._synced.get(parameter.spec.name)
        if synced is None or not parameter.value.requires_grad:
            return None
        return _Drift(parameter.spec, parameter.value.detach(), synced)


class _Drift:
    """Worked out as it is sent, so that only one tensor's is in memory at a time."""

    def __init__(self, spec: Spec, current: torch.Tensor, synced: torch.Tensor) -> None:
        self._current, self._synced = current, synced
        wide = synced.dtype == torch.float64
        self._dtype = torch.float64 if wide else torch.float32
        number = tensor_pb2.DATA_TYPE_FLOAT64 if wide else tensor_pb2.DATA_TYPE_FLOAT32
        self.spec = spec._replace(dtype=number)

    def part(self, first: int, stop: int) -> _Drift:
        current, synced = (each.reshape(-1)[first:stop] for each in (self._current, self._synced))
        return _Drift(self.spec, current, synced)

    def read(self) -> memoryview:
        drift = self._synced.to(self._dtype) - self._current.to("cpu", self._dtype)
        return TorchSlot(self.spec.name, drift).read()
