"""A `Replica` for a worker that steps for itself: its module and optimizer are the run's state."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash

from gradwire._services import configure, merge_shards, notices
from gradwire._services.options import TrainingOptions
from gradwire._services.shards import Shards
from gradwire._services.together import Errand, Transfer
from gradwire._tensors.placement import owner_of
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import TorchSlot, host_copies
from gradwire._torch import param_groups, server_state
from gradwire._torch.digest import sums_of_bits
from gradwire._torch.replica import Replica
from gradwire._torch.server_state import Restore, Restored
from gradwire._torch.workers.packing import Packer
from gradwire._transport.interrupts import DeferSignals
from gradwire.errors import ConflictError, Error, NotFoundError
from gradwire.results import ModelInfo
from gradwire.v1 import reduce_pb2

# How many seconds a refresh waits for the step in progress. The server asks again after that.
_PATIENCE = 2.0
# How many seconds a rank whose optimizer has raised waits to hear the same from the others.
_PATIENCE_WITH_RANKS = 10.0
# A round's timeout may be too short for the model and its state to travel, so the wait for a copy
# lasts at least this many seconds.
_LEAST_WAIT = 600.0
_ATTEMPTS_TO_LOAD = 5


class WorkerReplica(Replica):
    """Loads the weights and the optimizer's state together, and sends them when the server asks.

    They are sent from another thread, while the script computes its next gradient. Whatever changes
    them therefore does so inside `changing`. The script itself may swap in other weights for a
    while, such as a moving average, so a refresh first checks that they are those of the last step.
    """

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
        synced: dict[str, torch.Tensor],
    ) -> None:
        """`synced` has the run's values of any parameters that the script moves between steps."""
        self._synced, self._changed = synced, threading.Condition()
        has_stepped = param_groups.has_stepped(optimizer)
        self.packer = Packer(optimizer, has_stepped)
        self.state_before_wrap = self.packer.pack() if has_stepped else {}
        # The numbers of the versions that this worker last loaded and last sent, and when it sent.
        self._loaded, self.sent, self._sent_at = 0, 0, 0.0
        # The tensors that the optimizer does not step, and that the script has changed.
        self._written: set[str] = set()
        # The sums of the trained parameters as a step last had them. If empty, any values will do.
        self._sums: dict[str, int] = {}
        # The parameters that the script has changed for good between two steps, as by clamping.
        self._rewritten: set[str] = set()
        self._has_held_back = False
        self._failure: Exception | None = None
        # A team sends its copy on the script's thread, while it waits for the server.
        self.errand = Errand(self._is_copy_due, self._try_to_send_copy) if shards.is_team else None
        super().__init__(shards, name, module, optimizer, options, masks_writes=False)

    @property
    def is_ahead(self) -> bool:
        """Whether this worker has stepped since its last load, so that the server may be behind."""
        return self.held.version.number > self._loaded

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self._changed:
            try:
                yield
            finally:
                self._changed.notify_all()

    def checksum(self) -> int:
        """Returns a checksum of the trained parameters, however sharded, and the step count.

        Call it as a step begins. Whatever the script has changed is then part of the run.
        """
        slots = self.trained()
        sums_now = _sums_of({each.spec.name: self._of_run(each).value for each in slots})
        self._rewritten |= self._changed_in(sums_now)
        self._sums, own = {} if self._synced else sums_now, list(sums_now.values())
        if self.shards.is_team:
            is_first = self.shards.is_first_replica
            own = [total * is_first(s.spec.name) for total, s in zip(own, slots, strict=True)]
        ranks = zip(slots, *self.shards.gather("checksum", own), strict=True)
        sums = [sum(parts) % 256**slot.value.real.itemsize for slot, *parts in ranks]
        return xxhash.xxh3_64_intdigest(repr([self.held.steps, sums]).encode())

    def note_stepped(self) -> None:
        """Remembers the weights that a step has left. With local steps, `synced` has them."""
        self._sums = {} if self._synced else _sums_of(self._trained_values())

    def accept_weights(self) -> None:
        """Lets a refresh send the weights as they are, until the next step."""
        self._sums = {}

    def has_swapped_weights(self) -> bool:
        """Returns whether the script has changed parameters that it leaves alone as a rule."""
        own = bool(self._sums and self._changed_in(_sums_of(self._trained_values())))
        return any(self.shards.gather("swapped", own))

    def check_can_refresh(self) -> None:
        """Raises if a call of the script's would wait in vain for this worker's copy."""
        with self._changed:
            is_due = self.is_ahead and self.sent < self.held.version.number and not self.errand
            if is_due and self.has_swapped_weights():
                raise ConflictError(
                    f"the script has changed the weights of model {self.name!r} since its last "
                    "step, and they may not be meant to stay: take the checkpoint before you "
                    "change them, or after you have put them back"
                )

    def _trained_values(self) -> dict[str, torch.Tensor]:
        return {slot.spec.name: slot.value for slot in self.trained()}

    def _changed_in(self, sums: Mapping[str, int]) -> set[str]:
        before = self._sums
        return {
            name for name, now in sums.items() if before.get(name, now) != now
        } - self._rewritten

    def await_copy(self, retry: bool = True) -> list[ModelInfo]:
        """Waits until each shard's copy is as new as any worker's. This one may send it."""

        def check() -> None:
            if failure := self._failure:
                raise failure

        # The script waits here, so no later step can show which weights it means to keep.
        self.accept_weights()
        self._failure = None
        holds = 0 if self.torn else self.held.version.number
        wait = max(self._options.get("timeout") or 0, _LEAST_WAIT)
        return self.shards.together(
            "copy",
            lambda alone, _: server_state.await_copy(alone, self.name, holds, wait, check, retry),
            Transfer(errand=self.errand),
        )

    def save_failed_step(self) -> None:
        """Keeps the earlier steps from being lost, after the optimizer has raised in a step.

        The server takes its copy from a worker that got through the step. If there is none, it asks
        this one, and the run goes on from what the optimizer has left, as one process would.
        """
        try:
            self.shards.gather("failed step", None, _PATIENCE_WITH_RANKS)
            self.torn = False
            self.await_copy(retry=False)
            self._loaded = self.held.version.number
        except Exception as error:
            notices.note_unrefreshed(self.held, error)
        finally:
            with self.changing():
                self.torn = True

    def send_copy(self, wanted: int) -> None:
        """Refreshes the server's copy, once this worker holds version `wanted` or a later one."""
        if self.errand:
            return self.errand.ask(wanted)
        with self._changed:
            self._changed.wait_for(lambda: self._holds(wanted), _PATIENCE)
            if self._is_copy_due(wanted):
                self._try_to_send_copy(wanted)

    def _holds(self, wanted: int) -> bool:
        return not self.torn and self.held.version.number >= wanted

    def _is_copy_due(self, wanted: int) -> bool:
        # Every shard asks for the copy, and one refresh goes to all of them. A request that comes
        # just after a refresh has therefore been answered already.
        was_sent = wanted <= self.sent and time.monotonic() - self._sent_at < 1
        return self._holds(wanted) and not was_sent

    def _try_to_send_copy(self, _wanted: int) -> None:
        try:
            self._send_copy()
        except Exception as error:
            if str(error) != str(self._failure):
                notices.note_unrefreshed(self.held, error)
            self._failure = error

    def load(self, replaced: dict[str, torch.Tensor] | None = None, **fields: Any) -> bool:
        before = self.held if self.is_ahead and not self.torn else None
        attempts, mixed_steps = _ATTEMPTS_TO_LOAD, []
        while True:
            attempts -= 1
            # The push that creates the model may not have reached every shard. The pull waits.
            with contextlib.suppress(*() if self.held.id else [NotFoundError]):
                if merge_shards.mix_steps(parts := self.await_copy()):
                    mixed_steps = [part.steps for part in parts]
            try:
                with self.changing():
                    # A shard's crash loses no step here, so it is no reason to roll back.
                    loaded = super().load(replaced, reunite=None, **fields)
                    self._load_state(before, is_last_attempt=not attempts)
            except ConflictError as error:
                # Shards differ for as long as a worker is refreshing them.
                if error.reason != "SHARDS_DIFFER" or not attempts:
                    raise
            else:
                if mixed_steps:
                    notices.note_mixed_copy(self.held, mixed_steps)
                return loaded

    def update_server(self) -> None:
        # Inspecting the module may replace the slots that a refresh is reading.
        with self.changing():
            super().update_server()

    def restore_checkpoint(self, order: Restore) -> Restored:
        with self.changing():
            if (restored := super().restore_checkpoint(order)).model:
                self._note_loaded()
                self.packer.unpack(order.state or {})
        return restored

    def start(self, is_first: bool) -> None:
        super().start(is_first)
        self._note_loaded()

    def put_back(self) -> None:
        super().put_back()
        self.packer.unpack(self.state_before_wrap)

    def _load_state(self, before: ModelInfo | None, is_last_attempt: bool) -> None:
        """Loads the state that goes with the weights. `before` is this worker's own last step."""
        self.torn, self._loaded = True, self.held.version.number
        try:
            fetched = server_state.fetch(self.shards, self.held, with_weights=True)
        except ConflictError as error:
            # After a refresh that was cut short, only some shards may have any state.
            if error.reason == "SHARDS_DIFFER" and is_last_attempt:
                notices.note_lost_state(self.held)
            elif error.reason != "NOT_CONFIGURED":
                raise
            fetched = server_state.Fetched(self.held, {}, {})
        with DeferSignals():
            if fetched.values:
                self.take(fetched.model, fetched.values)
            # As when the server steps, a push changes neither the state nor the step count.
            if before and fetched.pushed_since:
                self.held = dataclasses.replace(
                    self.held, steps=before.steps, schedule=before.schedule
                )
            else:
                self.packer.unpack(fetched.state)
            self._note_loaded()
            self.torn = False

    def _note_loaded(self) -> None:
        self._loaded, self._sums = self.held.version.number, {}
        self.keep_buffers()

    def _send_copy(self) -> None:
        held, slots = self.held, list(self.slots.values())
        # The script runs meanwhile, so only a copy can be checked and then sent unchanged.
        copies = host_copies(self._trained_values()) if self._sums and not self.errand else {}
        if self._changed_in(_sums_of(copies)):
            return self._hold_back()
        others = (slot for slot in slots if slot.spec.name not in self.stepped)
        self._written.update(slot.spec.name for slot in self.writes.find(others))
        changes = {*self.stepped, *self._written}
        layout = {slot.spec.name: slot.spec for slot in slots}
        whole = layout != self._layout
        values = [
            self._of_run(slot, copies)
            for slot in slots
            if whole or slot.spec.is_buffer or owner_of(slot.spec) in changes
        ]
        order = Restore(
            reduce_pb2.PHASE_UNSPECIFIED,
            values=values,
            whole=whole,
            state=self.packer.pack(),
            steps=held.steps,
            schedule=held.schedule,
            refreshes=held.version.number,
        )
        model = server_state.restore(self.shards, self.name, order, retry=False).model
        if model and model.version.number == held.version.number:
            self.sent, self._sent_at, self._layout = held.version.number, time.monotonic(), layout

    def _hold_back(self) -> None:
        """Leaves a request for a refresh unanswered. The server asks again."""
        if not self._has_held_back:
            self._has_held_back = True
            cause = Error(
                "the script has changed the weights since its last step, so the copy waits until "
                "they are put back, or for the next `step` or `close`"
            )
            notices.note_unrefreshed(self.held, cause)

    def _of_run(self, slot: Slot, copies: Mapping[str, torch.Tensor] | None = None) -> Slot:
        """Returns the slot, or one that has the run's value if the script has moved it since."""
        name = owner_of(slot.spec)
        value = (copies or self._synced).get(name, self.buffers.get(name))
        if value is None or (value.shape, value.dtype) != (slot.value.shape, slot.value.dtype):
            return slot
        synced = TorchSlot(slot.spec.name, value)
        synced.spec = slot.spec
        return synced

    def _settings(self) -> list[reduce_pb2.ParameterGroup]:
        return [reduce_pb2.ParameterGroup() for _ in self.optimizer.param_groups]

    def _training(self) -> reduce_pb2.Training:
        training = configure.training_of(self._options, [])
        training.worker_optimizer = type(self.optimizer).__name__
        training.sparse_steps = False
        return training

    def _send_layout(self) -> None:
        """The server learns of new tensors from the next refresh."""


def _sums_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    return dict(zip(tensors, sums_of_bits(list(tensors.values())), strict=True))
