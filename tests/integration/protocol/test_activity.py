"""Admin.GetActivity, and the parts of the status that say what is at risk."""

import math

import pytest
import torch
from support.metrics import scrape
from support.server import eventually
from support.stubs import Stream, background, refused, seconds
from support.tables import replay

import gradwire
from gradwire.v1.reduce_pb2 import REPLY_NONE

W = {"w": [1.0]}


@pytest.fixture
def client(api):
    with gradwire.connect(api.address, worker="watcher") as connected:
        yield connected


def of_rounds(activity):
    """Joins and leaves belong to a name, so those of an earlier test's "m" may still be there."""
    return [each for each in activity.events if each.round]


def story(activity, member=None):
    """The events of rounds, and the joins and leaves of `member`."""
    events = [each for each in activity.events if each.round or each.worker == member]
    return [(each.worker, each.outcome or each.kind, each.round) for each in events]


def test_a_round_records_each_workers_outcome_and_lateness(api, client):
    api.train(W, round={"size": 2})
    first = api.start_step(W, "b")
    waited = api.model_status().open_round.age.ToTimedelta().total_seconds()
    api.step({"w": [math.nan]}, "a")
    record = first.result().round

    activity = client.model_activity("m")
    assert story(activity) == [("a", "not_finite", 1), ("b", "applied", 1)]
    late, early = of_rounds(activity)
    assert early.lateness == 0 < waited <= late.lateness <= record.duration.ToNanoseconds() / 1e9
    assert late.time <= activity.time
    assert of_rounds(client.model_activity("m", after_event=late.sequence)) == [early]
    assert of_rounds(client.model_activity("m", after_event=early.sequence)) == []


def test_asynchronous_steps_have_a_staleness_and_miss_nobody(api, client):
    base = api.train(W, max_staleness=1)
    member = api.join("idle")
    for _ in range(3):
        api.step(W, base=base)
    api.step(W)
    events = of_rounds(client.model_activity("m"))
    assert [(e.outcome, e.round, e.staleness, e.lateness) for e in events] == [
        ("applied", 1, 0, None),
        ("applied", 2, 1, None),
        ("stale", 3, 2, None),
        ("applied", 3, None, None),
    ]
    member.cancel()


def test_a_round_names_who_missed_it_and_who_waited_in_vain(api, client):
    api.train(W, round={"size": 2, "min_size": 1, "timeout": seconds(0.05)})
    member = api.join("absent")
    api.step(W)
    api.configure(round={"size": 2, "timeout": seconds(0.05)}, replace=True)
    with refused("ABORTED", "ROUND_TIMED_OUT"):
        api.step(W)
    member.cancel()
    eventually(lambda: not api.model_status().members)
    activity = client.model_activity("m")
    assert story(activity, "absent") == [
        ("absent", "joined", 0),
        ("a", "applied", 1),
        ("absent", "missed", 1),
        ("a", "timed_out", 2),
        ("absent", "missed", 2),
        ("absent", "left", 0),
    ]
    assert of_rounds(activity)[1].lateness >= 0.05


def test_an_accepted_gradient_is_reported_once_its_fate_is_known(api, client):
    api.train(W, round={"size": 2})
    api.step(W, reply=REPLY_NONE)
    assert story(client.model_activity("m")) == []
    assert client.status().models[0].open_round.timeout == 600
    api.push(W)
    assert story(client.model_activity("m")) == [("a", "stale", 1)]


def test_with_overlap_a_slow_upload_counts_as_late(api, client):
    values = {"w": torch.zeros(1 << 20)}
    api.train(values, round={"size": 2, "overlap": True})
    first, *rest = api.step_requests(values, "slow")
    slow = Stream(api.reduce.Step).send(first)
    eventually(lambda: api.model_status().open_round.arrived)
    quick = background(api.step, values, "quick")
    next(slow.call), next(slow.call)
    # The round now has both seats, and has sent every slice that it can.
    eventually(lambda: api.model_status().open_round.arrived == ["quick"])
    stalled_at = api.model_status().open_round.age.ToNanoseconds()
    eventually(lambda: api.model_status().open_round.age.ToNanoseconds() > stalled_at + 4e8)
    slow.send(*rest).close()
    quick.result()
    lateness = {each.worker: each.lateness for each in of_rounds(client.model_activity("m"))}
    assert lateness["slow"] >= 0.2


