"""One sync's exchange with the server. It uses only its own memory, so any thread may run it."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from gradwire._services import merge_shards
from gradwire._tensors.error_feedback import Residuals
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import owner_of
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import TorchSlot, new_slot
from gradwire._torch.module_tensors import IntoTensors, ModuleTensors
from gradwire._torch.step_call import StepCalls
from gradwire._transport import messages
from gradwire._transport.interface import Divisible, Spec, Target
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.progress import Progress
from gradwire.errors import ConflictError
from gradwire.results import ModelInfo, Outcome, StepResult
from gradwire.v1 import reduce_pb2

# The share of its unsent drift that a worker keeps, as kKeptOfUnsent in client/cpp/local_steps.cc.
_KEPT_OF_UNSENT = 0.9


class Arrivals(IntoTensors):
    """Checks a reply against the module, but receives it into new tensors on the host.

    A reply that is cut short therefore changes nothing.
    """

    in_place = False

    def __init__(self, tensors: ModuleTensors) -> None:
        super().__init__(tensors, False, ())
        self._lock = threading.Lock()
        self._arrived: dict[str, TorchSlot] = {}

    def values(self) -> dict[str, torch.Tensor]:
        return {name: slot.value for name, slot in self._arrived.items()}

    def _target_for(self, spec: Spec, slot: Slot) -> Target | None:
        super()._target_for(spec, slot)
        name = owner_of(slot.spec)
        with self._lock:
            if name not in self._arrived:
                self._arrived[name] = new_slot(spec, "cpu")
            return self._arrived[name]


@dataclasses.dataclass
class Sync:
    """What a sync sends, and what has come back."""

    header: reduce_pb2.StepHeader
    held: ModelInfo
    fragment: list[str]
    sent: Sequence[Divisible]
    writes: Sequence[Divisible]
    written: set[str]
    synced: Mapping[str, torch.Tensor]
    arrivals: Arrivals
    progress: Progress
    # Set if a stale worker must go through the next round with weight 0. It makes that header.
    idle_header: Callable[[], reduce_pb2.StepHeader] | None
    # True if what top-k leaves out is to stay in the module, and not in a residual.
    keeps_unsent: bool = False
    # Then, once the sync has counted, what to add to each parameter of the fragment.
    moves: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    was_stale: bool = False
    # True if the replies do not make up one version, which must then be pulled.
    is_incomplete: bool = False

    def run(self, calls: StepCalls, shards: int) -> StepResult:
        first = last = self._exchange(calls, shards, self.header, self.held, self.sent, self.writes)
        calls.residuals.note(first.outcome)
        if self.keeps_unsent and self.has_counted(first) and not self.is_incomplete:
            self._find_moves(calls.residuals)
        # The others have moved on to the next fragment, and their next round waits for this worker.
        # If it came only with its own next sync, they would all stand idle until then.
        while last.outcome is Outcome.STALE and self.idle_header and not self.is_incomplete:
            last = self._exchange(calls, shards, self.idle_header(), last.model, [], [])
        return dataclasses.replace(first, model=last.model)

    def has_counted(self, result: StepResult) -> bool:
        return result.outcome in (Outcome.APPLIED, Outcome.PARTIAL) and not self.was_stale

    def _find_moves(self, residuals: Residuals) -> None:
        """Turns each drift into the way from where its parameter was to where it should be.

        That is the run's new value, plus most of the progress that has not been sent.
        """
        arrived = self.arrivals.values()
        for source in self.sent:
            if (name := source.spec.name) not in self.synced or not isinstance(source, TorchSlot):
                continue
            move = self.moves[name] = source.value
            for first, unsent in residuals.take(name):
                part = move.view(-1)[first : first + unsent.size]
                part.sub_(torch.from_numpy(unsent), alpha=_KEPT_OF_UNSENT)
            if name in arrived:
                move.sub_(self.synced[name]).add_(arrived[name])

    def _exchange(
        self,
        calls: StepCalls,
        shards: int,
        header: reduce_pb2.StepHeader,
        held: ModelInfo,
        sent: Sequence[Divisible],
        writes: Sequence[Divisible],
    ) -> StepResult:
        weights = Assembly(self.arrivals, shards)
        calls.synced = {**self.synced, **self.arrivals.values()}
        with (write := UninterruptedWrite(None)):
            responses = calls.run(header, held, sent, writes, weights, write, self.progress)
        results = [messages.fields_of(response.result) for response in responses]
        parts = [result.pop("model") for result in results]
        self.was_stale |= any(each["outcome"] is Outcome.STALE for each in results)
        self.is_incomplete |= calls.missed_delta or not merge_shards.match(parts)
        try:
            weights.check_same_tensors("the reply")
        except ConflictError:
            self.is_incomplete = True
        model = merge_shards.model(parts)
        return StepResult(model=model, **merge_shards.result(results, of_step=True))
