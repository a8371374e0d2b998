"""Groups of items, stages that add fields, and collating."""

import contextlib

import numpy as np
import pytest
import torch
from support.relay import UP, Relay
from support.server import STALL, eventually, run
from support.stubs import background

import gradwire


def put_group(queue, name, size=2, count=None, **options):
    for index in range(size if count is None else count):
        tensors = {"tokens": torch.arange(index + 1), "note": b"text"}
        queue.put(tensors, group=name, group_size=size, **options)


def names(items):
    return "".join(item.group or "-" for item in items)


def score(items):
    for item in items:
        items.add_fields(item, {"reward": float(len(item.tensors["tokens"]))})


def test_a_group_is_lent_only_when_complete_and_never_split(client):
    queue = client.queue("q", 20)
    for name in "abab":
        put_group(queue, name, 3, count=1)
    assert (queue.drain(), queue.info().incomplete) == ([], 4)
    queue.put({})
    put_group(queue, "b", 3, count=1)
    put_group(queue, "a", 3, count=1)
    for options, expected in (
        ({"max_items": 1}, "aaa"),
        ({"max_items": 5, "min_items": 5}, "aaa"),
        ({"max_items": 6}, "aaabbb"),
        ({"max_items": 4, "newest_first": True}, "-bbb"),
    ):
        (items := queue.drain(**options)).release()
        assert names(items) == expected
    put_group(queue, 7, 1)
    with queue.drain() as items:
        assert [names(group) for group in items.groups()] == ["aaa", "bbb", "-", "7"]
    assert (len(queue), items[0].group_size) == (0, 3)


def test_a_group_that_is_acknowledged_in_part_comes_back_whole(client):
    queue = client.queue("q", 20)
    for name in "abc":
        put_group(queue, name)
    with queue.drain() as items:
        items[:3]
    with queue.drain() as items:
        assert names(next(items.groups())) == "bb"
    assert names(queue.drain()) == "cc"


def test_a_stage_adds_fields_and_a_consumer_waits_for_them(client):
    queue = client.queue("q", 20)
    for name in "ab":
        put_group(queue, name, metadata={"k": "v"})
    consumer = background(queue.drain, having=["reward", "large"], wait=60)
    with queue.drain(lacking="reward", fields="tokens") as items:
        assert [list(item.tensors) for item in items] == [["tokens"]] * 4
        score(items)
    assert queue.drain(lacking="reward") == []
    large = torch.zeros(1_500_000)
    with queue.drain(2, lacking="large", fields=[], newest_first=True) as items:
        assert [item.tensors for item in items] == [{}, {}]
        for item in items:
            items.add_fields(item, {"large": large.add_(1)}, compression="bf16")
            items.add_fields(item.id, {"note": b"other"})
    with consumer.result() as items:
        assert names(items) == "bb"
        for number, item in enumerate(items, 1):
            assert item.tensors["reward"] == item.tensors["large"].unique() == number
            assert (item.bytes("note"), item.metadata, item.deliveries) == (b"other", {"k": "v"}, 1)
    queue.drain().ack()
    assert queue.info().removed == 4
    eventually(lambda: client.status().host_memory.table_bytes == 0)


def test_a_stage_that_fails_leaves_nothing_half_done(client):
    queue = client.queue("q", 20)
    for name in "ab":
        put_group(queue, name)
    with contextlib.suppress(KeyError), queue.drain(lacking="reward") as items:
        score(items)
        items.ack(items[:3])
        raise KeyError
    rewards = ["reward" in item.tensors for item in queue.drain()]
    assert rewards == [True, True, False, False]


def test_a_group_that_keeps_failing_is_set_aside_whole_until_a_stage_mends_it(client):
    queue = client.queue("q", 20)
    put_group(queue, "a")
    for _ in range(5):
        items = queue.drain(lacking="reward")
        items.add_fields(items[0], {"rewad": 1.0})
        with pytest.raises(gradwire.InvalidArgumentError, match='still lacks the field "reward"'):
            items.ack()
    assert (queue.info().set_aside, queue.drain()) == (2, [])
    with queue.drain(lacking="reward", set_aside=True) as items:
        score(items)
    assert [sorted(item.tensors) for item in queue.drain()] == [["note", "reward", "tokens"]] * 2


def test_a_stage_whose_lease_has_ended_cannot_overwrite_its_successor(client):
    queue = client.queue("q", 20)
    put_group(queue, "a", 1)
    late = queue.drain(lacking="reward", lease=STALL)
    with queue.drain(lacking="reward", wait=60) as items:
        score(items)
    with pytest.raises(gradwire.TimedOutError, match="lease"):
        late.add_fields(late[0], {"reward": -1.0})
    with pytest.raises(gradwire.ClosedError):
        late.ack()
    assert queue.drain()[0].tensors["reward"] == 1


def test_fields_that_are_cut_off_are_not_added(api, client, connect):
    relay = Relay(api.address)
    put_group(queue := client.queue("q", 20), "a", 1)
    before = queue.info(), client.status().host_memory.table_bytes
    items = connect(relay.address).queue("q").drain(lacking="reward")
    relay.cut_after(UP, 3 << 20)
    with pytest.raises(gradwire.UnavailableError):
        items.add_fields(items[0], {"reward": np.ones(2**20)})
    eventually(lambda: (queue.info(), client.status().host_memory.table_bytes) == before)
    relay.close()


def test_a_full_queue_can_be_scored_and_keeps_the_places_of_a_stages_items(client):
    queue = client.queue("q", 2, max_bytes=32)
    put_group(queue, "a")
    assert queue.info().size_bytes == 32
    with queue.drain(lacking="reward") as items:
        assert not queue.has_room()
        score(items)
    assert names(queue.drain(having="reward")) == "aa"


