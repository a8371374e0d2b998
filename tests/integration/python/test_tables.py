import contextlib
import gc
import itertools

import numpy as np
import pytest
import torch
from support.relay import DOWN, UP, Relay
from support.server import STALL, eventually
from support.stubs import background
from torch.utils.data import DataLoader, IterableDataset

import gradwire


def values(items):
    return [item.tensors["x"].item() for item in items]


def test_an_item_keeps_its_tensors_bytes_and_labels(client):
    queue, version = client.queue("q", capacity=1e3), gradwire.Version(3, "e")
    same = torch.ones(2)
    sent = queue.put(
        {"a": same, "b": same, "log": b"\0", "none": b""},
        metadata={"env": "7"},
        produced_by=version,
    )
    with client.queue("q").drain() as (item,):
        assert (item.id, item.metadata, item.produced_by, item.deliveries) == (
            sent,
            {"env": "7"},
            version,
            1,
        )
        assert (item.bytes("log"), item.bytes("none")) == (b"\0", b"")
        assert item.tensors["a"] is not item.tensors["b"]
    assert (len(queue), bool(queue), queue.info().settings.capacity) == (0, True, 1000)
    assert client.list_tables() == client.status().tables == [queue.info()]


def test_only_a_normal_end_or_ack_removes_items(client):
    queue = client.queue("q", capacity=9)
    for value in range(4):
        queue.put({"x": value})
    with contextlib.suppress(KeyError), queue.drain() as items:
        items.ack(items[1])
        raise KeyError
    with queue.drain(max_items=2, framework="numpy") as items:
        assert values(items) == [0, 2]
        items.close()
    with pytest.raises(gradwire.ClosedError, match="given back"):
        items.ack()
    assert values(queue.drain()) == [0, 2, 3]
    gc.collect()
    queue.drain(min_items=3, wait=60).ack()
    assert (queue.info().removed, queue.drain()) == (4, [])


def test_an_acknowledgement_that_did_not_count_raises(client):
    queue = client.queue("q", capacity=1)
    queue.put({"x": 1})
    items = queue.drain(lease=STALL)
    eventually(lambda: queue.info().lent == 0)
    with pytest.raises(gradwire.TimedOutError, match="lease"):
        items.ack()
    with pytest.raises(gradwire.ClosedError, match="given back"):
        items.ack()
    with pytest.raises(gradwire.InvalidArgumentError, match="max_items cannot be 0"):
        queue.drain(0)


def test_a_full_queue_makes_producers_wait(client):
    queue = client.queue("q", capacity=1)
    queue.put({"x": 1})
    assert not queue.has_room(wait=0.01)
    with pytest.raises(gradwire.LimitError) as caught:
        queue.put({"x": np.zeros(2**20)})
    assert caught.value.reason == "TABLE_FULL"
    waiting = background(queue.put, {"x": 2}, wait=60)
    queue.drain().ack()
    assert [waiting.result()] == [item.id for item in queue.drain()]


def test_opening_checks_the_kind(client):
    client.queue("q", capacity=1)
    with pytest.raises(gradwire.ConflictError, match=r"client\.queue"):
        client.replay("q")
    client.delete_table("q")
    with pytest.raises(gradwire.NotFoundError, match="with a capacity"):
        client.queue("q")


def test_a_cut_connection_loses_and_repeats_nothing(api, connect):
    relay = Relay(api.address)
    queue = connect(relay.address).queue("q", capacity=5)
    relay.cut_after(UP, 3 << 20)
    queue.put({"x": 1, "large": np.ones(2**20)})
    relay.cut_after(DOWN, 0)
    queue.put({"x": 2})
    relay.cut_after(DOWN, 3 << 20)
    with queue.drain(min_items=2, wait=60) as items:
        assert values(items) == [1, 2]
    assert (relay.cuts, queue.info().added, len(queue)) == (3, 2, 0)
    relay.close()


def test_a_batch_is_ready_to_use_and_lists_may_fill_several_messages(client):
    replay, count = client.replay("r", capacity=10**6, alpha=1), 600_000
    priorities = torch.zeros(count)
    priorities[-1] = 1
    first = replay.put(
        {"n": torch.arange(count), "half": torch.ones(count, 2).bfloat16()}, priorities
    )
    tensors, ids, weights = replay.sample(40_000, beta=1)
    assert (tensors["n"].unique().tolist(), ids.unique().tolist()) == (
        [count - 1],
        [first + count - 1],
    )
    assert (tensors["half"].shape, weights.dtype, len(ids)) == ((40_000, 2), torch.float32, 40_000)
    flipped = priorities.flip(0)[:, None].requires_grad_()
    assert replay.update_priorities(np.arange(count) + first, flipped) == 0
    assert replay.sample(5).ids.tolist() == [first] * 5
    for bad, words in (
        ((ids.float(), weights), "ids must be integers"),
        ((ids, [1]), "one for each"),
    ):
        with pytest.raises(gradwire.InvalidArgumentError, match=words):
            replay.update_priorities(*bad)


