"""Predicts a step from the two before it, and sends its gradients as `backward` finishes them.

A wrong prediction costs time, and never changes a result: `EarlySteps.finish` compares what has
left with what the step would send.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch

from gradwire._services import notices
from gradwire._services.shards import Shards
from gradwire._tensors.device import streams
from gradwire._tensors.parts import Assembly
from gradwire._tensors.rows import Rows
from gradwire._tensors.torch_slots import TorchSlot, assign
from gradwire._torch import param_groups
from gradwire._torch.early.exchange import Exchange, Spares
from gradwire._torch.module_tensors import IntoTensors
from gradwire._torch.replica import Replica
from gradwire._torch.schedule import Schedule
from gradwire._torch.step_call import StepCalls
from gradwire._transport import messages, process
from gradwire._transport.interface import Divisible, Spec
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire.errors import Error
from gradwire.results import Outcome
from gradwire.v1 import reduce_pb2, tensor_pb2

# Fewer elements fit in one chunk, so nothing would leave before the last gradient.
_FEWEST_ELEMENTS = 1 << 18
# After a failure the next try is at a version whose number is a multiple of the *period*, so that
# all workers try in the same round. A failure doubles it, and so many successes in a row halve it.
_SHORTEST_PERIOD, _LONGEST_PERIOD, _SUCCESSES = 4, 256, 4

_log = logging.getLogger("gradwire")


class Reply(NamedTuple):
    """A step's responses, the destination that they have filled, and its checksums by address."""

    responses: list[reduce_pb2.StepResponse]
    weights: Assembly
    checksums: dict[int, int]


@dataclasses.dataclass
class _Pattern:
    """What must repeat from step to step."""

    # How often `backward` adds to each gradient, in the order in which they become final.
    counts: dict[str, int]
    # The other tensors that are sent: buffers, and gradients that `backward` did not reach.
    others: list[Spec]
    weight: float
    # What a GradScaler has the gradients multiplied by.
    factor: float | None


