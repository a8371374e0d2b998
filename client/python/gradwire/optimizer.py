"""Needs PyTorch, so `import gradwire` leaves it out."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwire._messages import Reply
from gradwire._options import TrainingOptions
from gradwire._progress import Progress
from gradwire._shards import Shards
from gradwire._torch_tensors import gradient_of
from gradwire._training import Trainee
from gradwire.errors import UnsupportedError
from gradwire.results import Outcome, StepResult

_OVERWRITTEN = (
    "parameters were changed on this worker, and the server's will replace them. To keep such a "
    "change, load weights before wrapping the optimizer, or publish them with client.push"
)


class Optimizer(Trainee, torch.optim.Optimizer):
    """Runs a torch.optim optimizer on the server. Made by `Client.optimizer`.

    The local one is never stepped. Both have the same `param_groups`, which go up with every step,
    so a scheduler may be built on either.
    """

    # GradScaler then calls `step` even after an overflow, and the round need not wait for it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
    ) -> None:
        Trainee.__init__(self, shards, name, module, optimizer, options)
        torch.optim.Optimizer.__init__(self, [{"params": []}], self._optimizer.defaults)
        self._watched = [each for group in self.param_groups for each in group["params"]]
        self._writes = self._count_writes()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        # The base class starts by setting none, and adding one with no parameters.
        self._optimizer.param_groups = groups or self._optimizer.param_groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not (isinstance(param_group["params"], list) and not param_group["params"]):
            self._optimizer.add_param_group(param_group)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: float = 1.0,
        metrics: Mapping[str, Any] | None = None,
        reply: Reply | None = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> StepResult:
        """Sends the gradients and the buffers, and loads the server's answer into the model.

        `weight` is this worker's share of the mean, such as its number of examples. With 0 it
        sends nothing, and still gets the new weights. A step that is not counted is no error:
        see the result's `outcome`.
        """
        if closure is not None:
            with torch.enable_grad():
                closure()
        overflowed = bool(getattr(self, "found_inf", False))
        scale = None if overflowed else getattr(self, "grad_scale", None)
        if scale is not None:
            self._scale_gradients(1 / float(scale))
        # A scheduler warns unless it sees this on the optimizer that it was given.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        if self._count_writes() != self._writes:
            warnings.warn(_OVERWRITTEN, stacklevel=3)
        try:
            result = self._exchange(
                gradient_of, 0 if overflowed else weight, metrics, reply, request_id, progress
            )
        except BaseException:
            # GradScaler takes them to be scaled still, if the step is tried again.
            if scale is not None:
                self._scale_gradients(float(scale))
            # GradScaler would leave these behind, and scale the next step by both.
            for left in "grad_scale", "found_inf":
                vars(self).pop(left, None)
            raise
        finally:
            self._writes = self._count_writes()
        if overflowed and result.outcome in (Outcome.APPLIED, Outcome.ACCEPTED, Outcome.SKIPPED):
            reason = "GradScaler found a gradient that is not finite"
            return dataclasses.replace(result, outcome=Outcome.NOT_FINITE, reason=reason)
        return result

    def __getstate__(self) -> dict[str, Any]:
        raise UnsupportedError(
            "an optimizer holds a connection, and cannot be copied or pickled: "
            "call client.optimizer in each process"
        )

    def _note_load(self) -> None:
        self._writes = self._count_writes()

    def _count_writes(self) -> int:
        return sum(each._version for each in self._watched)

    @torch.no_grad()
    def _scale_gradients(self, factor: float) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
