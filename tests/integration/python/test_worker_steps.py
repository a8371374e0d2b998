"""Optimizers that each worker steps for itself, against the same optimizer in one process."""

import copy

import pytest
import torch
from integration.python.stepping import NADAM, Worker, assert_all_equal, network, train
from support.training import assert_same, await_members, copies, each, loss_of
from torch import nn, optim

import gradwire


def test_the_server_steps_what_it_can(client):
    for name, kind, way in ("a", optim.AdamW, "server"), ("b", optim.NAdam, "workers"):
        optimizer = client.optimizer(name, model := network(), kind(model.parameters()))
        assert (optimizer.step_on, isinstance(optimizer, kind)) == (way, True)
    local = optim.NAdam(model.parameters())
    with pytest.raises(gradwire.UnsupportedError, match=r"not NAdam.*step_on='workers'"):
        client.optimizer("c", model, local, step_on="server")
    with pytest.raises(gradwire.InvalidArgumentError, match="'server', 'workers'"):
        client.optimizer("c", model, local, step_on="worker")
    with pytest.raises(gradwire.UnsupportedError, match="leave out `reply`"):
        client.optimizer("c", model, local, reply="latest")


def test_another_optimizer_needs_replace(connect):
    model = network()
    first = Worker(connect(), model)
    train([first], Worker(None, model), 2)
    first.optimizer.close()
    with pytest.raises(gradwire.ConflictError, match="NAdam on the workers, not by SGD on the ser"):
        Worker(connect(), model, optim.SGD, step_on=None)
    for make, way in (optim.Adamax, "workers"), (optim.Adam, "server"), (optim.NAdam, "workers"):
        await_members(connect())
        alone = Worker(None, first.model, make)
        first = Worker(connect(), model, make, step_on=way, replace=True)
        train([first], alone, 2)
        assert_all_equal([first], alone)
        first.optimizer.close()
    assert [record.number for record in connect().history("m")] == list(range(1, 9))


@pytest.mark.parametrize("overlap", [False, True])
def test_weights_clipping_metrics_and_the_history(pair, overlap):
    model = network()
    alone = Worker(None, model)
    options = {"workers": 2, "clip_norm": 0.1, "max_steps": 3, "overlap": overlap}
    workers, norms = [Worker(client, model, **options) for client in pair], []
    for _ in range(3):
        batches = [torch.randn(3, 5), torch.randn(5, 5)]
        each(lambda w, b: w.step(b, weight=len(b), metrics={"n": len(b)}), workers, batches)
        alone.optimizer.zero_grad()
        loss_of(alone.model, torch.cat(batches)).backward()
        norms.append(nn.utils.clip_grad_norm_(alone.model.parameters(), 0.1).item())
        alone.optimizer.step()
    assert workers[0].step(batches[0]).outcome == "finished"
    assert_all_equal(workers, alone)
    history = pair[0].history("m")
    assert [(each.total_weight, each.metrics) for each in history] == [(8, {"n": 34 / 8})] * 3
    assert [each.gradient_norm for each in history] == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("compression", ["fp16", "int8"])
def test_compression_leaves_the_workers_equal(pair, compression, caplog):
    model = network()
    make = type("Mine", (optim.SGD,), {})
    alone, workers = Worker(None, model, make), []
    workers += [Worker(client, model, make, workers=2, compression=compression) for client in pair]
    train(workers, alone, 5)
    assert_same(workers[0].model, workers[1].model, rtol=0, atol=0)
    assert_same(workers[0].model, alone.model, rtol=0, atol=1e-4)
    assert not torch.equal(workers[0].model[0].weight, alone.model[0].weight)
    assert "differ" not in caplog.text


def test_buffers_unused_parameters_and_a_gradient_that_is_not_finite(pair):
    model = nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2))
    model.unused = nn.Parameter(torch.ones(2))
    workers = [Worker(client, model, workers=2) for client in pair]
    good, bad = torch.randn(4, 5), torch.full((4, 5), torch.nan)
    outcomes = [
        [result.outcome for result in each(Worker.step, workers, batches)]
        for batches in ([good, good + 1], [good, bad], [bad, bad], [good, good])
    ]
    assert outcomes[1:3] == [["applied", "not_finite"], ["not_finite"] * 2]
    assert [worker.optimizer.steps for worker in workers] == [3, 3]
    assert workers[0].model.unused not in workers[0].optimizer.state
    assert_same(workers[0].model, workers[1].model, rtol=0, atol=0)
    assert all(each.isfinite().all() for each in workers[0].model.state_dict().values())


def test_lbfgs_evaluates_its_closure_on_all_workers(pair):
    def run(client, model, batch):
        optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        if client:
            optimizer = client.optimizer("m", model, optimizer, workers=2)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)

    models, batch = copies(network().double(), 3), torch.randn(8, 5).double()
    each(run, [*pair, None], models, [*batch.chunk(2), batch])
    assert_same(models[0], models[1], rtol=0, atol=0)
    assert_same(models[0], models[2])


def test_local_steps_with_any_outer_optimizer(connect):
    def join(model):
        return model, connect().local_steps("m", model, NADAM(model.parameters()))

    def move(model, by):
        for parameter in model.parameters():
            parameter.data -= by

    alone = Worker(None, network())
    workers = [join(copy.deepcopy(alone.model))]
    for number in range(4):
        moves = [0.1 * (number + 1), -0.5][: 1 + (number >= 2)]
        move(workers[0][0], moves[0])
        if number == 2:
            # It gets the weights of the last sync, although the first worker has moved on.
            workers.append(join(network()))
        for (model, _), by in zip(workers[1:], moves[1:], strict=True):
            move(model, by)
        each(lambda worker: worker[1].sync(), workers)
        for parameter in alone.model.parameters():
            parameter.grad = torch.full_like(parameter, sum(moves) / len(moves))
        alone.optimizer.step()
    assert (workers[1][1].step_on, workers[1][1].steps) == ("workers", 4)
    assert_same(workers[0][0], workers[1][0], rtol=0, atol=0)
    assert_same(workers[0][0], alone.model)
