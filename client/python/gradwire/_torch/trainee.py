"""One worker's part in training one model: the logic behind both `Optimizer` and `LocalSteps`.

A *write* is a change that the script makes to the weights outside the optimizer, such as clamping.
The *local optimizer* is the script's own torch.optim optimizer.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from gradwire._services import configure, merge_shards, notices
from gradwire._services.membership import Membership
from gradwire._services.options import TrainingOptions
from gradwire._services.shards import Shards
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import gradient_of, host_copy
from gradwire._torch import param_groups
from gradwire._torch.remote_state import RemoteState
from gradwire._torch.replica import Replica
from gradwire._torch.resume import Resume, looks_loaded
from gradwire._torch.schedule import Schedule
from gradwire._torch.server_state import Fetched, Restore
from gradwire._torch.step_call import StepCalls
from gradwire._torch.writes import is_sent_every_step
from gradwire._transport import messages, process
from gradwire._transport.finalizer import finalizer, is_collecting
from gradwire._transport.interface import Divisible
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.progress import Progress
from gradwire.errors import Error
from gradwire.results import ModelInfo, Outcome, StepResult
from gradwire.v1 import reduce_pb2

_open: weakref.WeakSet[Trainee] = weakref.WeakSet()


class Trainee:
    """Runs a worker's steps, and coordinates its weights, optimizer state and schedule.

    The constructor joins the model, creates it on the server or loads it, and configures it.
    """

    # True if the script steps the parameters itself between exchanges, as with local steps.
    _trains_alone = False
    # True if the trainee has started, is not closed, and is not in the middle of an exchange.
    _idle = False

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
    ) -> None:
        if unknown := options.keys() - TrainingOptions.__annotations__:
            known = ", ".join(TrainingOptions.__annotations__)
            raise TypeError(f"there is no keyword {min(unknown)!r}: the options are {known}")
        param_groups.check_supported(module, optimizer)
        configure.training_of(options, [])
        self._shards = shards
        self.optimizer: torch.optim.Optimizer = optimizer
        self._rounds = 0
        self._reply_encoding = messages.ask_for(
            messages.encoding(options.get("reply_encoding"), options.get("compression"))
        )
        self._reply = messages.reply(options.get("reply", "wait"))
        # True if every worker takes part in every round, on the same weights.
        self._synchronous = not (
            options.get("workers") == 1 or self._reply or options.get("max_staleness")
        )
        masks_writes = bool(self._reply_encoding) or not self._synchronous
        self.replica = Replica(shards, name, module, optimizer, options, masks_writes)
        self._schedule = Schedule(optimizer)
        self.last_result: StepResult | None = None
        self._uncounted = notices.UncountedSteps()
        encoding = messages.encoding(options.get("compression"))
        self._calls = StepCalls(shards, encoding, options.get("overlap", False))
        # Join before pulling the weights, so that an elastic round (one that waits for the current
        # members) cannot close without this worker and make its first step stale.
        self.membership = Membership(shards, name, "model")
        is_first = len(self.membership.members) == 1
        self._leave = finalizer(self, _leave, self.membership, self._calls)
        try:
            self.replica.start(is_first)
            self.resume = Resume(
                self.replica,
                self._schedule,
                self.membership,
                module,
                self._trains_alone,
                self._synchronous,
            )
            self.state = RemoteState(self.replica, self.resume)
            self.state.take_over(has_stepped := param_groups.has_stepped(optimizer))
            if self.replica.held.steps > 0 and not has_stepped:
                (notices.note_resumed if is_first else notices.note_late)(self.replica.held)
        except BaseException:
            self.replica.put_back()
            self.replica.close()
            self._leave()
            raise
        self._idle = True
        _open.add(self)
        _close_all_at_exit()

    def pull(self, wait: float, progress: Progress) -> bool:
        """Loads the newest version, uncompressed. Returns False if there was nothing to load."""
        self.resume.commit_state()
        replica = self.replica
        before = replica.held
        loaded = replica.load(have=before.version, wait=wait, progress=progress)
        if replica.rounded and not self._has_local_steps():
            loaded = replica.load(progress=progress)
        self._note_move(before, missed_rounds=self._synchronous)
        return loaded

    def take(self, fetched: Fetched) -> None:
        """Loads into the module the weights that were fetched with the optimizer's state."""
        before = self.replica.held
        self.replica.take(fetched.model, fetched.values)
        self._note_move(before, missed_rounds=self._synchronous)

    def __del__(self) -> None:
        if self._idle and not (sys.is_finalizing() or is_collecting()):
            self.close()

    def close(self, send_changes: bool = True) -> None:
        """Leaves the model. With `send_changes`, first sends changes made since the last step."""
        # After an exception the script may have been in the middle of a write.
        send_changes &= self._idle and not isinstance(sys.exc_info()[1], KeyboardInterrupt)
        self._idle = False
        try:
            if send_changes and self.membership.active and not process.is_forked():
                self._send_last_changes()
        except Error as error:
            notices.note_unsent(self.replica.held, error)
        finally:
            self.resume.close()
            self.replica.close()
            self._leave()

    def _send_last_changes(self) -> None:
        """Sends pending loads, state edits, writes and schedule changes before leaving."""
        replica = self.replica
        self.resume.commit_state()
        self.state.send_edits()
        if self.resume.starting or replica.torn:
            return
        replica.refresh()
        # Weights that the script loaded after training, such as its best checkpoint, must not
        # replace the run's weights.
        written = [] if looks_loaded(replica) else self._own_writes()
        values = [slot for slot in written if replica.is_stored(slot)]
        schedule = self._schedule.for_close()
        if values or schedule:
            order = Restore(reduce_pb2.PHASE_LEAVING, replica.held.version, values)
            order.steps, order.schedule = replica.held.steps, schedule or replica.held.schedule
            replica.restore(order, "leave", retry=False)

    def unwrap(self, name: str) -> torch.optim.Optimizer:
        """Leaves the model, and returns the local optimizer so that it can be wrapped again.

        If `name` is a different model, the local optimizer keeps a copy of the server's state, to
        carry it over to that model.
        """
        with contextlib.suppress(Error):
            self.state.forget() if name == self.replica.name else self.state.read()
        self.close(send_changes=False)
        return self.optimizer

    def _gradient_of(self, slot: Slot, parameter: torch.Tensor) -> Divisible | None:
        return gradient_of(slot, parameter)

    def _has_local_steps(self) -> bool:
        return False

    def _own_writes(self) -> list[Slot]:
        return self.replica.written()

    def _note_exchange(self) -> None:
        """A hook for subclasses, called after a step's reply and before signal handlers can run."""

    def _note_move(self, before: ModelInfo, missed_rounds: bool) -> None:
        """Tells the schedule if the model was rolled back, or has advanced without this worker."""
        after = self.replica.held
        notices.note_rollback(before, after)
        if after.steps < before.steps:
            self._schedule.note_move("rollback")
        elif missed_rounds and after.version != before.version:
            self._schedule.note_move("stale")

    def exchange(
        self,
        weight: float,
        metrics: Mapping[str, Any] | None,
        reply: messages.Reply | None,
        request_id: str | None,
        progress: Progress,
        overflowed: bool = False,
    ) -> StepResult:
        """Sends one contribution, loads the reply into the module, and returns the result.

        `overflowed` means that GradScaler found a non-finite gradient. The worker then contributes
        with weight 0, so that the round does not wait for it.
        """
        connection = self._shards[0]
        connection.check_open()
        self.membership.check()
        header = messages.build(
            reduce_pb2.StepHeader,
            contributor=messages.contributor(
                connection.identify(request_id), 0 if overflowed else weight, metrics
            ),
            reply=self._reply if reply is None else messages.reply(reply),
            reply_encoding=self._reply_encoding,
            seniority=self._rounds + 1,
        )
        self._idle = False
        try:
            if reason := self._prepare():
                held = self.replica.held
                result = StepResult(outcome=Outcome.STALE, reason=reason, model=held, round=None)
            else:
                result = self._step(header, progress)
        finally:
            self._idle = self._leave.alive
        if overflowed and result.outcome in (Outcome.APPLIED, Outcome.ACCEPTED, Outcome.SKIPPED):
            reason = "GradScaler found a gradient that is not finite"
            result = dataclasses.replace(result, outcome=Outcome.NOT_FINITE, reason=reason)
        if weight or result.outcome is not Outcome.SKIPPED:
            self._uncounted.note(self.replica.name, result.outcome, result.reason)
        self.last_result = result
        return result

    def _prepare(self) -> str | None:
        """Sends the script's pending loads, state edits and layout changes to the server.

        Returns the reason if the current gradient is stale and must not be sent, and otherwise
        None.
        """
        replica = self.replica
        if replica.torn:
            before = replica.held
            replica.load()
            self._note_move(before, missed_rounds=True)
            return "the gradient was computed on weights left half updated by an interrupted reply"
        if not self.resume.commit():
            return "the gradient was computed on loaded weights that differ from the run's"
        self.state.send_edits()
        replica.update_server()
        return None

    def _step(self, header: reduce_pb2.StepHeader, progress: Progress) -> StepResult:
        replica = self.replica
        before, counts = replica.held, header.contributor.weight != 0
        header.schedule.update(self._schedule.for_step(before.schedule, self._synchronous))
        header.groups.extend(param_groups.current_settings(self.optimizer))
        # The written values are copied, because the reply overwrites the tensors.
        written = {slot.spec.name: host_copy(slot.value) for slot in self._own_writes()}
        if not self.resume.starting:
            replica.writes.written_between_steps.update(written)
        values = [replica.writes.for_step(*each) for each in written.items()] if counts else []
        sent = self._contribution() if counts else []
        if not counts:
            buffers = filter(is_sent_every_step, replica.slots.values())
            written |= {
                s.spec.name: host_copy(s.value) for s in buffers if s.value.isfinite().all()
            }
        self.resume.note_step()
        weights = replica.reply_destination()
        with (write := UninterruptedWrite(before.version.number)):
            try:
                responses = self._calls.run(header, before, sent, values, weights, write, progress)
                results = [messages.fields_of(response.result) for response in responses]
                parts = [result.pop("model") for result in results]
                model, filled = merge_shards.model(parts), responses[0].HasField("chunk")
                if not merge_shards.match(parts):
                    replica.load(encoding=self._reply_encoding)
                    model, filled = replica.held, False
                write.note_whole()
            finally:
                replica.torn |= bool(write.mixed)
            result = StepResult(model=model, **merge_shards.result(results, of_step=True))
            if values and result.outcome in (Outcome.APPLIED, Outcome.ACCEPTED):
                replica.writes.note_current(replica.slots[name] for name in written)
            if filled:
                weights.destination.finish()
                replica.note_filled(
                    weights.destination, model, bool(self._reply_encoding), self._calls.checksums()
                )
            if model.version == before.version and result.outcome is not Outcome.ACCEPTED:
                # The server took no step, as after an overflow. In single-process training the
                # script's writes would survive that, so they are put back.
                for name, own in written.items():
                    replica.tensors.set(name, own)
            was_stale = any(each["outcome"] is Outcome.STALE for each in results)
            self._note_result(before, result, was_stale)
        return result

    def _note_result(self, before: ModelInfo, result: StepResult, was_stale: bool) -> None:
        self._calls.residuals.note(result.outcome)
        if result.outcome not in (Outcome.STALE, Outcome.FINISHED):
            self._rounds += 1
            self.membership._note_training()
        self._note_move(before, missed_rounds=False)
        if was_stale:
            self._schedule.note_move("stale")
        self._note_exchange()

    def _contribution(self) -> list[Divisible]:
        """Returns the buffers and gradients that a step sends."""
        return [
            source
            for slot, parameter in self.replica.contributors
            if (source := slot if parameter is None else self._gradient_of(slot, parameter))
        ]


def _leave(membership: Membership, calls: StepCalls) -> None:
    membership.close()
    calls.close()


@functools.cache
def _close_all_at_exit() -> None:
    """Registers, once, an exit handler that closes every open trainee.

    It is registered after the connections' exit handler, and so runs while they are still open.
    """

    def close_all() -> None:
        for trainee in list(_open):
            trainee.close(send_changes=not hasattr(sys, "last_value"))

    atexit.register(close_all)
