"""Turns the weights and the optimizer state that a script loads, in any order, into one restore.

A *restore* is the call that replaces weights and optimizer state on the server. `Trainee` and
`RemoteState` drive this module, as do hooks on the module's `load_state_dict` and forward pass.

A worker is *starting* until its first step. A checkpoint that it loads in that time replaces the
run on the server, unless other workers are training. In that case the worker *joins* their run: it
takes the server's weights, and discards what it loaded.

The script's *own weights* are those that the module had before the optimizer was wrapped.
Wrapping overwrites them with the server's weights, and keeps them in `Replica.values_before_wrap`.
"""

from __future__ import annotations

import torch

from gradwire._services import notices
from gradwire._services.membership import Membership
from gradwire._tensors.slots import Slot
from gradwire._torch import server_state
from gradwire._torch.replica import Replica
from gradwire._torch.schedule import Schedule
from gradwire._torch.server_state import Restore
from gradwire._torch.start_hooks import StartHooks
from gradwire._torch.state_dict import Saved
from gradwire._torch.writes import is_sent_every_step
from gradwire.errors import ConflictError
from gradwire.v1.reduce_pb2 import PHASE_STARTING, PHASE_UNSPECIFIED

# How many seconds a worker that joins a run waits for the other workers' writes to the weights.
PATIENCE = 30.0


