"""Optimizers that each worker steps for itself, on shards."""

import copy

import torch
from support.training import assert_same, await_members, each, loss_of
from torch import nn, optim


def network():
    return nn.Sequential(nn.Linear(5, 700), nn.Tanh(), nn.Linear(700, 2))


def join(cluster, model):
    local = optim.NAdam(model.parameters(), 0.01)
    return model, cluster.connect().optimizer("m", model, local, clip_norm=0.1, timeout=60)


def train(workers, alone, steps):
    def step(model, optimizer):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if model is alone[0]:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    for batch in torch.randn(steps, 4, 5):  # noqa: B007
        each(lambda worker: step(*worker), [*workers, alone])
    for model, _ in workers:
        assert_same(model, alone[0], rtol=0, atol=0)


def test_workers_join_and_a_shard_and_the_whole_job_restart(durable):
    alone = (model := network()), optim.NAdam(model.parameters(), 0.01)
    workers = [join(durable, copy.deepcopy(model))]
    train(workers, alone, 2)
    workers.append(join(durable, network()))
    train(workers, alone, 2)
    durable.restart(1, crash=True)
    await_members(durable.connect(), "a", "b")
    train(workers, alone, 2)
    durable.disconnect()
    for shard in range(3):
        durable.restart(shard)
    train([again := join(durable, network())], alone, 2)
    assert again[1].steps == 8
