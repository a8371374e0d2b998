"""Logs warnings about events that would go unnoticed in a script that ignores its results.

Training and all-reduce calls report here. The warnings go to the "gradwire" logger.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from gradwire._services import reports
from gradwire._services.shards import Shards
from gradwire.errors import Error
from gradwire.results import ModelInfo, Outcome, Reduced, RoundRecord, StepResult

# Seconds that a call waits for its round before a warning says who is missing.
PATIENCE = 20.0
# The minimum number of seconds between two warnings about one worker's uncounted steps.
QUIET = 30.0
# Norms may be equal by chance, but not in this many rounds in a row.
_EQUAL_ROUNDS = 3

_log = logging.getLogger("gradwire")


def note_resumed(model: ModelInfo) -> None:
    """Warns that a worker with no checkpoint of its own is continuing a run on the server."""
    _log.warning(
        f"gradwire: model {model.name!r} has taken {model.steps} steps on the server, and this "
        "worker goes on from there unless it loads a checkpoint. For a new run, use another name "
        f"or `gradwire delete {model.name}`"
    )


def note_late(model: ModelInfo) -> None:
    """Warns that a worker is joining other workers in a run that has already taken steps."""
    _log.warning(f"gradwire: this worker joins model {model.name!r} at step {model.steps}")


def note_joined(model: ModelInfo) -> None:
    """Warns that the checkpoint that a worker loaded is ignored, because others are training."""
    _log.warning(
        f"gradwire: other workers are training model {model.name!r}, so this one joins them at "
        f"step {model.steps}, and does not use the weights or the optimizer state that it loaded"
    )


def note_restored(before: ModelInfo, after: ModelInfo) -> None:
    """Warns if the checkpoint that a starting worker loaded has taken the run back."""
    if after.steps < before.steps:
        _log.warning(
            f"gradwire: the checkpoint that this worker loaded takes model {after.name!r} back "
            f"from step {before.steps} to {after.steps}. A worker that loads none goes on from the "
            "server's step"
        )


def note_rollback(before: ModelInfo, after: ModelInfo) -> None:
    """Warns if the model's step count has gone backward."""
    if after.steps < before.steps:
        _log.warning(
            f"gradwire: model {after.name!r} went back from step {before.steps} to {after.steps}, "
            "to a checkpoint, because of a crash or a rollback. A framework's run, or a loop on "
            "`optimizer.steps`, repeats the lost steps"
        )


def note_inner_reset(model: ModelInfo, cause: str) -> None:
    """Warns that the state of the optimizers that take a worker's local steps was cleared."""
    _log.warning(
        f"gradwire: after {cause}, the state of this worker's inner optimizer for model "
        f"{model.name!r} starts afresh"
    )


def note_unsent(model: ModelInfo, error: Error) -> None:
    """Warns that changes made after a worker's last step could not be sent to the server."""
    _log.warning(
        f"gradwire: what this worker changed after its last step did not reach model "
        f"{model.name!r}: {error}"
    )


def note_drift(model: ModelInfo) -> None:
    """Warns that a worker which steps for itself no longer has the same weights as the others."""
    _log.warning(
        f"gradwire: at step {model.steps}, this worker's weights of model {model.name!r} differ "
        "from the others', so it loads theirs. Unlike processors, unlike settings or a change that "
        "only this worker made can cause that. If it goes on, the loads become less frequent"
    )


def note_unrefreshed(model: ModelInfo, error: Exception) -> None:
    """Warns that a worker which steps for itself could not send its state to the server."""
    _log.warning(
        f"gradwire: the server's copy of model {model.name!r} was not brought up to step "
        f"{model.steps}: {error}"
    )


def note_mixed_copy(model: ModelInfo, steps: list[int]) -> None:
    """Warns that a worker which steps for itself has loaded parts of different copies."""
    _log.warning(
        f"gradwire: the shards' parts of model {model.name!r} are from steps "
        f"{', '.join(map(str, steps))}, because its last worker was lost before all of them had "
        "its copy. The run goes on from that mix, unless you load a checkpoint or roll back"
    )


def note_lost_state(model: ModelInfo) -> None:
    """Warns that the shards' parts of the workers' optimizer state cannot be put together."""
    _log.warning(
        f"gradwire: the shards' parts of the optimizer's state of model {model.name!r} do not fit "
        "together, so the state starts afresh"
    )


