"""Closes connections and streams that the caller drops without closing them.

The cycle collector can run a finalizer on any thread at any point, even while that thread holds a
lock that closing needs. During a collection, closing therefore moves to a new thread.
"""

from __future__ import annotations

import _thread
import collections
import functools
import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

# The collector calls each callback with its phase, "start" or "stop", and a new dict. A callback in
# Python would run any pending signal handler and discard its exception, and so swallow Ctrl-C.
# These three are in C. They record each phase's last dict, in the process and in the thread, and
# put the current phase last.
_latest: dict[str, object] = {}
_own = threading.local()
_phases = collections.OrderedDict(start=None, stop=None)
_hooks: list[Any] = [_latest.__setitem__, functools.partial(setattr, _own), _phases.move_to_end]
gc.callbacks.extend(_hooks)


def finalizer(
    owner: object, close: Callable[..., Any], *arguments: Any
) -> weakref.finalize[..., Any]:
    """Like `weakref.finalize`, but safe for a `close` function that takes locks."""
    return weakref.finalize(owner, _run, close, arguments)


def is_collecting() -> bool:
    """Returns whether the cycle collector is running on this thread, where locking is unsafe."""
    # An iterator that outlived one instruction would raise if a collection came in between.
    return [*_phases][-1] == "start" and getattr(_own, "start", None) is _latest["start"]


def _run(close: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if is_collecting():
        _thread.start_new_thread(close, arguments)
    else:
        close(*arguments)
