"""Streaming DiLoCo: local steps with fragments and a delay."""

import copy
import dataclasses
import gc
import random

import pytest
import torch
from support.server import eventually
from support.training import assert_same, each, loss_of, through_a_file
from torch import nn, optim

import gradwire

# The fragments of `network` for each count, written out so that the rule itself is tested.
FRAGMENTS = {
    1: [["0.weight", "0.bias", "2.weight", "2.bias", "4.weight", "4.bias"]],
    2: [["2.weight", "0.bias", "4.bias"], ["0.weight", "4.weight", "2.bias"]],
    3: [["2.weight"], ["0.weight"], ["4.weight", "0.bias", "2.bias", "4.bias"]],
}


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 2))


def nesterov(model):
    return optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)


class Island:
    """A worker's own model and inner optimizer."""

    def __init__(self, model, seed):
        self.model, self.random = model, torch.Generator().manual_seed(seed)
        self.inner, self.weight = optim.SGD(model.parameters(), 0.1, momentum=0.5), seed + 1

    def step(self):
        self.inner.zero_grad()
        loss_of(self.model, torch.randn(4, 5, generator=self.random)).backward()
        self.inner.step()


@dataclasses.dataclass
class Paper:
    """Algorithm 2 of the paper, in plain PyTorch."""

    run: nn.Module
    fragments: list

    def __post_init__(self):
        self.outer, self.turn = nesterov(self.run), 0

    def send(self, islands):
        self.outer.zero_grad()
        self.sent = self.fragments[self.turn % len(self.fragments)]
        for name in self.sent:
            drifts = [
                each.weight * (self.run.get_parameter(name) - each.model.get_parameter(name))
                for each in islands
            ]
            total = sum(each.weight for each in islands)
            self.run.get_parameter(name).grad = sum(drifts).detach() / total
        self.outer.step()
        self.turn += 1

    @torch.no_grad()
    def receive(self, islands, alpha):
        for island in islands:
            for name in self.sent:
                own = island.model.get_parameter(name)
                own.copy_(alpha * own + (1 - alpha) * self.run.get_parameter(name))


@pytest.mark.parametrize(
    ("fragments", "delay", "seed"), [(3, 2, 0), (3, 1, 1), (2, 0, 2), (1, 3, 3), (2, 2, 4)]
)
def test_it_follows_the_paper_while_workers_join_and_die(connect, fragments, delay, seed):
    draw, paper = random.Random(seed), Paper(network(), FRAGMENTS[fragments])
    real, simulated, watcher = {}, {}, connect()

    def members():
        return watcher.status().models[0].members

    def join(number):
        model, client = (network() if real else copy.deepcopy(paper.run)), connect()
        outer = client.local_steps("m", model, nesterov(model), fragments=fragments, delay=delay)
        real[number] = Island(model, number), outer
        simulated[number] = Island(copy.deepcopy(paper.run), number)

    def die():
        del simulated[number := draw.choice(sorted(real))]
        real.pop(number)[1].__exit__(RuntimeError)
        eventually(lambda: len(members()) == len(real))

    def train(steps):
        for _ in range(steps):
            for number, (island, _outer) in real.items():
                island.step()
                simulated[number].step()

    join(0)
    join(1)
    for turn in range(2, 12):
        train(draw.randint(1, 3))
        each(lambda pair: pair[1].sync(weight=pair[0].weight), real.values())
        paper.send(simulated.values())
        train(delay)
        paper.receive(simulated.values(), 0.5 if delay else 0)
        for number, (island, outer) in real.items():
            assert outer.last_result.applied
            assert outer.steps == paper.turn
            assert_same(island.model, simulated[number].model)
        if turn % 3 == 0:
            join(turn)
        elif turn % 3 == 1:
            die()
    torch.testing.assert_close(watcher.pull("m").tensors, dict(paper.run.state_dict()))


def ladder(client, delay=1, **options):
    """A model of two fragments, "a" and then "b", whose outer step takes the mean."""
    model = nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(1)})
    mean, inner = optim.SGD(model.parameters(), 1), optim.SGD(model.parameters(), 1)

    def climb(by):
        for parameter in model.values():
            parameter.grad = torch.full_like(parameter, -by)
        inner.step()
        return model["a"][0].item(), model["b"].item()

    return model, client.local_steps("m", model, mean, fragments=2, delay=delay, **options), climb


def test_a_sync_does_not_wait_and_a_worker_that_dies_during_it_is_not_waited_for(pair):
    (_, outer, climb), (_, dying, _) = ladder(pair[0], delay=2), ladder(pair[1], delay=2)
    climb(4)
    assert outer.sync().outcome == "accepted"
    assert climb(2) == (6, 6)
    dying.__exit__(RuntimeError)
    assert climb(2) == (6, 8)
    assert outer.last_result.workers == ["a"]