def test_an_item_may_be_produced_by_a_model_on_the_most_shards(client):
    epoch = client.push("m", {}).version.epoch
    queue, version = client.queue("q", capacity=1), gradwire.Version(1, ",".join([epoch] * 256))
    queue.put({"x": 1}, produced_by=version)
    with queue.drain(not_older_than=version) as items:
        assert [item.produced_by for item in items] == [version]


def test_the_writer_copies_rows_and_batches_them(client):
    replay, observation = client.replay("r", capacity=99, alpha=1), np.zeros(2, np.float32)
    with replay.writer(4) as writer:
        for step in range(7):
            observation[:] = step
            row = {
                "obs": observation,
                "reward": step or 0.0,
                "done": step == 6,
                "t": torch.tensor(step),
            }
            writer.add(row, priority=0 if step == 5 else None)
            assert len(replay) == [0, 0, 0, 4, 4, 5, 6][step]
        with pytest.raises(gradwire.InvalidArgumentError, match=r"'t' is float64 \(\) .* int64"):
            writer.add(row | {"t": 0.5})
        with pytest.raises(gradwire.InvalidArgumentError, match="priority is -1"):
            writer.add(row, -1)
    rows = replay.sample(300, seed=0, framework="numpy").tensors
    assert set(rows["t"]) == {0, 1, 2, 3, 4, 6}
    assert (rows["obs"][:, 1] == rows["t"]).all()
    assert (rows["reward"] == rows["t"]).all()
    assert (rows["done"] == (rows["t"] == 6)).all()


def test_the_writer_keeps_a_batch_that_fails_and_never_the_row_of_an_add_that_raises(client):
    writer = client.replay("r", capacity=9).writer(2)
    writer.add({"x": 1})
    client.delete_table("r")
    writer.add({"x": 2})
    with pytest.raises(gradwire.NotFoundError):
        writer.add({"x": 3})
    replay = client.replay("r", capacity=9)
    with writer:
        writer.add({"x": 3})
    assert set(replay.sample(99).tensors["x"].tolist()) == {1, 2, 3}
    writer = replay.writer(1)
    with pytest.raises(gradwire.InvalidArgumentError, match="given up these 1 rows"):
        writer.add({"x": 0.5})
    writer.add({"x": 4})
    assert len(replay) == 4


def test_a_writer_sends_a_batch_that_failed_unseen_when_the_program_exits(client):
    writer = client.replay("r", capacity=9).writer(1)
    client.delete_table("r")
    writer.add({"x": 1})
    replay = client.replay("r", capacity=9)
    with pytest.raises(SystemExit), writer:
        raise SystemExit
    assert len(replay) == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_an_iterable_dataset(client, workers):
    replay = client.replay("r", capacity=1000)
    replay.put({"n": torch.arange(1000)})
    batches = replay.batches(8, seed=5)
    assert isinstance(batches, IterableDataset)
    context = "spawn" if workers else None
    loader = DataLoader(
        batches, batch_size=None, num_workers=workers, multiprocessing_context=context
    )
    for number, batch in enumerate(itertools.islice(loader, 4)):
        assert torch.equal(batch.ids, replay.sample(8, seed=5 + number).ids)


@pytest.mark.one_transport
def test_a_loaders_worker_follows_beta(client):
    replay = client.replay("r", capacity=2)
    replay.put({"x": [0, 1]}, [1, 4])
    batches = replay.batches(64, seed=0)
    loader = iter(DataLoader(batches, None, num_workers=1, multiprocessing_context="spawn"))
    assert next(loader).weights.min() == 1
    batches.beta = 1
    # The loader and its worker each fetch two batches ahead.
    assert next(itertools.islice(loader, 8, None)).weights.min() == 0.25


def test_batches_wait_for_rows_pass_on_errors_and_end_with_their_client(api, client):
    replay = client.replay("r", capacity=9)
    batches = iter(replay.batches(2, framework="numpy"))
    first = background(next, batches)
    replay.put({"x": [7]})
    assert first.result().tensors["x"].tolist() == [7, 7]
    client.delete_table("r")
    with pytest.raises(gradwire.NotFoundError):
        list(batches)
    blocked = background(next, iter(client.replay("r", capacity=9).batches(1)))
    eventually(lambda: api.status()[0].server.open_streams > 1)
    client.close()
    with pytest.raises(gradwire.ClosedError):
        blocked.result(60)