def test_a_group_has_events_and_rounds_and_asking_creates_none(start):
    api = start()
    with gradwire.connect(api.address) as client:
        assert (client.group_activity("g").events, client.status().groups) == ([], [])
        for step in 1, 2:
            api.all_reduce(W, "a", size=1, tag=str(step), metrics={"loss": step})
        api.all_reduce(W, "b", size=1, tag="2")
        activity = client.group_activity("g", after_round=1)
    assert story(activity) == [("a", "applied", 1), ("a", "applied", 2), ("b", "late", 2)]
    assert [(each.number, each.metrics) for each in activity.rounds] == [(2, {"loss": 2})]


def test_bad_requests_are_refused(client):
    with pytest.raises(gradwire.NotFoundError, match='no model "m"'):
        client.model_activity("m")
    with pytest.raises(gradwire.InvalidArgumentError, match="not a valid group name"):
        client.group_activity("a b")
    with pytest.raises(gradwire.InvalidArgumentError, match="after_event cannot be -1"):
        client.model_activity("m", after_event=-1)


def test_a_new_model_keeps_the_joins_but_not_the_rounds_of_the_deleted_one(api, client):
    api.train(W)
    member = api.join("stayer")
    api.step(W)
    api.delete()
    api.push(W)
    assert story(client.model_activity("m"), "stayer") == [("stayer", "joined", 0)]
    member.cancel()


def test_sequence_numbers_keep_rising_after_a_restart(start):
    sequences = []
    for _ in range(2):
        api = start()
        api.train(W)
        api.step(W)
        with gradwire.connect(api.address) as client:
            sequences += [each.sequence for each in client.model_activity("m").events]
    assert sequences[0] < sequences[1]


def test_readers_are_listed_with_their_versions_until_they_train(api, client):
    api.train(W)
    api.pull(worker="a")
    api.pull(worker="actor")
    api.pull()
    api.step(W, "a")
    client.pull("m")
    readers = client.model_activity("m").readers
    assert [(each.worker, each.version) for each in readers] == [("actor", 1), ("watcher", 2)]
    with refused("INVALID_ARGUMENT", "INVALID_NAME"):
        api.pull(worker="<b>")


def test_the_status_names_the_versions_that_slow_readers_keep_in_memory(api, client):
    large = {"w": torch.zeros(8 << 20)}
    api.push(large)
    download = api.stall_a_pull()
    api.push(W)
    assert client.status().models[0].held_versions == [1]
    download.cancel()
    eventually(lambda: not client.status().models[0].held_versions)


def test_the_age_of_a_checkpoint_starts_over_with_each_one(start, api, client, tmp_path):
    api.push(W)
    assert client.status().models[0].saved_age is None
    saving = start(f"--state-dir={tmp_path}")
    saving.train(W)
    saving.step(W)
    with gradwire.connect(saving.address) as other:

        def age():
            return other.status().models[0].saved_age

        eventually(lambda: age() > 0.2)
        before, began = age(), other.model_activity("m").time
        other.checkpoint("m")
        assert age() < (other.model_activity("m").time - began).total_seconds() + before / 2


def test_a_replay_counts_its_sampled_rows(api, client):
    table = replay(api)
    table.put({"x": torch.zeros(3)})
    table.sample(5)
    table.sample(2)
    assert client.status().tables[0].sampled == 7


def test_prometheus_gets_the_newest_of_at_most_64_metrics(start):
    api = start("--http-listen=127.0.0.1:0")
    api.train({"w": [0.0, 0.0]})
    gradient = {"w": [3.0, 4.0]}
    api.step(gradient, metrics={"loss": 2, "rare": -1, 'a"\\\n': math.inf, "nan": math.nan})
    for step in range(70):
        api.step(gradient, metrics={"loss": 1, f"step {step}": step})

    found = scrape(api.server)
    prefix = 'model_metric{metric="'
    metrics = {
        name.removeprefix(prefix).removesuffix('",model="m"}'): value
        for name, value in found.items()
        if name.startswith(prefix)
    }
    assert math.isnan(metrics.pop("nan"))
    steps = {f"step {step}": step for step in range(60)}
    assert metrics == {"loss": 1, "rare": -1, r"a\"\\\n": math.inf, **steps}
    assert found['model_gradient_norm{model="m"}'] == 5
    assert found['model_steps{model="m"}'] == 71
