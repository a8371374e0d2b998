"""What a team does differently when it joins a model, steps it and leaves it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradwire._services.membership import Membership
from gradwire._services.shards import Shards
from gradwire._services.together import Transfer
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import owner_of
from gradwire._tensors.rows import Rows
from gradwire._torch.step_call import StepCalls
from gradwire._torch.writes import VALUE
from gradwire._transport import messages
from gradwire._transport.interface import Divisible
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.progress import Progress
from gradwire.errors import Error
from gradwire.results import ModelInfo
from gradwire.v1 import reduce_pb2

_PATIENCE_AT_THE_END = 10.0


class TeamStepCalls(StepCalls):
    """Runs the leader's `Step` calls, each on a new stream, between the ranks' own transfers."""

    def run(
        self,
        header: reduce_pb2.StepHeader,
        held: ModelInfo,
        sent: Sequence[Divisible | Rows],
        values: Sequence[Divisible],
        weights: Assembly,
        write: UninterruptedWrite,
        progress: Progress,
    ) -> list[reduce_pb2.StepResponse]:
        def work(alone: Shards, own: Transfer) -> list[reduce_pb2.StepResponse]:
            with contextlib.closing(StepCalls(alone, 0, False)) as calls:
                nowhere = Assembly(own.into, len(alone))
                return calls.run(header, held, [], [], nowhere, UninterruptedWrite(None), False)

        written = {each.spec.name: each.spec.name.removeprefix(VALUE) for each in values}
        transfer = Transfer(
            [*sent, *values],
            weights.destination,
            self._encoding,
            progress,
            write,
            cut_as=lambda spec: written.get(spec.name) or owner_of(spec),
            residuals=self.residuals,
            version_of=lambda responses: responses[0].version_number,
        )
        return self._shards.together("step", work, transfer)

    def checksums(self) -> dict[int, int]:
        return {}


def joint_terms(
    team: Any, membership: Membership, weight: float, metrics: Mapping[str, Any] | None, bad: bool
) -> tuple[float, dict[str, float], bool]:
    """Returns a team's total weight, its mean metrics, and whether any rank's gradient is `bad`."""

    def own() -> Any:
        membership.check()
        terms = messages.contributor({}, weight, metrics)
        if not terms.weight >= 0:
            raise messages.invalid(f"the weight is {terms.weight}: give a number from 0 upward")
        return terms.weight, dict(terms.metrics), bad

    ranks = team.agree("step", own)
    means = {}
    for name in {name for _, theirs, _ in ranks for name in theirs}:
        terms = [(share, theirs[name]) for share, theirs, _ in ranks if share and name in theirs]
        if terms:
            means[name] = sum(share * value for share, value in terms) / sum(s for s, _ in terms)
    return sum(share for share, _, _ in ranks), means, any(each for _, _, each in ranks)


def agree_to_close(team: Shards, send_changes: bool, is_planned: bool) -> bool:
    """Waits for the other ranks to close too. Returns whether all of them would send changes.

    A rank that ends by itself must not wait for long, because the others may be waiting for it in
    one of the script's process groups. They cannot once it has destroyed those.
    """
    is_patient = is_planned or not torch.distributed.is_initialized()
    try:
        return all(team.gather("close", send_changes, None if is_patient else _PATIENCE_AT_THE_END))
    except Error:
        if is_planned and send_changes:
            raise
        return False


class TeamMembership(Membership):
    """One rank's Join calls. The team is a member only while those of all its ranks are open."""

    def __init__(self, team: Any, name: str, refresh: Callable[[int], None] | None) -> None:
        self._joins = []
        fields = {"worker": team.worker, "team": team.new_rank()}

        def join_if(is_own_turn: bool) -> None:
            if is_own_turn:
                Membership.__init__(self, team, name, "model", refresh, **fields)

        try:
            # The leader joins last, so that its first list of members has the team.
            team.agree("join", lambda: join_if(not team.leads))
            team.agree("join", lambda: join_if(team.leads))
        except BaseException:
            self.close()
            raise
