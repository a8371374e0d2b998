"""Whether one server's memory levels off under the work, and is all given back at the end."""

import statistics
import time

from promises import HANG_SECONDS, LEVEL, require

MIB = 1 << 20
# Counted in workers' turns, so that a slow machine judges after as much work as a fast one.
# Before these, heaps and the durable tables' write buffers are still filling.
WARM_UP_TURNS = 1500
JUDGED_TURNS = 2000
# One write buffer that is filling, and the history and request ids that are kept.
ALLOWED_GROWTH = 48 * MIB


def can_be_judged(samples):
    return bool(samples) and samples[-1][0] - samples[0][0] >= WARM_UP_TURNS + JUDGED_TURNS


def check_level(samples):
    """Compares the first third of the time after warming up with the last."""
    warm = samples[0][0] + max(WARM_UP_TURNS, (samples[-1][0] - samples[0][0]) // 4)
    sizes = [size for turns, size in samples if turns >= warm]
    third = len(sizes) // 3
    early, late = statistics.median(sizes[:third]), statistics.median(sizes[-third:])
    course = (
        f"resident memory went from {early / MIB:.0f} to {late / MIB:.0f} MiB "
        f"in {samples[-1][0] - warm} turns"
    )
    require(late - early <= ALLOWED_GROWTH, LEVEL, course)
    return course


def check_all_given_back(client):
    """For when the workers are gone."""
    for model in client.list_models():
        client.delete_model(model.name)
    for table in client.list_tables():
        client.delete_table(table.name)
    deadline = time.monotonic() + HANG_SECONDS / 2
    while True:
        status = client.status()
        # The one open call is this one.
        reserved, calls = status.host_memory.reserved_bytes, status.open_streams - 1
        if reserved == 0 and calls <= 0:
            return
        evidence = f"an empty server still has {reserved} bytes reserved and {calls} calls open"
        require(time.monotonic() < deadline, LEVEL, evidence)
        time.sleep(0.05)