class UncountedSteps:
    """Logs the steps that the server did not count, at most once every `QUIET` seconds.

    Training frameworks discard a step's result, so the user would not find out otherwise.
    """

    def __init__(self, kind: str = "model") -> None:
        self._kind = kind
        self._quiet_until = 0.0
        self._unreported = 0
        self._has_explained = False

    def note(self, name: str, worker: str, result: StepResult | Reduced, weight: float) -> None:
        outcome, reason = result.outcome, result.reason
        if outcome is Outcome.SKIPPED and not weight:
            return
        if outcome in (Outcome.APPLIED, Outcome.ACCEPTED):
            # A counted step has a reason only if it was not taken as it was sent.
            if reason and not self._has_explained:
                self._has_explained = True
                _log.warning(f"gradwire: in {self._kind} {name!r}, {reason}")
            return
        if (now := time.monotonic()) < self._quiet_until:
            self._unreported += 1
            return
        others = f" Nor were {self._unreported} more since the last such message."
        partial = result.round.partial_workers if result.round else []
        in_part = outcome is Outcome.PARTIAL or worker in partial
        call = "a step" if self._kind == "model" else "an all-reduce"
        _log.warning(
            f"gradwire: {call} of {self._kind} {name!r} was not counted"
            f"{' in full' if in_part else ''} ({outcome}): {reason}."
            f"{others if self._unreported else ''}"
        )
        self._quiet_until, self._unreported = now + QUIET, 0


class EqualNorms:
    """Warns once if all workers' gradients have the same norm in several rounds in a row."""

    def __init__(self) -> None:
        self._rounds = 0

    def note(self, model: str, record: RoundRecord | None) -> None:
        if self._rounds == _EQUAL_ROUNDS or not record or len(record.norms) < 2:
            return
        norms = [norm for norm in record.norms if 0 < norm < math.inf]
        are_equal = len(norms) > 1 and math.isclose(min(norms), max(norms), rel_tol=1e-5)
        self._rounds = self._rounds + 1 if are_equal else 0
        if self._rounds == _EQUAL_ROUNDS:
            _log.warning(
                f"gradwire: all workers of model {model!r} send gradients of norm {norms[0]:.4g}. "
                "If each clips its own, pass `clip_norm` instead, which clips their mean. If they "
                "have the same data, give each its own seed"
            )


class _Wait(NamedTuple):
    """A call that is waiting for its round to close."""

    shards: Shards
    kind: str
    name: str
    since: float


_waits: dict[object, _Wait] = {}
# Acquired once and never released, so that only one watcher thread is started.
_watching = threading.Lock()


@contextlib.contextmanager
def in_round(shards: Shards, kind: str, name: str) -> Iterator[None]:
    """Wraps a wait for a round. If the wait is long, logs once which workers are missing.

    `kind` is "model" or "group".
    """
    _waits[key := object()] = _Wait(shards, kind, name, time.monotonic())
    if _watching.acquire(blocking=False):
        threading.Thread(target=_watch, name="gradwire-notices", daemon=True).start()
    try:
        yield
    finally:
        _waits.pop(key, None)


def _watch() -> None:
    while True:
        time.sleep(1)
        _review()


def _review() -> None:
    for key, wait in _waits.copy().items():
        if time.monotonic() - wait.since >= PATIENCE:
            _waits.pop(key, None)
            with contextlib.suppress(Error):
                _explain(wait)


def _explain(wait: _Wait) -> None:
    status, name = reports.status(wait.shards[0]), wait.shards.name_on(0, wait.name)
    if wait.kind == "model":
        rounds = [each.open_round for each in status.models if each.model.name == name]
    else:
        rounds = [each.oldest_open_round for each in status.groups if each.name == name]
    for found in filter(None, rounds):
        seats = f" of {found.size}" if found.size else ""
        awaited = f", and waits for {', '.join(found.awaited[:8])}" if found.awaited else ""
        _log.warning(
            f"gradwire: after {found.age:.0f} s, the round of {wait.kind} {wait.name!r} has "
            f"{len(found.arrived)}{seats} workers{awaited}. If a worker has exited or never "
            "started, start it; to go on without it, set `min_workers` or leave `workers` out"
        )
