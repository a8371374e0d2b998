"""Makes the server's optimizer state look like the local optimizer's own.

The local optimizer is the script's torch.optim optimizer. Its wrappers, `Optimizer` and
`LocalSteps`, implement `state`, `state_dict` and `load_state_dict` with this module.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwire._torch import server_state, state_dict
from gradwire._torch.replica import Replica
from gradwire._torch.resume import Resume
from gradwire._torch.server_state import Fetched, Restore
from gradwire._torch.state_dict import LocalState, Saved, digest_of
from gradwire.errors import ConflictError
from gradwire.v1 import reduce_pb2


class RemoteState:
    """Caches the server's state in the local optimizer on demand, and sends back any edits."""

    def __init__(self, replica: Replica, resume: Resume) -> None:
        self._replica, self._resume, self._optimizer = replica, resume, replica.optimizer
        self._copy = LocalState(replica.optimizer)
        # The model version that the cached copy belongs to.
        self._version = replica.held.version

    @property
    def was_read(self) -> bool:
        """Whether a copy of the state has been fetched since the last step or load."""
        return self._copy.digest is not None

    def take_over(self, has_stepped: bool) -> None:
        """Treats any state that the optimizer built up before it was wrapped as a checkpoint."""
        if has_stepped:
            state = self._copy.read(self._replica.parameters())
            self._load(Saved(state, state_dict.steps_in(state)), before_wrap=True)
        self._copy.drop()

    def read(self) -> Any:
        """Fills the local optimizer's `state` with a copy of the server's, and returns it."""
        self._fetch(None)
        self._copy.move_to_devices(self._replica.parameters())
        return self._optimizer.state

    def forget(self) -> None:
        """Drops the cached copy, unless the script has edited it."""
        if not self._is_edited():
            self._copy.drop()

    def state_dict(
        self, seen_as: torch.optim.Optimizer, take: Callable[[Fetched], None]
    ) -> dict[str, Any]:
        """Returns the server's state in torch.optim's format, running the `state_dict` hooks.

        The hooks receive `seen_as` as their optimizer. If the state belongs to another version than
        the module holds, `take` is called to load that version's weights.
        """
        local, replica = self._optimizer, self._replica
        for before in local._optimizer_state_dict_pre_hooks.values():
            before(seen_as)
        self._fetch(take)
        saved = self._copy.to_state_dict(replica.parameters(), replica.held.steps, replica.digest())
        for after in local._optimizer_state_dict_post_hooks.values():
            changed = after(seen_as, saved)
            saved = saved if changed is None else changed
        return saved

    def load_state_dict(self, seen_as: torch.optim.Optimizer, given: dict[str, Any]) -> None:
        """Loads a saved state and its group settings. Hooks get `seen_as` as their optimizer."""
        local, replica = self._optimizer, self._replica
        metadata = getattr(given, "_metadata", {})
        given = dict(given) if isinstance(given, Mapping) else given
        for before in local._optimizer_load_state_dict_pre_hooks.values():
            changed = before(seen_as, given)
            given = given if changed is None else changed
        replica.refresh()
        saved = state_dict.from_state_dict(given, metadata, local, replica.parameters())
        earlier = [dict(group) for group in local.param_groups]
        try:
            loaded = state_dict.settings_of(given["param_groups"])
            for group, settings in zip(local.param_groups, loaded, strict=True):
                group.update(settings)
            self._load(saved)
        except BaseException:
            for group, settings in zip(local.param_groups, earlier, strict=True):
                group.clear()
                group.update(settings)
            raise
        self._copy.keep_own_entries(given, replica.parameters())
        for after in local._optimizer_load_state_dict_post_hooks.values():
            after(seen_as)

    def send_edits(self) -> None:
        """Sends what the script has changed in the copy, such as moments that it has reset."""
        replica = self._replica
        if not self.was_read:
            return
        replica.refresh()
        edited = self._copy.read(replica.parameters()) if self._is_edited() else None
        self._copy.drop()
        if edited is None:
            return
        replica.update_server()
        order = Restore(reduce_pb2.PHASE_UNSPECIFIED, self._version, state=edited)
        # Workers that edit the state after the same step are assumed to make the same edit, and it
        # is applied only once: the second worker may have read the first one's result.
        if not replica.restore(order, "edit").model:
            raise ConflictError(
                f"other workers have stepped model {replica.name!r} since this one read the "
                "optimizer's state, so this worker's edit of the state was not applied: repeat the "
                "edit while no other worker is stepping",
                "SETTINGS_CONFLICT",
            )

    def _is_edited(self) -> bool:
        replica = self._replica
        return any(replica.shards.gather("edits", self._copy.is_edited(replica.parameters())))

    def _fetch(self, take: Callable[[Fetched], None] | None) -> None:
        """Fetches the server's state, unless the cached copy is current or has been edited."""
        replica = self._replica
        self._resume.commit()
        replica.refresh()
        if self.was_read and self._version == replica.held.version:
            return
        if self.was_read and self._is_edited():
            return
        fetched = server_state.fetch(replica.shards, replica.held, with_weights=take is not None)
        if take and fetched.values:
            take(fetched)
        self._copy.fill(fetched.state, replica.parameters())
        self._version = fetched.model.version

    def _load(self, saved: Saved, before_wrap: bool = False) -> None:
        """Passes a loaded state on to `Resume`, noting whether the server already has it."""
        replica, resume, servers = self._replica, self._resume, self._copy.digest
        may_be_servers = not before_wrap and saved.steps in (None, replica.held.steps)
        if may_be_servers and servers is None and resume.starting and saved.steps:
            servers = digest_of(server_state.fetch(replica.shards, replica.held, False).state)
        is_servers = may_be_servers and servers == digest_of(saved.state)
        own = is_servers, is_servers and self._copy.is_unmodified_copy(saved.state)
        is_servers, is_copy = map(all, zip(*replica.shards.gather("load", own), strict=True))
        if is_copy:
            # Frameworks call `load_state_dict(state_dict())` as they set up, which changes nothing.
            pass
        elif is_servers and not (resume.has_unsent_weights or resume.holds_own_weights_of(saved)):
            resume.note_same_state(saved)
        else:
            resume.load_state(saved, before_wrap)
        self._copy.drop()
