"""Keeps a worker's learning rate schedule where that of an uninterrupted run would be.

With each step, `Trainee` sends a *record* of the schedulers' positions (their `last_epoch`), which
the server stores with the version. When the server moves a worker to another step, as after a late
start or a rollback, the worker replays its schedulers to the recorded positions. The record also
says how often each scheduler is stepped, which distinguishes a scheduler that is stepped once per
epoch from one that is stepped with the optimizer.
"""

from __future__ import annotations

import copy
import dataclasses
import gc
import math
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Record = Mapping[str, float]

# The attributes that ReduceLROnPlateau derives from its metric. A replay cannot reproduce them.
_LEARNED = "best", "num_bad_epochs", "cooldown_counter"
# The attributes that track progress. A scheduler's other public numbers count as its settings.
_COUNTERS = *_LEARNED, "last_epoch", "T_cur", "T_i"


@dataclasses.dataclass
class _Pace:
    """A scheduler's position, and how often and how far it has been advancing."""

    position: float
    # `age` counts the optimizer steps taken at this position. `interval` counts those taken at the
    # previous position, and is 0 if unknown.
    age: float = 0
    interval: float = 0
    # How far the position advanced the last time.
    stride: float = 1

    def move_to(self, position: float) -> None:
        if position > self.position:
            self.interval, self.stride = self.age, position - self.position
        if position != self.position:
            self.position, self.age = position, 0

    def is_due(self) -> bool:
        """Returns whether the scheduler is expected to advance before the next optimizer step."""
        # After a run's first step the interval is unknown. Most schedulers advance with every step,
        # so that is assumed.
        return self.age >= self.interval > 0 or (self.age == 1 and not self.interval)


