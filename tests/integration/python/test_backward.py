"""With overlap, gradients leave during `backward`, and no script gets other numbers for it."""

import copy
import gc
import random
import threading

import pytest
import torch
from support.metrics import scrape
from support.server import eventually
from support.training import assert_same, copies, each
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwire._tensors.device import streams
from gradwire._torch.early import steps
from gradwire._torch.early.exchange import Exchange
from gradwire.errors import UnavailableError

STEPS = 10


class Net(nn.Module):
    """It has tied weights, a layer that is used twice, and two branches that may go unused."""

    def __init__(self, norm=False):
        super().__init__()
        self.first, self.last = nn.Linear(8, 300), nn.Linear(8, 300)
        self.last.weight = self.first.weight
        self.twice = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300) if norm else nn.Tanh())
        self.branches = nn.ModuleList(nn.Linear(300, 2) for _ in range(2))

    def forward(self, batch, branch=0, run=lambda layer, signal: layer(signal)):
        signal = run(self.twice, run(self.twice, self.first(batch))) + self.last(batch)
        return (self.branches[branch](signal) - 1).square().mean()


@pytest.fixture(autouse=True)
def counted(monkeypatch):
    """Lists the versions on which a worker's provisional exchange has counted."""
    monkeypatch.setattr(steps, "_FEWEST_ELEMENTS", 0)
    versions, confirm = [], Exchange.confirm

    def note(self, confirmation):
        outcome = confirm(self, confirmation)
        versions.append(self.held.version.number)
        return outcome

    monkeypatch.setattr(Exchange, "confirm", note)
    return versions


def batch_for(rank, step, part=0):
    return torch.randn(
        4, 8, generator=torch.Generator().manual_seed(1000 * step + 10 * part + rank)
    )


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3)


# A script computes one step's gradients, and returns the step's weight, or None to skip it.
def plain(model, optimizer, rank, step):
    optimizer.zero_grad()
    model(batch_for(rank, step)).backward()
    return rank + 1


def accumulating(model, optimizer, rank, step):
    optimizer.zero_grad(set_to_none=False)
    for part in range(3):
        model(batch_for(rank, step, part), branch=step == 0).backward()
    return 1


def checkpointing(model, optimizer, rank, step):
    optimizer.zero_grad()
    run = lambda *arguments: checkpoint(*arguments, use_reentrant=rank == 0)  # noqa: E731
    model(batch_for(rank, step), run=run).backward()
    return 1


def with_own_branches(model, optimizer, rank, step):
    optimizer.zero_grad()
    model(batch_for(rank, step), branch=rank).backward()
    return 1


def change_through_data(model, optimizer):
    model.twice[0].weight.grad.data[-1, -1] += 1


def change_and_change_back(model, optimizer):
    model.first.weight.grad.data.mul_(2).div_(2)


def replace_a_gradient(model, optimizer):
    model.first.bias.grad = torch.ones(300)


def drop_a_gradient(model, optimizer):
    model.first.bias.grad = None


def clip(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def accumulate_more(model, optimizer):
    model(batch_for(9, 9)).backward()


def use_another_branch(model, optimizer):
    optimizer.zero_grad()
    model(batch_for(9, 9), branch=1).backward()


def halve_the_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] /= 2


def clamp_the_weights(model, optimizer):
    model.first.bias.data.clamp_(-0.1, 0.1)


def shorten_the_batch(model, optimizer):
    return 0.5


def take_part_with_nothing(model, optimizer):
    return 0


def skip(model, optimizer):
    return "skip"


# One worker alone may do the first kind. All do the second kind together.
OWN = [change_through_data, change_and_change_back, replace_a_gradient, drop_a_gradient, clip]
OWN += [accumulate_more, use_another_branch, shorten_the_batch, take_part_with_nothing]
SHARED = [halve_the_rate, clamp_the_weights, skip]


