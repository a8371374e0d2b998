"""Keeps a sampler's weights up to date with hardly a pause. `Client.subscribe` creates one.

A background thread fetches each new version, as deltas from the one that the weights hold, and
`update` writes it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from gradwire._services import pull_call
from gradwire._services.pending_version import PendingVersion, shared_specs
from gradwire._services.pull_call import Fetched
from gradwire._services.puller import Order
from gradwire._services.shards import Shards
from gradwire._tensors.convert import Tensors
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import Destination
from gradwire._transport import messages, process
from gradwire._transport.connection import Scope
from gradwire._transport.finalizer import finalizer
from gradwire._transport.interrupts import DeferSignals, UninterruptedWrite
from gradwire.errors import ClosedError, NotFoundError
from gradwire.results import ModelInfo, Version

# The seconds that one background pull waits for a new version. Each pull tells the server which
# version the weights hold. A cancelled pull may arrive late with an older number, and the short
# wait lets the next one correct that soon.
_FETCH_WAIT = 5.0
_PAUSE_AFTER_FAILURE = 1.0
# While deltas keep failing to fit, as when the weights have a narrower type than the server's, more
# and more updates go without them, up to this many in a row.
_MOST_UPDATES_WITHOUT_DELTAS = 63


class Subscription:
    """Fetches a model's versions in the background. The weights change only during `update`.

    Only one thread at a time may call `update`. Close the subscription, or use it in a `with`
    block, to stop fetching.
    """

    def __init__(
        self,
        shards: Shards,
        name: str,
        tensors: Tensors,
        destination: Callable[[], Destination],
        have: Version | int | None,
    ) -> None:
        self._shards, self._name, self._have = shards, name, have
        self._weights = _Weights(tensors, destination, len(shards))
        self._fetcher = _Fetcher(shards, name)
        self._close = finalizer(self, self._fetcher.close)
        self._backoff = self._updates_without_deltas = 0
        with contextlib.suppress(NotFoundError):
            self._start(0)

    @property
    def model(self) -> ModelInfo | None:
        """Describes the version that the weights hold. None until the model exists."""
        return self._fetcher.held

    @property
    def version(self) -> Version | None:
        """The version that the weights hold. None until the model exists."""
        return self.model.version if self.model else None

    def update(self, wait: float = 0) -> Version:
        """Writes the newest version that has been fetched. Returns the version then held.

        wait: If no new version has been fetched, the seconds to wait for one. If the weights hold
            no version yet, `update` waits for the model for at least the client's `retry_timeout`.

        After a failure, no later call returns until the weights are one whole version again.
        """
        wait = messages.seconds("wait", wait)
        self._shards[0].check_open()
        self._fetcher.check_open()
        if not (held := self.model):
            return self._start(max(wait, self._shards[0].retry_timeout))
        if not (fetched := self._fetcher.newest(wait)):
            return held.version
        order = Order(self._name, base=self._fetcher.base)
        with (write := UninterruptedWrite(held.version.number)):
            assembly = self._weights.assembly()
            loaded, missed = pull_call.load(self._shards, order, fetched, assembly, write)
            self._weights.finish()
            self._note_fit(2 * missed <= loaded.size_bytes)
            self._fetcher.note_loaded(loaded)
        return loaded.version

    def close(self) -> None:
        """Stops fetching. The weights keep their values."""
        self._close()

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note_fit(self, fitted: bool) -> None:
        """Decides whether the next version is fetched as deltas."""
        if self._updates_without_deltas:
            self._updates_without_deltas -= 1
        elif fitted:
            self._backoff = 0
        else:
            self._updates_without_deltas = self._backoff
            self._backoff = min(2 * self._backoff + 1, _MOST_UPDATES_WITHOUT_DELTAS)
        self._fetcher.takes_deltas = self._shards.has_deltas and not self._updates_without_deltas

    def _start(self, wait: float) -> Version:
        """Loads the first version on the caller's thread, and starts to fetch the later ones."""
        base = (self._have or 0) if self._fetcher.takes_deltas else None
        order = Order(self._name, wait=wait, base=base)
        destination = self._weights.new_destination()
        with (write := UninterruptedWrite(None)):
            loaded = pull_call.pull(self._shards, order, destination, write)
            # The targets are found now, so that the first update is as quick as the others.
            self._weights.assembly().destination.place(None, shared_specs(destination.specs or ()))
            self._fetcher.start(loaded)
        return loaded.version


