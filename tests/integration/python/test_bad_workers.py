"""Training with one bad worker, through the Python client."""

import copy
import math

import pytest
import torch
from support.robust import combined, norm_of
from support.training import assert_same, copies, each, loss_of, network
from torch import nn

import gradwire

GUARDS = [{"combine": "median"}, {"combine": "trimmed_mean", "clip_norm": 0.5}, {"max_norm": 1}]


def gradients_of(model, batch, factor):
    model.zero_grad()
    (factor * loss_of(model, batch)).backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("step_on", ["server", "workers"])
@pytest.mark.parametrize("guard", GUARDS, ids=str)
def test_training_equals_pytorch_on_the_combined_gradient(connect, step_on, guard):
    expected, factors, data = network(), [1, 1, -1e6, 1, 1], torch.randn(5, 4, 8, 5)
    models = copies(expected, 5)

    def work(client, model, inputs, factor):
        local = torch.optim.AdamW(model.parameters(), 0.01)
        with client.optimizer("m", model, local, workers=5, step_on=step_on, **guard) as optimizer:
            for batch in inputs:
                gradients_of(model, batch, factor)
                record = optimizer.step().round
        return record

    records = each(work, [connect() for _ in factors], models, data, factors)
    plain = torch.optim.AdamW(expected.parameters(), 0.01)
    for batches in data.transpose(0, 1):
        sent = [gradients_of(expected, *pair) for pair in zip(batches, factors, strict=True)]
        result = combined(sent, guard.get("combine", "mean"), guard.get("max_norm"))
        for name, parameter in expected.named_parameters():
            parameter.grad = result[name]
        nn.utils.clip_grad_norm_(expected.parameters(), guard.get("clip_norm", math.inf))
        plain.step()
    for model in models:
        assert_same(model, expected)
    assert (records[0].outliers, records[0].weights) == (["c"], [1] * 5)
    assert records[0].norms == pytest.approx([norm_of(tensors) for tensors in sent], rel=1e-4)
    assert connect().history("m")[-1] == records[0]


@pytest.mark.parametrize("step_on", ["server", "workers"])
def test_a_worker_that_tries_everything_changes_nothing(connect, step_on):
    """The honest workers share their data, so that the median is what each would do alone."""
    expected = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    data, models = torch.randn(4, 8, 5), copies(expected, 3)

    def work(client, model):
        is_bad = client is not None and client.worker == "a"
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        if client:
            options = {"workers": 3, "combine": "median", "step_on": step_on}
            optimizer = client.optimizer("m", model, optimizer, **options)
        for step, batch in enumerate(data):
            if is_bad and step > 0:
                optimizer.param_groups[0]["lr"] = 1e3
                model[1].num_batches_tracked += 1000
                model[0].weight.detach().fill_(1e6 if step_on == "server" else 0)
            gradients_of(model, batch, 1e6 if is_bad else 1)
            optimizer.step(**({"weight": 1e9} if is_bad else {}))
        return copy.deepcopy(model)

    trained = each(work, [connect() for _ in models], models)
    work(None, expected)
    for model in trained[1:]:
        assert_same(model, expected)


def test_local_steps_drop_a_flipped_drift(connect):
    def work(client, drift):
        model = nn.ParameterDict({"w": torch.zeros(2)})
        outer = torch.optim.SGD(model.parameters(), 1)
        with client.local_steps("m", model, outer, workers=5, combine="trimmed_mean") as steps:
            model["w"].detach().add_(drift)
            steps.sync()
        return model["w"].tolist()

    assert each(work, [connect() for _ in range(5)], [1, 2, -50, 3, 4]) == [[2, 2]] * 5


def test_an_all_reduce_bounds_norms_and_weights(pair, group):
    def work(client, values, weight):
        sent = {"x": torch.tensor(values).to_sparse()}
        return client.all_reduce(group, sent, workers=2, weight=weight, max_norm=5, max_weight=3)

    result = each(work, pair, [[4.0, 0, 0], [0, 3e6, 4e6]], [1, 1e9])[0]
    torch.testing.assert_close(result["x"].to_dense(), torch.tensor([1, 2.25, 3]))
    assert (result.round.weights, result.round.outliers) == ([1, 3], ["b"])
    assert result.round.norms == pytest.approx([4, 5e6])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"combine": "mode"}, "combine cannot be 'mode': use 'mean', 'median'"),
        ({"max_norm": 0}, "max_norm cannot be 0"),
        ({"max_weight": math.nan}, "max_weight cannot be nan"),
        ({"combine": "median", "overlap": True}, "a median needs every worker's vote"),
        ({"combine": "median", "overlap": True, "step_on": "workers"}, "a median needs every"),
        ({"combine": "median", "reply": "latest"}, "could fill every seat"),
        ({"combine": "trimmed_mean"}, "layer 'table' has sparse gradients"),
    ],
)
def test_what_cannot_work_is_refused_when_the_optimizer_is_wrapped(client, options, words):
    model = nn.ModuleDict({"table": nn.Embedding(3, 2, sparse="sparse" in words)})
    with pytest.raises(gradwire.InvalidArgumentError, match=words):
        client.optimizer("m", model, torch.optim.SGD(model.parameters(), 1), workers=3, **options)