class EarlySteps:
    """Follows one optimizer's backward passes. Hooks may call it on autograd's threads."""

    def __init__(
        self, shards: Shards, replica: Replica, schedule: Schedule, calls: StepCalls, encoding: int
    ) -> None:
        self._shards, self._replica, self._schedule, self._calls = shards, replica, schedule, calls
        self._feeds_back = encoding == tensor_pb2.ENCODING_INT8
        self._lock = threading.RLock()
        self._hooks: dict[str, tuple[torch.Tensor, Any]] = {}
        self._spares: Spares | None = None
        self._exchange: Exchange | None = None
        self._into: tuple[Assembly, Assembly] | None = None
        # The last step's pattern and header, and the pattern that this step is expected to have.
        self._last: _Pattern | None = None
        self._header = reduce_pb2.StepHeader()
        self._expected: _Pattern | None = None
        # Since the last step: how often each gradient was added to, and its `_version` afterwards.
        self._counts: dict[str, int] = {}
        self._versions: dict[str, int] = {}
        self._offered = 0
        # What `step` has multiplied the gradients by, for a GradScaler.
        self.factor: float | None = None
        self._period, self._successes, self._next_try = _SHORTEST_PERIOD // 2, 0, 0

    def finish(
        self,
        header: reduce_pb2.StepHeader,
        sent: Sequence[Divisible | Rows],
        is_plain: bool,
        write: UninterruptedWrite,
    ) -> Reply | None:
        """Completes the step that would send `header` and `sent`, if its exchange has begun.

        Returns None if the caller must send them itself. `header` then has the id that the server
        may have counted. `is_plain` is False if the step does what a provisional one cannot.
        """
        with self._lock:
            seen = self._pattern_of(header, sent) if is_plain else None
            exchange, self._expected = self._exchange, None
            try:
                if exchange and seen and self._matches(exchange, header, sent):
                    return self._confirm(exchange, header, write)
                return None
            finally:
                self.forget()
                self._learn(seen, header)

    def withdraw(self) -> None:
        """Withdraws the exchange that has begun, if any. No other begins before the next step."""
        with self._lock:
            exchange, self._exchange, self._expected = self._exchange, None, None
            if exchange is None or process.is_forked():
                return
            exchange.close()
            self._period, self._successes = min(2 * self._period, _LONGEST_PERIOD), 0
            # A worker whose pattern has changed needs two more steps to learn it again.
            learned = exchange.held.version.number + 2
            self._next_try = (learned // self._period + 1) * self._period

    def forget(self) -> None:
        """Withdraws, and starts counting anew for the next step."""
        with self._lock:
            self.withdraw()
            self._counts, self._versions, self._offered, self.factor = {}, {}, 0, None

    def close(self) -> None:
        self.withdraw()
        self._spares = None
        while self._hooks:
            self._hooks.popitem()[1][1].remove()

    def __del__(self) -> None:
        if self._exchange and not process.is_forked():
            self._exchange.cancel()

    def note_gradient(self, name: str, parameter: torch.Tensor) -> None:
        """Called each time that `backward` has added to a gradient."""
        if (gradient := parameter.grad) is None or process.is_forked():
            return
        with self._lock:
            self._counts[name] = count = self._counts.pop(name, 0) + 1
            self._versions[name] = gradient._version
            if (expected := self._expected) is None or count < expected.counts.get(name, 0):
                return
            if gradient.is_cuda and torch.cuda.is_current_stream_capturing():
                self._expected = None
            elif count > expected.counts.get(name, 0):
                self.withdraw()
            else:
                try:
                    self._offer(expected, name, gradient)
                except Exception as failure:
                    # The script's `backward` must not fail. If the cause lasts, `step` reports it.
                    _log.debug(f"gradwire: gradients cannot leave during backward: {failure}")
                    self.withdraw()

    def _offer(self, expected: _Pattern, name: str, gradient: torch.Tensor) -> None:
        replica = self._replica
        if (exchange := self._exchange or self._begin(expected)) is None:
            self._expected = None
            return
        exchange.offer(name, gradient, expected.factor)
        self._offered += 1
        # The buffers go last, because gradient checkpointing runs `forward` again.
        for spec in expected.others if self._offered == len(expected.counts) else ():
            if spec.is_buffer:
                exchange.offer(spec.name, replica.slots[spec.name].value)
            elif (stale := replica.stepped[spec.name].grad) is not None:
                exchange.offer(spec.name, stale, expected.factor)

    def _begin(self, expected: _Pattern) -> Exchange | None:
        replica, schedule = self._replica, self._schedule.foresee()
        if schedule is None or replica.torn or replica.held.version.number < self._next_try:
            return None
        header = _terms_of(self._header)
        header.contributor.CopyFrom(
            messages.contributor(self._shards[0].identify(None), expected.weight, None)
        )
        header.provisional, header.seniority = True, header.seniority + 1
        header.schedule.clear()
        header.schedule.update(schedule)
        del header.groups[:]
        header.groups.extend(param_groups.current_settings(replica.optimizer))
        specs = [*(replica.slots[name].spec for name in expected.counts), *expected.others]
        spares = self._spares = self._spares or Spares(len(self._shards))
        sent = [spares.slot_for(each, replica.slots[each.name].value.is_cuda) for each in specs]
        self._exchange = Exchange(self._calls, header, replica.held, sent, spares.reply)
        return self._exchange

    def _pattern_of(
        self, header: reduce_pb2.StepHeader, sent: Sequence[Divisible | Rows]
    ) -> _Pattern | None:
        """Returns None for a step that could not have been sent early."""
        if header.takes_rows or header.takes_deltas or header.reply:
            return None
        replica, counts, others = self._replica, self._counts, []
        # A worker that joins late takes an open round for the one in which the others are waiting.
        if replica.shares_tensors():
            return None
        for source in sent:
            name = source.spec.name
            if isinstance(source, Rows) or source.spec != replica.slots[name].spec:
                return None
            gradient = replica.stepped[name].grad if name in counts else None
            if gradient is None:
                others.append(source.spec)
                continue
            # This saves a try for scripts that clip. A scaler's own check counts as a change too.
            if self.factor is None and gradient._version != self._versions[name]:
                return None
            # The residuals of a GPU's tensors are on the GPU, and the spares are on the host.
            if self._feeds_back and gradient.device.type == streams.device_type():
                return None
        elements = sum(math.prod(source.spec.shape) for source in sent)
        if not counts or len(counts) + len(others) != len(sent) or elements < _FEWEST_ELEMENTS:
            return None
        return _Pattern(counts, others, header.contributor.weight, self.factor)

    def _matches(
        self, exchange: Exchange, header: reduce_pb2.StepHeader, sent: Sequence[Divisible | Rows]
    ) -> bool:
        return (
            exchange.held == self._replica.held
            and _terms_of(exchange.header) == _terms_of(header)
            and exchange.header.contributor.weight == header.contributor.weight
            and exchange.has_sent(cast(Sequence[Divisible], sent))
        )

    def _confirm(
        self, exchange: Exchange, header: reduce_pb2.StepHeader, write: UninterruptedWrite
    ) -> Reply | None:
        # From here on a shard may count the contribution, so another attempt must be its retry.
        ours, sent = header.contributor, exchange.header.contributor
        ours.request_id = sent.request_id
        ours.attempt.CopyFrom(sent.attempt)
        ours.attempt.is_retry = True
        confirmation = reduce_pb2.Confirmation(metrics=ours.metrics)
        try:
            with notices.in_round(self._shards, "model", exchange.held.name):
                responses, self._calls.residuals = exchange.confirm(
                    reduce_pb2.StepRequest(confirmation=confirmation)
                )
        except BaseException as failure:
            if isinstance(failure, Error) and failure.reason != "ROUND_TIMED_OUT":
                _log.debug(f"gradwire: a step is sent again: {failure}")
                return None
            self._calls.residuals.note(Outcome.STALE)
            raise
        self._exchange = None
        exchange.close()
        self._successes += 1
        if self._successes % _SUCCESSES == 0:
            self._period = max(self._period, _SHORTEST_PERIOD) // 2
        assert self._spares
        return self._load(responses, self._spares, write)

    def _load(
        self, responses: list[reduce_pb2.StepResponse], spares: Spares, write: UninterruptedWrite
    ) -> Reply:
        """Copies the new weights from the spares into the module."""
        replica, usual = self._replica, self._replica.reply_destination()
        # The usual destination remembers the server's order of the tensors, and this is another.
        if self._into is None or self._into[0] is not usual:
            tensors = IntoTensors(replica.tensors, False, replica.foreign_parameter_ids())
            self._into = usual, Assembly(tensors, len(self._shards))
        weights, specs = self._into[1], spares.specs or ()
        targets, found, checksums = (
            weights.destination.place(None, specs),
            self._calls.checksums(),
            {},
        )
        write.begin(responses[0].version_number)
        for spec, target in zip(specs, targets, strict=True):
            if target is None or 0 in spec.shape:
                continue
            spare = spares.slot_for(spec)
            if not isinstance(target, TorchSlot):
                (memory := target.open())[:] = spare.read()
                target.commit(memory)
                continue
            assign(target.value, spare.value)
            if target.address and spare.address in found:
                checksums[target.address] = found[spare.address]
        return Reply(responses, weights, checksums)

    def _learn(self, seen: _Pattern | None, header: reduce_pb2.StepHeader) -> None:
        self._expected = seen if seen == self._last else None
        self._last, self._header = seen, header
        if self._expected is None and self._successes == 0:
            self._spares = None
        for name, parameter in self._replica.stepped.items():
            known, handle = self._hooks.get(name, (None, None))
            if known is not parameter and parameter.requires_grad and parameter.is_leaf:
                if handle:
                    handle.remove()
                hook = functools.partial(_on_gradient, weakref.ref(self), name)
                handle = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
                self._hooks[name] = parameter, handle


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_gradient(steps: weakref.ref[EarlySteps], name: str, parameter: torch.Tensor) -> None:
    # The reference is weak, because the worker leaves the run when the script drops the optimizer.
    if alive := steps():
        alive.note_gradient(name, parameter)


def _terms_of(header: reduce_pb2.StepHeader) -> reduce_pb2.StepHeader:
    """Returns a copy without the fields in which a provisional header may differ."""
    terms = reduce_pb2.StepHeader()
    terms.CopyFrom(header)
    terms.ClearField("contributor")
    terms.provisional = False
    return terms
