"""Stored state folders, which every release must open whole. They are never written again.

Release 0.1.0 left format-1 after `fill`. A later one left format-2 after `fill_format_2` too, and
format-2-groups after `fill_groups` alone.
"""

import math
import shutil

import pytest
import torch
from support.server import ROOT
from support.stubs import Stubs, refused
from support.training import assert_same, counter
from torch import nn, optim

import gradwire
from gradwire.v1.weights_pb2 import PushRequest

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda p: optim.Adam(p, 0.1, betas=(0.8, 0.9), amsgrad=True),
    "adamw": lambda p: optim.AdamW([{"params": p[:1], "lr": 0.2}, {"params": p[1:]}], 0.1),
    "rmsprop": lambda p: optim.RMSprop(p, 0.1, momentum=0.5, centered=True, maximize=True),
    "adagrad": lambda p: optim.Adagrad(p, 0.1, lr_decay=0.1, initial_accumulator_value=1),
}
SETTINGS = {"workers": 1, "timeout": 30, "clip_norm": 100, "max_steps": 9, "max_staleness": 2}
METRICS = {"loss": 0.5, "odd": math.inf}
ODD = {
    "half": torch.tensor([1, -0.0, 2.0**100], dtype=torch.bfloat16),
    "count": torch.tensor(2**53 + 1),
    "empty": torch.zeros(3, 0, dtype=torch.bool),
    "__metadata__": torch.ones(1, dtype=torch.float64),
}


def start_of(name):
    model = nn.ParameterDict({"w": torch.arange(6.0).view(2, 3), "b": torch.ones(2)})
    model["tied"] = model["w"]
    model.register_buffer("seen", torch.tensor(7))
    return model, OPTIMIZERS[name](list(model.parameters()))


def train(model, step, steps):
    for number in steps:
        for parameter in model.parameters():
            parameter.grad = parameter.detach().cos() + number
        step(number)


def fill(address):
    client = gradwire.connect(address, worker="a")
    for name in OPTIMIZERS:
        model, local = start_of(name)
        with client.optimizer(name, model, local, **SETTINGS) as remote:
            train(
                model,
                lambda n: remote.step(weight=2, metrics=METRICS, request_id=f"step-{n}"),
                range(3),
            )
    client.push("odd", ODD, metadata={"k": "é"}, keep_versions=3, request_id="push-1")
    part = {"name": "w", "dtype": 1, "shape": [1], "part": {"shape": [2], "first_element": 1}}
    header = {"model": "cut@1of2"}
    chunk = {"tensors": [part], "data": torch.ones(1).numpy().tobytes(), "last": True}
    Stubs(address).weights.Push(iter([PushRequest(header=header, chunk=chunk)]))
    queue = client.queue("queue", 4, max_bytes=999, drop_oldest=True, durable=True)
    for n in range(3):
        queue.put({"n": n, **ODD}, metadata={"k": "v"}, produced_by=n + 1, request_id=f"put-{n}")
    queue.drain(max_items=1).ack()
    replay = client.replay("replay", 3, alpha=0.5, durable=True)
    first = replay.put({"x": torch.arange(4.0)}, [1, 1, 0, 1])
    replay.update_priorities([first + 3], [16])
    client.close()


def fill_format_2(address):
    client = gradwire.connect(address, worker="a")
    counter(client, workers=2, reply="none", sum=True)[1].step(request_id="accepted")
    queue = client.queue("failing", 1, durable=True)
    queue.put({"n": 1})
    for _ in range(5):
        list(items := queue.drain())
        items.close()
    client.close()


def fill_groups(address):
    client = gradwire.connect(address, worker="a")
    queue = client.queue("groups", 9, durable=True, group_timeout=1e6)
    queue.put({}, produced_by=1)
    for n, name in enumerate("abab"):
        queue.put({"n": n}, group=name, group_size=2)
    queue.put({"n": 4}, group="a", group_size=2)
    with queue.drain(2, lacking="half", not_older_than=2) as items:
        for item in items:
            items.add_fields(item, ODD)
            items.add_fields(item, {"n": item.tensors["n"] + 10})
    client.close()


