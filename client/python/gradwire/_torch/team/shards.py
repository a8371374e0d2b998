"""`TeamShards`, which runs each call of the training code on all the ranks of a team."""

from __future__ import annotations

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from gradwire._services.shards import Shards
from gradwire._services.together import Errand, Transfer
from gradwire._tensors.placement import NewTensors, spec_differs_error
from gradwire._tensors.torch_slots import local_of, new_slot
from gradwire._torch.team.channel import Channel
from gradwire._torch.team.division import Division
from gradwire._torch.team.leading import Held, Leading
from gradwire._torch.team.shares import Incoming, Outgoing
from gradwire._torch.writes import VALUE
from gradwire._transport.connection import Scope
from gradwire._transport.interface import Spec
from gradwire._transport.process import on_new_thread
from gradwire.errors import ConflictError, Error, UnsupportedError
from gradwire.v1 import tensor_pb2

T = TypeVar("T")

# Each attempt may transfer a whole model.
_ATTEMPTS = 5
# How `workers.packing` names the state of the optimizer's parameter with this number.
_NUMBERED_STATE = re.compile(r"optimizer/state/(\d+)/")


class TeamShards(Shards):
    """One rank's connections, and its place in a team. Use it from one thread at a time."""

    is_team = True

    def __new__(cls, shards: Shards, *_: object) -> TeamShards:
        return super().__new__(cls, shards)

    def __init__(self, shards: Shards, ranks: Sequence[int], group: Any = None) -> None:
        """All of `ranks` must call it. `group`, if given, gathers plain tensors on a GPU."""
        self._alone, self._group, self._channel = shards, group, Channel(ranks)
        self.leads = self._channel.rank == 0
        own = [secrets.token_hex(16), shards[0].worker]
        self._secret, self._worker = self.gather("start", own)[0]
        self._keys = itertools.count()
        self._tensors: Mapping[str, Any] = {}
        self._parameters: Sequence[torch.Tensor] = ()
        # The specs of each shard's last reply, which the leader does not send again.
        self._specs: list[tuple[Spec, ...]] = [()] * len(shards)

    @property
    def worker(self) -> str:
        return self._worker

    @property
    def is_open(self) -> bool:
        return self._channel.is_open

    def copy(self) -> TeamShards:
        vars(other := tuple.__new__(TeamShards, self)).update(vars(self))
        return other

    def follow(self, tensors: Mapping[str, Any], parameters: Sequence[torch.Tensor] = ()) -> None:
        self._tensors, self._parameters = tensors, parameters

    def new_rank(self) -> tensor_pb2.TeamRank:
        """Returns this rank's place, under a key that all the ranks now share."""
        key, channel = f"{self._secret}-{next(self._keys)}", self._channel
        return tensor_pb2.TeamRank(key=key, rank=channel.rank, size=channel.size)

    def is_first_replica(self, name: str) -> bool:
        like = self._tensors[name]
        return self._division(tuple(like.shape), like).is_first_replica

    def keep_to_channel(self) -> None:
        self._group = None
        for name, like in self._tensors.items():
            if self._division(tuple(like.shape), like).uses_mesh:
                raise UnsupportedError(
                    f"a sync with a delay runs beside the script's own collectives, and moving "
                    f"{name!r} would need its device mesh too: shard the model with FSDP2 on a "
                    "mesh of one dimension, or leave out delay"
                )

    def abandon(self) -> None:
        self._channel.close()

    def gather(self, what: str, value: T, patience: float | None = None) -> list[T]:
        return self._channel.gather(what, value, patience)

    def agree(self, what: str, work: Callable[[], T]) -> list[T]:
        """Returns what `work` returns on each rank. If it raises on any, this raises on all."""
        try:
            value, failure = work(), None
        except Error as error:
            value, failure = None, error
        except BaseException as error:
            told = Error(f"rank {self._channel.rank} of this team has raised {error!r}")
            try:
                # The other ranks may be waiting for this one in one of the script's own groups.
                self.gather(what, [None, told], patience=5)
            finally:
                raise error
        outcomes: list[Any] = self.gather(what, [value, failure])
        if first := next((failure for _, failure in outcomes if failure), None):
            raise first
        return [value for value, _ in outcomes]

    def together(self, what: str, work: Callable[[Shards, Transfer], T], transfer: Transfer) -> T:
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._attempt(what, work, transfer, repeats=attempt > 0)
            except ConflictError as error:
                if error.reason != "SHARES_GONE":
                    raise
        return self._attempt(what, work, transfer, repeats=True)

    def _attempt(
        self, what: str, work: Callable[[Shards, Transfer], T], transfer: Transfer, repeats: bool
    ) -> T:
        team = self.new_rank()
        if transfer.sent and (repeats or not transfer.may_be_refused):
            self.agree(
                f"{what}, with tensors",
                lambda: Outgoing(transfer, self._of_source).put(self._alone, team),
            )
        shares = team.key if transfer.sent else ""
        lead = functools.partial(self._lead, work, shares, repeats)
        result, replies = self._await_leader(what, lead, transfer.errand)
        if replies:
            held = [self._held(shard, reply) for shard, reply in enumerate(replies)]
            self._receive(what, transfer, result, held)
        return result  # type: ignore[no-any-return]

    def _lead(self, work: Callable[[Shards, Transfer], Any], shares: str, repeats: bool) -> Any:
        """Makes the call. Returns its result, and the key and any new specs of each held reply."""
        connections = [Leading(connection, shares, repeats) for connection in self]
        nowhere = NewTensors(lambda spec: new_slot(spec, "cpu"))
        result = work(Shards(connections), Transfer(into=nowhere))
        replies = [each.held for each in connections if each.held]
        if len(replies) < len(self):
            return result, None
        return result, [
            (key, None if specs == last else [spec[:5] for spec in specs])
            for (key, specs), last in zip(replies, self._specs, strict=True)
        ]

    def _held(self, shard: int, reply: Any) -> Held:
        key, specs = reply
        if specs is not None:
            self._specs[shard] = tuple(
                Spec(n, t, tuple(shape), *rest) for n, t, shape, *rest in specs
            )
        return Held(key, self._specs[shard])

    def _await_leader(self, what: str, lead: Callable[[], Any], errand: Errand | None) -> Any:
        """Returns what `lead` returns on the leader. Meanwhile all ranks run `errand`, if asked."""
        if errand is None:
            return self.agree(what, lambda: lead() if self.leads else None)[0]
        scope, future = Scope(), None

        def lead_in_scope() -> Any:
            with scope.entered():
                return lead()

        def next_event() -> Any:
            while future:
                errand.wakes.clear()
                if number := errand.take():
                    return number
                if future.done():
                    return future.result()
                errand.wakes.wait()
            return None

        try:
            if self.leads:
                future = on_new_thread(lead_in_scope, "gradwire-leader")
                future.add_done_callback(lambda _: errand.wakes.set())
            while isinstance(event := self.agree(what, next_event)[0], int):
                errand.run(event)
            return event
        except BaseException:
            scope.cancel()
            raise

    def _receive(self, what: str, transfer: Transfer, result: Any, replies: list[Held]) -> None:
        incoming = Incoming(transfer, replies, self._of_spec)
        if transfer.write and transfer.version_of and transfer.into.in_place:
            transfer.write.begin(transfer.version_of(result))
        self.agree(
            f"the end of {what}",
            lambda: incoming.get(self._alone, self._channel.rank, self._channel.size),
        )
        incoming.finish()

    def _of_model(self, name: str) -> Any:
        return self._tensors.get(name, self._tensors.get(name.removeprefix(VALUE)))

    def _of_source(self, source: Any) -> Division:
        """Divides a source as its own DTensor is, or else as the model's tensor of its name is."""
        if (like := getattr(source, "whole", None)) is None:
            like = self._of_model(source.spec.name)
        if like is None or local_of(like) is like:
            return self._division(source.spec.shape, like)
        return self._division(tuple(like.shape), like)

    def _of_spec(self, spec: Spec) -> Division:
        """Optimizer state that has its parameter's shape is divided as that parameter is."""
        if (like := self._of_model(spec.name)) is not None:
            if local_of(like) is not like and like.shape != spec.shape:
                raise spec_differs_error(spec, spec._replace(shape=tuple(like.shape)))
            return self._division(spec.shape, like)
        if (numbered := _NUMBERED_STATE.match(spec.name)) and (
            (number := int(numbered[1])) < len(self._parameters)
        ):
            like = self._parameters[number]
        else:
            like = self._tensors.get(spec.name.partition("/")[2])
        return self._division(
            spec.shape, like if like is not None and like.shape == spec.shape else None
        )

    def _division(self, shape: tuple[int, ...], like: Any) -> Division:
        if like is not None and local_of(like) is not like:
            return Division(shape, like, self._channel)
        # The script may have destroyed its groups, and then only the team's channel is left.
        if torch.is_tensor(like) and not like.is_cpu and torch.distributed.is_initialized():
            return Division(shape, None, self._channel, self._group, like.device)
        return Division(shape, None, self._channel)