class Schedule:
    """Records the positions of one optimizer's schedulers, and replays them when needed."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._initial_rates = [rate_of(g, "initial_lr") for g in optimizer.param_groups]
        # The references are weak, because a scheduler holds the optimizer's wrapper, and the worker
        # must leave the run when the script drops that wrapper.
        self._schedulers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._paces: dict[str, _Pace] = {}
        self._found = False
        self._last: Record = {}
        # Why the next step must consult the server's record: a cause from `note_move`, or "check"
        # to verify the previous step's guess. None if there is no need.
        self._cause: str | None = None
        self.note_move("start")

    def note_move(self, cause: str) -> None:
        """Notes that the server has moved this worker to another step.

        `cause` is "start", "rollback" or "stale".
        """
        if cause != "stale" or self._cause in (None, "check"):
            self._cause = cause
        for group in self._optimizer.param_groups:
            # Create a new float object, so that `_follow` can tell by identity whether the script
            # has assigned a learning rate since, even an equal one.
            if type(group.get("lr")) is float:
                group["lr"] = group["lr"] + 0.0
        self._marks = [(g.get("lr"), rate_of(g)) for g in self._optimizer.param_groups]

    def note_rollback(self, held: Record) -> None:
        """Notes that the run has gone back to the version whose record is `held`."""
        if self._found and not self._schedulers:
            # The script may scale the rate before its next step, so that must be right already.
            if held:
                self._take_rates(held)
            else:
                self._rewind()
        self.note_move("rollback")

    def note_restore(self) -> None:
        """Notes that the script has loaded a checkpoint, so its schedulers need no replay."""
        self._cause = None

    def for_step(self, held: Record, in_step: bool) -> Record:
        """Catches the schedulers up if necessary, and returns the record for the coming step.

        `held` is the record of the version that this worker holds. `in_step` means that every
        worker takes part in every round.
        """
        if not self._found:
            self._find_schedulers()
        cause, self._cause = self._cause, None
        if cause == "check":
            self._check(held, in_step)
        elif cause and held:
            self._follow(held, cause)
            self._cause = "check"
        elif cause == "rollback" and self._schedulers:
            self._rewind()
        elif cause:
            paces = self._paces.values()
            if cause == "stale" and paces and all(p.age == 1 and not p.interval for p in paces):
                # This worker's only step has not counted.
                self._rewind()
            self._cause = "check"
        self._last = self._record(steps=1)
        return self._last

    def foresee(self) -> Record | None:
        """Returns what `for_step` would, and changes nothing. None if it would have to catch up."""
        if self._cause or not self._found:
            return None
        paces, self._paces = self._paces, copy.deepcopy(self._paces)
        try:
            return self._record(steps=1)
        finally:
            self._paces = paces

    def for_close(self) -> Record | None:
        """Returns a record to store when the worker leaves, or None if none is needed.

        A record is needed if the schedule has changed since the last step in a way that a worker
        which resumes the run could not predict.
        """
        if not self._found or self._cause not in (None, "check"):
            return None
        if len(self._schedulers) < len(self._paces):
            return None
        foreseen = [
            self._paces[key].interval == 1 and not isinstance(scheduler, ReduceLROnPlateau)
            for key, scheduler in self._schedulers.items()
        ]
        if foreseen and all(foreseen):
            return None
        return record if (record := self._record(steps=0)) != self._last else None

    def _find_schedulers(self) -> None:
        """Finds the schedulers through the garbage collector: an optimizer has no list of them."""
        self._found = True
        kinds = set(_subclasses(LRScheduler))
        found = [
            each
            for each in gc.get_referrers(*kinds)
            if type(each) in kinds and _groups_of(each) is self._optimizer.param_groups
        ]
        inner = {id(each) for outer in found for each in _tree(outer)[1:]}
        outermost = sorted((each for each in found if id(each) not in inner), key=_settings)
        for number, each in enumerate(outermost):
            key = f"{number}.{type(each).__name__}"
            self._schedulers[key], self._paces[key] = each, _Pace(_position(each))
        settings = repr([self._initial_rates, *map(_settings, outermost)])
        self._settings = float(zlib.crc32(settings.encode()))
        self._first_states = {
            key: [_numbers(each) for each in _tree(outer)]
            for key, outer in self._schedulers.items()
        }
        self._first_groups = [_numbers_in(group) for group in self._optimizer.param_groups]

    def _record(self, steps: int) -> Record:
        """Builds a record of the current positions, after counting `steps` more optimizer steps."""
        record: dict[str, float] = {}
        for key, scheduler in self._schedulers.items():
            pace = self._paces[key]
            pace.move_to(_position(scheduler))
            pace.age += steps
            record |= {f"{key}.{name}": value for name, value in vars(pace).items()}
            for name in _LEARNED if isinstance(scheduler, ReduceLROnPlateau) else ():
                if math.isfinite(value := getattr(scheduler, name)):
                    record[f"{key}.{name}"] = value
        rates = [rate_of(group) for group in self._optimizer.param_groups]
        if record or rates != self._initial_rates:
            record |= {f"lr.{number}": rate for number, rate in enumerate(rates)}
            record["settings"] = self._settings
        return record

    def _recorded(self, record: Record) -> dict[str, _Pace]:
        """Returns the paces that `record` holds for this worker's schedulers."""
        fields = [field.name for field in dataclasses.fields(_Pace)]
        return {
            key: _Pace(*(record[f"{key}.{name}"] for name in fields))
            for key in self._schedulers
            if all(f"{key}.{name}" in record for name in fields)
        }

    def _follow(self, record: Record, cause: str) -> None:
        """Moves the schedule to where it should be for the step after the one in `record`."""
        paces = self._recorded(record)
        for key, pace in paces.items():
            # A record from before a scheduler's first advance lacks the interval.
            (own := self._paces[key]).move_to(_position(self._schedulers[key]))
            pace.interval = pace.interval or own.interval
        if cause == "stale" and not any(pace.interval == 1 for pace in paces.values()):
            # No scheduler advances with every step, so an uncounted step has changed nothing.
            return
        if not self._schedulers:
            groups = zip(self._optimizer.param_groups, self._marks, strict=False)
            if all(g.get("lr") is mark and rate_of(g) == rate for g, (mark, rate) in groups):
                self._take_rates(record)
            return
        moves = {key: pace.stride if pace.is_due() else 0 for key, pace in paces.items()}
        for key, pace in paces.items():
            # The script has restored this scheduler itself, from a checkpoint that was saved after
            # the `scheduler.step()` that followed the recorded step.
            ahead = _position(self._schedulers[key]) - pace.position
            if cause == "start" and 0 < ahead <= pace.stride:
                moves[key] = ahead
        self._replay(record, paces, moves)

    def _check(self, record: Record, in_step: bool) -> None:
        """Corrects the schedule if the first step after a move guessed its position wrongly."""
        ours, theirs = self._recorded(self._last), self._recorded(record)
        moves = {key: _position(self._schedulers[key]) - ours[key].position for key in ours}
        if in_step and any(key in ours and ours[key] != theirs[key] for key in theirs):
            # The server kept the record of another worker, which has been in the run for longer.
            self._replay(record, theirs, moves)

    def _replay(self, record: Record, paces: dict[str, _Pace], moves: Record) -> None:
        """Moves each scheduler to its recorded position, and then advances it by `moves`."""
        schedulers = {key: self._schedulers[key] for key in paces}
        plateaus = {k for k, each in schedulers.items() if isinstance(each, ReduceLROnPlateau)}
        targets = {k: paces[k].position + (0 if k in plateaus else moves.get(k, 0)) for k in paces}
        self._paces |= paces
        if all(_position(schedulers[key]) == targets[key] for key in paces):
            return
        if any(_position(schedulers[key]) > paces[key].position for key in paces):
            self._rewind()
            self._paces |= paces
        for key, scheduler in schedulers.items():
            ahead = paces[key].position - _position(scheduler)
            if key in plateaus or ahead < 0:
                for each in _tree(scheduler):
                    each.last_epoch = getattr(each, "last_epoch", 0) + int(ahead)
            else:
                _step(scheduler, ahead)
            for name in _LEARNED if key in plateaus else ():
                kind = float if name == "best" else int
                setattr(
                    scheduler, name, kind(record.get(f"{key}.{name}", getattr(scheduler, name)))
                )
        self._take_rates(record)
        for key in schedulers.keys() - plateaus:
            _step(schedulers[key], moves.get(key, 0))

    def _take_rates(self, record: Record) -> None:
        """Adopts the recorded learning rates, unless the schedule's settings have changed."""
        if record.get("settings") == self._settings:
            for number, group in enumerate(self._optimizer.param_groups):
                _set(group, "lr", record.get(f"lr.{number}", rate_of(group)))

    def _rewind(self) -> None:
        """Resets the schedulers and group settings to their values at this worker's first step."""
        for key, outer in self._schedulers.items():
            for each, state in zip(_tree(outer), self._first_states[key], strict=True):
                vars(each).update(copy.deepcopy(state))
            self._paces[key] = _Pace(_position(outer))
        for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=False):
            for name, value in first.items():
                _set(group, name, value)


