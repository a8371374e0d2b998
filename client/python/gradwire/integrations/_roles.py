"""Decides, with no process group, which rank a worker has and which worker is the main one.

A worker holds a role by being the member of an all-reduce group that is named after the role. The
server ends the membership when the worker dies, and that frees the role.
"""

from __future__ import annotations

import logging
import random
import time

from gradwire import Client, Membership

_PAUSE = 0.2
_log = logging.getLogger("gradwire")


class Roles:
    """One worker's rank, and its claim to be the worker that writes checkpoints."""

    def __init__(self, client: Client, run: str, workers: int, preferred: int) -> None:
        """Claims the rank `preferred`, or else the lowest free one. Waits if none is free."""
        self._client, self._prefix = client, f"{run}."
        self._main: Membership | None = None
        # The workers of the last round, or an empty list if this worker took no part in it.
        self._round: list[str] = []
        ranks, waited = sorted(range(workers), key=lambda rank: rank != preferred), False
        while True:
            holders = self._holders()
            free = [rank for rank in ranks if not holders.get(f"rank-{rank}")]
            if free and self._claim(free[0]):
                break
            if not (free or waited):
                waited = True
                _log.warning(f"gradwire: all {workers} ranks of {run!r} are taken: waiting for one")
            # The pause is random, so that two workers that wanted the same rank do not meet again.
            time.sleep(random.SystemRandom().uniform(0, 2 * _PAUSE))
        self.is_main = self.rank == 0 and not (waited or holders.get("main"))
        if self.is_main:
            self._main = client.join(f"{self._prefix}main")

    def follow(self, workers: list[str]) -> None:
        """Elects a main worker if a round's `workers` do not include one.

        Every worker of the round gets the same list. A new main worker joins its group before it
        contributes again, so that a worker that joins the next round finds it there.
        """
        own = self._client.worker
        if own not in workers:
            self._round, self.is_main = [], False
            return
        if workers != self._round and not (self._round and self.is_main):
            if any(each != own and each in workers for each in self._holders().get("main", [])):
                self._resign()
            elif workers[0] == own:
                self._main = self._client.join(f"{self._prefix}main")
        self._round, self.is_main = workers, self._main is not None

    def rival_in(self, workers: list[str]) -> str | None:
        """Returns a worker that has this rank too and keeps it, given the last round's `workers`.

        A worker that was frozen or cut off joins its group again, even if a spare is there by then.
        """
        holders = self._rank.members
        keeper = next((each for each in workers if each in holders), None)
        return None if keeper == self._client.worker else keeper

    def close(self) -> None:
        """Frees the roles. `is_main` keeps its value, for what the script saves after training."""
        self._resign()
        self._rank.close()

    def _claim(self, rank: int) -> bool:
        self.rank, self._rank = rank, self._client.join(f"{self._prefix}rank-{rank}")
        if len(self._rank.members) > 1:
            self._rank.close()
        return self._rank.active

    def _resign(self) -> None:
        if self._main:
            self._main.close()
        self._main = None

    def _holders(self) -> dict[str, list[str]]:
        return {
            group.name.partition("@")[0].removeprefix(self._prefix): group.members
            for group in self._client.status().groups
            if group.name.startswith(self._prefix)
        }
