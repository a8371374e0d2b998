"""Workers that all-reduce. Each sends its step's number, so that a mean over two steps shows."""

import numpy as np
from promises import KEEPALIVE, OWN_STEP, require

import gradwire

BYTES = 64 << 10
_GROUP = "steps"


def reducer(client, _assignment, report, _generator):
    def reduce(_serial):
        memory = client._memories.get(_GROUP)
        # The first call of a new member takes up the others' step, so it has nothing to give.
        step = None if memory is None or memory.joining else memory.step
        sent = {"step": np.full(BYTES // 8, float(step or 0))}
        try:
            result = client.all_reduce(_GROUP, sent, weight=bool(step), timeout=KEEPALIVE)
        except gradwire.ConflictError as error:
            if error.reason not in ("RESULT_GONE", "SEAT_TAKEN"):
                raise
            report("counted", "all-reduces whose step was gone")
            client.join(_GROUP).close()
            client.join(_GROUP)
            return
        if step and result:
            found = np.unique(result["step"].round(6))
            require(found.tolist() == [step], OWN_STEP, f"step {step} got {found}")
            report("counted", "all-reduces")

    return reduce
