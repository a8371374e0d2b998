"""Deltas, subscriptions and streams of tensors on shards."""

import copy

import torch
from support.deltas import Moved, nudge
from support.server import eventually
from torch.testing import assert_close


def new_tensors():
    w = torch.randn(300, 100)
    return {"w": w, "small": torch.randn(50), "tied": w, "frozen": torch.randn(7000)}


def test_each_shard_moves_only_its_changes(cluster):
    trainer, sampler, ours, moved = cluster.connect(), cluster.connect(), new_tensors(), Moved()
    held = trainer.push("m", ours, delta=True, dtype=torch.bfloat16).version
    theirs = sampler.pull("m").tensors
    theirs |= {"w": theirs["w"].T.contiguous().T}
    for written in False, True, False:
        for _ in range(2):
            ours["w"][torch.rand(300, 100) < 0.01] += 0.02
            trainer.push("m", ours, delta=True, dtype=torch.bfloat16, progress=moved)
        theirs["frozen"][6999] += written
        held = sampler.pull("m", into=theirs, have=held, progress=moved).version
        assert_close(theirs, {k: v.bfloat16() for k, v in ours.items()}, rtol=0, atol=0)
        assert moved.take() < 3000 + 14_000 * written or sampler.transport == "grpcio"


def test_a_subscription_follows_all_shards_through_a_crash(durable):
    trainer, ours = durable.connect(), new_tensors()
    trainer.push("m", ours, delta=True)
    with durable.connect().subscribe("m", into=(theirs := copy.deepcopy(ours))) as subscription:
        for event in None, "write", "crash", None:
            if event == "crash":
                durable.restart(1, crash=True)
            theirs["frozen"][0] += event == "write"
            nudge(ours["w"])
            version = trainer.push("m", ours, delta=True).version
            eventually(lambda: subscription.update(wait=1) == version)  # noqa: B023
            assert_close(theirs, ours, rtol=0, atol=0)
        eventually(lambda: [m.subscribers for m in trainer.status().models] == [{"b": 5}] * 3)


def test_iter_tensors_joins_the_parts(cluster, monkeypatch):
    monkeypatch.setattr("gradwire._services.tensor_stream._BYTES_AHEAD", 0)
    client, ours = cluster.connect(), new_tensors()
    client.push("m", ours)
    assert_close(dict(client.iter_tensors("m")), ours, rtol=0, atol=0)
