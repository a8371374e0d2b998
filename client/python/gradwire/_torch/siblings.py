"""Brings a new worker into step with the others, if its module has several wrapped optimizers.

Each of those *siblings* trains a model of its own on the server, and the other workers may be
waiting for this one in the round of any of them. If it waited for them in another round, nobody
could go on. So it fills its seats without gradients, until they wait in the round that it is in.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Protocol

from gradwire._services import reports
from gradwire._services.shards import Shards
from gradwire._torch.replica import Replica
from gradwire._torch.resume import PATIENCE, Resume
from gradwire.results import Outcome, StepResult

# No call waits on several models at once, so the server's status is read this often.
_POLL = 0.02
_BEHIND = Outcome.STALE, Outcome.LATE


class Sibling(Protocol):
    """What this module uses of a `Trainee`."""

    replica: Replica
    resume: Resume
    synchronous: bool
    has_missed_step: bool

    def step_without_gradient(self) -> Outcome: ...


def first_step(
    own: Sibling, trainees: Iterable[Sibling], step: Callable[[], StepResult]
) -> StepResult:
    """Takes `own`'s first step with `step`, or without its gradient if the others have moved on."""
    ours = _tensor_ids(own)
    siblings = {
        each.replica.name: each
        for each in trainees
        if each is not own and each.synchronous and not ours.isdisjoint(_tensor_ids(each))
    }
    if not (own.synchronous and siblings):
        return step()
    if _await_own_round(own, siblings) and (result := step()).outcome not in _BEHIND:
        return result
    for each in siblings.values():
        each.has_missed_step = True
    return miss_step(own)


def miss_step(trainee: Sibling) -> StepResult:
    """Takes a step without the gradient, which was computed on outdated weights."""
    trainee.has_missed_step = False
    _fill_seat(trainee)
    reason = "the gradient was computed before this worker had caught up with the others"
    return StepResult(outcome=Outcome.STALE, reason=reason, model=trainee.replica.held, round=None)


def _await_own_round(own: Sibling, siblings: dict[str, Sibling]) -> bool:
    """Waits until the others need this worker. Returns False if a sibling's round came first."""
    name, deadline = own.replica.name, time.monotonic() + PATIENCE

    def models_awaiting(shards: Shards) -> list[str]:
        return [*reports.models_awaiting(shards)] if time.monotonic() < deadline else [name]

    while own.resume.others_train():
        if name in (awaiting := own.replica.shards.lead("rounds", models_awaiting)):
            break
        if due := sorted(siblings.keys() & awaiting):
            own.has_missed_step = True
            for other in due:
                _fill_seat(siblings[other])
            return False
        time.sleep(_POLL)
    return True


def _fill_seat(trainee: Sibling) -> None:
    """Catches up with the other workers, and goes through their round with weight 0."""
    while trainee.step_without_gradient() in _BEHIND:
        pass


def _tensor_ids(trainee: Sibling) -> set[int]:
    return {id(slot.value) for slot in trainee.replica.slots.values()}
