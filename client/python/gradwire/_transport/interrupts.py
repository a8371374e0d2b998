"""Defers exceptions from signal handlers, such as KeyboardInterrupt, to points that are safe.

Python can run a signal handler between any two instructions of the main thread. An exception at
such a point can leave one of grpcio's locks held forever, or a model's weights half written. During
a call, the client therefore wraps the program's handlers in its own, which catches their exception
and raises it later.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gradwire._transport.interface import Meter, Placement, Spec, Target
from gradwire.errors import ClosedError, Error

# The signals that users, schedulers and timers send to stop a program or to ask it to save.
_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
# A second Ctrl-C, this many seconds after the first, interrupts even a write of the weights.
PATIENCE = 3.0

_log = logging.getLogger("gradwire")


class _MainThread:
    """The main thread's open sections, the program's own handlers, and any deferred exception."""

    def __init__(self) -> None:
        self.sections: list[DeferSignals] = []
        self.handlers: dict[int, Any] = {}
        self.raised: BaseException | None = None

    def enter(self, section: DeferSignals) -> None:
        """Opens a section. The outermost one installs `handle` over the program's handlers."""
        if not self.sections:
            # The wrappers in `signal` take ten times as long, to turn each handler into an enum.
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)) and handler != self.handle:
                    self.handlers[number] = handler
                    _signal.signal(number, self.handle)
        self.sections.append(section)

    def leave(self) -> None:
        """Closes a section, and raises any deferred exception.

        The outermost section also restores the program's handlers.
        """
        self.sections.pop()
        try:
            for number in () if self.sections else reversed(self.handlers):
                # A handler may have installed a different handler, which must then stay.
                if _signal.getsignal(number) == self.handle:
                    _signal.signal(number, self.handlers[number])
        finally:
            raised, self.raised = self.raised, None
        if raised:
            raise raised from None

    def handle(self, number: int, frame: Any) -> None:
        for section in self.sections:
            if isinstance(section, UninterruptedWrite):
                return section.handle(number, frame)
        self.run_handler(number, frame)

    def run_handler(self, number: int, frame: Any) -> None:
        """Runs the program's handler. If it raises, defers the exception and cancels sections."""
        try:
            self.handlers[number](number, frame)
        except BaseException as raised:
            self.raised = self.raised or raised
            for section in self.sections:
                if section.cancel:
                    # Cancel on a new thread: the interrupted code may hold a lock that `cancel`
                    # needs.
                    _thread.start_new_thread(section.cancel, ())


_main = _MainThread()


class DeferSignals:
    """A `with` block during which exceptions from signal handlers are deferred.

    A deferred exception is raised when a section ends. If a handler raises, `cancel` is called on
    another thread, and should make the block end soon. Off the main thread, a section does nothing.
    """

    def __init__(self, cancel: Callable[[], object] | None = None) -> None:
        self.cancel = cancel
        self._on_main = _thread.get_ident() == threading.main_thread().ident

    def __enter__(self) -> None:
        if self._on_main:
            _main.enter(self)
            if _main.raised and self.cancel:
                _main.leave()

    def __exit__(self, *_: Any) -> None:
        if self._on_main:
            _main.leave()


class _Destination(Protocol):
    """The part of `_tensors.placement.Destination` that `UninterruptedWrite` needs."""

    in_place: bool


class UninterruptedWrite(DeferSignals):
    """A section that overwrites the caller's weights, and avoids leaving them half written.

    Once writing has begun, signal handlers are postponed until the section ends, and so is an
    exception from the caller's progress function. If the section fails anyway, its error says which
    versions the weights are a mix of. `held` is the number of the version that they held before, if
    that is known.
    """

    def __init__(self, held: int | None) -> None:
        super().__init__()
        self._held = held
        self._lock = threading.RLock()
        self._abandoned = False
        self._postponed: dict[int, Any] = {}
        self._first_press = 0.0
        self._from_meter: BaseException | None = None
        # The numbers of the versions that have been partly written. `note_whole` clears it.
        self.mixed: list[int] = []
        self._begun = False

    def begin(self, version: int) -> None:
        """Records that `version` is about to be written. Every thread calls it before writing.

        Raises ClosedError if a signal has already interrupted the call.
        """
        with self._lock:
            if self._abandoned:
                raise ClosedError("the call was interrupted")
            self._begun = True
            if version not in self.mixed:
                self.mixed.append(version)

    def note_whole(self) -> None:
        """Records that one version has been written completely, so the weights are not a mix."""
        self.mixed.clear()

    def placement(
        self, place: Placement[Any], destination: _Destination, version_of: Callable[[Any], int]
    ) -> Placement[Any]:
        """Wraps `place` so that it calls `begin` before the caller's own memory is written."""

        def place_and_begin(response: Any, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
            targets = place(response, specs)
            if destination.in_place:
                self.begin(version_of(response))
            return targets

        return place_and_begin

    def meter(self, meter: Meter | None) -> Meter | None:
        """Wraps a progress callback so that its exception is deferred once writing has begun."""
        if meter is None:
            return None

        def report(done: int, total: int) -> None:
            try:
                if not self._from_meter:
                    meter(done, total)
            except BaseException as raised:
                if not self._begun:
                    raise
                self._from_meter = raised

        return report

    def handle(self, number: int, frame: Any) -> None:
        """Postpones a signal once writing has begun, unless the user insists with Ctrl-C."""
        with self._lock:
            if number == signal.SIGINT and number not in self._postponed:
                self._first_press = time.monotonic()
            insists = number == signal.SIGINT and time.monotonic() > self._first_press + PATIENCE
            if self._begun and not insists:
                self._postponed[number] = frame
            else:
                self._postponed.pop(number, None)
                _main.run_handler(number, frame)
                self._abandoned |= _main.raised is not None

    def __exit__(self, *raised: Any) -> None:
        failure = raised[1]
        try:
            if self._on_main:
                # Writing is over, so the postponed handlers can run, and may save the weights.
                self._begun = False
                for number, frame in list(self._postponed.items()):
                    _main.handle(number, frame)
        finally:
            if self.mixed and failure and not isinstance(failure, Error):
                _log.warning(f"gradwire: the call was interrupted, and {self._describe_mix()}")
            super().__exit__()
        if self.mixed and isinstance(failure, Error):
            raise type(failure)(f"{failure}. Now {self._describe_mix()}", failure.reason) from None
        if self._from_meter and not failure:
            raise self._from_meter

    def _describe_mix(self) -> str:
        before = "what they held before" if self._held is None else f"version {self._held}"
        after = " and ".join(f"version {number}" for number in self.mixed)
        return (
            f"this worker's weights are a mix of {before} and {after}: pull them again, or load "
            "your own checkpoint, before you use or save them"
        )
