import copy
import gc
import warnings

import pytest
import torch
from support.server import Server, eventually
from support.stubs import background
from support.training import assert_same, batches, copies, each, loss_of, network
from torch import nn, optim
from torch.optim import lr_scheduler

import gradwire

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torch.optim.lr_scheduler")


def two_groups(model):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.003}]


OPTIMIZERS = {
    "sgd": lambda m: optim.SGD(two_groups(m), 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda m: optim.Adam(two_groups(m), 0.01, amsgrad=True, weight_decay=0.1),
    "decoupled": lambda m: optim.Adam(m.parameters(), weight_decay=1, decoupled_weight_decay=True),
    "adamw": lambda m: optim.AdamW(two_groups(m), torch.tensor(0.01), maximize=True, foreach=False),
    "rmsprop": lambda m: optim.RMSprop(two_groups(m), 0.01, 0.9, momentum=0.5, centered=True),
    "adagrad": lambda m: optim.Adagrad(two_groups(m), 0.1, 0.1, initial_accumulator_value=0.2),
    "part": lambda m: optim.SGD(m[2].parameters(), 0.1),
}
SCHEDULES = {
    "step": lambda o: lr_scheduler.StepLR(o, 3, 0.5),
    "one-cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=13),
}


def train(model, optimizer, data, scheduler=None):
    for batch in data:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if hasattr(optimizer, "steps"):
            assert optimizer.step(weight=len(batch)).applied
        else:
            optimizer.step()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize(
    ("name", "schedule", "on_wrapper"),
    [
        *((name, "step", True) for name in OPTIMIZERS),
        ("adam", "one-cycle", True),
        ("sgd", "one-cycle", False),
    ],
)
def test_two_workers_equal_one_process_on_the_joined_batches(pair, name, schedule, on_wrapper):
    alone, data = network(), batches(12)
    models = copies(alone)

    def work(client, model, own):
        local = OPTIMIZERS[name](model)
        with client.optimizer("m", model, local, workers=2) as optimizer:
            train(model, optimizer, own, SCHEDULES[schedule](optimizer if on_wrapper else local))

    each(work, pair, models, list(zip(*data, strict=True)))
    local = OPTIMIZERS[name](alone)
    train(alone, local, map(torch.cat, data), SCHEDULES[schedule](local))
    assert_same(models[0], alone)
    assert_same(models[1], models[0], rtol=0, atol=0)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(5, 5) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.conv, self.norm = nn.Conv2d(5, 3, 2), nn.BatchNorm2d(3)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, batch):
        self.calls = self.calls + 1
        hidden = self.frozen(self.tied(self.first(batch)))
        return self.norm(self.conv(hidden[:, :, None, None] * torch.arange(9).view(3, 3)))


@pytest.mark.parametrize("wrap", ["plain", "channels-last", "compiled", "part compiled"])
def test_frozen_unused_tied_and_batch_norm(client, wrap):
    alone, data = Awkward(), [torch.randn(4, 5) for _ in range(4)]
    model = inner = copy.deepcopy(alone)
    if wrap == "channels-last":
        model.to(memory_format=torch.channels_last)
    elif wrap == "compiled":
        model = torch.compile(model, backend="eager")
    elif wrap == "part compiled":
        model.conv = torch.compile(model.conv, backend="eager")
    local, remote = (optim.SGD(m.parameters(), 0.05, 0.9, weight_decay=0.1) for m in (alone, inner))
    train(alone, local, data)
    train(model, client.optimizer("m", model, remote, workers=1), data)
    client.pull("m", into=(loaded := Awkward()))
    assert_same(loaded, alone)
    assert all(map(torch.equal, model.state_dict().values(), loaded.state_dict().values()))


def test_buffers_are_averaged_and_counters_take_the_highest(pair):
    def work(client, passes):
        model = nn.BatchNorm1d(1, momentum=1.0)
        optimizer = client.optimizer("m", model, optim.Adam(model.parameters()), workers=2)
        for _ in range(passes):
            model(torch.full((2, 1), float(passes))).sum().backward()
        optimizer.step()
        return model.running_mean.item(), model.num_batches_tracked.item()

    assert each(work, pair, [1, 4]) == [(2.5, 4)] * 2


