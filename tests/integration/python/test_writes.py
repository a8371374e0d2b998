"""Models whose weights something other than the optimizer writes to, beside plain PyTorch."""

import copy
from unittest import mock

import pytest
import torch
from support.server import eventually
from support.stubs import background
from support.training import assert_same, copies, each, network, train_on
from torch import nn, optim

from gradwire._torch import server_state

DATA = torch.randn(8, 4, 5, generator=torch.Generator().manual_seed(1))


class SelfDistilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(5, 600)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, batch):
        return self.student(batch) - self.teacher(-batch)


def follow(model):
    for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
        slow.data.lerp_(fast.data, 0.3)


def clamp(model):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.3, 0.3)


class Renormalizing(nn.Linear):
    def forward(self, batch):
        self.weight.data = nn.functional.normalize(self.weight.data)
        return super().forward(batch)


class Lookup(nn.Embedding):
    """It renormalizes the rows that it looks up, which differ between workers."""

    def forward(self, batch):
        return super().forward(batch.mul(9).long() % self.num_embeddings)


def prune(model):
    model[0].weight.detach().numpy()[0] = 0


MODELS = {
    "teacher": (SelfDistilling, follow),
    "clamp": (network, clamp),
    "through numpy": (network, prune),
    "in forward": (lambda: Renormalizing(5, 3), None),
    "rows": (lambda: Lookup(40, 4, max_norm=0.5), None),
}


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, momentum=0.9)


