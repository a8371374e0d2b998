"""Training in which each worker takes several steps by itself and then syncs, as in DiLoCo.

This module needs PyTorch, so `import gradwire` does not load it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch

from gradwire._services.options import LocalStepsOptions, streams
from gradwire._services.shards import Shards
from gradwire._torch.gradients import Drifts
from gradwire._torch.optimizer import join
from gradwire._torch.redirect import redirect_state_methods
from gradwire._torch.streaming.trainee import StreamingTrainee
from gradwire._torch.trainee import Trainee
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
        options: LocalStepsOptions,
    ) -> None:
        self._drifts, self._connection = Drifts(), shards[0]
        kind = StreamingTrainee if streams(options) else Trainee
        self._trainee = join(shards, name, module, optimizer, options, self._drifts, kind)
        redirect_state_methods(self._trainee.optimizer, self)

    @property
    def step_on(self) -> Literal["server", "workers"]:
        """Where the outer optimizer's step is taken."""
        return self._trainee.step_on

    @property
    def version(self) -> Version:
        """The version of the weights that this worker holds."""
        return self._trainee.replica.held.version

    @property
    def steps(self) -> int:
        """The model's step count at `version`, or that of a checkpoint that was just loaded.

        Each fragment's sync is a step. A sync that is under way counts already.
        """
        return self._trainee.steps()

    @property
    def last_result(self) -> StepResult | None:
        """The result of the last sync. With a delay, that is the last that has come back."""
        return self._trainee.last_result

    @property
    def members(self) -> list[str]:
        """The names of the workers that are currently members of the model."""
        return self._trainee.membership.members

    def pull(self, *, wait: float = 0, progress: Progress = False) -> bool:
        """Loads the newest version, uncompressed, waiting up to `wait` seconds for a new one.

        Returns False if there was nothing to load, because this worker holds the newest version.
        With fragments or a delay, the module always gets the run's weights in place of its own.
        """
        return self._trainee.pull(wait, progress)

    def state_dict(self) -> dict[str, Any]:
        """Returns the outer optimizer's state. See `Optimizer.state_dict`."""
        # The script may have saved the module already, so the module must stay as it is.
        self._trainee.receive()
        return self._trainee.state.state_dict(self._trainee.optimizer, self._trainee.take)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the outer optimizer's state. See `Optimizer.load_state_dict`."""
        self._trainee.settle()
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

        With fragments, it sends only the next fragment. With a delay, it returns "accepted" at
        once, and any error is raised by the call that mixes its result in.

        If a sync raised an error although the server had counted it, the next sync only loads the
        weights, so that no local step counts twice.
        """
        self._trainee.settle()
        # PyTorch's schedulers warn unless this flag shows that the optimizer has stepped.
        self._trainee.optimizer._opt_called = True  # type: ignore[attr-defined]
        if request_id is None:
            request_id = self._connection.request_id(self._drifts.failed_request)
            self._drifts.failed_request = request_id
        return self._trainee.exchange(weight, metrics, reply, request_id, progress)