def test_accumulated_gradients_clipping_and_a_closure(client):
    alone, (parts,) = network(), batches(1)
    model = copy.deepcopy(alone)
    sgd = optim.SGD(model.parameters(), 1)
    client.optimizer("m", model, sgd, workers=1, clip_norm=0.1).step(
        lambda: [loss_of(model, part).backward() for part in parts]
    )
    sum(loss_of(alone, part) for part in parts).backward()
    norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
    optim.SGD(alone.parameters(), 1).step()
    assert_same(model, alone)
    assert client.history("m")[0].gradient_norm == pytest.approx(norm.item())


@pytest.mark.parametrize("unscale_first", [False, True])
def test_an_overflow_under_grad_scaler_fills_its_seat(pair, unscale_first):
    alone, (parts,) = network(), batches(1)
    models = copies(alone)

    def work(client, model, batch, factor):
        optimizer = client.optimizer("m", model, optim.SGD(model.parameters(), 0.1), workers=2)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        scaler.scale(loss_of(model, batch) * factor).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        result = scaler.step(optimizer, weight=len(batch))
        scaler.update()
        return result.outcome, result.workers, scaler.get_scale()

    results = each(work, pair, models, parts, [1, torch.inf])
    assert results == [("applied", ["a", "b"], 1024), ("not_finite", ["a", "b"], 512)]
    train(alone, optim.SGD(alone.parameters(), 0.1), parts[:1])
    for model in models:
        assert_same(model, alone)


def test_a_late_worker_loads_the_weights_and_cannot_move_the_learning_rate(pair):
    models = [nn.ParameterList([torch.full((1,), value)]) for value in (0.0, 99.0)]
    sgds = [optim.SGD(model.parameters(), 1) for model in models]
    early = pair[1].optimizer("m", models[0], sgds[0])
    models[0][0].grad, models[1][0].grad = torch.ones(1), torch.ones(1)
    early.param_groups[0]["lr"] = 0.25
    assert early.step().workers == ["b"]
    late = pair[0].optimizer("m", models[1], sgds[1])
    assert (late.steps, models[1][0].item(), late.members) == (1, -0.25, ["a", "b"])
    assert [r.workers for r in each(lambda o: o.step(), [early, late])] == [["a", "b"]] * 2
    assert models[1][0].item() == -0.5
    # Dropped without a close, as when a notebook's cell is run again.
    del late
    gc.collect()
    assert early.step().workers == ["b"]


def test_a_group_added_later_is_trained(client):
    alone, data = network(), [torch.randn(3, 5) for _ in range(4)]
    model = copy.deepcopy(alone)
    remote = client.optimizer("m", model, optim.Adam(model[2].parameters()), workers=1)
    for module, optimizer in (alone, optim.Adam(alone[2].parameters())), (model, remote):
        train(module, optimizer, data[:2])
        optimizer.add_param_group({"params": module[0].parameters(), "lr": 0.1})
        train(module, optimizer, data[2:])
    assert_same(model, alone)


def test_training_starts_from_a_pushed_state_dict(client):
    saved = Awkward()
    client.push("m", saved.state_dict(), metadata={"from": "file"})
    model = Awkward()
    optimizer = client.optimizer("m", model, optim.SGD(model.parameters(), 0.1), workers=1)
    assert_same(model, saved)
    train(model, optimizer, [torch.randn(4, 5)])
    assert client.pull("m").metadata == {"from": "file"}


def test_workers_that_do_not_wait_and_the_end_of_training(client):
    model = nn.ParameterList([torch.zeros(1)])
    sgd = optim.SGD(model.parameters(), 1)
    optimizer = client.optimizer("m", model, sgd, workers=2, reply="none", max_steps=1)
    rounds = background(lambda: next(iter(client.history("m", follow=True))))
    model[0].grad = torch.ones(1)
    assert [optimizer.step(metrics={"r": r}).outcome for r in (1, 2, 9)] == [
        "accepted",
        "applied",
        "finished",
    ]
    assert (model[0].item(), optimizer.pull(), model[0].item(), optimizer.pull()) == (
        0,
        True,
        -1,
        False,
    )
    assert rounds.result().metrics == {"r": 1.5}


