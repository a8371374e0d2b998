"""Workers on threads, each with its own client and its own copy of a model."""

import copy
import io

import torch
from torch import nn

from support.server import eventually
from support.stubs import together


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))


def counter(client, size=1, names="w", model_name="m", stepped=None, **options):
    """A model whose weights rise by 1 with each step, and its wrapped optimizer."""
    model = nn.ParameterDict({name: torch.zeros(size) for name in names})
    for parameter in model.values():
        parameter.grad = -torch.ones(size)
    local = torch.optim.SGD([model[name] for name in stepped or names], 1)
    return model, client.optimizer(model_name, model, local, **{"workers": 1, **options})


def batches(steps, sizes=(3, 5)):
    return [[torch.randn(size, 5) for size in sizes] for _ in range(steps)]


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


def each(work, *lists):
    return together(*(lambda row=row: work(*row) for row in zip(*lists, strict=True)))


def await_members(client, *workers):
    """Waits until every model, on every shard, has just these members.

    A server learns that a worker has left only after its `close` has returned.
    """
    eventually(lambda: all(each.members == list(workers) for each in client.status().models))


def copies(model, count=2):
    return [copy.deepcopy(model) for _ in range(count)]


def assert_same(model, expected, **tolerance):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **tolerance)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train_on(model, optimizer, inputs, after=None):
    """The same loop for a plain optimizer and a wrapped one. `after` follows each step."""
    for batch in inputs:
        optimizer.zero_grad()
        (model(batch) - 1).abs().square().mean().backward()
        optimizer.step()
        if after:
            after(model)
    return model