def test_a_worker_that_joins_during_a_round_does_not_hold_up_the_next(connect):
    (_, first, climb), (_, second, _) = ladder(connect()), ladder(connect())
    climb(4)
    first.sync()
    watcher = connect()
    eventually(lambda: watcher.status().models[0].open_round)
    _, late, climb_late = ladder(connect(worker="late"))
    second.sync()
    climb_late(100)
    first.state_dict()
    for outer in late, first, second:
        outer.sync()
    assert climb_late(0) == (2, 2)
    assert (late.last_result.outcome, late.steps) == ("stale", 2)


def test_a_reply_has_only_its_fragment_even_after_a_restart(start, connect, tmp_path):
    server = start(f"--state-dir={tmp_path}").server
    model = nn.ParameterList([torch.zeros(100_000) for _ in range(4)])
    outer = connect(server.address).local_steps("m", model, nesterov(model), fragments=4)
    for turn in range(6):
        if turn == 3:
            server.stop()
            start(f"--state-dir={tmp_path}", listen=server.address)
        totals = set()
        outer.sync(progress=lambda _, total, totals=totals: totals.add(total))
        assert totals == {400_000}
    with pytest.raises(gradwire.ConflictError, match="fragments=4, not 2"):
        connect(server.address).local_steps("m", model, nesterov(model), fragments=2)


def test_the_result_waits_for_every_inner_optimizer_and_for_no_other(client):
    model = nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(1)})
    outer = client.local_steps("m", model, optim.SGD(model.parameters(), 1), delay=1)
    first, second = (optim.SGD([each], 1) for each in model.values())
    for optimizer in first, second:
        optimizer.step()
    outer.sync()
    for optimizer in optim.SGD(network().parameters()), first:
        optimizer.step()
        assert outer.last_result is None
    second.step()
    assert outer.last_result.applied


def test_the_next_sync_a_pull_and_closing_settle_a_sync(client):
    model, outer, climb = ladder(client, delay=100)
    climb(4)
    outer.sync()
    climb(4)
    outer.sync()
    assert climb(0) == (6, 8)
    assert outer.pull()
    assert (climb(1), outer.steps) == ((5, 9), 2)
    outer.sync()
    outer.close()
    assert client.pull("m").tensors["a"].equal(model["a"])


def test_a_nan_puts_the_whole_module_back(client):
    _, outer, climb = ladder(client)
    climb(2)
    outer.sync()
    climb(torch.nan)
    outer.sync()
    assert climb(0) == (2, 0)
    assert outer.last_result.outcome == "not_finite"


def test_a_push_replaces_the_module(client):
    _, outer, climb = ladder(client)
    climb(2)
    client.push("m", {"a": torch.full([2], 7.0), "b": torch.full([1], 9.0)})
    outer.sync()
    assert climb(1) == (7, 9)
    outer.sync()
    assert climb(0) == (7, 9)
    assert outer.last_result.applied


def test_asynchronous_workers_keep_their_own_steps_and_the_others(pair):
    (_, first, climb), (_, second, climb_second) = (ladder(c, delay=0, workers=1) for c in pair)
    climb(1)
    climb_second(10)
    for outer in first, first, second:
        outer.sync()
    assert climb_second(0) == (11, 11)
    second.sync()
    assert pair[0].pull("m").tensors["b"] == 11


def test_a_failed_sync_raises_when_it_is_due_and_loses_no_step(pair):
    _, outer, climb = ladder(pair[0], workers=2, timeout=0.05)
    climb(4)
    outer.sync()
    with pytest.raises(gradwire.TimedOutError):
        climb(2)
    assert (climb(0), outer.steps) == ((6, 6), 0)
    pair[1].local_steps("m", *_with_mean(), fragments=2, workers=1, replace=True).close()
    outer.sync()
    outer.pull()
    assert climb(0) == (6, 0)


def _with_mean():
    model = nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(1)})
    return model, optim.SGD(model.parameters(), 1)


@pytest.mark.parametrize("weights_first", [True, False])
def test_a_checkpoint_that_is_loaded_during_a_sync_restores_the_run(client, weights_first):
    model, outer, climb = ladder(client)
    saved = through_a_file([model.state_dict(), outer.state_dict()])
    for _ in range(3):
        climb(4)
        outer.sync()
    loads = [lambda: model.load_state_dict(saved[0]), lambda: outer.load_state_dict(saved[1])]
    for load in loads if weights_first else reversed(loads):
        load()
    assert climb(1) == (1, 1)
    outer.sync()
    outer.pull()
    assert (climb(0), outer.steps) == ((1, 0), 1)


