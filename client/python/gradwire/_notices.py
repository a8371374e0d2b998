"""Tells a person what a script that ignores its results would not show, through `logging`."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from gradwire import _reports
from gradwire._shards import Shards
from gradwire.errors import Error
from gradwire.results import ModelInfo

PATIENCE = 20.0

_log = logging.getLogger("gradwire")


def note_resumed(model: ModelInfo) -> None:
    """For the first worker to join: one who joins others expects their weights."""
    if model.steps > 0:
        _log.warning(
            f"gradwire: model {model.name!r} has taken {model.steps} steps on the server, and this "
            "worker goes on from there, not from its own weights or optimizer state. For a new "
            f"run, use another name or `gradwire delete {model.name}`"
        )


def note_rollback(before: ModelInfo, after: ModelInfo) -> None:
    if after.steps < before.steps:
        _log.warning(
            f"gradwire: model {after.name!r} went back from step {before.steps} to {after.steps}, "
            "its last checkpoint before the server crashed. Take the loop's place and the "
            "learning rate from `optimizer.steps`, so that they go back too"
        )


class _Wait(NamedTuple):
    shards: Shards
    kind: str
    name: str
    since: float


_waits: dict[object, _Wait] = {}
_watching = threading.Lock()


@contextlib.contextmanager
def in_round(shards: Shards, kind: str, name: str) -> Iterator[None]:
    """Says, once, whom the round of a "model" or a "group" waits for, if that takes long."""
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
    status, name = _reports.status(wait.shards[0]), wait.shards.name_on(0, wait.name)
    if wait.kind == "model":
        rounds = [each.open_round for each in status.models if each.model.name == name]
    else:
        rounds = [each.oldest_open_round for each in status.groups if each.name == name]
    for found in filter(None, rounds):
        seats = f" of {found.size}" if found.size else ""
        awaited = f", and waits for {', '.join(found.awaited[:8])}" if found.awaited else ""
        _log.warning(
            f"gradwire: after {found.age:.0f} s, the round of {wait.kind} {wait.name!r} has "
            f"{len(found.arrived)}{seats} workers{awaited}. If one has ended or never started, "
            "start it; to go on without, set `min_workers` or leave `workers` out"
        )
