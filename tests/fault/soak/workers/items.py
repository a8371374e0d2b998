"""Producers and consumers of lone items in a durable queue. An item's bytes follow from its key."""

import time

import numpy as np
from promises import KEPT, require

import gradwire

# One item in so many fills two messages, so that a put can fail after it was given its room.
_LARGE_EVERY = 12
LARGE_BYTES = 9 << 18
_SMALL_BYTES = 32 << 10
# Consumers leave this many items, so that a crash always has some to lose.
BACKLOG = 30


def open_queue(client):
    return client.queue("items", capacity=80, durable=True)


def _payload_of(key):
    generator = np.random.default_rng(list(key.encode()))
    large = int(key.split("/")[1]) % _LARGE_EVERY == 0
    return generator.bytes(LARGE_BYTES if large else generator.integers(1, _SMALL_BYTES))


def _key_of(item):
    key = item.metadata["key"]
    require(item.bytes("payload") == _payload_of(key), KEPT, f"item {key} came with other bytes")
    return key


def producer(client, assignment, report, _generator):
    queue = open_queue(client)

    def put(serial):
        key, started = f"{assignment.name}/{serial}", time.monotonic()
        try:
            item_id = queue.put({"payload": _payload_of(key)}, metadata={"key": key}, wait=1)
        except gradwire.LimitError as error:
            if error.reason != "TABLE_FULL":
                raise
        else:
            report("items.accepted", key, item_id, started, time.monotonic())

    return put


def consume(queue, report, finishes, **options):
    started = time.monotonic()
    loan = queue.drain(framework="numpy", **options)
    keys = {item: _key_of(item) for item in loan}
    report("items.lent", [item.id for item in loan], started)
    # The rest go back unreported, so the audit misses them unless they come again.
    finished = [item for item in loan if finishes()]
    report("items.consumed", [(keys[item], item.id) for item in finished])
    try:
        loan.ack(finished)
        loan.close()
    except gradwire.UnavailableError:
        return
    report("items.removed", [item.id for item in finished], time.monotonic())


def consumer(client, _assignment, report, generator):
    queue = open_queue(client)

    def drain(_serial):
        if len(queue) > BACKLOG:
            consume(
                queue, report, lambda: generator.random() < 0.8, max_items=generator.randint(1, 8)
            )

    return drain


def empty(client, report):
    """For when the workers are gone."""
    queue = open_queue(client)
    while len(queue):
        consume(queue, report, lambda: True, wait=1, set_aside=queue.info().set_aside > 0)
