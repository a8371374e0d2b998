"""Needs PyTorch, so `import gradwire` leaves it out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwire._connection import Connection
from gradwire._messages import Reply
from gradwire._options import TrainingOptions
from gradwire._progress import Progress
from gradwire._torch_tensors import gradient_of
from gradwire._training import Trainee
from gradwire.errors import UnsupportedError
from gradwire.results import Outcome, StepResult


class Optimizer(Trainee, torch.optim.Optimizer):
    """Runs a torch.optim optimizer on the server. Made by `Client.optimizer`.

    The local one is never stepped. Both have the same `param_groups`, which go up with every step,
    so a scheduler may be built on either.
    """

    # GradScaler then calls `step` even after an overflow, and the round need not wait for it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        connection: Connection,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
    ) -> None:
        Trainee.__init__(self, connection, name, module, optimizer, options)
        torch.optim.Optimizer.__init__(self, optimizer.param_groups, optimizer.defaults)
        self.param_groups = optimizer.param_groups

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
        scale = getattr(self, "grad_scale", None)
        if scale is not None and not overflowed:
            self._unscale(float(scale))
        # A scheduler warns unless it sees this on the optimizer that it was given.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        result = self._exchange(
            gradient_of, 0 if overflowed else weight, metrics, reply, request_id, progress
        )
        if overflowed and result.outcome in (Outcome.APPLIED, Outcome.ACCEPTED, Outcome.SKIPPED):
            reason = "GradScaler found a gradient that is not finite"
            return dataclasses.replace(result, outcome=Outcome.NOT_FINITE, reason=reason)
        return result

    def state_dict(self) -> dict[str, Any]:
        raise UnsupportedError(
            "the optimizer's state is on the server, and cannot be read: save the model's weights"
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise UnsupportedError("the optimizer's state is on the server, and cannot be written")

    def __getstate__(self) -> dict[str, Any]:
        raise UnsupportedError(
            "an optimizer holds a connection, and cannot be copied or pickled: "
            "call client.optimizer in each process"
        )

    @torch.no_grad()
    def _unscale(self, scale: float) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(1 / scale)