def rate_of(group: Mapping[str, Any], key: str = "lr") -> float:
    """Returns a group's learning rate, or 0 for an optimizer that chooses its own."""
    rate = group.get(key, group.get("lr"))
    return 0.0 if rate is None else float(rate)


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    for each in kind.__subclasses__():
        yield from _subclasses(each)


def _groups_of(scheduler: Any) -> object:
    return getattr(vars(scheduler).get("optimizer"), "param_groups", None)


def _tree(scheduler: Any) -> list[Any]:
    """Returns the scheduler, followed by all the schedulers nested inside it."""
    return [
        scheduler,
        *(e for child in getattr(scheduler, "_schedulers", ()) for e in _tree(child)),
    ]


def _position(scheduler: Any) -> float:
    # ChainedScheduler keeps no count of its own.
    return float(next((e.last_epoch for e in _tree(scheduler) if hasattr(e, "last_epoch")), 0))


def _step(scheduler: Any, times: float) -> None:
    # A scheduler warns unless this flag shows that the optimizer has stepped.
    scheduler.optimizer._opt_called = True
    for _ in range(int(times)):
        scheduler.step()


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float)


def _numbers(scheduler: Any) -> dict[str, Any]:
    return {k: copy.deepcopy(v) for k, v in vars(scheduler).items() if _is_numeric(v)}


def _numbers_in(group: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if _is_numeric(v) and k != "params"} | {
        "lr": rate_of(group)
    }


def _settings(scheduler: Any) -> str:
    """Describes a scheduler's type and numeric settings, leaving out its progress."""
    return repr(
        [
            (
                type(each).__name__,
                [(k, v) for k, v in _numbers(each).items() if k[0] != "_" and k not in _COUNTERS],
            )
            for each in _tree(scheduler)
        ]
    )


def _set(group: dict[str, Any], name: str, value: Any) -> None:
    if group.get(name) is None:
        return
    if isinstance(group[name], torch.Tensor):
        group[name].fill_(value)
    else:
        group[name] = value
