"""A `Trainee` that syncs one fragment at a time, and mixes each result into the module."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

import torch

from gradwire._services import notices
from gradwire._services.options import LocalStepsOptions
from gradwire._services.shards import Shards
from gradwire._tensors.torch_slots import TorchSlot, assign, host_copy
from gradwire._torch.gradients import Drifts
from gradwire._torch.replica import Replica
from gradwire._torch.server_state import Fetched
from gradwire._torch.start_hooks import StartHooks
from gradwire._torch.streaming import fragments
from gradwire._torch.streaming.sync import Arrivals, Sync
from gradwire._torch.trainee import Closure, Trainee
from gradwire._transport import codec, messages, process
from gradwire._transport.connection import Connection
from gradwire._transport.interface import Divisible
from gradwire._transport.interrupts import DeferSignals
from gradwire._transport.progress import Progress
from gradwire.errors import Error, UnsupportedError
from gradwire.results import Outcome, StepResult
from gradwire.v1 import reduce_pb2

# The share of the run's weights in a delayed mix. The paper finds one half best.
_MIX = 0.5


class StreamingTrainee(Trainee):
    """Keeps the run's weights in the synced copy, and at most one sync under way."""

    _gradients: Drifts
    _under_way: tuple[Sync, concurrent.futures.Future[StepResult]] | None = None

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: LocalStepsOptions,
        gradients: Drifts,
    ) -> None:
        self._count = messages.count("fragments", options.get("fragments")) or 1
        self._delay = messages.count("delay", options.get("delay") or None) or 0
        _check_waits(messages.reply(options.get("reply", "wait")))
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if self._count > (trained := sum(each.requires_grad for each in parameters)):
            raise messages.invalid(
                f"the outer optimizer trains {trained} tensors, which cannot fill {self._count} "
                "fragments: use fewer fragments"
            )
        if self._delay:
            shards.keep_to_channel()
        self._hooks = StartHooks(module)
        # Each change that a result has yet to make: a function, a module's tensor and its operand.
        self._pending: list[tuple[Callable[..., object], torch.Tensor, torch.Tensor]] = []
        super().__init__(shards, name, module, optimizer, options, gradients)
        self._turn = self.replica.held.steps
        self.replica.keep_buffers()
        self.replica.after_load = functools.partial(_note_load, gradients)
        # The drifts of each sync reuse this memory, because faulting it in would stall training.
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        # A result must not be mixed into weights that the script has loaded since.
        self._hooks.call_before_load(self._before_load)

    def _is_under_way(self) -> bool:
        return self._under_way is not None

    def settle(self) -> None:
        self.receive()
        if self._pending:
            with DeferSignals():
                for change, own, operand in self._pending:
                    change(own, operand.to(own.device))
                self._pending = []

    def receive(self) -> None:
        if not self._under_way or process.is_forked():
            return
        sync, future = self._under_way
        # If Ctrl-C ends the wait, the sync goes on, and the next call waits again.
        concurrent.futures.wait([future])
        with DeferSignals():
            self._under_way = None
            self._report(self._accept(sync, future.result()), sync.header.contributor.weight)

    def pull(self, wait: float, progress: Progress) -> bool:
        self.settle()
        self.resume.commit_state()
        differs = self._gradients.has_local_steps(self.replica)
        self._discard_local_steps()
        return super().pull(wait, progress) or differs

    def take(self, fetched: Fetched) -> None:
        self.settle()
        super().take(fetched)

    def close(self, send_changes: bool = True, by_script: bool = True) -> None:
        try:
            if send_changes and self._idle and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                self.settle()
        except Error as error:
            notices.note_unsent(self.replica.held, error)
        finally:
            abandoned, self._under_way = self._under_way, None
            if abandoned:
                self._shards.abandon()
            self._hooks.remove()
            super().close(send_changes and not abandoned, by_script)

    def unwrap(self, name: str) -> torch.optim.Optimizer:
        with contextlib.suppress(Error):
            self.settle()
        return super().unwrap(name)

    def _before_load(self, _: object) -> None:
        self.settle()

    def _step(
        self, header: reduce_pb2.StepHeader, progress: Progress, closure: Closure | None
    ) -> StepResult:
        _check_waits(header.reply)
        self.settle()
        sync = self._next_sync(header, progress)
        self.resume.note_step()
        run = functools.partial(sync.run, self._calls, len(self._shards))
        if not self._delay:
            result = run()
            with DeferSignals():
                return self._accept(sync, result)
        with DeferSignals():
            self._under_way = sync, process.on_new_thread(run, "gradwire-sync")
            assert self._inner
            self._inner.call_after(self._delay, self.settle)
        return StepResult(outcome=Outcome.ACCEPTED, reason="", model=sync.held, round=None)

    def _next_sync(self, header: reduce_pb2.StepHeader, progress: Progress) -> Sync:
        """Copies what the next sync sends, so that training can go on."""
        replica, options = self.replica, self._options
        held, counts = replica.held, header.contributor.weight != 0
        written, values = self._settings_and_writes(header)
        sizes = {name: p.numel() if p.requires_grad else 0 for name, p in replica.stepped.items()}
        # Taking the turn from the run's step count keeps a worker that joins in phase.
        turn = held.steps if self.synchronous else self._turn
        fragment = fragments.divide(sizes, self._count)[turn % self._count]
        is_elastic = options.get("workers") is None or options.get("min_workers")
        encoding = messages.round_encoding(options.get("compression"))
        # This must not refer to the trainee, which leaves the run when the script drops it.
        idle = functools.partial(_idle_header, self._shards[0], header)
        return Sync(
            header,
            held,
            fragment,
            sent=self._all_or_nothing([*self._copies(set(fragment))]) if counts else [],
            writes=values,
            written=set(written),
            synced=self._gradients.synced,
            arrivals=Arrivals(replica.tensors),
            progress=progress,
            idle_header=idle if self.synchronous and is_elastic else None,
            keeps_unsent=bool(self._delay) and encoding == codec.TOPK,
        )

    def _copies(self, fragment: set[str]) -> Iterator[Divisible]:
        """Yields the buffers, and the drifts of the fragment's parameters, in the model's order."""
        replica = self.replica
        drifts = {
            slot.spec.name: self._gradients.source_of(replica, slot, parameter)
            for slot, parameter in replica.contributors
            if parameter is not None and slot.spec.name in fragment
        }
        # Each drift starts on a cache line, which also aligns it for its type.
        rooms = {name: -(-drift.nbytes // 64) * 64 for name, drift in drifts.items() if drift}
        if len(self._memory) < sum(rooms.values()):
            self._memory = self._memory.new_empty(sum(rooms.values()))
        free = self._memory
        for slot, parameter in replica.contributors:
            if parameter is None:
                yield TorchSlot(slot.spec.name, host_copy(slot.value), is_buffer=True)
            elif drift := drifts.get(name := slot.spec.name):
                yield TorchSlot(name, drift.write_to(free[: drift.nbytes]))
                free = free[rooms[name] :]

    def _accept(self, sync: Sync, result: StepResult) -> StepResult:
        """Moves the synced copy to the result's version, and the module too unless it mixes."""
        replica, synced = self.replica, self._gradients.synced
        self._gradients.failed_request = None
        self._turn += 1
        if sync.is_incomplete:
            replica.torn = True
            replica.load(encoding=self._reply_encoding)
        else:
            sent = {name: synced[name] for name in sync.fragment if name in synced}
            self._take(sync, sent | sync.arrivals.values(), sync.has_counted(result))
            replica.held = result.model
            replica.rounded |= bool(self._reply_encoding)
            if result.outcome in (Outcome.NOT_FINITE, Outcome.FINISHED):
                self._discard_local_steps()
        return self._note_result(sync.held, result, sync.was_stale)

    def _take(self, sync: Sync, values: dict[str, torch.Tensor], counted: bool) -> None:
        """Puts the run's `values` into the synced copy, and into the module now or at the mix."""
        replica, synced = self.replica, self._gradients.synced
        replica.refresh()
        foreign, fragment, replaced = replica.foreign_parameter_ids(), set(sync.fragment), []
        for name, new in values.items():
            if (slot := replica.slots.get(name)) is None or id(slot.value) in foreign:
                continue
            own, old = slot.value.detach(), synced.get(name)
            fits = counted and own.shape == new.shape and not replica.tensors.is_extra(name)
            was_sent = name in fragment or name in sync.written or slot.spec.is_buffer
            if fits and name in sync.moves:
                self._pending.append((torch.Tensor.add_, own, sync.moves[name]))
            elif fits and was_sent and self._delay:
                self._pending.append((_mix, own, new))
            elif fits and not was_sent and old is not None:
                # In asynchronous rounds, other workers have stepped this fragment.
                own.add_((new - old).to(own.device))
            else:
                replica.tensors.set(name, new)
                replaced.append(name)
            if name in replica.stepped:
                synced[name] = new
            elif slot.spec.is_buffer:
                replica.buffers[name] = new
        replica.refresh()
        replica.writes.note_current(replica.slots[name] for name in replaced if name not in synced)
        replica.writes.forget(values.keys() & synced.keys())

    def _discard_local_steps(self) -> None:
        for name, values in self._gradients.synced.items():
            if name in self.replica.stepped:
                assign(self.replica.stepped[name], values)
        for name, values in self.replica.buffers.items():
            if name in self.replica.slots:
                self.replica.tensors.set(name, values)


def _note_load(drifts: Drifts, replica: Replica) -> None:
    drifts.note_sync(replica)
    replica.keep_buffers()


def _idle_header(connection: Connection, header: reduce_pb2.StepHeader) -> reduce_pb2.StepHeader:
    """Returns a header like that of a sync, for a new request with weight 0."""
    return reduce_pb2.StepHeader(
        contributor=messages.contributor(connection.identify(None), 0, None),
        reply_encoding=header.reply_encoding,
        takes_deltas=header.takes_deltas,
        seniority=header.seniority,
    )


def _mix(own: torch.Tensor, run: torch.Tensor) -> None:
    if not (own.is_floating_point() or own.is_complex()):
        torch.maximum(own, run, out=own)
    elif own.dtype.itemsize > 1:
        # Unlike `lerp_`, this keeps an infinity that both have, as in a mask.
        own.mul_(1 - _MIX).add_(run, alpha=_MIX)


def _check_waits(reply: int) -> None:
    if reply:
        raise UnsupportedError(
            "a sync of a fragment, or with a delay, needs its round's result: leave out `reply`"
        )
