"""Error feedback. The codec itself is in test_tensors.py."""

import pytest
import torch
from support.relay import UP, Relay


def small_beside_large(size=1500):
    """INT8 alone rounds all but each block's first to zero."""
    values = torch.full([size], 0.001)
    values[::1024] = 1
    return values


def train(client, name, steps, size=1500):
    model = torch.nn.ParameterDict({"w": torch.zeros(size)})
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    optimizer = client.optimizer(name, model, sgd, workers=1, compression="int8")
    model["w"].grad = small_beside_large(size)
    for _ in steps:
        optimizer.step()
    return client.pull(name).tensors["w"]


def test_small_gradients_arrive_in_the_end(client):
    torch.testing.assert_close(
        train(client, "m", range(100)), -100 * small_beside_large(), rtol=0, atol=1 / 250
    )


@pytest.mark.parametrize("wrap", ["optimizer", "local_steps"])
def test_a_pull_replaces_rounded_weights_with_exact_ones(client, wrap):
    model = torch.nn.ParameterDict({"w": small_beside_large()})
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    trainee = getattr(client, wrap)("m", model, sgd, workers=1, compression="int8")
    model["w"].grad = torch.zeros(1500)
    (trainee.step if wrap == "optimizer" else trainee.sync)()
    assert model["w"][1] == 0
    assert [trainee.pull(), trainee.pull()] == [True, False]
    assert torch.equal(model["w"], small_beside_large())


def test_a_retry_sends_the_same_bytes(api, connect):
    relay = Relay(api.address)

    def cutting():
        for _ in range(6):
            relay.cut_after(UP, 3_000_000)
            yield

    retried = train(connect(relay.address), "cut", cutting(), 5_000_000)
    assert relay.cuts == 6
    assert torch.equal(retried, train(connect(), "whole", range(6), 5_000_000))
    relay.close()


@pytest.mark.parametrize(("error_feedback", "expected"), [(True, 0.1), (False, 0)])
def test_an_all_reduce_feeds_back_unless_told_not_to(client, group, error_feedback, expected):
    options = {"workers": 1, "compression": "int8", "error_feedback": error_feedback}
    total = sum(
        client.all_reduce(group, {"w": small_beside_large()}, **options)["w"] for _ in range(100)
    )
    assert total[-1].item() == pytest.approx(expected, abs=1 / 250)


def test_nothing_of_an_exploded_gradient_stays_in_the_residual(client, group):
    exploded = torch.rand(1500) * 1e30
    exploded[5] = torch.inf
    options = {"workers": 1, "compression": "int8"}
    assert client.all_reduce(group, {"w": exploded}, **options).outcome == "not_finite"
    assert client.all_reduce(group, {"w": small_beside_large()}, **options)["w"].max() == 1

    model = torch.nn.ParameterDict({"w": torch.zeros(1500)})
    optimizer = client.optimizer("m", model, torch.optim.SGD(model.parameters(), lr=1), **options)
    for gradient in exploded, small_beside_large():
        model["w"].grad = gradient
        optimizer.step()
    assert model["w"].abs().max() == 1
