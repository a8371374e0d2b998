import concurrent.futures
import contextlib
import dataclasses
import itertools
import random
import resource
import threading
import time

import numpy as np
import pytest
from support.server import eventually
from support.stubs import background

import gradwire


def values(items):
    return [item.tensors["x"].item() for item in items]


def test_a_queue_keeps_what_was_acknowledged(deploy):
    site, large = deploy(), np.random.default_rng(0).random(1_500_000)
    queue = site.client.queue("q", 3, drop_oldest=True, durable=True)
    site.client.queue("fleeting", 3).put({})
    site.client.queue("q2", 1, durable=True).put({"large": large})
    site.client.delete_table("q2")
    ids = [
        queue.put({"x": x, "large": large}, metadata={"k": "v"}, produced_by=x, request_id=str(x))
        for x in range(1, 6)
    ]
    queue.drain(max_items=1).ack()
    lent = queue.drain(max_items=1)
    before = queue.info()
    for _ in range(2):
        site.crash()
    with pytest.raises(gradwire.UnavailableError):
        lent.ack()
    (after,) = site.client.list_tables()
    assert vars(after) == vars(before) | {"lent": 0}
    assert queue.put({"x": 5}, request_id="5") == ids[-1] < queue.put({"x": 6})
    with queue.drain(framework="numpy") as items:
        assert (values(items), [item.id for item in items[:2]]) == ([4, 5, 6], ids[3:])
        assert (items[0].metadata, items[0].produced_by) == ({"k": "v"}, gradwire.Version(4))
        assert (items[1].tensors["large"] == large).all()
    site.restart()
    assert (len(queue), queue.info().removed) == (0, 4)


def test_a_queue_keeps_its_groups_added_fields_and_counts(deploy):
    site, large = deploy(), np.random.default_rng(0).random(600_000)
    queue = site.client.queue("q", 8, durable=True, group_timeout=99)
    for x, name in enumerate("ssabbac"):
        queue.put({"x": x}, group=name, group_size=2, produced_by=1 if name == "s" else 2)
    with queue.drain(2, lacking="r", not_older_than=2) as items:
        for item in items:
            items.add_fields(item, {"r": large})
            items.add_fields(item, {"x": -item.tensors["x"]})
    unfinished = queue.drain(lacking="r")
    unfinished.add_fields(unfinished[0], {"r": 1})
    unfinished.ack(unfinished[0])
    before = queue.info()
    site.crash()
    assert queue.info() == dataclasses.replace(before, lent=0)
    assert (before.dropped_stale, before.incomplete) == (2, 1)
    queue.put({"x": 7}, group="c", group_size=2)
    with queue.drain(having="r", framework="numpy") as items:
        assert values(items) == [-2, -5]
        assert all((item.tensors["r"] == large).all() for item in items)
    site.crash()
    assert [values(group) for group in queue.drain().groups()] == [[3, 4], [6, 7]]


def test_kill_9_at_random_moments_splits_no_group_and_scores_each_item_once(deploy):
    site, draw, stop = deploy(), random.Random(2), threading.Event()
    queue, seen = site.client.queue("q", 12, durable=True), {}

    def produce():
        for number in itertools.count():
            if stop.is_set():
                return number
            for _ in range(3):
                queue.put({"x": number}, group=number % 2, group_size=3, wait=60)

    def work(step, **fields):
        while not (producer.done() and len(queue) == 0):
            with (
                contextlib.suppress(gradwire.UnavailableError),
                queue.drain(6, wait=0.1, **fields) as items,
            ):
                for group in items.groups():
                    step(items, group)

    def score(items, group):
        # Each attempt has a mark of its own, which shows if two of them are mixed.
        mark = np.full(draw.choice([1, 400_000]), draw.random())
        for item in group:
            items.add_fields(item, {"mark": mark})

    def train(_, group):
        (x,) = set(values(group))
        (mark,) = {each for item in group for each in item.tensors["mark"].unique().tolist()}
        assert (len(group), seen.setdefault(x, mark)) == (3, mark)

    producer = background(produce)
    workers = background(work, score, lacking="mark"), background(work, train, having="mark")
    for _ in range(4):
        count = len(seen)
        eventually(lambda count=count: len(seen) > count or any(w.done() for w in workers))
        time.sleep(draw.uniform(0, 0.2))
        site.crash()
    stop.set()
    for done in concurrent.futures.as_completed([producer, *workers]):
        done.result()
    count = producer.result()
    info = queue.info()
    assert sorted(seen) == list(range(count))
    assert (info.added, info.removed, info.dropped) == (3 * count, 3 * count, 0)