def test_a_queue_full_of_incomplete_groups_lets_them_finish(client):
    queue = client.queue("q", 5)
    for name in "ab":
        put_group(queue, name, count=1)
    assert (queue.has_room(), queue.has_room(group_size=2)) == (True, False)
    with pytest.raises(gradwire.LimitError, match="room for 2 that incomplete groups lack"):
        put_group(queue, "c")
    waiting = background(put_group, queue, "c", wait=60)
    eventually(lambda: not queue.has_room())
    put_group(queue, "b", count=1)
    with queue.drain() as items:
        assert names(items) == "bb"
    waiting.result()
    assert names(queue.drain()) == "cc"


def test_an_incomplete_group_expires_and_frees_its_places(client, api):
    queue = client.queue("q", 3, group_timeout=0.25)
    put_group(queue, "a", 3, count=2)
    queue.put({}, wait=60)
    info = queue.info()
    assert (names(queue.drain()), info.dropped_expired, info.incomplete) == ("-", 2, 0)
    assert info.settings.queue.group_timeout == 0.25
    assert " 2 (2 expired) " in run("gradwire", "status", "--server", api.address).stdout


def test_a_restarted_sampler_completes_its_group(connect):
    for count in 2, 3:
        queue = connect(worker="sampler").queue("q", 3)
        for index in range(count):
            queue.put({"by": count}, group="a", group_size=3, request_id=f"a/{index}")
    assert [item.tensors["by"] for item in queue.drain()] == [2, 2, 3]


def test_groups_are_dropped_whole_and_the_counts_say_why(client):
    queue = client.queue("q", 5, drop_oldest=True)
    put_group(queue, "a", count=1)
    put_group(queue, "b")
    put_group(queue, "c", count=1, produced_by=1)
    put_group(queue, "c", count=1, produced_by=2)
    put_group(queue, "d", produced_by=2)
    assert names(queue.drain(2, not_older_than=2, newest_first=True)) == "dd"
    info = queue.info()
    assert (info.dropped, info.dropped_overflow, info.dropped_stale, info.size) == (5, 3, 2, 2)


def test_mistakes_get_errors_that_name_the_mend(client):
    queue = client.queue("q", 4)
    put_group(queue, "a", 3, count=1)
    queue.put({})
    for words, call in {
        "give both": lambda: queue.put({}, group="b"),
        "needs a name": lambda: queue.put({}, group_size=2),
        "group_size cannot be 0": lambda: queue.put({}, group="b", group_size=0),
        "begun with size 3, not 2": lambda: put_group(queue, "a"),
        "group of 5 items can never fit": lambda: put_group(queue, "b", 5, wait=60),
        "shorten it": lambda: put_group(queue, "b" * 129),
        "both have and lack": lambda: queue.drain(lacking="r", fields="r"),
        "no field can be called": lambda: queue.drain(having=""),
        "names of fields": lambda: queue.drain(having=3),
        "name fewer": lambda: queue.drain(having=map(str, range(1025))),
        "group_timeout is 0": lambda: client.queue("other", 1, group_timeout=0),
        "group_timeout 5 s": lambda: client.queue("q", 4, group_timeout=5),
    }.items():
        with pytest.raises(gradwire.Error, match=words):
            call()
    items = queue.drain()
    with pytest.raises(gradwire.InvalidArgumentError, match="not an item on this loan"):
        items.add_fields(items[:], {"r": 1})
    with pytest.raises(gradwire.InvalidArgumentError, match="only a stage"):
        items.add_fields(items[0], {"r": 1})
    assert (queue.info().added, len(queue)) == (2, 2)


@pytest.mark.one_transport
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_collate_equals_pad_sequence(client, framework):
    queue, sent = client.queue("q", 9), []
    for length in 3, 0, 5, 1:
        fields = {"tokens": torch.randint(9, (length,)), "logits": torch.randn(5 - length, 2)}
        sent.append(fields | {"prompt": torch.randint(9, (length,)), "r": torch.randn(())})
        queue.put(sent[-1])
    with queue.drain(framework=framework) as items:
        tensors, masks = gradwire.collate(items, pad={"tokens": -100, "logits": 0.1}, left="prompt")
    assert (len(queue), masks.keys()) == (0, {"tokens", "logits", "prompt"})
    assert isinstance(masks["tokens"], np.ndarray) == (framework == "numpy")
    assert tensors["r"].tolist() == [each["r"].item() for each in sent]
    for name, value, side in (
        ("tokens", -100, "right"),
        ("logits", 0.1, "right"),
        ("prompt", 0, "left"),
    ):
        column = [each[name] for each in sent]
        ones = [torch.ones(len(each), dtype=torch.bool) for each in column]
        for got, rows, padding in (tensors, column, value), (masks, ones, 0):
            expected = torch.nn.utils.rnn.pad_sequence(rows, True, padding, side)
            torch.testing.assert_close(torch.as_tensor(got[name]), expected, rtol=0, atol=0)


@pytest.mark.one_transport
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_collate_refuses_what_it_would_get_wrong(client, framework):
    queue = client.queue("q", 9)
    for tensors in {"x": b"a"}, {"y": b"a"}, {"x": [1.0]}, {"x": np.ones((1, 2), np.uint8)}:
        queue.put(tensors)
    first, *others = queue.drain(framework=framework)
    for other in others:
        with pytest.raises(gradwire.InvalidArgumentError, match=r"`fields`|first dimension"):
            gradwire.collate([first, other])
    for pad in 0, {"y": 0}, {"x": -100}, {"x": 0.5}, {"x": None}:
        with pytest.raises(gradwire.InvalidArgumentError, match="pad"):
            gradwire.collate([first], pad=pad)
    assert gradwire.collate([], pad={"x": 0}) == ({}, {})
