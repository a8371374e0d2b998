import pytest
import torch
from support.training import batches, each, loss_of, network, through_a_file
from torch import nn, optim


def test_diloco_steps_nesterov_on_the_mean_drift(pair):
    def work(client, end):
        model = nn.ParameterList([torch.ones(1), nn.Parameter(torch.ones(1), requires_grad=False)])
        nesterov = optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
        with client.local_steps("m", model, nesterov, workers=2) as outer:
            model[0].data.fill_(end)
            outer.sync()
            first = model[0].item()
            outer.sync()
        return first, model[0].item(), model[1].item()

    for found in each(work, pair, [0.8, 0.6]):
        assert found == pytest.approx((0.601, 0.601 - 0.7 * 0.81 * 0.3, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_federated_averaging_is_the_weighted_mean(pair, dtype):
    def work(client, value, examples):
        model = nn.BatchNorm1d(1).to(dtype)
        outer = client.local_steps("m", model, optim.SGD(model.parameters(), lr=1), workers=2)
        model.weight.data.fill_(value)
        model.running_mean.fill_(value)
        outer.sync(weight=examples)
        return model.weight.item(), model.running_mean.item()

    assert each(work, pair, [1, 5], [3, 1]) == [(2, 2)] * 2


def test_a_pull_moves_the_point_that_drift_is_measured_from(client):
    model = nn.ParameterList([torch.zeros(1)])
    outer = client.local_steps("m", model, optim.SGD(model.parameters(), lr=1), workers=1)
    client.push("m", {"0": torch.tensor([7.0])})
    assert outer.pull()
    model[0].data += 1
    assert outer.sync().applied
    assert model[0].item() == 8


def test_a_pull_that_finds_nothing_newer_keeps_the_local_steps(client):
    model = nn.ParameterList([torch.zeros(1)])
    sgd = optim.SGD(model.parameters(), lr=1)
    outer = client.local_steps("m", model, sgd, workers=1, compression="fp16")
    outer.sync()
    model[0].data += 5
    assert (outer.pull(), model[0].item()) == (False, 5)


def test_optimizer_state_is_averaged_and_reaches_a_newcomer(connect, group):
    models = [network() for _ in range(3)]
    adams = [optim.Adam(model.parameters()) for model in models]
    for model, adam, steps in zip(models, adams, [1, 4, 0], strict=True):
        for batch, _ in batches(steps):
            loss_of(model, batch).backward()
            adam.step()
    expected = sum(adam.state_dict()["state"][2]["exp_avg"] for adam in adams[:2]) / 2
    groups = [adam.param_groups[0] for adam in adams]
    each(
        lambda c, adam: c.average_optimizer_state(group, adam, workers=3),
        [connect() for _ in adams],
        adams,
    )
    for model, adam, before in zip(models, adams, groups, strict=True):
        torch.testing.assert_close(adam.state[model[2].weight]["exp_avg"], expected)
        assert adam.param_groups[0] is before
        loss_of(model, torch.ones(1, 5)).backward()
        adam.step()
        assert adam.state[model[2].weight]["step"] == 5


def test_a_checkpoint_whose_weights_are_loaded_last_takes_the_run_back(client):
    model = nn.ParameterList([torch.zeros(1)])
    outer = client.local_steps("m", model, optim.SGD(model.parameters(), lr=0.5), workers=1)
    weights, state = through_a_file([model.state_dict(), outer.state_dict()])
    model[0].data += 8
    outer.sync()
    outer.load_state_dict(state)
    model.load_state_dict(weights)
    model[0].data += 2
    outer.sync()
    assert (model[0].item(), outer.steps) == (1, 1)


@pytest.mark.parametrize("options", [{}, {"fragments": 1, "delay": 1}, {"step_on": "workers"}])
@pytest.mark.parametrize(
    ("damage", "kind"), [(1e15, optim.AdamW), (torch.nan, optim.AdamW), (torch.nan, optim.Adagrad)]
)
def test_the_inner_optimizer_starts_afresh_after_a_rollback_or_a_nan(
    start, connect, tmp_path, caplog, options, damage, kind
):
    client = connect(start(f"--state-dir={tmp_path}").address)
    model, fresh = (nn.ParameterList([torch.zeros(2)]) for _ in range(2))
    inner, other = kind(model.parameters(), 0.1), optim.Adam([nn.Parameter(torch.ones(1))])
    outer = client.local_steps("m", model, optim.SGD(model.parameters(), lr=1), **options)
    other.param_groups[0]["params"][0].grad = torch.ones(1)
    other.step()

    def sync(gradient):
        model[0].grad = torch.full([2], gradient)
        inner.step()
        outer.sync()
        outer.pull()
        return outer.last_result.outcome

    if sync(damage) == "applied":
        assert inner.state
        client.rollback("m", steps=0)
        assert sync(damage) == "stale"
    assert sync(1.0) == "applied"
    fresh[0].grad = torch.ones(2)
    kind(fresh.parameters(), 0.1).step()
    torch.testing.assert_close(model[0], fresh[0])
    assert other.state
    assert caplog.text.count("inner optimizer for model 'm' starts afresh") == 1
    outer.close()