def test_a_checkpoint_that_is_saved_during_a_sync_changes_nothing_and_can_be_restored(client):
    model, outer, climb = ladder(client, delay=2)
    climb(4)
    outer.sync()
    climb(2)
    weights, state = through_a_file(model.state_dict()), through_a_file(outer.state_dict())
    assert climb(2) == (6, 8)
    outer.sync()
    model.load_state_dict(weights)
    outer.load_state_dict(state)
    assert (outer.steps, client.pull("m").tensors["b"].item()) == (1, 6)


def test_a_loop_sees_the_last_outcome_and_a_new_inner_optimizer_counts(client):
    model, mean = _with_mean()
    outer = client.local_steps("m", model, mean, delay=1, max_steps=2)
    outcomes = []
    for _ in range(4):
        optim.SGD(model.parameters(), 1).step()
        outcomes.append(outer.last_result and outer.last_result.outcome)
        outer.sync()
    assert outcomes == [None, "applied", "applied", "finished"]
    assert outer.last_result.outcome == "finished"


def test_a_worker_that_drops_its_optimizer_during_a_sync_leaves(client):
    outer = ladder(client)[1]
    outer.sync()
    gc.disable()
    try:
        del outer
        eventually(lambda: not client.status().models[0].members)
    finally:
        gc.enable()


def test_a_pull_brings_the_runs_buffers(client):
    model = nn.BatchNorm1d(2)
    outer = client.local_steps("m", model, nesterov(model), fragments=2)
    for _ in range(2):
        outer.sync()
        model(torch.randn(4, 2))
    outer.pull()
    torch.testing.assert_close(dict(model.state_dict()), client.pull("m").tensors)


@pytest.mark.parametrize("how", ["push", "load"])
@pytest.mark.parametrize("options", [{}, {"fragments": 2}])
def test_what_topk_has_held_back_does_not_outlive_its_weights(client, how, options):
    if client.transport != "native":
        pytest.skip("topk needs the native transport")
    model = nn.ParameterList([torch.zeros(2048), torch.zeros(2048)])
    mean = optim.SGD(model.parameters(), 1)
    outer = client.local_steps("m", model, mean, compression="topk", **options)
    weights, state = through_a_file([model.state_dict(), outer.state_dict()])
    model[0].data += 1e6
    outer.sync()
    if how == "push":
        client.push("m", weights)
        outer.pull()
    else:
        model.load_state_dict(weights)
        outer.load_state_dict(state)
    for _ in range(2):
        assert outer.sync().applied
    torch.testing.assert_close(client.pull("m").tensors, dict(weights))


def test_workers_that_catch_up_leave_no_bad_one_to_decide_a_median(connect):
    clients = [connect() for _ in range(4)]
    (_, bad, ruin), *others = (ladder(client, combine="median") for client in clients)
    clients[0].push("m", {"a": torch.ones(2), "b": torch.ones(1)})
    bad.pull()
    ruin(1e6)
    bad.sync()
    for _, outer, _ in others:
        outer.sync()
    assert [climb(0) for *_, climb in others] == [(1, 1)] * 3
    ruin(0)
    assert bad.last_result.outcome == "skipped"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_buffers_ties_and_tensors_that_are_not_trained(pair, dtype):
    def work(client, value):
        model = nn.ModuleDict({"norm": nn.BatchNorm1d(1), "x": nn.Linear(1, 1, bias=False)})
        model.to(dtype)["tie"] = model["x"]
        model.average = nn.Parameter(torch.zeros(1), requires_grad=False)
        model.register_buffer("mask", torch.tensor([-torch.inf]))
        trained = [each for each in model.parameters() if each.requires_grad]
        with client.local_steps(
            "m", model, optim.SGD(trained, 1), workers=2, fragments=2, delay=1
        ) as outer:
            for tensor in *trained, model["norm"].running_mean, model.average:
                tensor.data.fill_(value)
            model["norm"].num_batches_tracked.fill_(value)
            outer.sync()
        return {name: tensor.item() for name, tensor in model.state_dict().items()}

    assert each(work, pair, [1, 5])[0] == {
        "average": 2,
        "mask": -torch.inf,
        "norm.bias": 2,
        "norm.weight": 1,
        "norm.running_mean": 2,
        "norm.running_var": 1,
        "norm.num_batches_tracked": 5,
        "x.weight": 2,
        "tie.weight": 2,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fragments": 0}, "fragments cannot be 0"),
        ({"fragments": 3}, "cannot fill 3 fragments"),
        ({"delay": -1}, "delay cannot be -1"),
        ({"delay": 0.5}, "delay cannot be 0.5"),
        ({"delay": 1, "reply": "latest"}, "leave out `reply`"),
    ],
)
def test_bad_settings_are_refused(client, options, message):
    with pytest.raises(gradwire.Error, match=message):
        client.local_steps("m", *_with_mean(), **options)
    assert client.list_models() == []