class Resume:
    """Collects what the script loads, and decides when to send it and when to discard it."""

    def __init__(
        self,
        replica: Replica,
        schedule: Schedule,
        membership: Membership,
        module: torch.nn.Module,
        trains_alone: bool,
        in_step: bool,
    ) -> None:
        """Installs hooks on `module`, which stay until the first step or `close`.

        `trains_alone` means that the script steps the parameters itself, as with local steps.
        `in_step` means that every worker takes part in every round, on the same weights.
        """
        self._replica, self._schedule, self._membership = replica, schedule, membership
        self._trains_alone = trains_alone
        self._awaits_writes = in_step and not trains_alone
        self.starting = True
        # True once this worker has joined others' run. It then ignores loads until its first step.
        self._joined = False
        # True once the user has been told that a loaded checkpoint was discarded.
        self._told = False
        # True once the server has accepted this starting worker's weights, so that the run
        # continues from its checkpoint.
        self._restore_accepted = False
        # The optimizer state that was loaded last. It is kept until the next step, because the
        # script may load the matching weights afterwards.
        self._saved: Saved | None = None
        self._state_is_sent = True
        self._weights_loaded = False
        # While this is True, a change to the module counts as the script's setup rather than as
        # training, and `_choose_weights` must choose which weights to keep. A forward pass
        # clears it.
        self._undecided = replica.held.steps > 0 and not trains_alone
        # True if the module has run a forward pass since the last load.
        self._has_run = False
        self._roots = [
            module,
            replica.tensors.module,
            getattr(replica.tensors.module, "_orig_mod", None),
        ]
        self._hooks = StartHooks(module)
        self._hooks.call_after_load(self._after_load)
        if self._undecided:
            self._hooks.call_before_forward(self._before_forward)

    @property
    def has_unsent_weights(self) -> bool:
        return self._weights_loaded

    def steps(self) -> int:
        """Returns the step count that the run will continue from."""
        if self._weights_loaded:
            self._choose_weights()
        if self._saved and not self.starting:
            self.commit()
        if not self._state_is_sent or self._weights_loaded:
            return self._steps_of(self._saved, new_weights=bool(self._changed()))
        return self._replica.held.steps

    def holds_own_weights_of(self, saved: Saved) -> bool:
        """Returns whether `saved` matches the script's own weights, but not the current ones."""
        return (
            bool(self._replica.values_before_wrap)
            and saved.weights
            == self._replica.digest(self._replica.values_before_wrap)
            != self._replica.digest()
        )

    def note_same_state(self, saved: Saved) -> None:
        """Notes a loaded state that the server already has. Its weights may be loaded next."""
        self._saved = saved
        self._expect_weights()

    def load_state(self, saved: Saved, before_wrap: bool = False) -> None:
        """Takes an optimizer state that the script has loaded, and sends, defers or discards it.

        `before_wrap` means that the optimizer already had this state when it was wrapped.
        """
        replica = self._replica
        if self.starting and (self._joined or self.others_train()):
            self._adopt_running_state(loaded_state=saved)
            return
        self._saved, self._state_is_sent = saved, False
        self._schedule.note_restore()
        self._expect_weights()
        if self.starting:
            self._has_run = False
            self._hooks.call_before_forward(self._before_forward)
            if not self._has_new_weights() and saved.weights != replica.digest():
                own = (
                    bool(replica.values_before_wrap)
                    if before_wrap
                    else self.holds_own_weights_of(saved)
                )
                if own or (replica.is_of_earlier_run and not self._restore_accepted):
                    # This state does not belong to the server's weights. It belongs to the script's
                    # own, or to weights that the script loads next, so nothing is sent yet.
                    if own or saved.weights is None:
                        self._take_back_own_weights()
                    return
        self.commit()

    def commit(self) -> bool:
        """Sends whatever the script has loaded to the server.

        Returns False if this worker joined others' run instead, and that changed its parameters.
        """
        if self.starting and not self._choose_weights():
            return False
        if self._joined and self.starting:
            return True
        if not (self._weights_loaded or (self._saved and not (self.starting and self._has_run))):
            return True
        try:
            return self._send()
        except BaseException:
            # A checkpoint that the server refuses must not be tried again with every call.
            self._saved, self._state_is_sent = None, True
            raise

    def commit_state(self) -> None:
        """Commits if an optimizer state has been loaded.

        Weights that were loaded without a state wait until training begins, because the script may
        only want to evaluate them.
        """
        # With local steps the weights cannot wait, because those steps would change them first.
        if self._saved or (self._weights_loaded and self._trains_alone):
            self.commit()

    def note_step(self) -> None:
        """Notes that a step is being sent, which ends the starting phase."""
        self._saved, self._weights_loaded = None, False
        self.starting = False
        self.close()

    def close(self) -> None:
        self._hooks.remove()
        self._replica.values_before_wrap = {}

    def _expect_weights(self) -> None:
        """In mid-run, sends the state's weights when they are loaded, before any local step."""
        if self._trains_alone and not self.starting:
            self._hooks.remove()
            self._hooks.call_after_load(self._after_load_in_run)

    def _after_load_in_run(self, module: torch.nn.Module) -> None:
        if any(module is root for root in self._roots):
            self.commit()

    def _after_load(self, module: torch.nn.Module) -> None:
        """Runs after `load_state_dict` has loaded the module or any of its submodules."""
        self._weights_loaded = self._undecided = True
        self._has_run = False
        self._hooks.call_before_forward(self._before_forward)
        if any(module is root for root in self._roots):
            self._choose_weights()
            self.commit_state()

    def _before_forward(self, _: torch.nn.Module) -> None:
        """Runs before a forward pass. From then on, changes to the weights count as training."""
        if not self._has_run:
            self._choose_weights()
            self._undecided = False
            self.commit_state()
        if self._weights_loaded and torch.is_grad_enabled():
            self.commit()
        if not self._weights_loaded:
            self._hooks.remove_from_forward()
        if not self._has_run:
            self._has_run = True
            self._take_others_writes()

    def _take_others_writes(self) -> None:
        """Applies changes, such as clamping, that other workers have made to the held version."""
        replica = self._replica
        if not (self._awaits_writes and replica.held.steps):
            return
        if replica.shards.gather("members", len(self._membership.members))[0] > 1:
            replica.refresh()
            foreign = replica.foreign_parameter_ids()
            # If the module has another optimizer, the others may be waiting in that one's round.
            is_shared = any(id(slot.value) in foreign for slot in replica.slots.values())
            writes = server_state.fetch_writes(
                replica.shards, replica.held, 0 if is_shared else PATIENCE
            )
            for name, values in writes.items():
                if name in replica.slots and id(replica.slots[name].value) not in foreign:
                    replica.tensors.set(name, values)

    def _choose_weights(self) -> bool:
        """Chooses the weights for the next gradient, the script's or the run's, and loads them.

        Returns False if this worker joined others' run, and that changed its parameters.
        """
        if not self._undecided:
            return True
        if self._weights_loaded or (not self._trains_alone and self._changed()):
            if self._joined or self.others_train():
                return self._adopt_running_state()
            if self._weights_loaded:
                self._take_back_own_weights()
        return True

    def _send(self) -> bool:
        """Sends the loaded state and changed weights as one restore. Returns like `commit`."""
        replica, saved = self._replica, self._saved
        replica.update_server()
        changed = self._changed() if self.starting or self._looks_restored() else []
        if not changed and (self._state_is_sent or not saved):
            self._weights_loaded = False
            return True
        if saved and self.starting and not self._restore_accepted:
            self._check_belongs(saved)
        buffers = [
            s for s in replica.slots.values() if is_sent_every_step(s) and not s.spec.alias_of
        ]
        values = changed + buffers if changed or self._weights_loaded else []
        order = Restore(
            PHASE_STARTING if self.starting and not self._restore_accepted else PHASE_UNSPECIFIED,
            replica.held.version,
            values,
            # Weights that were loaded without a state get an empty optimizer state, as they would
            # in single-process training.
            state=saved.state if saved else {},
            steps=self._steps_of(saved, bool(changed)) if self.starting or changed else None,
        )
        before = replica.held
        restored = replica.restore_checkpoint(order)
        if not (restored.model or restored.others_training) and order.phase == PHASE_STARTING:
            # The model has a newer version, but no other worker is training any more. Any tensor
            # may differ, so send them all, whatever the server's version.
            order.expected, order.values = None, list(replica.slots.values())
            restored = replica.restore_checkpoint(order)
        if restored.model:
            if self.starting:
                notices.note_restored(before, restored.model)
            self._state_is_sent, self._weights_loaded = True, False
            self._schedule.note_restore()
            if order.values and self.starting:
                self._restore_accepted = True
                self._membership._note_training()
            return True
        if self.starting:
            return self._adopt_running_state(saved)
        raise ConflictError(
            f"model {replica.name!r} has moved on from version {replica.held.version.number}, so "
            "the checkpoint was not restored: load it on every worker after the same step, or call "
            "pull first",
            "SETTINGS_CONFLICT",
        )

    def _adopt_running_state(self, loaded_state: Saved | None = None) -> bool:
        """Discards what the script has loaded, and takes the weights of the run in progress.

        Returns False if that changed the module's parameters.
        """
        replica = self._replica
        loaded_state = loaded_state or self._saved
        self._joined = self._state_is_sent = True
        self._saved, self._weights_loaded = None, False
        self._membership._note_training()
        before = replica.digest()
        buffers = {k: s.value.clone() for k, s in replica.slots.items() if is_sent_every_step(s)}
        changed = self._changed() or any(map(replica.writes.was_assigned, replica.slots.values()))
        replica.load(have=None if changed else replica.held.version)
        same = replica.digest() == before
        if same and replica.held.steps == (loaded_state.steps if loaded_state else None):
            # Another worker has restored the same checkpoint. Keep this worker's buffers, which a
            # forward pass may have updated since the load.
            for name, values in buffers.items():
                replica.tensors.set(name, values)
        self._schedule.note_move("start")
        steps = loaded_state.steps if loaded_state else None
        is_current = same and (bool(changed) if steps is None else steps == replica.held.steps)
        if not (is_current or self._told):
            self._told = True
            notices.note_joined(replica.held)
        return same

    def others_train(self) -> bool:
        replica = self._replica
        return not self._restore_accepted and server_state.others_train(
            replica.shards, replica.name
        )

    def _changed(self) -> list[Slot]:
        """Returns the tensors that the script has changed.

        Parameters of another wrapped optimizer are left out, because its own loads change them.
        """
        self._replica.refresh()
        foreign = self._replica.foreign_parameter_ids()
        return [slot for slot in self._replica.written() if id(slot.value) not in foreign]

    def _has_new_weights(self) -> bool:
        """Returns whether the script has put weights in the module since wrapping the optimizer."""
        replica = self._replica
        trained = replica.trained()
        return any(map(replica.writes.was_assigned, trained)) or bool(replica.writes.find(trained))

    def _looks_restored(self) -> bool:
        """Returns whether, in mid-run, the script seems to have loaded a checkpoint's weights."""
        replica = self._replica
        if self._saved and self._saved.weights:
            return self._saved.weights == replica.digest()
        return looks_loaded(replica) and not self._trains_alone

    def _steps_of(self, saved: Saved | None, new_weights: bool) -> int:
        if saved and saved.steps is not None:
            return saved.steps
        return 0 if new_weights else self._replica.held.steps

    def _take_back_own_weights(self) -> None:
        """Puts the script's own weights back, except in tensors that it has changed since."""
        replica = self._replica
        if not (replica.is_of_earlier_run or self._saved):
            # Keep the initial weights that were pushed for this run.
            return
        replica.refresh()
        foreign = replica.foreign_parameter_ids()
        written = {slot.spec.name for slot in replica.written()}
        for name, values in replica.values_before_wrap.items():
            slot = replica.slots.get(name)
            if not slot or name in written or id(slot.value) in foreign:
                continue
            # Extra state has no version counter, so any load counts as having assigned it.
            is_extra = replica.tensors.is_extra(name)
            if not (self._weights_loaded if is_extra else replica.writes.was_assigned(slot)):
                replica.tensors.set(name, values)

    def _check_belongs(self, saved: Saved) -> None:
        """Raises if the loaded state was saved with different weights from the server's."""
        replica = self._replica
        if (
            replica.held.steps
            and saved.weights not in (None, replica.digest())
            and not self._has_new_weights()
        ):
            raise ConflictError(
                f"the loaded optimizer state was saved with other weights than model "
                f"{replica.name!r} has at step {replica.held.steps}: load the module's state from "
                "the same checkpoint too, or load neither to continue from the server's state",
                "SETTINGS_CONFLICT",
            )


def looks_loaded(replica: Replica) -> bool:
    """Returns whether the script seems to have loaded a checkpoint into the module.

    That is so if every trained parameter has been assigned to, and the script has not written to
    any of them between earlier steps.
    """
    trained, writes = replica.trained(), replica.writes
    return all(map(writes.was_assigned, trained)) and not any(
        s.spec.name in writes.written_between_steps for s in trained
    )
