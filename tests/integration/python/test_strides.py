"""Optimizer state that has travelled keeps its parameter's strides, which fused optimizers need."""

import copy

import pytest
import torch
from support.devices import best_device
from support.training import assert_same, each, through_a_file, train_on
from torch import nn


def convolution():
    return nn.Conv2d(3, 4, 2).to(best_device(), memory_format=torch.channels_last)


def fused(model):
    return torch.optim.Adam(model.parameters(), 0.1, fused=True)


@pytest.fixture
def inputs():
    return torch.randn(6, 2, 3, 5, 5, device=best_device())


def assert_trained_alone(model, first, inputs):
    assert_same(model, train_on(first, fused(first), inputs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("step_on", ["server", "workers"])
def test_in_a_worker_that_restarts(connect, inputs, step_on):
    first = convolution()
    for half in inputs.split(3):
        model = copy.deepcopy(first)
        with connect().optimizer("m", model, fused(model), workers=1, step_on=step_on) as optimizer:
            train_on(model, optimizer, half)
    assert_trained_alone(model, first, inputs)


@pytest.mark.parametrize("way", ["state_dict", "deepcopy"])
def test_in_a_plain_optimizer_that_takes_over(client, inputs, way):
    model = copy.deepcopy(first := convolution())
    with client.optimizer("m", model, fused(model), workers=1) as optimizer:
        train_on(model, optimizer, inputs[:3])
        if way == "deepcopy":
            model, plain = copy.deepcopy((model, optimizer))
        else:
            plain = fused(model := copy.deepcopy(model))
            plain.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_trained_alone(train_on(model, plain, inputs[3:]), first, inputs)


def test_in_an_average(pair, group, inputs):
    first = convolution()

    def work(client):
        optimizer = fused(model := copy.deepcopy(first))
        train_on(model, optimizer, inputs[:3])
        client.average_optimizer_state(group, optimizer, workers=2)
        return train_on(model, optimizer, inputs[3:])

    assert_trained_alone(each(work, pair)[0], first, inputs)
