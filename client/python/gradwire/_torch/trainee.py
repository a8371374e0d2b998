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
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from gradwire._services import configure, merge_shards, notices
from gradwire._services.membership import Membership
from gradwire._services.options import LocalStepsOptions, TrainingOptions
from gradwire._services.shards import Shards
from gradwire._tensors import not_finite
from gradwire._tensors.rows import Rows
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import host_copy
from gradwire._torch import combinations, param_groups, siblings
from gradwire._torch.changed_rows import ChangedRows
from gradwire._torch.early.steps import EarlySteps
from gradwire._torch.gradients import Gradients
from gradwire._torch.inner_optimizers import InnerOptimizers
from gradwire._torch.remote_state import RemoteState
from gradwire._torch.replica import Replica
from gradwire._torch.resume import Resume, looks_loaded
from gradwire._torch.schedule import Schedule
from gradwire._torch.server_state import Fetched, Restore
from gradwire._torch.step_call import StepCalls
from gradwire._torch.team import calls
from gradwire._torch.workers.own_state import OwnState
from gradwire._torch.writes import is_sent_every_step
from gradwire._transport import messages, process
from gradwire._transport.finalizer import finalizer, is_collecting
from gradwire._transport.interface import Divisible
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.progress import Progress
from gradwire._transport.weak_set import WeakSet
from gradwire.errors import AccessError, Error
from gradwire.results import ModelInfo, Outcome, StepResult
from gradwire.v1 import reduce_pb2

# A step's closure, and the loss that its first call returned.
Closure = tuple[Callable[[], Any], Any]

_open: WeakSet[Trainee] = WeakSet()


