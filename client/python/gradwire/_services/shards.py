"""The servers that a client is connected to, and how to run a call on all of them.

A client has one server, or several shards that each hold a part of every tensor. docs/shards.md has
the rules.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gradwire._services import merge_shards
from gradwire._services.together import Transfer
from gradwire._services.worker_name import NameClaim
from gradwire._tensors.device import streams
from gradwire._transport import messages
from gradwire._transport.connection import Connection, Scope
from gradwire._transport.interrupts import DeferSignals
from gradwire.errors import Error
from gradwire.results import ModelInfo, Version
from gradwire.v1 import tensor_pb2

T = TypeVar("T")

# The limit is low, because each attempt may transfer a whole model.
_ATTEMPTS_AT_ONE_VERSION = 5
_LABEL = re.compile(r"shard \d+: ")


class Shards(tuple[Connection, ...]):
    """The connections to a client's servers, in shard order. Thread-safe.

    The first server holds all queues and replays, and its connection generates the request ids.
    """

    # Keeps other clients on this host from taking the same default name.
    name_claim: NameClaim | None = None
    # True for the subclass in `_torch.team`, whose calls all the ranks of a team make together.
    is_team = False

    @property
    def several(self) -> bool:
        return len(self) > 1

    @property
    def worker(self) -> str:
        """The name under which rounds list this client."""
        return self[0].worker

    @property
    def has_deltas(self) -> bool:
        """Whether calls can move deltas. The grpcio transport cannot, and nor can a team."""
        return self[0].transport.name == "native" and not self.is_team

    def name_on(self, shard: int, name: str) -> str:
        """Returns the name of a model or a group on one shard, such as "resnet@1of4"."""
        return f"{name}@{shard}of{len(self)}" if self.several and isinstance(name, str) else name

    def id_on(self, shard: int, joined: str) -> str:
        """Picks one shard's value out of a model id or an epoch that was joined with commas."""
        ids = joined.split(",")
        return ids[shard] if len(ids) == len(self) else joined

    def version_on(self, shard: int, version: Version | int | None) -> tensor_pb2.Version | None:
        """Returns `version` as a message for one shard, with that shard's own epoch."""
        if (message := messages.version(version)) is not None:
            message.epoch = self.id_on(shard, message.epoch)
        return message

    def each(self, work: Callable[[int], T]) -> list[T]:
        """Runs `work(shard)` for all shards concurrently, and returns the results in order.

        The first failure cancels the other shards' calls, and is raised.
        """
        if not self.several:
            return [work(0)]
        scope, callers = Scope(), streams.current()
        values: list[Any] = [None] * len(self)
        failures: list[BaseException] = []

        def run(shard: int) -> None:
            try:
                streams.adopt(callers)
                with scope.entered():
                    values[shard] = work(shard)
            except BaseException as failure:
                failures.append(self.label_error(shard, failure))
                scope.cancel()

        others = [
            threading.Thread(target=run, args=[shard], name="gradwire-shard", daemon=True)
            for shard in range(1, len(self))
        ]
        try:
            with DeferSignals(scope.cancel):
                for thread in others:
                    thread.start()
                run(0)
                _join(others)
        except BaseException:
            # Wait for the threads, which must not write to the caller's tensors after this returns.
            scope.cancel()
            _join(others)
            raise
        if failures:
            # Prefer an exception such as KeyboardInterrupt to the errors of the calls that it
            # cancelled, which may have been recorded first.
            raise next((each for each in failures if not isinstance(each, Error)), failures[0])
        return values

    def together(self, what: str, work: Callable[[Shards, Transfer], T], transfer: Transfer) -> T:
        """Runs `work`, which makes calls. In a team only the leader does, and without tensors.

        `what` names the call, so that ranks which make different calls find that out.
        """
        return work(self, transfer)

    def lead(self, what: str, work: Callable[[Shards], T]) -> T:
        """Like `together`, for calls that carry no tensors."""
        return self.together(what, lambda shards, _: work(shards), Transfer())

    def gather(self, what: str, value: T, patience: float | None = None) -> list[T]:
        """Returns each rank's `value`, the leader's first, so that all can decide alike.

        If some rank has not come within `patience` seconds, the team is broken up, and this raises.
        """
        return [value]

    def follow(self, tensors: Mapping[str, Any], parameters: Sequence[Any] = ()) -> None:
        """Gives a team the model's tensors and the optimizer's parameters, for their layouts."""

    def is_first_replica(self, name: str) -> bool:
        """Returns whether no earlier rank has this rank's values of a tensor of the model."""
        return True

    def keep_to_channel(self) -> None:
        """Makes a team avoid the script's process groups, so that its calls can run beside them."""

    def abandon(self) -> None:
        """Breaks up a team, even while a call is under way on another thread."""

    def retry(self, attempt: Callable[[], T]) -> T:
        """Like `Connection.retry`, for an attempt that calls every shard."""
        return self[0].retry(attempt, "a shard" if self.several else "")

    def at_one_version(self, work: Callable[[int], ModelInfo]) -> ModelInfo:
        """Runs `work` on all shards until they return parts of one version, and merges those.

        Raises ConflictError if the parts still differ after a few attempts.
        """
        for _ in range(_ATTEMPTS_AT_ONE_VERSION):
            if merge_shards.match(parts := self.each(work)):
                return merge_shards.model(parts)
        raise merge_shards.shards_differ(parts)

    def label_error(self, shard: int, failure: BaseException) -> BaseException:
        """Returns `failure` with the shard's number in its message, if there are several shards."""
        if isinstance(failure, Error) and self.several and not _LABEL.match(str(failure)):
            return type(failure)(f"shard {shard}: {failure}", failure.reason)
        return failure

    def close(self) -> None:
        for connection in self:
            connection.close()
        if self.name_claim:
            self.name_claim.release()


def _join(threads: Sequence[threading.Thread]) -> None:
    for thread in threads:
        if thread.ident:
            thread.join()
