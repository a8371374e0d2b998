"""`Run`: one worker's part in a training run that a framework drives.

A framework counts a step even if no weights changed, as after an overflow, and the server does not.
The run's step count is therefore the server's plus the number of *skipped steps*. Workers report
that number as a metric whenever it is not 0, which is how a new worker learns it. The name of
another metric holds a checksum of how they divide the data.

The workers of one round divide the next step's batches. They all know who those are, so they take
over the batches of a rank with no worker, and hand them back, without a further call.
"""

from __future__ import annotations

import logging
import math
import os
import re
import sys
import time
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

import gradwire
from gradwire import (
    Client,
    ConflictError,
    InvalidArgumentError,
    ModelStatus,
    NotFoundError,
    Outcome,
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
        those that are there. A worker that joins waits only until the others begin a round.
    weigh: Returns the number of tokens or examples that a batch's loss is the mean of. The default
        counts the entries of `batch["labels"]` that are not -100, or else the examples.
    options: Those of `Client.optimizer`, except `reply`, `max_staleness` and `sum`. If the run
        clips, and has shards or `overlap`, the default of `step_on` is "workers".

    The methods are for the integrations, and a script need not call them.
    """

    optimizer: Optimizer
    accumulation: _weights.Accumulation
    # The training data. An integration sets it before `begin`.
    shares: Shares
    # Tells this run's checkpoints from those that another has left in the same folder.
    id: str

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
        # With (i, n), this worker takes every n-th batch from the i-th. With None, it takes none.
        self.part: tuple[int, int] | None = None
        # True if the last step has made this worker the main one.
        self.took_over = False
        self._roles: Roles | None = None
        self._is_joined = self._has_started = self._is_causal = self._is_resumed = False
        self._warned: set[str] = set()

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
            self.part, self._started_as_main = (self.rank, self.workers), self.is_main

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
        self.id, self._data = self._statuses()[0].model.id, ""
        self._has_started = self._is_resumed = False
        # `_applied` is the optimizer's step count as of `steps`.
        self.steps = self._applied = optimizer.steps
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
        self._applied = self.optimizer.steps
        self.steps, self._is_resumed = max(steps, self._applied), steps >= self._applied

    def begin(self) -> None:
        """Call this before the first batch. Raises if the run has divided its data differently."""
        if self._data:
            return
        self._data = f"data_{self.shares.checksum():08x}"
        record = self._last_round()
        if record and self.steps and not self._is_resumed:
            # A round of weight 0 has no metrics.
            known = _data_in(record.metrics) or _data_in(self._statuses()[0].metrics)
            if self._data not in known:
                self._check_data(known)
        self._divide(record.workers if record else [])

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

    def note_collective(self, call: str) -> None:
        """Warns that `call`, on training data, lacks the other workers' values."""
        if self.workers > 1:
            self._warn_once(
                f"{call} has only this worker's values, and not those of all {self.workers}. The "
                "gradient is already the mean over all workers, so do not scale the loss by it. "
                "The step's loss is in `run.optimizer.last_result.round.metrics`"
            )

    def stop_to_repeat(self) -> None:
        """Leaves the run and raises, for a framework that cannot go back to the run's step."""
        self.close()
        raise self._undone(self.steps)

    def close(self) -> None:
        """Leaves the run, and frees this worker's rank."""
        try:
            if hasattr(self, "optimizer"):
                ends = self._is_joined and self._has_started and sys.exc_info()[1] is None
                is_undone = ends and self._has_gone_back()
                self.optimizer.close()
                if is_undone:
                    raise self._undone(self.optimizer.steps)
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
        metrics[self._data] = self.workers
        if skipped := max(number - optimizer.steps, 0):
            metrics[_SKIPPED] = skipped
        own, is_spent = None, False
        # Saving a checkpoint may have loaded older weights, to which this batch does not belong.
        if not self._has_gone_back():
            result: StepResult = type(optimizer).step(optimizer, weight=weight, metrics=metrics)
            own, is_spent = result.round, result.outcome is not Outcome.STALE
        if self._has_gone_back():
            skipped, is_spent = 0, False
        record = own or self._last_round()
        self._applied = optimizer.steps
        skipped = max(skipped, _skipped_in(record))
        self.steps = max(number + 1 if is_spent else 0, self._applied + skipped)
        if own:
            self._check_data(_data_in(own.metrics))
        self._follow_roles(own.workers if own else [], record.workers if record else [])
        self._divide(record.workers if record else [])
        self.shares.note_step()

    def _has_gone_back(self) -> bool:
        return self.optimizer.steps < self._applied

    def _undone(self, steps: int) -> ConflictError:
        return ConflictError(
            f"a crash of the server or a rollback took run {self.name!r} back to step {steps}, "
            "and this script's loop cannot go back that far: start it again, and it goes on from "
            "there"
        )

    def _follow_roles(self, own_round: list[str], last_round: list[str]) -> None:
        assert self._roles
        if rival := self._roles.rival_in(last_round):
            self.close()
            raise ConflictError(
                f"worker {rival!r} has rank {self.rank} of run {self.name!r} too, because one of "
                "the two was frozen or cut off: start this one again, as a spare"
            )
        was_main = self.is_main
        self._roles.follow(own_round)
        self.took_over = self.is_main and not was_main
        if self.took_over and not self._started_as_main:
            self._warn_once(
                "this worker is now the main one, and writes the checkpoints. Loggers and progress "
                f"bars do not move to it: `gradwire history {self.name}` has every step's loss"
            )

    def _divide(self, workers: list[str]) -> None:
        """Sets this worker's part of the next step, given the `workers` of the last round."""
        own = self.client.worker
        if len(workers) < self.workers and own in workers:
            self.part = workers.index(own), len(workers)
        elif len(workers) < self.workers and set(workers) & set(self.optimizer.members):
            self.part = None
        else:
            self.part = self.rank, self.workers

    def _check_data(self, known: Mapping[str, float]) -> None:
        """Raises if the metrics in `known` show another division of the data."""
        if other := next((each for each in known if each != self._data), None):
            self.close()
            raise ConflictError(
                f"run {self.name!r} divides its data among {known[other]:g} workers, and not as "
                f"this worker does among {self.workers}, so examples would be repeated and "
                "skipped: give all workers the same `workers`, data, seed, batch size and "
                "accumulation. To change those, resume from a checkpoint or use another name",
                "SETTINGS_CONFLICT",
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(f"gradwire: {message}")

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


def _data_in(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: each for name, each in metrics.items() if re.fullmatch("data_[0-9a-f]{8}", name)}


def _skipped_in(record: RoundRecord | None) -> int:
    # The metric is a mean. Rounding it up brings a worker that knows of fewer steps to the others.
    return math.ceil(record.metrics.get(_SKIPPED, 0) - 0.01) if record else 0