class Trainee:
    """Runs a worker's steps, and coordinates its weights, optimizer state and schedule.

    The constructor joins the model, creates it on the server or loads it, and configures it. Here
    the server takes the steps. `workers.trainee.WorkerTrainee` takes them itself.
    """

    step_on: Literal["server", "workers"] = "server"
    # True if the trainee has started, is not closed, and is not in the middle of an exchange.
    _idle = False
    # True if the next gradient must not count. `siblings` sets it.
    has_missed_step = False
    # On shards, the tensor for which the last contribution was sent as NaNs.
    _not_finite = ""
    # Set if gradients may leave during `backward`.
    early: EarlySteps | None = None

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
        gradients: Gradients,
    ) -> None:
        accepted = LocalStepsOptions if gradients.trains_alone else TrainingOptions
        keywords = accepted.__annotations__
        if unknown := options.keys() - keywords:
            known = ", ".join(keywords)
            raise TypeError(f"there is no keyword {min(unknown)!r}: the options are {known}")
        combinations.check(shards, options, module, not gradients.trains_alone)
        self._shards, self._options, self._gradients = shards, options, gradients
        self.optimizer: torch.optim.Optimizer = optimizer
        self._inner = InnerOptimizers(module) if gradients.trains_alone else None
        self._rounds = 0
        self._reply_encoding = messages.ask_for(
            messages.round_encoding(options.get("reply_encoding"), options.get("compression"))
        )
        self._reply = messages.reply(options.get("reply", "wait"))
        # True if every worker takes part in every round, on the same weights.
        self.synchronous = not (
            options.get("workers") == 1 or self._reply or options.get("max_staleness")
        )
        has_stepped = param_groups.has_stepped(optimizer)
        self._schedule = Schedule(optimizer)
        self.last_result: StepResult | None = None
        self._rows = ChangedRows()
        self._uncounted, self._equal_norms = notices.UncountedSteps(), notices.EqualNorms()
        encoding = messages.round_encoding(options.get("compression"))
        kind = calls.TeamStepCalls if shards.is_team else StepCalls
        self._calls = kind(shards, encoding, options.get("overlap", False))
        self._calls.synced = gradients.synced
        self._calls.residuals.of_drifts = gradients.trains_alone
        self.replica = self._new_replica(name, module)
        sends_gradients = self.step_on == "server" and not gradients.trains_alone
        if options.get("overlap") and sends_gradients and not shards.is_team:
            self.early = EarlySteps(shards, self.replica, self._schedule, self._calls, encoding)
        # Join before pulling the weights, so that an elastic round (one that waits for the current
        # members) cannot close without this worker and make its first step stale.
        self.membership = self._join()
        is_first = shards.gather("members", len(self.membership.members))[0] == 1
        self._leave = finalizer(self, self._leaver())
        try:
            self.replica.start(is_first)
            self.resume = Resume(
                self.replica,
                self._schedule,
                self.membership,
                module,
                gradients.trains_alone,
                self.synchronous,
            )
            self.state = self._new_state()
            self.state.take_over(has_stepped)
            self.replica.after_load = gradients.note_sync
            gradients.note_sync(self.replica)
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

    def _new_replica(self, name: str, module: torch.nn.Module) -> Replica:
        masks_writes = bool(self._reply_encoding) or not self.synchronous
        return Replica(self._shards, name, module, self.optimizer, self._options, masks_writes)

    def _new_state(self) -> RemoteState | OwnState:
        return RemoteState(self.replica, self.resume)

    def _join(self, refresh: Callable[[int], None] | None = None) -> Membership:
        if self._shards.is_team:
            return calls.TeamMembership(self._shards, self.replica.name, refresh)
        return Membership(self._shards, self.replica.name, "model", refresh)

    def _leaver(self) -> Callable[[], None]:
        """Returns a function that leaves the model. It must not refer to this object."""
        return functools.partial(_leave, self.membership, self._calls)

    def steps(self) -> int:
        """Returns the step count that the run will continue from."""
        return self.resume.steps() + self._is_under_way()

    def _is_under_way(self) -> bool:
        """Returns whether a sync runs in the background, as only a `StreamingTrainee`'s can."""
        return False

    def receive(self) -> None:
        """Waits for a sync that is under way, and notes the version that it brings."""

    def settle(self) -> None:
        """Like `receive`, and also mixes that version into the module."""

    def pull(self, wait: float, progress: Progress) -> bool:
        """Loads the newest version, uncompressed. Returns False if there was nothing to load."""
        if self.early:
            self.early.withdraw()
        self.resume.commit_state()
        replica = self.replica
        before = replica.held
        loaded = replica.load(have=before.version, wait=wait, progress=progress)
        if replica.rounded and not self._gradients.has_local_steps(replica):
            loaded = replica.load(progress=progress)
        self._note_move(before, missed_rounds=self.synchronous)
        return loaded

    def take(self, fetched: Fetched) -> None:
        """Loads into the module the weights that were fetched with the optimizer's state."""
        before = self.replica.held
        if fetched.model.steps < before.steps:
            # Local steps from weights that were rolled back must not count.
            self.replica.take(fetched.model, fetched.values)
        else:
            self._gradients.take(self.replica, fetched)
        self._note_move(before, missed_rounds=self.synchronous)

    def __del__(self) -> None:
        if self._idle and not (sys.is_finalizing() or is_collecting()):
            self.close(by_script=False)

    def close(self, send_changes: bool = True, by_script: bool = True) -> None:
        """Leaves the model. With `send_changes`, first sends changes made since the last step.

        `by_script` is False if the script has dropped the optimizer, or is exiting.
        """
        # After an exception the script may have been in the middle of a write.
        send_changes &= self._idle and not isinstance(sys.exc_info()[1], KeyboardInterrupt)
        self._idle = False
        send_changes &= self.membership.active and not process.is_forked()
        try:
            if self.early:
                self.early.close()
            if self._shards.is_team and self._leave.alive and not process.is_forked():
                is_planned = by_script and sys.exc_info()[1] is None
                send_changes = calls.agree_to_close(self._shards, send_changes, is_planned)
            if send_changes:
                self._send_last_changes()
        except Error as error:
            notices.note_unsent(self.replica.held, error)
        finally:
            _open.discard(self)
            if self._inner:
                self._inner.close()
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
        written = [] if looks_loaded(replica) else self._gradients.writes(replica)
        values = [slot for slot in written if replica.is_stored(slot)]
        schedule = self._schedule.for_close()
        if values or schedule:
            order = Restore(reduce_pb2.PHASE_LEAVING, replica.held.version, values)
            order.steps, order.schedule = replica.held.steps, schedule or replica.held.schedule
            # A worker that may only contribute has no say in the schedule.
            with contextlib.suppress(*() if values else [AccessError]):
                replica.restore(order, "leave", retry=False)

    def unwrap(self, name: str) -> torch.optim.Optimizer:
        """Leaves the model, and returns the local optimizer so that it can be wrapped again.

        If `name` is a different model, the local optimizer keeps a copy of the server's state, to
        carry it over to that model.
        """
        with contextlib.suppress(Error):
            if name == self.replica.name:
                self.state.forget()
            else:
                self.state.read()
        self.close(send_changes=False)
        return self.optimizer

    def _note_move(self, before: ModelInfo, missed_rounds: bool) -> None:
        """Tells the schedule if the model was rolled back, or has advanced without this worker."""
        after = self.replica.held
        notices.note_rollback(before, after)
        self._calls.residuals.follow(after)
        if _is_rollback(before, after):
            self._reset_inner("a rollback")
        # A rollback that undoes another moves the run forward.
        has_jumped = after.version.epoch != before.version.epoch and after.steps > before.steps + 1
        if after.steps < before.steps or has_jumped:
            self._schedule.note_rollback(after.schedule)
        elif missed_rounds and after.version != before.version:
            self._schedule.note_move("stale")

    def _reset_inner(self, cause: str) -> None:
        """Moments from steps on ruined weights would keep the local steps from learning again."""
        if self._inner and self._inner.reset():
            notices.note_inner_reset(self.replica.held, cause)

    def exchange(
        self,
        weight: float,
        metrics: Mapping[str, Any] | None,
        reply: messages.Reply | None,
        request_id: str | None,
        progress: Progress,
        overflowed: bool = False,
        closure: Closure | None = None,
    ) -> StepResult:
        """Sends one contribution, loads the reply into the module, and returns the result.

        `overflowed` means that GradScaler found a non-finite gradient. The worker then contributes
        with weight 0, so that the round does not wait for it.
        """
        self._shards[0].check_open()
        if self._shards.is_team:
            terms = self._shards, self.membership, weight, metrics, overflowed
            weight, metrics, overflowed = calls.joint_terms(*terms)
        else:
            self.membership.check()
        header = self._header(0 if overflowed else weight, metrics, reply, request_id)
        self._idle = False
        try:
            if self.early and request_id is not None:
                self.early.forget()
            if reason := self._prepare():
                if self.early:
                    self.early.forget()
                held = self.replica.held
                result = StepResult(outcome=Outcome.STALE, reason=reason, model=held, round=None)
            elif self.has_missed_step:
                result = siblings.miss_step(self)
            elif self.resume.starting:
                step = functools.partial(self._step, header, progress, closure)
                result = siblings.first_step(self, _in_order(), step)
            else:
                result = self._step(header, progress, closure)
        finally:
            self._idle = self._leave.alive
        if overflowed and result.outcome in (Outcome.APPLIED, Outcome.ACCEPTED, Outcome.SKIPPED):
            reason = "GradScaler found a gradient that is not finite"
            result = dataclasses.replace(result, outcome=Outcome.NOT_FINITE, reason=reason)
        return result if self._is_under_way() else self._report(result, weight)

    def _report(self, result: StepResult, weight: float) -> StepResult:
        """Keeps a finished exchange's result, and warns if it should have counted and did not."""
        name, self._not_finite = self._not_finite, ""
        if name and result.outcome is Outcome.NOT_FINITE:
            result = dataclasses.replace(result, reason=not_finite.reason(name))
        self.last_result = result
        if result.outcome is Outcome.NOT_FINITE:
            self._reset_inner("a sync that was not finite")
        self._uncounted.note(self.replica.name, self._shards.worker, result, weight)
        if not self._gradients.trains_alone:
            self._equal_norms.note(self.replica.name, result.round)
        return result

    def step_without_gradient(self) -> Outcome:
        """Contributes with weight 0, which fills this worker's seat and loads the new weights."""
        self._prepare()
        outcome = self._step(self._header(0, None, None, None), False, None).outcome
        self._schedule.note_move("stale")
        return outcome

    def _header(
        self,
        weight: float,
        metrics: Mapping[str, Any] | None,
        reply: messages.Reply | None,
        request_id: str | None,
    ) -> reduce_pb2.StepHeader:
        return messages.build(
            reduce_pb2.StepHeader,
            contributor=messages.contributor(self._shards[0].identify(request_id), weight, metrics),
            reply=self._reply if reply is None else messages.reply(reply),
            reply_encoding=self._reply_encoding,
            seniority=self._rounds + 1,
            takes_deltas=configure.has_sparse_steps(self._options),
        )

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
        self._calls.residuals.follow(replica.held)
        return None

    def _settings_and_writes(
        self, header: reduce_pb2.StepHeader
    ) -> tuple[dict[str, torch.Tensor], list[Slot]]:
        """Adds the settings to `header`. Returns the script's writes, and the slots to send."""
        replica, counts = self.replica, header.contributor.weight != 0
        header.schedule.update(self._schedule.for_step(replica.held.schedule, self.synchronous))
        header.groups.extend(param_groups.current_settings(self.optimizer))
        # The written values are copied, because the tensors may change before they have been sent.
        written = {
            slot.spec.name: host_copy(slot.value) for slot in self._gradients.writes(replica)
        }
        if not self.resume.starting:
            replica.writes.written_between_steps.update(written)
        values = [replica.writes.for_step(*each) for each in written.items()] if counts else []
        return written, values

    def _step(
        self, header: reduce_pb2.StepHeader, progress: Progress, closure: Closure | None
    ) -> StepResult:
        replica = self.replica
        before, counts = replica.held, header.contributor.weight != 0
        written, values = self._settings_and_writes(header)
        sent = self._contribution() if counts else []
        if not counts:
            buffers = filter(is_sent_every_step, replica.slots.values())
            written |= {
                s.spec.name: host_copy(s.value) for s in buffers if s.value.isfinite().all()
            }
        header.takes_rows[:] = self._rows.wanted(sent, written)
        self.resume.note_step()
        weights = replica.reply_destination()
        with (write := UninterruptedWrite(before.version.number)):
            try:
                # A provisional round holds up the model, which other asynchronous workers need.
                in_step = self.synchronous or len(self.membership.members) == 1
                is_plain = in_step and not (values or progress)
                if self.early and (reply := self.early.finish(header, sent, is_plain, write)):
                    responses, weights, checksums = reply
                else:
                    run = self._calls.run
                    responses = run(header, before, sent, values, weights, write, progress)
                    checksums = self._calls.checksums()
                results = [messages.fields_of(response.result) for response in responses]
                parts = [result.pop("model") for result in results]
                model, filled = merge_shards.model(parts), responses[0].HasField("chunk")
                if self._calls.missed_delta or not merge_shards.match(parts):
                    replica.load(encoding=self._reply_encoding)
                    model, filled = replica.held, False
                has_rows = filled and self._rows.take(weights, replica.slots)
                write.note_whole()
            finally:
                replica.torn |= bool(write.mixed)
            result = StepResult(model=model, **merge_shards.result(results, of_step=True))
            if values and result.outcome in (Outcome.APPLIED, Outcome.ACCEPTED):
                replica.writes.note_current(replica.slots[name] for name in written)
            if filled:
                weights.destination.finish()
                found = None if has_rows else checksums
                replica.note_filled(weights.destination, model, bool(self._reply_encoding), found)
            if model.version == before.version and result.outcome is not Outcome.ACCEPTED:
                # The server took no step, as after an overflow. In single-process training the
                # script's writes would survive that, so they are put back.
                for name, own in written.items():
                    replica.tensors.set(name, own)
            was_stale = any(each["outcome"] is Outcome.STALE for each in results)
            self._calls.residuals.note(result.outcome)
            result = self._note_result(before, result, was_stale)
            self._gradients.note_sync(replica)
        return result

    def _note_result(self, before: ModelInfo, result: StepResult, was_stale: bool) -> StepResult:
        if result.outcome is Outcome.PARTIAL and _is_rollback(before, held := self.replica.held):
            # The shards that counted the step have gone back since.
            result = dataclasses.replace(result, outcome=Outcome.STALE, model=held, round=None)
        if result.outcome not in (Outcome.STALE, Outcome.FINISHED):
            self._rounds += 1
            self.membership._note_training()
        self._note_move(before, missed_rounds=False)
        if was_stale:
            self._schedule.note_move("stale")
        return result

    def _contribution(self) -> list[Divisible | Rows]:
        """Returns the buffers and gradients that a step sends."""
        replica, source_of = self.replica, self._gradients.source_of
        sources = [
            source
            for slot, parameter in replica.contributors
            if (source := slot if parameter is None else source_of(replica, slot, parameter))
        ]
        return self._all_or_nothing(sources)

    def _all_or_nothing(self, sources: list[Any]) -> list[Any]:
        """On shards, returns NaNs in place of a contribution that has one."""
        if not self._shards.several:
            return sources
        self._not_finite = max(self._shards.gather("finite", not_finite.find(sources)))
        return not_finite.spread(sources) if self._not_finite else sources


def _is_rollback(before: ModelInfo, after: ModelInfo) -> bool:
    """A crash starts an epoch too, but it takes the version's number back with the step count."""
    versions = after.version.number - before.version.number
    steps = after.steps - before.steps
    return after.version.epoch != before.version.epoch and versions > max(steps, 0)


def _in_order() -> list[Trainee]:
    """Returns the open trainees, in an order that all the ranks of a team share."""
    return sorted(_open, key=lambda each: each.replica.name)


def _leave(membership: Membership, steps: StepCalls) -> None:
    membership.close()
    steps.close()


@functools.cache
def _close_all_at_exit() -> None:
    """Registers, once, an exit handler that closes every open trainee.

    It is registered after the connections' exit handler, and so runs while they are still open.
    """

    def close_all() -> None:
        for trainee in _in_order():
            trainee.close(send_changes=not hasattr(sys, "last_value"), by_script=False)

    atexit.register(close_all)