def surprising(surprises, script=plain):
    """`surprises` says what happens between `backward` and `step`, by step and rank."""

    def run(model, optimizer, rank, step):
        weight = script(model, optimizer, rank, step)
        if surprise := surprises.get((step, rank)) or surprises.get(step):
            changed = surprise(model, optimizer)
            return weight if changed is None else None if changed == "skip" else changed
        return weight

    return run


def in_one_process(model, script, count=STEPS):
    """Each rank has a plain optimizer, and steps it on the weighted mean gradient."""
    models = copies(model)
    optimizers = [adam(each) for each in models]
    for step in range(count):
        weights = [script(models[rank], optimizers[rank], rank, step) for rank in range(2)]
        if None in weights:
            continue
        counting = [
            (list(model.parameters()), weight)
            for model, weight in zip(models, weights, strict=True)
            if weight
        ]
        total = sum(weight for _, weight in counting)
        for index, pair in enumerate(zip(*(m.parameters() for m in models), strict=True)):
            terms = [ps[index].grad * w / total for ps, w in counting if ps[index].grad is not None]
            for parameter in pair:
                parameter.grad = sum(terms) if terms else None
        for optimizer in optimizers:
            optimizer.step()
    return models[0]


def on_workers(clients, model, script, count=STEPS, name="m", **options):
    def work(client, model, rank):
        options.setdefault("overlap", True)
        with client.optimizer(name, model, adam(model), workers=2, **options) as optimizer:
            for step in range(count):
                if (weight := script(model, optimizer, rank, step)) is not None:
                    optimizer.step(weight=weight, metrics={"step": step})
        return model

    models = each(work, clients, copies(model), range(2))
    assert_same(*models, rtol=0, atol=0)
    return models[0]


@pytest.mark.parametrize("script", [plain, accumulating, checkpointing, with_own_branches])
def test_a_regular_script_sends_early_and_gets_pytorchs_numbers(pair, counted, script):
    model = Net()
    assert_same(on_workers(pair, model, script), in_one_process(model, script))
    assert counted.count(STEPS) == counted.count(STEPS - 4) == 2
    assert [record.metrics["step"] for record in pair[0].history("m")] == list(range(STEPS))


@pytest.mark.parametrize("surprise", OWN + SHARED)
def test_a_surprise_after_the_gradients_have_left_gives_pytorchs_numbers(pair, counted, surprise):
    model, script = Net(), surprising({(5, 1) if surprise in OWN else 5: surprise})
    assert_same(on_workers(pair, model, script, 13), in_one_process(model, script, 13))
    assert counted.count(5) == counted.count(12) == 2
    assert (6 in counted) == (surprise is change_and_change_back)


@pytest.mark.parametrize(
    ("compression", "shards"), [("none", 3), ("fp16", 2), ("bf16", 1), ("int8", 1), ("int8", 3)]
)
def test_random_scripts_get_the_bits_that_they_get_without_overlap(
    start, connect, counted, compression, shards
):
    chance = random.Random(f"{compression}{shards}")
    surprises = {(step, chance.randrange(2)): chance.choice(OWN) for step in (5, 13, 14)}
    script = surprising(surprises | {24: chance.choice(SHARED)}, checkpointing)
    addresses = [start("--device=cpu").address for _ in range(shards)]
    clients, model = [connect(addresses), connect(addresses)], Net(norm=True)
    ours, theirs = (
        on_workers(clients, model, script, 26, f"m{on}", overlap=on, compression=compression)
        for on in (True, False)
    )
    assert_same(ours, theirs, rtol=0, atol=0)
    assert counted.count(5) == counted.count(13) == counted.count(24) == 2


def test_a_step_whose_answer_is_lost_after_it_has_counted_is_not_counted_again(pair, monkeypatch):
    confirm = Exchange.confirm

    def lose(self, confirmation):
        outcome = confirm(self, confirmation)
        if self.held.version.number == 5:
            raise UnavailableError("the answer was lost")
        return outcome

    monkeypatch.setattr(Exchange, "confirm", lose)
    model = Net()
    ours, theirs = (
        on_workers(pair, model, plain, name=f"m{on}", overlap=on, compression="int8")
        for on in (True, False)
    )
    assert_same(ours, theirs, rtol=0, atol=0)


