"""A `Trainee` that all-reduces its gradients, and has the local optimizer take each step."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwire._services import configure, notices
from gradwire._services.all_reduce import AllReduce, GroupState
from gradwire._services.membership import Membership
from gradwire._services.options import streams
from gradwire._services.shards import Shards
from gradwire._services.together import Transfer
from gradwire._tensors.placement import NewTensors
from gradwire._tensors.torch_slots import TorchSlot, assign, local_of, new_slot
from gradwire._torch.start_hooks import StartHooks
from gradwire._torch.trainee import Closure, Trainee
from gradwire._torch.workers import stepping
from gradwire._torch.workers.own_state import OwnState
from gradwire._torch.workers.replica import WorkerReplica
from gradwire._transport import messages, process
from gradwire._transport.interface import Spec
from gradwire._transport.interrupts import DeferSignals
from gradwire._transport.progress import Progress
from gradwire.errors import ConflictError, Error, NotFoundError, UnsupportedError
from gradwire.results import Outcome, Reduced, StepResult, Version
from gradwire.v1 import reduce_pb2

# The name under which a closure's loss is averaged along with the gradients.
_LOSS = "/loss"
# A worker that keeps drifting loads the others' state at least this often, in steps.
_LONGEST_DRIFT = 128


class WorkerTrainee(Trainee):
    """Takes each step itself, and loads another worker's state when it is behind or has drifted."""

    step_on = "workers"
    replica: WorkerReplica

    def _new_replica(self, name: str, module: torch.nn.Module) -> WorkerReplica:
        options = self._options
        _check_waits(self._reply or options.get("max_staleness"))
        if streams(options):
            raise UnsupportedError(
                "fragments and delay need an outer optimizer that the server steps: use one that "
                "it has, such as SGD with Nesterov momentum, and leave out step_on"
            )
        self._group, self._drift = GroupState(self._calls.residuals), _DriftPolicy()
        self._policy = configure.training_of(options, []).round
        synced = self._gradients.synced
        return WorkerReplica(self._shards, name, module, self.optimizer, options, synced)

    def _new_state(self) -> OwnState:
        self._hooks.call_before_load(self._before_load)
        self._saved_before_load: Version | None = None
        return OwnState(self.replica, self.resume)

    def _join(self, refresh: Callable[[int], None] | None = None) -> Membership:
        return super()._join(self.replica.send_copy)

    def _leaver(self) -> Callable[[], None]:
        self._hooks = StartHooks(self.replica.tensors.module)
        return functools.partial(_leave, self.membership, self.replica, self._hooks)

    def _before_load(self, _: object) -> None:
        """Saves the run before the script overwrites it, as with its best checkpoint at the end."""
        replica = self.replica
        if not self._idle or self._saved_before_load == replica.held.version:
            return
        # If the weights are swapped already, this load may be the one that puts them back.
        if replica.is_ahead and not process.is_forked() and not replica.has_swapped_weights():
            self._saved_before_load = replica.held.version
            _save(self.membership, replica)

    def _send_last_changes(self) -> None:
        self.resume.commit_state()
        if schedule := self._schedule.for_close():
            self.replica.held = dataclasses.replace(self.replica.held, schedule=dict(schedule))

    def _step(
        self, header: reduce_pb2.StepHeader, progress: Progress, closure: Closure | None
    ) -> StepResult:
        _check_waits(header.reply)
        replica, limit = self.replica, self._options.get("max_steps")
        before = replica.held
        if limit and before.steps >= limit:
            reason = f"training ended at max_steps, {limit}"
            return StepResult(outcome=Outcome.FINISHED, reason=reason, model=before, round=None)
        request = reduce_pb2.AllReduceHeader(
            contributor=header.contributor,
            round=self._policy,
            reply_encoding=header.reply_encoding,
            step=before.version.number,
            worker_step=reduce_pb2.WorkerStep(
                model=replica.name,
                model_id=before.id,
                seniority=header.seniority,
                schedule=self._schedule.for_step(before.schedule, True),
                checksum=replica.checksum(),
            ),
        )
        self.resume.note_step()
        try:
            reduced, agreed = self._all_reduce(request, closure and closure[1], progress)
        except ConflictError as error:
            if error.reason != "RESULT_GONE":
                raise
            self._load()
            reason = (
                f"the gradient was computed on version {before.version.number} and the model is "
                f"at {replica.held.version.number}"
            )
            return StepResult(outcome=Outcome.STALE, reason=reason, model=replica.held, round=None)
        except NotFoundError as error:
            raise NotFoundError(
                f"the server no longer has model {replica.name!r}: it restarted, or the model was "
                "deleted. This worker keeps its state: wrap the optimizer again to go on",
                error.reason,
            ) from None
        checksum, schedule = agreed
        try:
            self._apply(request, reduced, schedule, closure)
        except Exception:
            if replica.torn and replica.is_ahead:
                replica.save_failed_step()
            raise
        self._rounds += 1
        self.membership._note_training()
        if self._rounds == 1:
            # Raises now, and not when a worker needs it, if the state cannot travel.
            replica.packer.pack()
        if self._drift.is_due(drifted=checksum != request.worker_step.checksum):
            if self._drift.loads == 1:
                notices.note_drift(replica.held)
            self._load()
        return StepResult(
            outcome=reduced.outcome, reason=reduced.reason, model=replica.held, round=reduced.round
        )

    def _all_reduce(
        self, header: reduce_pb2.AllReduceHeader, loss: Any, progress: Progress
    ) -> tuple[Reduced, tuple[int, dict[str, float]]]:
        """Returns the round's result, and the checksum and schedule that most workers have."""
        slots = self.replica.slots

        def allocate(spec: Spec) -> TorchSlot:
            return new_slot(spec, slots[spec.name].value.device if spec.name in slots else "cpu")

        sent = self._contribution()
        if isinstance(loss, float) or (torch.is_tensor(loss) and loss.numel() == 1):
            losses = self._shards.gather("loss", messages.number("the loss", loss))
            value = torch.tensor(sum(losses) / len(losses), dtype=torch.float64, device="cpu")
            sent.append(TorchSlot(_LOSS, value, is_buffer=True))
        encoding = messages.round_encoding(self._options.get("compression"))

        def work(shards: Shards, own: Transfer) -> tuple[Reduced, Any]:
            call = AllReduce(shards, header, self._group, own.encoding, error_feedback=True)
            return call.exchange(own.sent, own.into, own.progress), call.agreed

        into, residuals, errand = NewTensors(allocate), self._group.residuals, self.replica.errand
        sent = sent if header.contributor.weight else []
        transfer = Transfer(sent, into, encoding, progress, residuals=residuals, errand=errand)
        reduced, agreed = self._shards.together("step", work, transfer)
        if self._shards.is_team:
            reduced.update(into.tensors or {})
            residuals.note(reduced.outcome)
        return reduced, agreed

    def _apply(
        self,
        request: reduce_pb2.AllReduceHeader,
        reduced: Reduced,
        schedule: dict[str, float],
        closure: Closure | None,
    ) -> None:
        """Takes the round's step, and moves this worker to the next version."""
        replica, takes_step = self.replica, bool(reduced)
        with replica.changing(), DeferSignals():
            held = replica.held
            # If the optimizer raises, the next step loads the run's state again.
            replica.torn = True
            if takes_step:
                for name, value in self._gradients.synced.items():
                    if name in reduced:
                        assign(replica.stepped[name], value)
                with (
                    stepping.at_rates(self.optimizer, schedule),
                    stepping.keeping_gradients(replica.stepped.values()),
                ):
                    loss = self._install(reduced)
                    again = closure and self._closure(request, reduced, closure, loss)
                    stepping.step_without_hooks(self.optimizer, *([again] if again else []))
                held = dataclasses.replace(held, steps=held.steps + 1, schedule=schedule)
            else:
                self._undo()
            version = Version(held.version.number + 1, held.version.epoch)
            replica.held, replica.torn = dataclasses.replace(held, version=version), False
            self._gradients.note_sync(replica)
            replica.note_stepped()

    def _undo(self) -> None:
        """After a skipped round, takes back any local steps, and buffers that a NaN has spoiled."""
        replica = self.replica
        for name, value in self._gradients.synced.items():
            assign(replica.stepped[name], value)
        for name, value in replica.buffers.items():
            if name in replica.slots and not replica.slots[name].value.isfinite().all():
                replica.tensors.set(name, value)

    def _install(self, reduced: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """Puts a round's gradients and buffers into the module, and returns its mean loss."""
        replica = self.replica
        for slot, parameter in replica.contributors:
            value = reduced.get(slot.spec.name)
            if parameter is not None:
                parameter.grad = None if value is None else stepping.as_gradient(value, parameter)
            elif value is not None:
                replica.tensors.set(slot.spec.name, value)
                replica.buffers[slot.spec.name] = local_of(value)
        if limit := self._options.get("clip_norm"):
            stepping.clip(list(replica.stepped.values()), limit)
        return reduced.get(_LOSS)

    def _closure(
        self,
        request: reduce_pb2.AllReduceHeader,
        reduced: Reduced,
        closure: Closure,
        loss: torch.Tensor | None,
    ) -> Callable[[], Any]:
        """Returns the closure for the local optimizer. Its first call has been made already.

        LBFGS calls it again and again. Each of those calls is a tagged round of a plain group,
        among the workers of the step's own round.
        """
        calls, model = itertools.count(), request.worker_step
        assert reduced.round
        policy = copy.deepcopy(self._policy)
        policy.size, policy.min_size = len(reduced.round.workers), 1
        if policy.size == 1:
            policy.ClearField("combine")

        def evaluate() -> Any:
            if not (number := next(calls)):
                return closure[1] if loss is None else loss
            with torch.enable_grad():
                own = closure[0]()
            identity = self._shards[0].identify(None)
            header = reduce_pb2.AllReduceHeader(
                group=f"{model.model[:100]}.closure",
                contributor=messages.contributor(identity, request.contributor.weight, None),
                round=policy,
                reply_encoding=request.reply_encoding,
                tag=f"{model.model_id[:16]}-{request.step}-{number}",
            )
            mean = self._install(self._all_reduce(header, own, False)[0])
            return own if mean is None else mean

        return evaluate

    def _load(self) -> None:
        before = self.replica.held
        self.replica.load()
        self._note_move(before, missed_rounds=True)


class _DriftPolicy:
    """Decides when a worker that has drifted loads the others' state.

    It does so at once the first time. Unlike processors drift again in every step, so the pause
    between two loads then doubles.
    """

    def __init__(self) -> None:
        self.loads = 0
        self._pause = self._since = 0

    def is_due(self, drifted: bool) -> bool:
        self._since += 1
        if not drifted:
            self._pause = 0 if self._since > self._pause + 2 else self._pause
            return False
        if self._since <= self._pause:
            return False
        self.loads += 1
        self._pause, self._since = min(max(2 * self._pause, 2), _LONGEST_DRIFT), 0
        return True


def _check_waits(is_asynchronous: object) -> None:
    if is_asynchronous:
        raise UnsupportedError(
            "workers that step for themselves must all take every step: leave out `reply` and "
            "`max_staleness`, or use an optimizer that the server has"
        )


def _save(membership: Membership, replica: WorkerReplica) -> None:
    """Makes sure that the server has this worker's steps."""
    if not replica.is_ahead or process.is_forked():
        return
    try:
        if not all(replica.shards.gather("save", membership.active)):
            return
        if replica.torn:
            raise Error("this worker's last step was cut short, so its state is of no use")
        replica.await_copy(retry=False)
    except Error as error:
        if replica.sent < replica.held.version.number:
            notices.note_unrefreshed(replica.held, error)


def _leave(membership: Membership, replica: WorkerReplica, hooks: StartHooks) -> None:
    try:
        hooks.remove()
        _save(membership, replica)
    finally:
        membership.close()