def test_tables_that_a_stage_has_filled_past_their_share_open_again(tmp_path):
    flags = {"state_dir": tmp_path, "table_memory": "8MiB"}
    with gradwire.serve(**flags) as server, gradwire.connect(server.address) as client:
        client.replay("z", 1000, durable=True).put({"x": np.zeros((1, 1000), np.uint8)})
        queue = client.queue("a", 1000, durable=True)
        while queue.has_room(110_000):
            queue.put({"x": np.zeros(100_000, np.uint8)})
        with queue.drain(lacking="reward", fields=[]) as items:
            for item in items:
                items.add_fields(item, {"reward": np.zeros(5000, np.uint8)})
        before = client.list_tables()
    with gradwire.serve(**flags) as server, gradwire.connect(server.address) as client:
        assert client.list_tables() == before


def test_a_replay_keeps_its_rows_and_priorities(deploy):
    site, draw, added = deploy(), random.Random(0), 0
    replay = site.client.replay("r", 20, alpha=0.5, durable=True)
    for _ in range(4):
        for count in draw.choices([0, 1, 3, 9, 45], k=5):
            numbers = np.arange(added, added := added + count)
            replay.put({"n": numbers, "wide": np.outer(numbers, np.ones(40_000))}, numbers + 1)
        old_ids = replay.sample(8).ids
        replay.update_priorities(old_ids, [draw.random() for _ in old_ids])
        before = replay.info(), replay.sample(100, beta=1, seed=1)
        site.crash()
        batch = replay.sample(100, beta=1, seed=1)
        # Only the count of sampled rows starts again with the server.
        assert replay.info() == dataclasses.replace(before[0], sampled=100)
        assert batch.weights.tolist() == before[1].weights.tolist()
        assert batch.tensors["n"].tolist() == before[1].tensors["n"].tolist()
        assert (batch.tensors["wide"] == batch.tensors["n"][:, None]).all()
        assert replay.update_priorities(old_ids, [1] * 8) == 8


def test_kill_9_at_random_moments_loses_and_repeats_no_put(deploy):
    site, draw, stop = deploy(), random.Random(1), threading.Event()
    queue, seen = site.client.queue("q", 50, durable=True), {}

    def produce():
        for x in itertools.count():
            if stop.is_set():
                return x
            queue.put({"x": x, "fill": np.full(x % 7 * 100_000, x)}, wait=60)

    def consume():
        while not (producer.done() and len(queue) == 0):
            with contextlib.suppress(gradwire.UnavailableError), queue.drain(4, wait=0.1) as items:
                for item in items:
                    assert (item.tensors["fill"] == item.tensors["x"]).all()
                    seen[item.tensors["x"].item()] = item.id

    producer = background(produce)
    consumer = background(consume)
    for _ in range(6):
        count = len(seen)
        eventually(lambda count=count: len(seen) > count or consumer.done())
        time.sleep(draw.uniform(0, 0.2))
        site.crash()
    stop.set()
    count, info = producer.result(), consumer.result() or queue.info()
    assert sorted(seen) == list(range(count))
    assert (info.added, info.removed, info.dropped) == (count, count, 0)


def test_a_full_disk_acknowledges_nothing_and_recovers(deploy):
    site = deploy()
    queue = site.client.queue("q", 9, durable=True)
    queue.put({"x": 1})
    resource.prlimit(
        site.server.process.pid, resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY)
    )

    def put(x):
        try:
            return queue.put({"x": x, "fill": np.ones(2**19)}, request_id=str(x))
        except gradwire.LimitError as error:
            return error.reason

    assert [put(2), put(2), put(3)] == ["NOT_SAVED"] * 3
    resource.prlimit(site.server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    eventually(lambda: put(2) != "NOT_SAVED")
    site.crash()
    assert values(queue.drain()) == [1, 2]
