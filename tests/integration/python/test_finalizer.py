"""What the client does while the cycle collector runs."""

import _thread
import functools
import gc
import signal

import pytest
from support.stubs import background

from gradwire._transport.finalizer import is_collecting


def test_only_the_collecting_thread_is_told_so():
    seen = []

    class Cycle:
        def __del__(self):
            seen.extend([is_collecting(), background(is_collecting).result()])

    cycle = Cycle()
    cycle.itself = cycle
    gc.collect()
    del cycle
    gc.collect()
    assert (seen, is_collecting()) == ([True, False], False)


def test_ctrl_c_at_the_start_of_a_collection_is_not_swallowed():
    gc.collect()
    # Both calls are made from C, so the signal is still pending when the collector starts.
    calls = [
        functools.partial(_thread.interrupt_main, signal.SIGINT),
        functools.partial(gc.collect, 0),
    ]
    with pytest.raises(KeyboardInterrupt):
        list(map(functools.partial.__call__, calls))
