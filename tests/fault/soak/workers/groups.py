"""A durable queue of groups: samplers put them, scorers add a field, and learners take them.

An item's tokens follow from its key. Its score names its key and the *attempt* that added it, which
is one turn of one scorer. Scorers and learners leave some groups partly acknowledged.
"""

import time

import numpy as np
from promises import FIELDS, HANG_SECONDS, KEPT, WHOLE_GROUPS, require

import gradwire
from workers.items import BACKLOG

_SIZE = 3
_TOKEN_BYTES = 1000
BYTES = _SIZE * _TOKEN_BYTES


def open_queue(client):
    # Every group is completed, so none may expire.
    return client.queue("groups", capacity=60, durable=True, group_timeout=86400)


def _tokens_of(key):
    return np.random.default_rng(list(key.encode())).bytes(_TOKEN_BYTES)


def _keys_in(group):
    return [f"{group}/{member}" for member in range(_SIZE)]


def _checked_groups(loan):
    groups = list(loan.groups())
    for items in groups:
        keys = [item.metadata["key"] for item in items]
        require(keys == _keys_in(items[0].group), WHOLE_GROUPS, f"{keys} came as a group")
        for key, item in zip(keys, items, strict=True):
            require(item.bytes("tokens") == _tokens_of(key), KEPT, f"{key} came with other bytes")
    return groups


def _attempt_in(items):
    attempt = items[0].bytes("score").decode().split()[0]
    scores = [item.bytes("score").decode() for item in items]
    expected = [f"{attempt} {key}" for key in _keys_in(items[0].group)]
    require(scores == expected, FIELDS, f"a group has the scores {scores}")
    return attempt


def _settle(loan, groups, finished):
    """Acknowledges `finished`, and a part of each other group. Returns True if confirmed."""
    try:
        loan.ack([item for items in groups for item in items[0 if items in finished else 1 :]])
        loan.close()
    except gradwire.UnavailableError:
        return False
    return True


def put_group(queue, report, sampler, serial):
    """The request ids make it safe to put a group again, as a sampler's successor does."""
    group = f"{sampler}/{serial}"
    for key in _keys_in(group):
        item_id = queue.put(
            {"tokens": _tokens_of(key)},
            metadata={"key": key},
            group=group,
            group_size=_SIZE,
            request_id=key,
            wait=10 * HANG_SECONDS,
        )
        report("groups.accepted", key, item_id)


def score(queue, report, attempt, finishes, **options):
    loan = queue.drain(lacking="score", fields="tokens", framework="numpy", **options)
    groups = _checked_groups(loan)
    finished = [items for items in groups if finishes()]
    report("groups.scoring", [items[0].group for items in finished], attempt)
    try:
        for item in loan:
            loan.add_fields(item, {"score": f"{attempt} {item.metadata['key']}".encode()})
    except gradwire.UnavailableError:
        return
    if _settle(loan, groups, finished):
        report("groups.scored", [items[0].group for items in finished], attempt)


def learn(queue, report, finishes, **options):
    started = time.monotonic()
    loan = queue.drain(having="score", framework="numpy", **options)
    groups = _checked_groups(loan)
    report("groups.lent", [item.id for item in loan], started)
    report("groups.seen", [(items[0].group, _attempt_in(items)) for items in groups])
    finished = [items for items in groups if finishes()]
    taken = [(item.metadata["key"], item.id) for items in finished for item in items]
    report("groups.consumed", taken)
    if _settle(loan, groups, finished):
        report("groups.removed", [item_id for _, item_id in taken], time.monotonic())


def sampler(client, assignment, report, _generator):
    queue = open_queue(client)
    if assignment.first_serial > 1:
        put_group(queue, report, assignment.name, assignment.first_serial - 1)
        report("counted", "groups resumed by a new sampler")
    return lambda serial: put_group(queue, report, assignment.name, serial)


def scorer(client, assignment, report, generator):
    queue = open_queue(client)

    def drain(serial):
        attempt, most = f"{assignment.name}/{serial}", generator.randint(1, 3 * _SIZE)
        score(queue, report, attempt, lambda: generator.random() < 0.85, max_items=most)

    return drain


def learner(client, _assignment, report, generator):
    queue = open_queue(client)

    def drain(_serial):
        if len(queue) > BACKLOG:
            most = generator.randint(1, 4 * _SIZE)
            learn(queue, report, lambda: generator.random() < 0.85, max_items=most)

    return drain


def empty(client, report):
    """For when the workers are gone. It leaves any incomplete group."""
    queue = open_queue(client)
    while (info := queue.info()).size > info.incomplete:
        for set_aside in (False, True):
            score(queue, report, "auditor", lambda: True, set_aside=set_aside)
            learn(queue, report, lambda: True, set_aside=set_aside)
        time.sleep(0.05)