def test_weights_arrive_during_backward_and_the_module_keeps_its_own_until_step(start, connect):
    api = start("--http-listen=127.0.0.1:0")
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3)))
    local = torch.optim.SGD(model.parameters(), 1)
    optimizer = connect(api.address).optimizer("m", model, local, workers=1, overlap=True)
    for step in range(4):
        optimizer.zero_grad()
        before, sent = copy.deepcopy(model), scrape(api.server)["sent_bytes_total"]
        signal = model[0](torch.ones(1024))
        if step == 3:
            # The first layer's gradient is not computed until a layer's worth has come back.
            has_arrived = lambda: scrape(api.server)["sent_bytes_total"] > sent + (4 << 20)  # noqa: B023, E731
            signal.register_hook(lambda _: eventually(has_arrived) and None)  # noqa: B023
        model[1:](signal).mean().backward()
        assert_same(model, before, rtol=0, atol=0)
        assert api.version() == step + 1
        assert optimizer.step().outcome.name == "APPLIED"
        for now, then in zip(model.parameters(), before.parameters(), strict=True):
            assert torch.equal(now, then - now.grad)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("way", ["scaler", "unscale", "closure"])
def test_a_scaler_a_scheduler_and_a_closure(client, counted, monkeypatch, way, on_device):
    if on_device:
        monkeypatch.setattr(streams, "device_type", lambda: "cpu")

    def train(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", growth_interval=7, enabled=way != "closure")
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(20):

            def backward(step=step):
                optimizer.zero_grad()
                loss = model(batch_for(0, step)) * (
                    torch.inf if step == 12 and way != "closure" else 1
                )
                scaler.scale(loss).backward()

            if way == "closure":
                optimizer.step(backward)
            else:
                backward()
                if way == "unscale":
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
            scheduler.step()
        return model

    ours, theirs = copies(Net())
    train(ours, client.optimizer("m", ours, adam(ours), workers=1, overlap=True))
    assert_same(ours, train(theirs, adam(theirs)))
    assert (6 in counted) == (way != "unscale")


def test_a_script_that_always_changes_its_gradients_tries_ever_less_often(pair, monkeypatch):
    tries, begin = [], Exchange.__init__
    monkeypatch.setattr(Exchange, "__init__", lambda *given: tries.append(0) or begin(*given))
    model, script = Net(), surprising(dict.fromkeys(range(30), change_through_data))
    assert_same(on_workers(pair, model, script, 30), in_one_process(model, script, 30))
    assert 2 <= len(tries) <= 2 * 4


@pytest.mark.parametrize("then", ["pull", "state_dict", "push", "close", "drop", "restart"])
def test_other_calls_may_follow_backward(start, connect, counted, tmp_path, then):
    api = start(f"--state-dir={tmp_path}")
    client, (model, expected) = connect(api.address), copies(Net())
    optimizer = client.optimizer("m", model, adam(model), workers=1, overlap=True)
    local = adam(expected)
    for step in range(6):
        plain(expected, local, 0, step), plain(model, optimizer, 0, step)
        if step < 5:
            optimizer.step(), local.step()
    assert 5 in counted
    eventually(lambda: api.model_status().open_round.awaited == ["a"])
    if then == "pull":
        assert not optimizer.pull()
    elif then == "state_dict":
        torch.testing.assert_close(optimizer.state_dict()["state"], local.state_dict()["state"])
    elif then == "push":
        client.push("m", model)
    elif then == "restart":
        api.server.stop()
        api.server = start(f"--state-dir={tmp_path}", listen=api.address).server
    elif then == "close":
        optimizer.close()
        assert not any(each._post_accumulate_grad_hooks for each in model.parameters())
    else:
        del optimizer
        gc.collect()
    if then not in ("close", "drop"):
        optimizer.step(), local.step()
    torch.testing.assert_close(client.pull("m").tensors, expected.state_dict())
    assert_same(model, expected)
    eventually(lambda: all(each.name != "gradwire-early" for each in threading.enumerate()))
