"""`Run`: one worker's part in a training run that a framework drives.

A framework counts a step even if no weights changed, as after an overflow, and the server does not.
The run's step count is therefore the server's plus the number of *skipped steps*. Workers report
that number as a metric whenever it is not 0, which is how a new worker learns it.
"""

from __future__ import annotations

import logging
import math
import os
import time
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

import gradwire
from gradwire import (
    Client,
    InvalidArgumentError,
    ModelStatus,
    NotFoundError,
    RoundRecord,
    StepResult,
    UnsupportedError,
)
from gradwire.integrations import _weights
from gradwire.integrations._roles import Roles
from gradwire.integrations._shares import Shares

if TYPE_CHECKING:
    from gradwire import Optimizer

_SKIPPED = "skipped_steps"
_PAUSE = 0.05
# A worker that has waited this many seconds for the others to start logs that.
_PATIENCE = 20
_log = logging.getLogger("gradwire")


class Run:
    """Names a training run, and gives a script this worker's `rank`, `steps` and `is_main`.

    name: The model's name on the server. Workers that use the same name train together.
    workers: The number of ranks among which the data is divided. The default is $WORLD_SIZE.
    client: The default is `gradwire.connect()`.
    start_timeout: Seconds that the first step waits for all the workers, before it goes on with
        those that are there. A worker that joins a run in progress does not wait.
    weigh: Returns the number of tokens or examples that a batch's loss is the mean of. The default
        counts the entries of `batch["labels"]` that are not -100, or else the examples.
    options: Those of `Client.optimizer`, except `reply`, `max_staleness` and `sum`. If the run
        clips, and has shards or `overlap`, the default of `step_on` is "workers".

    The methods are for the integrations, and a script need not call them.
    """

    optimizer: Optimizer
    accumulation: _weights.Accumulation
    # The training data. An integration sets it before the first step.
    shares: Shares

    def __init__(
        self,
        name: str,
        *,
        workers: int | None = None,
        client: Client | None = None,
        start_timeout: float = 600,
        weigh: Callable[[Any], float] | None = None,
        **options: Any,
    ) -> None:
        if workers is None and os.environ.get("WORLD_SIZE", "").isdigit():
            workers = int(os.environ["WORLD_SIZE"])
        if not isinstance(workers, int) or workers < 1:
            raise InvalidArgumentError(
                "a run must know among how many workers to divide the data: pass `workers`, as 1 "
                "or more"
            )
        if refused := options.keys() & {"reply", "max_staleness", "sum"}:
            raise UnsupportedError(
                f"a framework's steps wait for the workers' mean: leave out {min(refused)}"
            )
        self.name, self.workers, self.options = name, workers, options
        self._client, self._start_timeout, self._weigh = client, start_timeout, weigh
        launched = os.environ.get("RANK", "")
        self.rank = int(launched) if launched.isdigit() else 0
        # The number of steps that the run has taken, as the framework counts them.
        self.steps = 0
        self._roles: Roles | None = None
        self._is_joined = self._has_started = self._is_causal = False

    @property
    def client(self) -> Client:
        self._client = self._client or gradwire.connect()
        return self._client

    @property
    def is_main(self) -> bool:
        """Whether this worker writes the checkpoints. Another takes over if it dies."""
        return self._roles.is_main if self._roles else self.rank == 0

    def join(self) -> None:
        """Claims a rank, and waits for one if all are taken."""
        if not self._is_joined:
            self._roles = Roles(self.client, self.name, self.workers, self.rank)
            self.rank, self._is_joined = self._roles.rank, True

    def wrap(
        self, module: torch.nn.Module, local: torch.optim.Optimizer, clip_norm: float | None = None
    ) -> Optimizer:
        """Joins the model, and returns an optimizer whose plain `step()` is this worker's step.

        `clip_norm` is the framework's own setting.
        """
        if isinstance(local, torch.optim.LBFGS):
            raise UnsupportedError(
                "LBFGS evaluates its closure many times in a step, which cannot be weighed under a "
                "framework: use client.optimizer in your own loop"
            )
        if clip_norm and self.options.setdefault("clip_norm", clip_norm) != clip_norm:
            raise InvalidArgumentError(
                f"the framework clips to a norm of {clip_norm}, and the run has clip_norm="
                f"{self.options['clip_norm']}: set only one of them"
            )
        self.join()
        self._is_causal = _weights.predicts_next_token(module)
        options = dict(self.options)
        # A server can clip only a gradient that it has all at once, and Trainer clips by default.
        if options.get("clip_norm") and (options.get("overlap") or self._is_on_shards()):
            options["step_on"] = options.get("step_on") or "workers"
        self.optimizer = optimizer = self.client.optimizer(self.name, module, local, **options)
        self.accumulation = _weights.Accumulation(optimizer)
        self.steps, self._has_started = optimizer.steps, False
        if self.steps:
            self.steps += _skipped_in(self._last_round())

        def step(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step()
            return loss

        # Frameworks cannot pass `step` a weight. Schedulers expect `step` to be a bound method.
        vars(optimizer)["step"] = types.MethodType(step, optimizer)
        return optimizer

    def resume(self, steps: int) -> None:
        """Call this after loading a checkpoint, with the framework's step count in it."""
        # The server's count is higher if the checkpoint was ignored because others are training.
        self.steps = max(steps, self.optimizer.steps)

    def weigh(self, batch: Any) -> float:
        """Returns the number of tokens or examples that the batch's loss is the mean of."""
        return float(self._weigh(batch)) if self._weigh else _weights.count(batch, self._is_causal)

    def check_clipping(self, max_norm: float, call: str) -> None:
        """Raises unless the combined gradient is clipped as the script's `call` asks."""
        if max_norm != self.options.get("clip_norm"):
            raise InvalidArgumentError(
                f"{call} would clip each worker's own gradient: pass Run(clip_norm={max_norm}), "
                "which clips the combined gradient in its place"
            )

    def close(self) -> None:
        """Leaves the run, and frees this worker's rank."""
        try:
            if hasattr(self, "optimizer"):
                self.optimizer.close()
        finally:
            self._is_joined = False
            if self._roles:
                self._roles.close()

    def _step(self) -> None:
        optimizer, number = self.optimizer, self.shares.step
        if not self._has_started:
            self._wait_for_the_others()
            self._has_started = True
        weight, metrics = self.accumulation.finish()
        if skipped := max(number - optimizer.steps, 0):
            metrics[_SKIPPED] = skipped
        result: StepResult = type(optimizer).step(optimizer, weight=weight, metrics=metrics)
        skipped = max(skipped, _skipped_in(result.round or self._last_round()))
        self.steps = max(number + 1, optimizer.steps + skipped)
        assert self._roles
        self._roles.follow(result.workers)

    def _wait_for_the_others(self) -> None:
        """Waits until all the workers are there, or until one of them has begun a round."""
        began, has_told = time.monotonic(), False
        while True:
            # A worker joins the shards one by one, and any that lacked it would not wait for it.
            parts, waited = self._statuses(), time.monotonic() - began
            present = min(len(part.members) for part in parts)
            has_begun = any(part.open_round and part.open_round.arrived for part in parts)
            if present >= self.workers or has_begun or waited >= self._start_timeout:
                return
            if waited > _PATIENCE and not has_told:
                has_told = True
                _log.warning(
                    f"gradwire: {present} of the {self.workers} workers of {self.name!r} are here: "
                    f"waiting up to {self._start_timeout:g} s for the others"
                )
            time.sleep(_PAUSE)

    def _last_round(self) -> RoundRecord | None:
        before = max(self._statuses()[0].closed_rounds - 1, 0)
        return next(reversed(self.client.history(self.name, after_round=before)), None)

    def _is_on_shards(self) -> bool:
        """Tells from the group of this worker's rank, because the model may not exist yet."""
        part = f"{self.name}.rank-{self.rank}@"
        return any(each.name.startswith(part) for each in self.client.status().groups)

    def _statuses(self) -> list[ModelStatus]:
        """Returns the model's status on each shard, which names its part as in "lm@0of4"."""
        models = self.client.status().models
        if parts := [each for each in models if each.model.name.partition("@")[0] == self.name]:
            return parts
        raise NotFoundError(
            f"the server no longer has model {self.name!r}: it restarted, or the model was "
            "deleted. Start this worker again",
            "MODEL_NOT_FOUND",
        )


def _skipped_in(record: RoundRecord | None) -> int:
    # The metric is a mean. Rounding it up brings a worker that knows of fewer steps to the others.
    return math.ceil(record.metrics.get(_SKIPPED, 0) - 0.01) if record else 0