@pytest.fixture(params=["format-1", "format-2"])
def site(request, deploy, tmp_path):
    return deploy(folder=shutil.copytree(ROOT / "tests/state" / request.param, tmp_path / "state"))


@pytest.mark.parametrize("site", ["format-2"], indirect=True)
def test_an_open_round_and_an_item_that_was_set_aside_are_kept(site):
    _, optimizer = counter(site.client, workers=2, reply="none", sum=True)
    assert optimizer.step(request_id="accepted").outcome == "accepted"
    assert (optimizer.step().outcome, site.client.pull("m").tensors["w"]) == ("applied", 2)
    assert site.client.queue("failing").drain(set_aside=True)[0].tensors["n"] == 1


@pytest.mark.parametrize("site", ["format-2-groups"], indirect=True)
def test_groups_and_added_fields_are_kept(site):
    queue = site.client.queue("groups", 9, durable=True, group_timeout=1e6)
    assert (queue.info().incomplete, queue.info().dropped_stale) == (1, 1)
    queue.put({"n": 5}, group="a", group_size=2)
    items = queue.drain()
    numbers = [[item.tensors.pop("n") for item in group] for group in items.groups()]
    assert numbers == [[10, 12], [1, 3], [4, 5]]
    torch.testing.assert_close(items[1].tensors, ODD, rtol=0, atol=0)


def test_every_optimizer_goes_on_as_torchs_does(site):
    for name in OPTIMIZERS:
        expected, local = start_of(name)
        train(expected, lambda _, local=local: local.step(), range(5))
        model, fresh = start_of(name)
        with site.client.optimizer(name, model, fresh, **SETTINGS) as remote:
            assert (remote.steps, remote.version.number) == (3, 4)
            assert remote.step(request_id="step-2").round.number == 3
            train(model, lambda _, remote=remote: remote.step(), range(3, 5))
        assert_same(model, expected)
        records = site.client.history(name)
        assert [record.number for record in records] == [1, 2, 3, 4, 5]
        assert (records[0].workers, records[0].total_weight) == (["a"], 2)
        assert records[0].metrics == METRICS
    with pytest.raises(gradwire.ConflictError, match="clip_norm=100"):
        site.client.optimizer("sgd", *start_of("sgd"), **SETTINGS | {"clip_norm": 1})


def test_weights_keep_their_bits_metadata_and_parts(site):
    snapshot = site.client.pull("odd")
    torch.testing.assert_close(snapshot.tensors, ODD, rtol=0, atol=0)
    assert (list(snapshot.tensors), snapshot.metadata) == (list(ODD), {"k": "é"})
    assert site.client.push("odd", ODD, request_id="push-1").version == snapshot.version
    assert site.client.push("odd", ODD).model.kept_versions == [1, 2]
    api = Stubs(site.server.address)
    (spec,) = next(api.start_pull("cut@1of2")).chunk.tensors
    assert (spec.shape, spec.part.shape, spec.part.first_element) == ([1], [2], 1)
    with refused("FAILED_PRECONDITION", "WRONG_SHARD"):
        api.pull("cut")


def test_tables_keep_their_contents_and_counts(site):
    # The first start has migrated them.
    site.restart()
    queue = site.client.queue("queue", 4, max_bytes=999, drop_oldest=True, durable=True)
    assert (queue.info().added, queue.info().removed) == (3, 1)
    repeated = queue.put({"n": 2}, request_id="put-2")
    items = queue.drain()
    assert [(each.tensors.pop("n"), each.produced_by.number) for each in items] == [(1, 2), (2, 3)]
    assert (items[1].id, items[1].metadata) == (repeated, {"k": "v"})
    torch.testing.assert_close(items[0].tensors, ODD, rtol=0, atol=0)
    batch = site.client.replay("replay", 3, alpha=0.5, durable=True).sample(99, beta=1, seed=0)
    assert dict(zip(batch.tensors["x"].tolist(), batch.weights.tolist(), strict=True)) == {
        1: 1,
        3: 0.25,
    }
