"""Workers that step for themselves join late, fall behind, drift and leave."""

import copy
import random

import pytest
import torch
from integration.python.stepping import Worker, assert_all_equal, network, train
from support.server import eventually
from support.stubs import background
from support.training import assert_same, each, loss_of
from torch import nn, optim


class Tracking(optim.Optimizer):
    """Like some libraries' optimizers, it has no rate, and keeps state of all kinds anywhere."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0, "scale": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["recent"] = [*state.get("recent", [])[-1:], parameter.grad.clone()]
                state.setdefault("kind", "tracking")
                state.setdefault("exact", torch.tensor(1 / 3, dtype=torch.float64))
                assert (state["kind"], state["exact"].item()) == ("tracking", 1 / 3)
                parameter -= group["scale"] / group["count"] * sum(state["recent"])


KINDS = {
    "Muon": lambda parameters: optim.Muon(parameters, 0.02),
    "Adafactor": lambda parameters: optim.Adafactor(parameters, 0.02),
    "NAdam": lambda parameters: optim.NAdam(parameters, 0.02),
    "Adagrad": lambda parameters: optim.Adagrad(parameters, 0.02),
    "subclass": lambda parameters: type("Mine", (optim.AdamW,), {})(parameters, 0.02),
    "Tracking": Tracking,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_late_worker_and_a_restarted_job_go_on_as_one_process(kind, connect):
    model, make, schedule = network(), KINDS[kind], kind != "Tracking"
    alone, first = (Worker(client, model, make, schedule) for client in (None, connect()))
    train([first], alone, 3)
    late = Worker(connect(), network(), make, schedule)
    assert late.optimizer.steps == 3
    results = train([first, late], alone, 3)
    assert [(result.applied, result.workers) for result in results] == [(True, ["a", "b"])] * 2
    assert_all_equal([first, late], alone)
    each(lambda worker: worker.optimizer.close(), [first, late])
    pulled = connect().pull("m", into=model)
    assert (pulled.version, pulled.model.steps) == (first.optimizer.version, 6)
    assert_same(model, alone.model)
    again = Worker(connect(), network(), make, schedule)
    train([again], alone, 2)
    assert_all_equal([again], alone)


@pytest.mark.parametrize("missed", [1, 4])
def test_a_worker_that_misses_rounds_catches_up(pair, missed):
    model = network()
    alone = Worker(None, model, schedule=True)
    fast, slow = (Worker(c, model, schedule=True, workers=1) for c in pair)
    train([fast], alone, missed)
    result = slow.step(torch.randn(4, 5))
    assert (result.outcome, slow.optimizer.steps) == ("late" if missed == 1 else "stale", missed)
    train([slow], alone, 1)
    assert_all_equal([slow], alone)


@pytest.mark.parametrize("odd", range(3))
def test_a_worker_that_drifts_is_brought_back(connect, odd, caplog):
    model = network()
    workers = [Worker(connect(), model, workers=3) for _ in range(3)]
    train(workers, Worker(None, model), 2)
    workers[odd].model[0].weight.data[0, 0] += 100
    train(workers, Worker(None, model), 2)
    for worker in workers:
        assert_same(worker.model, workers[0].model, rtol=0, atol=0)
    assert workers[odd].model[0].weight.abs().max() < 2
    assert caplog.text.count("differ from the others'") == 1


def test_unlike_processors_are_brought_together_ever_more_seldom(pair):
    model, loads = network(), []
    workers = [Worker(client, model, workers=2) for client in pair]
    workers[1].model.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    workers[1].optimizer.register_step_post_hook(
        lambda *_: workers[1].model[0].weight.data.mul_(1 + 1e-6)
    )
    train(workers, Worker(None, model), 40)
    assert 3 <= len(loads) <= 6
    assert_same(workers[0].model, workers[1].model, rtol=0, atol=1e-4)


def test_a_joiner_gets_the_buffers_of_the_last_round(pair):
    first = Worker(pair[0], model := nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2)))
    first.step(torch.randn(4, 5))
    expected = copy.deepcopy(first.model)
    first.model(torch.randn(4, 5))
    assert_same(Worker(pair[1], model).model, expected, rtol=0, atol=0)


@pytest.mark.parametrize("waiting_in", [0, 1])
@pytest.mark.parametrize("kind", [optim.Muon, optim.SGD])
def test_two_optimizers_take_in_a_worker_whichever_round_waits(pair, api, kind, waiting_in):
    def join(client):
        model = nn.Linear(5, 2)
        parts = {"a": kind([model.weight]), "b": optim.AdamW([model.bias])}
        return model, [client.optimizer(k, model, v, timeout=60) for k, v in parts.items()]

    def run(model, optimizers, until, first=0):
        while optimizers[1].steps < until:
            loss_of(model, torch.randn(4, 5)).backward()
            for optimizer in optimizers[first:]:
                optimizer.step()
            first = 0

    run(*(early := join(pair[0])), 3)
    for optimizer in early[1][:waiting_in]:
        optimizer.step()
    late = join(pair[1])
    running = background(lambda: run(*early, 8, waiting_in))
    eventually(lambda: any(part.model.HasField("open_round") for part in api.status()))
    run(*late, 8)
    running.result()
    assert [optimizer.steps for optimizer in early[1] + late[1]] == [8] * 4
    assert_same(early[0], late[0], rtol=0, atol=0)
    assert pair[0].history("b")[-1].total_weight == 2


@pytest.mark.parametrize("seed", range(3))
def test_workers_that_come_and_go_at_random_equal_one_process(connect, seed):
    draw, model, batches = random.Random(seed), network(), torch.randn(40, 4, 5)
    alone = Worker(None, model, schedule=True)
    for batch in batches:
        alone.step(batch)

    def live(name, lives):
        for steps in lives:
            worker = Worker(client := connect(worker=name), model, schedule=True)
            end = min(worker.optimizer.steps + steps, len(batches))
            while worker.optimizer.steps < end:
                worker.step(batches[worker.optimizer.steps])
            client.close()
        return worker

    lives = [[*(draw.randrange(1, 6) for _ in range(4)), 40] for _ in range(3)]
    for worker in each(live, "xyz", lives):
        assert_same(worker.model, alone.model)
