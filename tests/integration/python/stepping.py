"""A worker that steps for itself, and the same optimizer in one process."""

import copy
import functools

import torch
from support.training import assert_same, each, loss_of
from torch import nn, optim

NADAM = functools.partial(optim.NAdam, lr=0.02)


def network():
    return nn.Sequential(nn.Linear(5, 7, bias=False), nn.Tanh(), nn.Linear(7, 2, bias=False))


class Worker:
    def __init__(self, client, model, make=NADAM, schedule=False, **options):
        self.model = copy.deepcopy(model)
        self.optimizer = make(self.model.parameters())
        if client:
            options = {"step_on": "workers", "timeout": 60, **options}
            self.optimizer = client.optimizer("m", self.model, self.optimizer, **options)
        self.scheduler = schedule and optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)

    def step(self, batch, **options):
        self.optimizer.zero_grad()
        loss_of(self.model, batch).backward()
        result = self.optimizer.step(**options)
        if self.scheduler:
            self.scheduler.step()
        return result


def train(workers, alone, steps):
    """Every worker gets the same batch, so that the mean has the same bits as one process's."""
    for batch in torch.randn(steps, 4, 5):
        results = each(lambda worker, batch=batch: worker.step(batch), workers)
        alone.step(batch)
    return results


def assert_all_equal(workers, alone):
    for worker in workers:
        assert_same(worker.model, workers[0].model, rtol=0, atol=0)
    assert_same(workers[0].model, alone.model)
