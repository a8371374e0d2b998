"""No item is lost unread, and none blocks its queue for ever."""

import contextlib
import itertools

import pytest


@pytest.fixture
def queue(client):
    opened = client.queue("q", 100)
    for number in range(10):
        opened.put({"n": number})
    return opened


def numbers(items):
    return [item.tensors["n"].item() for item in items]


@pytest.mark.parametrize(
    ("read", "left"),
    [
        (lambda items: next(iter(items)), range(1, 10)),
        (lambda items: list(itertools.islice(items, 3)), range(3, 10)),
        (lambda items: items[-1], range(9)),
        (lambda items: items[:5], range(5, 10)),
        (lambda items: numbers(item for item, _ in zip(items, "ab", strict=False)), range(2, 10)),
        (
            lambda items: [numbers(g) for g, _ in zip(items.groups(), "a", strict=False)],
            range(1, 10),
        ),
        (lambda items: next(item for item in items if item.tensors["n"] == 2), range(3, 10)),
        (lambda items: [*items][1].tensors, []),
        (len, range(10)),
        (list, []),
        (lambda items: items.copy(), []),
        (lambda items: sorted(items, key=lambda item: item.id), []),
    ],
)
def test_a_block_acknowledges_only_what_it_has_read(queue, read, left):
    with queue.drain() as items:
        read(items)
    assert numbers(queue.drain()) == list(left)


def test_items_that_go_back_unread_are_never_set_aside(queue):
    taken = []
    while len(queue):
        with queue.drain() as items:
            taken += numbers(items[:1])
    assert (taken, queue.info().set_aside) == (list(range(10)), 0)


def test_only_the_item_that_fails_is_set_aside(queue):
    done, failures = set(), 0
    while queue.info().size > queue.info().set_aside:
        with contextlib.suppress(ZeroDivisionError), queue.drain() as items:
            batch = numbers(items)
            if 3 in batch:
                failures += 1
                raise ZeroDivisionError
            done.update(batch)
    assert (done, failures, queue.drain()) == (set(range(10)) - {3}, 5, [])
    with queue.drain(set_aside=True) as items:
        assert numbers(items) == [3]
    assert (queue.info().size, queue.info().set_aside) == (0, 0)


def test_a_bound_below_zero_drops_nothing(client):
    version, queue = client.push("m", {"w": 1}).version, client.queue("q", 4)
    queue.put({"n": 1}, produced_by=version)
    assert len(queue.drain(not_older_than=version.number - 4)) == 1


def test_items_of_a_deleted_model_are_dropped(client):
    queue = client.queue("q", 4)
    queue.put({"n": 1}, produced_by=client.push("m", {"w": 1}).version)
    client.delete_model("m")
    assert queue.drain(not_older_than=client.push("m", {"w": 1}).version) == []


@pytest.mark.parametrize(("settings", "share"), [({}, 0.9), ({"alpha": 0}, 0.5)])
def test_priorities_count_unless_alpha_is_0(client, settings, share):
    replay = client.replay("r", 2, **settings)
    replay.put({"x": [0.0, 1.0]}, [1, 9])
    assert replay.sample(10_000, seed=0).tensors["x"].mean() == pytest.approx(share, abs=0.02)
    assert client.replay("r", 2).info().added == 2