class _Weights:
    """The caller's tensors. Finding their targets is slow, so those are kept until any moves."""

    def __init__(self, tensors: Tensors, new: Callable[[], Destination], shards: int) -> None:
        self._tensors, self.new_destination, self._shards = tensors, new, shards
        self._assembly: Assembly | None = None
        self._marks: list[object] = []

    def assembly(self) -> Assembly:
        marks = self._find_marks()
        if not self._assembly or marks != self._marks:
            self._assembly, self._marks = Assembly(self.new_destination(), self._shards), marks
        return self._assembly

    def finish(self) -> None:
        """Calls the destination's `finish`, and leaves it ready for the next version."""
        assert self._assembly
        destination = self._assembly.destination
        placed = dict(destination.tensors or {})
        try:
            destination.finish()
        finally:
            destination.tensors = placed

    def _find_marks(self) -> list[object]:
        """Returns a value that changes when a tensor is added, replaced or moved."""
        if not isinstance(self._tensors, Mapping):
            from gradwire._tensors.torch_slots import fingerprint

            return fingerprint(self._tensors)
        torch: Any = sys.modules.get("torch")
        marks: list[object] = []
        for name, value in self._tensors.items():
            marks += name, id(value), getattr(value, "shape", None), getattr(value, "dtype", None)
            if torch and isinstance(value, torch.Tensor):
                marks += value.data_ptr(), value.stride()
        return marks


class _Fetcher:
    """The background thread, and what it shares with the caller's. It never touches the weights."""

    def __init__(self, shards: Shards, name: str) -> None:
        self._shards, self._name = shards, name
        self.takes_deltas = shards.has_deltas
        self.held: ModelInfo | None = None
        self._changed = threading.Condition()
        # The newest version that has been fetched. Its deltas start from `held`.
        self._fetched: Fetched | None = None
        # The last one to be written. The thread frees it, so that the caller need not wait.
        self._spent: Fetched | None = None
        # The open pull, and what it is downloading.
        self._scope = Scope()
        self._arriving: PendingVersion | None = None
        self._failure: Exception | None = None
        self._closed = False

    @property
    def base(self) -> Version | None:
        return self.held.version if self.held and self.takes_deltas else None

    def start(self, held: ModelInfo) -> None:
        self.held = held
        threading.Thread(target=self._run, name="gradwire-subscription", daemon=True).start()

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the subscription is closed: call `subscribe` again")

    def newest(self, wait: float) -> Fetched | None:
        """Returns the fetched version, which stays until `note_loaded`, or raises the failure."""
        with self._changed:
            self._changed.wait_for(lambda: self._fetched or self._failure or self._closed, wait)
            self.check_open()
            if self._failure and not self._fetched:
                raise self._failure.with_traceback(None)
            return self._fetched

    def note_loaded(self, loaded: ModelInfo) -> None:
        with self._changed:
            self.held, self._spent, self._fetched = loaded, self._fetched, None
            # The open pull asked for deltas from the version that the weights no longer hold, so it
            # is cancelled unless it brings whole tensors.
            if not (self._arriving and self._arriving.is_whole):
                self._scope.cancel()

    def close(self) -> None:
        if not process.is_forked():
            with DeferSignals(), self._changed:
                self._closed, self._fetched = True, None
                self._scope.cancel()
                self._changed.notify_all()

    def _run(self) -> None:
        while not self._closed:
            # After an outage, the first pull does not wait, so that the failure is soon forgotten.
            lost = self._failure and not isinstance(self._failure, NotFoundError)
            try:
                self._fetch(0 if lost else _FETCH_WAIT)
            except Exception as failure:
                with self._changed:
                    self._failure = failure
                    self._changed.notify_all()
                    if isinstance(failure, ClosedError):
                        return
                    self._changed.wait(_PAUSE_AFTER_FAILURE)

    def _fetch(self, wait: float) -> None:
        """Fetches a version that is newer than the held and the fetched one, if there is any."""
        with self._changed:
            if self._closed or not (held := self.held):
                return
            have = self._fetched.model.version if self._fetched else held.version
            order = Order(
                self._name, have=have, wait=wait, base=self.base, holds=held.version.number
            )
            scope = self._scope = Scope()
            spent, self._spent = self._spent, None
        del spent
        try:
            with scope.entered():
                fetched = pull_call.fetch(self._shards, order, self._note_arriving)
        except Exception:
            if scope.cancelled:
                return
            raise
        finally:
            self._arriving = None
        with self._changed:
            self._failure = None
            if fetched and not self._closed and (self.held is held or self._fits(fetched)):
                self._fetched = fetched
                self._changed.notify_all()

    def _note_arriving(self, pending: PendingVersion) -> None:
        self._arriving = pending

    def _fits(self, fetched: Fetched) -> bool:
        """Returns whether a version is of use, although `held` changed while it was fetched."""
        assert self.held
        new, held = fetched.model.version, self.held.version
        return fetched.pending.is_whole and new.epoch == held.epoch and new.number > held.number