def test_a_server_that_lost_the_model_leaves_the_weights_alone(start, connect):
    first = start().server
    model, fresh = network(), network()
    client = connect(first.address)
    optimizer = client.optimizer("m", model, optim.SGD(model.parameters(), 0.1), workers=1)
    train(model, optimizer, [torch.randn(3, 5)])
    trained = copy.deepcopy(model)
    first.kill()
    second = Server(listen=first.address)
    try:
        with pytest.raises(gradwire.NotFoundError, match="keeps its weights"):
            optimizer.step()
        connect(first.address).optimizer("m", fresh, optim.SGD(fresh.parameters(), 0.1), workers=1)
        for call in optimizer.step, optimizer.pull:
            with pytest.raises(gradwire.ConflictError, match="not the one"):
                call()
    finally:
        second.stop()
    assert_same(model, trained, rtol=0, atol=0)


def sharing_memory(model):
    model.twin = nn.Parameter(model[0].bias.data)
    return model.twin


class Custom(optim.SGD):
    pass


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda m: optim.LBFGS(m.parameters()), "not LBFGS: wrap it with step_on='workers'"),
        (lambda m: Custom(m.parameters()), "not Custom"),
        (lambda m: optim.SGD(m.parameters(), differentiable=True), "no option 'differentiable'"),
        (lambda m: optim.SGD(network().parameters()), "not the model's"),
        (lambda m: optim.SGD(m.parameters(), lr=1e39), "learning_rate is 1e.39"),
        (lambda m: optim.SGD([m[0].bias, sharing_memory(m)]), "memory of .* twice"),
        (lambda m: m, "in that order"),
    ],
)
def test_what_the_server_cannot_step_is_refused(client, make, words):
    model = network()
    with pytest.raises(gradwire.Error, match=words):
        client.optimizer("m", model, make(model), step_on="server")


@pytest.mark.parametrize("partial", [False, True])
def test_training_goes_on_after_a_state_dict_is_pushed(client, partial):
    model = nn.BatchNorm1d(1)
    optimizer = client.optimizer("m", model, optim.SGD(model.parameters(), 1))
    client.push("m", model.state_dict() | {"bias": torch.ones(1)}, partial=partial)
    assert (optimizer.step().outcome, model.bias.item()) == ("stale", 1)
    model.running_mean.fill_(3)
    assert optimizer.step().applied
    assert client.pull("m").tensors["running_mean"] == 3


def test_local_changes_are_followed(client, recwarn):
    # The collector may free an earlier test's files and sockets at any time.
    warnings.simplefilter("ignore", ResourceWarning)
    model = nn.ParameterList([torch.zeros(1)])
    model[0].grad, local = torch.ones(1), optim.SGD(model.parameters(), 1)
    optimizer = client.optimizer("m", model, client.optimizer("m", model, local))
    local.load_state_dict(local.state_dict())
    optimizer.param_groups[0]["lr"] = 2
    optimizer.step()
    optimizer.step()
    assert (model[0].item(), list(recwarn)) == (-4, [])
    model.load_state_dict({"0": torch.ones(1)})
    optimizer.step()
    assert (model[0].item(), client.pull("m").tensors["0"], list(recwarn)) == (-1, -1, [])


def test_a_worker_with_other_settings_is_refused_and_leaves(api, pair):
    model = network()
    first = pair[0].optimizer("m", model, optim.Adam(model.parameters()), workers=2, clip_norm=1)
    for options, words in ({"workers": 3}, "size 2"), ({"workers": 2}, "clip_norm=1.0, not None"):
        with pytest.raises(gradwire.ConflictError, match=words):
            pair[1].optimizer("m", model, optim.Adam(model.parameters()), **options)
    with pytest.raises(TypeError, match="no keyword 'worker'"):
        pair[1].optimizer("m", model, optim.Adam(model.parameters()), worker=2)
    eventually(lambda: api.model_status().members == ["a"])
    first.close()
    with pytest.raises(gradwire.ClosedError):
        first.step()


def test_a_taken_name_is_explained(connect):
    model = nn.Embedding(3, 2)
    sgd = optim.SGD(model.parameters(), 1)
    first = connect(worker="w").optimizer("m", model, sgd)
    with connect(worker="w").optimizer("m", model, sgd):
        eventually(lambda: not first._trainee.membership.active)
        with pytest.raises(gradwire.ConflictError, match="its own name"):
            first.step()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_a_gpu(client):
    alone, data = network().cuda(), [torch.randn(3, 5).cuda() for _ in range(3)]
    model = copy.deepcopy(alone)
    train(alone, optim.Adam(alone.parameters()), data)
    train(model, client.optimizer("m", model, optim.Adam(model.parameters()), workers=1), data)
    assert_same(model, alone)
