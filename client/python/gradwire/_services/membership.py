"""The public `Membership` class, which holds a Join call open to every shard.

The open call tells the server that the worker is alive. `Client.join` and the training code create
memberships.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from gradwire._services.shards import Shards
from gradwire._transport import messages, process
from gradwire._transport.connection import Connection, expect
from gradwire._transport.interface import Stream, Upload
from gradwire.errors import ClosedError, Error
from gradwire.v1 import reduce_pb2

_REJOIN_PAUSE = 0.1
# A server learns that a worker has left only after `close` has returned. A successor in the same
# process waits for that, because it would otherwise take the run to be in use, and discard its
# checkpoint. The wait ends this many seconds after the `close`: the name may be in use again.
_PATIENCE_WITH_LEAVER = 10.0
# When that wait ends, by the server's address, the model and the worker that has left.
_leavers: dict[tuple[str, str, str], float] = {}


class Membership:
    """A worker's membership of a model or a group, which lasts until it is closed.

    Rounds wait for members, and stop waiting for a member that dies. After a lost connection, the
    worker joins again automatically.
    """

    def __init__(
        self,
        shards: Shards,
        name: str,
        target: Literal["model", "group"],
        refresh: Callable[[int], None] | None = None,
        **fields: Any,
    ) -> None:
        """`refresh` is called on another thread when the server asks for a copy of the model.

        `fields` are further fields of the JoinRequest.
        """
        self._joins: list[_Join] = []
        try:
            for shard, connection in enumerate(shards):
                own = {"worker": connection.worker, target: shards.name_on(shard, name), **fields}
                request = messages.build(reduce_pb2.JoinRequest, **own)
                self._joins.append(_Join(connection, request, refresh))
        except BaseException:
            self.close()
            raise

    @property
    def members(self) -> list[str]:
        """The members' names, sorted, as the server last reported them."""
        return self._joins[0].members

    @property
    def active(self) -> bool:
        return all(join.active for join in self._joins)

    def check(self) -> None:
        """If the membership has ended, raises the cause, such as another worker taking the name."""
        for join in self._joins:
            join.check()

    def _note_training(self) -> None:
        """Records that this worker is training, so that a rejoin tells the server so again."""
        for join in self._joins:
            join.request.training = True

    def _check_not_ousted(self) -> None:
        """Closes the membership and raises if an error ended it, rather than a call to `close`."""
        for join in self._joins:
            if not isinstance(join.error, ClosedError):
                self.close()
                join.check()

    def close(self) -> None:
        for join in self._joins:
            join.close()

    def __enter__(self) -> Membership:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Join:
    """Holds the Join call to one server open on a background thread, and rejoins after outages."""

    def __init__(
        self,
        connection: Connection,
        request: reduce_pb2.JoinRequest,
        refresh: Callable[[int], None] | None,
    ) -> None:
        self._connection, self.request, self._refresh = connection, request, refresh
        name = request.model or request.group
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self.error: Error = ClosedError(
            f"this worker has left {name!r}: wrap the optimizer again, or join again"
        )
        self._stream: Stream | None = None
        self.members: list[str] = []
        try:
            connection.retry(self._join)
            _leavers.pop(self._key(request.worker), None)
            threading.Thread(target=self._hold, name="gradwire-member", daemon=True).start()
            while self.active and self._lists_leaver():
                time.sleep(0.005)
        except BaseException:
            self.close()
            raise

    @property
    def active(self) -> bool:
        return not self._ended.is_set()

    def check(self) -> None:
        if not self.active:
            raise self.error.with_traceback(None)

    def close(self) -> None:
        if process.is_forked():
            return
        if self.active and self.request.model:
            _note_leaver(self._key(self.request.worker))
        with self._lock:
            self._ended.set()
            self._refresh = None
            if self._stream:
                self._stream.close()

    def _key(self, worker: str) -> tuple[str, str, str]:
        return self._connection.address, self.request.model, worker

    def _lists_leaver(self) -> bool:
        now = time.monotonic()
        return any(now < _leavers.get(self._key(member), 0) for member in self.members)

    def _join(self) -> None:
        with self._lock:
            self.check()
            self._stream = self._connection.open("Reduce/Join", Upload(self.request))
        self._listen()

    def _listen(self) -> None:
        assert self._stream
        response = expect(self._stream.receive(reduce_pb2.JoinResponse, None))
        self.members = list(response.members)
        if response.refresh_from and (refresh := self._refresh):
            refresh(response.refresh_from)

    def _hold(self) -> None:
        # Keep rejoining however long an outage lasts. Only the worker's other calls time out.
        hear = self._listen
        while self.active:
            try:
                hear()
                hear = self._listen
            except Error as error:
                if not self._connection.is_worth_retrying(error):
                    self.error = error
                    self._ended.set()
                self._ended.wait(_REJOIN_PAUSE)
                self._connection.renew(error)
                hear = self._join


def _note_leaver(key: tuple[str, str, str]) -> None:
    now = time.monotonic()
    for other, until in _leavers.copy().items():
        if until < now:
            _leavers.pop(other, None)
    _leavers[key] = now + _PATIENCE_WITH_LEAVER
