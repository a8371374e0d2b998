"""The optimizer state of a worker that steps for itself, with the interface of `RemoteState`.

The state is the local optimizer's own. What a script loads before its first step goes through
`Resume`, so that it follows the same rules as when the server steps.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwire._torch.resume import Resume
from gradwire._torch.server_state import Fetched, State
from gradwire._torch.state_dict import Saved, digest_of, steps_in
from gradwire._torch.workers.replica import WorkerReplica


class OwnState:
    """Reads and loads the local optimizer's state, and tells `Resume` of checkpoints."""

    def __init__(self, replica: WorkerReplica, resume: Resume) -> None:
        self._replica, self._resume, self._packer = replica, resume, replica.packer
        # Whether the script has read the state since the last step.
        self.was_read = False

    def take_over(self, has_stepped: bool) -> None:
        """Treats any state that the optimizer built up before it was wrapped as a checkpoint."""
        state, self._replica.state_before_wrap = self._replica.state_before_wrap, {}
        if has_stepped:
            self._resume.load_state(Saved(state, _steps_in(state)), before_wrap=True)

    def read(self) -> Any:
        self.was_read = True
        return self._replica.optimizer.state

    def forget(self) -> None:
        """Drops the state, which the run's copy replaces when the optimizer is wrapped again."""
        self._replica.await_copy()
        self._packer.unpack({})

    def send_edits(self) -> None:
        self.was_read = False

    def state_dict(
        self, seen_as: torch.optim.Optimizer, take: Callable[[Fetched], None]
    ) -> dict[str, Any]:
        self._resume.commit()
        saved: Any = collections.OrderedDict(self._packer.state_dict())
        saved._metadata = {"steps": self._replica.held.steps, "weights": self._replica.digest()}
        return saved  # type: ignore[no-any-return]

    def load_state_dict(self, seen_as: torch.optim.Optimizer, given: dict[str, Any]) -> None:
        replica, resume = self._replica, self._resume
        metadata: Mapping[str, Any] = getattr(given, "_metadata", {})
        before = self._packer.pack()
        with replica.changing():
            self._packer.load_state_dict(given)
            state = self._packer.pack()
            saved = Saved(state, metadata.get("steps", _steps_in(state)), metadata.get("weights"))
            if not resume.starting:
                # Every worker loads the same file after the same step, so the run simply goes on.
                steps = replica.held.steps if saved.steps is None else saved.steps
                replica.held = dataclasses.replace(replica.held, steps=steps)
                return
        is_same_step = saved.steps in (None, replica.held.steps)
        is_same = is_same_step and digest_of(state) == digest_of(before)
        is_same = all(replica.shards.gather("load", is_same))
        if is_same and not (resume.has_unsent_weights or resume.holds_own_weights_of(saved)):
            # Frameworks call `load_state_dict(state_dict())` as they set up, which changes nothing.
            if saved.weights != replica.digest():
                resume.note_same_state(saved)
        else:
            resume.load_state(saved)


def _steps_in(state: State) -> int | None:
    return steps_in({f"step/{name}": v for name, v in state.items() if name.endswith("/step")})