@pytest.mark.parametrize(("make", "after"), MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("way", ["plain", "overlap", "shards"])
def test_writes_take_effect_and_outlast_the_workers(addresses, connect, make, after, way):
    address = addresses(2 if way == "shards" else 1)
    alone = make()

    def work(client, model, rank):
        options = {"workers": 2, "overlap": way == "overlap"}
        with client.optimizer("m", model, sgd(model), **options) as optimizer:
            return train_on(model, optimizer, DATA[:, rank::2], after)

    trained = each(work, [connect(address), connect(address)], copies(alone), range(2))
    connect(address).pull("m", into=(pulled := make()))
    train_on(alone, sgd(alone), DATA, after)
    for model in *trained, pulled:
        assert_same(model, alone)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_late_workers_first_gradient_is_of_the_written_weights(
    addresses, connect, monkeypatch, shards
):
    address = addresses(shards)
    alone = SelfDistilling()
    early, late = copy.deepcopy(alone), SelfDistilling()
    first = connect(address).optimizer("m", early, optim.SGD(early.student.parameters(), 9))
    train_on(early, first, DATA[:4], follow)
    second = connect(address).optimizer("m", late, optim.SGD(late.student.parameters(), 9))
    monkeypatch.setattr(server_state, "fetch_writes", mock.Mock(wraps=server_state.fetch_writes))
    waiting = background(train_on, late, second, DATA[4:, 1::2], follow)
    eventually(lambda: server_state.fetch_writes.called)
    train_on(early, first, DATA[4:, ::2], follow)
    train_on(alone, optim.SGD(alone.student.parameters(), 9), DATA, follow)
    assert_same(waiting.result(), alone)


def test_writes_that_depend_on_the_data_are_averaged(pair):
    def work(client, value, weight):
        model = nn.ParameterList([torch.zeros(1), nn.Parameter(torch.zeros(2), False)])
        optimizer = client.optimizer("m", model, sgd(model), workers=2)
        model[1].data[0] = value
        optimizer.step(weight=weight)
        return model[1].tolist()

    assert each(work, pair, [1, 5], [3, 1]) == [[2, 0]] * 2


def test_a_write_is_summed_on_arrival_when_memory_is_short(start, connect):
    address = start("--memory-limit=64MiB").address

    def work(client, rank):
        model = nn.ParameterList([torch.zeros(3 << 19)])
        optimizer = client.optimizer("m", model, optim.SGD(model.parameters(), 1), workers=8)
        model[0].data[[rank, 8]] = 3
        model[0].grad = torch.ones_like(model[0])
        return optimizer.step().round.summed_on_arrival, model[0][:10].tolist()

    assert (
        each(work, [connect(address) for _ in range(8)], range(8)) == [(True, [2] * 9 + [-1])] * 8
    )


def test_a_write_keeps_the_master_weights_that_it_does_not_touch(client):
    model = nn.ParameterList([torch.ones(2, dtype=torch.bfloat16)])
    optimizer = client.optimizer("m", model, optim.SGD(model.parameters(), 2**-12), workers=1)
    model[0].grad = torch.ones(2, dtype=torch.bfloat16)
    for step in range(64):
        model[0].data[1] = step
        optimizer.step()
    assert model[0].tolist() == [1 - 2**-6, 63]


def test_compression_does_not_round_a_slow_teacher_away(client):
    model = nn.ParameterList([torch.zeros(1), nn.Parameter(torch.tensor([127.0, 0]), False)])
    optimizer = client.optimizer("m", model, sgd(model), workers=1, compression="int8")
    for _ in range(16):
        optimizer.step()
        model[1].data[1] += 1 / 16
    assert model[1].tolist() == [127, 1]


def test_an_asynchronous_write_does_not_undo_the_others_steps(pair):
    models = [nn.ParameterList([torch.zeros(2)]) for _ in pair]
    optimizers = [
        client.optimizer("m", model, optim.SGD(model.parameters(), 1), workers=1)
        for client, model in zip(pair, models, strict=True)
    ]
    for model in models:
        model[0].grad = -torch.ones(2)
    for turn in 0, 0, 1, 1, 0, 1, 0, 1, 0, 1:
        if turn == 0 and optimizers[0].steps:
            models[0][0].data[1] = 0
        optimizers[turn].step()
    assert models[1][0].tolist() == [10, 2]


def test_writes_and_statistics_outlast_a_step_that_overflowed(client):
    def run(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for step, batch in enumerate(DATA):
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean() * (torch.inf if step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            follow(model[1])
        return model

    alone, model = copies(nn.Sequential(nn.BatchNorm1d(5), SelfDistilling()))
    assert_same(run(model, client.optimizer("m", model, sgd(model))), run(alone, sgd(alone)))


def test_weights_that_are_loaded_after_training_are_not_the_runs(client):
    model = network()
    with client.optimizer("m", model, sgd(model)) as optimizer:
        trained = copy.deepcopy(train_on(model, optimizer, DATA))
        model.load_state_dict(network().state_dict())
    client.pull("m", into=model)
    assert_same(model, trained)


@pytest.mark.parametrize("order", [1, -1])
def test_two_optimizers_share_a_model_in_either_order(connect, order):
    def build(client=None):
        torch.manual_seed(0)
        model = network()
        both = [optim.SGD(model[0].parameters(), 0.1), optim.Adam(model[2].parameters(), 0.1)]
        for i in [0, 1][::order] if client else ():
            both[i] = client.optimizer(f"m{i}", model, both[i], workers=1)
        return model, both

    plain, first = build(), build(connect())
    for model, both in plain, first:
        for batch in DATA:
            model.zero_grad()
            model(batch).square().mean().backward()
            for optimizer in both:
                optimizer.step()
    assert_same(first[0], plain[0])
    assert_same(build(connect())[0], plain[0])


class Changing(nn.Linear):
    """It has a buffer that grows, and extra state that counts."""

    def __init__(self):
        super().__init__(5, 2)
        self.register_buffer("seen", torch.zeros(0))
        self.calls = []

    def forward(self, batch):
        self.seen = torch.cat([self.seen, batch.mean()[None]])
        self.calls.append("x" * 100)
        return super().forward(batch) * len(self.calls) / 8 + self.seen.sum()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_buffers_that_grow_and_extra_state_reach_a_restarted_worker(client):
    alone, model = copies(Changing())
    with client.optimizer("m", model, sgd(model)) as optimizer:
        train_on(model, optimizer, DATA[:5])
    model = Changing()
    train_on(model, client.optimizer("m", model, sgd(model)), DATA[5:])
    train_on(alone, sgd(alone), DATA)
    torch.testing.assert_close([*model.parameters(), model.seen], [*alone.parameters(), alone.seen])
    assert model.calls == alone.calls


def test_a_layer_is_added_and_the_type_changed_on_every_worker(pair):
    def run(model, optimizer, inputs, layer):
        train_on(model, optimizer, inputs[:3])
        model.append(layer)
        optimizer.add_param_group({"params": layer.parameters()})
        train_on(model, optimizer, inputs[3:6])
        return train_on(model.double(), optimizer, inputs[6:].double())

    def work(client, model, rank, layer):
        local = optim.SGD(model.parameters(), 0.1)
        return run(model, client.optimizer("m", model, local, workers=2), DATA[:, rank::2], layer)

    alone, layer = network(), nn.Linear(2, 2)
    trained = each(work, pair, copies(alone), range(2), copies(layer))
    run(alone, optim.SGD(alone.parameters(), 0.1), DATA, layer)
    assert_same(trained[1], alone, rtol=0, atol=1e-6)


def test_local_steps_of_parameters_that_are_frozen_or_added_are_kept(client):
    model = nn.ParameterList([torch.zeros(1) for _ in range(3)])
    local = optim.SGD([model[0]], 1)
    outer = client.local_steps("m", model, local, workers=1)
    for parameter in model:
        parameter.data += 1
    model[0].requires_grad_(False)
    local.add_param_group({"params": model[1]})
    outer.sync()
    assert [each.item() for each in (*model, *client.pull("m").tensors.values())] == [1] * 6
