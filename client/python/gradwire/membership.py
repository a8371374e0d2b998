from __future__ import annotations

import threading

from gradwire import _messages, _process
from gradwire._connection import Connection, expect, is_worth_retrying
from gradwire._transport import Stream, Upload
from gradwire.errors import ClosedError, Error
from gradwire.v1 import reduce_pb2

_REJOIN_PAUSE = 0.1


class Membership:
    """A worker's place in a model or a group, until it is closed.

    Rounds wait for members, and stop waiting for one that dies. After a lost connection it joins
    again by itself.
    """

    def __init__(self, connection: Connection, model: str | None, group: str | None) -> None:
        self._connection = connection
        self._request = _messages.build(
            reduce_pb2.JoinRequest, model=model, group=group, worker=connection.worker
        )
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._error: Error = ClosedError(f"this worker has left {model or group!r}")
        self._stream: Stream | None = None
        self.members: list[str] = []
        """As last heard, in name order."""
        try:
            connection.retry(self._join)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._hold, name="gradwire-member", daemon=True).start()

    @property
    def active(self) -> bool:
        return not self._ended.is_set()

    def check(self) -> None:
        """Raises why the membership has ended, as when another worker took its name."""
        if not self.active:
            raise self._error.with_traceback(None)

    def check_not_ousted(self) -> None:
        if not isinstance(self._error, ClosedError):
            self.check()

    def close(self) -> None:
        if _process.is_forked():
            return
        with self._lock:
            self._ended.set()
            if self._stream:
                self._stream.close()

    def __enter__(self) -> Membership:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _join(self) -> None:
        with self._lock:
            self.check()
            self._stream = self._connection.open("Reduce/Join", Upload(self._request))
        self._listen()

    def _listen(self) -> None:
        assert self._stream
        self.members = list(expect(self._stream.receive(reduce_pb2.JoinResponse, None)).members)

    def _hold(self) -> None:
        # A member outlasts any outage: it is the worker's own calls that give up.
        hear = self._listen
        while self.active:
            try:
                hear()
                hear = self._listen
            except Error as error:
                if not is_worth_retrying(error):
                    self._error = error
                    self._ended.set()
                self._ended.wait(_REJOIN_PAUSE)
                hear = self._join
