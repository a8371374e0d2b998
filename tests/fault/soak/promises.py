"""What the soak checks, and how it says that a promise is broken."""

import contextlib
import os
import signal

ONCE = "no contribution counts twice"
STEPS_KEPT = "no step is lost, except in a crash of the server that took it"
OWN_STEPS = "a sync keeps a worker's local steps"
OWN_STEP = "an all-reduce gives the result of its own step"
WHOLE = "no pull is torn"
EXACT = "a reader holds every bit of its version"
KEPT_PUSH = "no push that was seen is lost"
WHOLE_GROUPS = "a group is lent whole"
FIELDS = "a group has the fields of the one stage that was acknowledged"
KEPT = "no acknowledged item is lost"
NO_HANG = "no call hangs"
LEVEL = "server memory levels off"
NO_ERROR = "workers and the server outlast every fault"
REAL_WORK = "the run did real work"

SANITIZED = bool(os.environ.get("GRADWIRE_TEST_SANITIZER"))
# A bound on a hang, not a measurement.
HANG_SECONDS = 300 if SANITIZED else 90
KEEPALIVE = 2
# The model whose steps are retried after a long delay.
RETRIED = "retried"


class BrokenPromiseError(Exception):
    def __init__(self, promise, evidence):
        super().__init__(promise, evidence)

    def __str__(self):
        return '"{}": {}'.format(*self.args)


def require(condition, promise, evidence):
    if not condition:
        raise BrokenPromiseError(promise, evidence)


@contextlib.contextmanager
def no_hang(awaited):
    """Ends a block of the main thread that takes too long. `awaited` may be a function."""

    def expire(*_):
        what = awaited() if callable(awaited) else awaited
        raise BrokenPromiseError(NO_HANG, f"waited {HANG_SECONDS} s for {what}")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(HANG_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
