"""Checkpoints that a script loads, beside what one PyTorch process makes of them."""

import copy
import itertools

import pytest
import torch
from support.server import Server, eventually
from support.training import (
    assert_same,
    await_members,
    counter,
    each,
    network,
    through_a_file,
    train_on,
)
from torch import nn, optim

import gradwire
from gradwire._services import membership

pytestmark = pytest.mark.one_transport

DATA = torch.randn(8, 4, 5, generator=torch.Generator().manual_seed(1))
ORDERS = ["-".join(order) for order in itertools.permutations(["weights", "state", "wrap"])]
KINDS = {
    "adamw": lambda parameters: optim.AdamW(parameters, 0.05),
    "sgd": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
}


def fresh(seed=0, kind="adamw"):
    torch.manual_seed(seed)
    model = network()
    return model, KINDS[kind](model.parameters())


def wrapped(client, seed=0, kind="adamw", **options):
    model, local = fresh(seed, kind)
    return model, client.optimizer("m", model, local, **{"workers": 1, "timeout": 60, **options})


def save(model, optimizer):
    return through_a_file((model.state_dict(), optimizer.state_dict()))


def resumed(client, saved, order, seed=9, kind="adamw", **options):
    model, optimizer = fresh(seed, kind)
    for action in order.split("-"):
        if action == "weights":
            model.load_state_dict(saved[0])
        elif action == "state":
            optimizer.load_state_dict(copy.deepcopy(saved[1]))
        else:
            optimizer = client.optimizer(
                "m", model, optimizer, **{"workers": 1, "timeout": 60, **options}
            )
    return model, optimizer


def uninterrupted(kind="adamw", stop=8):
    return train_on(*fresh(kind=kind), DATA[:stop])


def train_pair(workers, first, stop):
    each(lambda pair, rank: train_on(*pair, DATA[first:stop, rank::2]), workers, range(2))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("server_has", [None, 0, 4, 6], ids="at {}".format)
@pytest.mark.parametrize("saved_by", ["pytorch", "gradwire"])
def test_loads_in_any_order_are_one_restore(client, order, kind, server_has, saved_by):
    first = wrapped(client, kind=kind) if saved_by == "gradwire" else fresh(kind=kind)
    train_on(*first, DATA[:4])
    saved = save(*first)
    if saved_by == "gradwire":
        first[1].close()
        client.delete_model("m")
    if server_has is not None:
        train_on(*(earlier := wrapped(client, kind=kind)), DATA[:server_has])
        earlier[1].close()
    model, optimizer = resumed(client, saved, order, kind=kind)
    # A plain SGD's state does not count its steps.
    if kind == "adamw" or (saved_by == "gradwire" and order.index("wrap") < order.index("state")):
        assert optimizer.steps == 4
    assert_same(train_on(model, optimizer, DATA[4:]), uninterrupted(kind))
    client.pull("m", into=(pulled := network()))
    assert_same(pulled, model)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("shards", [1, 2])
def test_all_workers_of_a_restarted_job_load_the_same_file(addresses, connect, order, shards):
    address = addresses(shards)
    first = [wrapped(connect(address), workers=2) for _ in range(2)]
    train_pair(first, 0, 4)
    saved = save(*first[0])
    train_pair(first, 4, 6)
    for _, optimizer in first:
        optimizer.close()
    await_members(connect(address, worker="watcher"))

    def work(client, rank):
        model, optimizer = resumed(client, saved, order, seed=rank + 1, workers=2)
        assert optimizer.steps == 4
        return train_on(model, optimizer, DATA[4:, rank::2]), optimizer.steps

    for model, steps in each(work, [connect(address), connect(address)], range(2)):
        assert_same(model, uninterrupted())
        assert steps == 8


@pytest.mark.parametrize("order", [*ORDERS, "wrap-state", "wrap-weights", "wrap"])
def test_one_restarted_worker_joins_where_the_run_is(connect, order, caplog):
    workers = [wrapped(connect(), workers=2) for _ in range(2)]
    train_pair(workers, 0, 4)
    saved = save(*workers[1])
    train_pair(workers, 4, 6)
    workers[1][1].close()
    workers[1] = resumed(connect(worker="b"), saved, order, workers=2)
    assert (workers[1][1].steps, "at step 6" in caplog.text) == (6, True)
    train_pair(workers, 6, 8)
    for model, _ in workers:
        assert_same(model, uninterrupted())


def test_a_late_workers_own_setting_up_does_not_reach_the_run(connect):
    workers = [wrapped(connect(), workers=2) for _ in range(2)]
    train_pair(workers, 0, 4)
    workers[1][1].close()
    model, _ = workers[1] = wrapped(connect(), workers=2)
    nn.init.zeros_(model[2].bias)
    model[0].load_state_dict(network()[0].state_dict())
    train_pair(workers, 4, 8)
    assert_same(model, uninterrupted())


def test_a_gradient_of_weights_that_were_put_aside_is_not_counted(pair):
    models = [nn.ParameterList([torch.zeros(1)]) for _ in pair]
    first = pair[0].optimizer("m", models[0], optim.SGD(models[0].parameters(), 1), workers=1)
    models[0][0].grad, models[1][0].grad = torch.ones(1), torch.ones(1)
    first.step()
    late = pair[1].optimizer("m", models[1], optim.SGD(models[1].parameters(), 1), workers=1)
    models[1][0].data.fill_(7)
    assert (late.step().outcome, models[1][0].item()) == ("stale", -1)
    assert (late.step().outcome, models[1][0].item()) == ("applied", -2)


def test_a_worker_outlasts_a_lost_connection_as_one_that_trains(tmp_path, connect):
    server = Server(f"--state-dir={tmp_path}")
    first = wrapped(connect(server.address))
    train_on(*first, DATA[:2])
    saved = save(*first)
    train_on(*first, DATA[2:4])
    server.stop()
    server = Server(f"--state-dir={tmp_path}", listen=server.address)
    try:
        client = connect(server.address)
        eventually(lambda: client.status().models[0].members)
        assert resumed(client, saved, "wrap-weights-state")[1].steps == 4
    finally:
        server.stop()


def test_weights_alone_start_a_new_optimizer_but_only_for_training(client):
    train_on(*(earlier := wrapped(client)), DATA[:6])
    earlier[1].close()
    plain = fresh(seed=3)
    model, optimizer = resumed(client, save(*plain), "wrap-weights")
    with torch.no_grad():
        model(DATA[0])
    assert (optimizer.steps, client.pull("m").model.steps) == (0, 6)
    assert_same(train_on(model, optimizer, DATA), train_on(*plain, DATA))


def test_state_without_its_weights_is_refused_and_the_run_stays(client):
    train_on(*(earlier := wrapped(client)), DATA[:4])
    saved = save(*earlier)
    train_on(*earlier, DATA[4:6])
    earlier[1].close()
    model, optimizer = resumed(client, saved, "wrap-state")
    with pytest.raises(gradwire.ConflictError, match="load the module's state from the same"):
        model(DATA[0])
    assert_same(train_on(model, optimizer, DATA[6:]), uninterrupted())


def test_state_goes_with_weights_that_were_pushed(client):
    train_on(*(plain := fresh()), DATA[:4])
    client.push("m", plain[0].state_dict())
    assert_same(train_on(*resumed(client, save(*plain), "wrap-state"), DATA[4:]), uninterrupted())


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_every_worker_goes_back_to_a_checkpoint_in_the_middle_of_a_run(pair, order):
    workers = [wrapped(client, workers=2) for client in pair]
    train_pair(workers, 0, 2)
    saved = save(*workers[0])
    train_pair(workers, 5, 8)
    for worker, part in itertools.product(workers, order):
        worker[part].load_state_dict(saved[part])
    assert [optimizer.steps for _, optimizer in workers] == [2, 2]
    train_pair(workers, 2, 8)
    assert_same(workers[1][0], uninterrupted())


@pytest.mark.parametrize("shards", [1, 2])
def test_the_state_is_of_the_step_of_the_weights(addresses, connect, shards):
    address = addresses(shards)
    behind = wrapped(connect(address), workers=None)
    train_on(*behind, DATA[:2])
    behind[1].close()
    await_members(connect(address, worker="watcher"))
    train_on(*wrapped(connect(address), workers=None), DATA[2:5])
    saved = behind[1].state_dict()
    assert (behind[1].steps, saved["state"][0]["step"]) == (5, 5)
    assert_same(behind[0], uninterrupted(stop=5))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("copied", [False, True])
def test_loading_its_own_state_changes_nothing(pair, kind, copied):
    ours, theirs = (wrapped(client, kind=kind) for client in pair)
    for first in 0, 2, 4, 6:
        saved = ours[1].state_dict()
        train_on(*theirs, DATA[first : first + 2])
        ours[1].load_state_dict(copy.deepcopy(dict(saved)) if copied else saved)
    assert_same(theirs[0], uninterrupted(kind))
    assert theirs[1].version.number == 9


def test_two_optimizers_of_one_model_resume_together(client):
    def build(seed):
        model = fresh(seed)[0]
        return model, [optim.Adam(model[0].parameters(), 0.1), optim.Adam(model[2].parameters())]

    def wrap(model, both):
        return [client.optimizer(f"m{i}", model, each, workers=1) for i, each in enumerate(both)]

    def train(model, both, inputs):
        for batch in inputs:
            model.zero_grad()
            model(batch).square().mean().backward()
            for optimizer in both:
                optimizer.step()
        return model

    model, both = build(0)
    train(model, both := wrap(model, both), DATA[:4])
    weights, states = through_a_file((model.state_dict(), [each.state_dict() for each in both]))
    train(model, both, DATA[4:6])
    for optimizer in both:
        optimizer.close()
    model, both = build(1)
    model.load_state_dict(weights)
    for optimizer, state in zip(both := wrap(model, both), states, strict=True):
        optimizer.load_state_dict(state)
    assert_same(train(model, both, DATA[4:]), train(*build(0), DATA))


def test_local_steps_start_from_weights_that_are_loaded_after_the_wrap(client):
    model, loaded = network(), network()
    outer = client.local_steps("m", model, optim.SGD(model.parameters(), 0.5), workers=1)
    model.load_state_dict(loaded.state_dict())
    model[0].bias.data += 2
    outer.sync()
    loaded[0].bias.data += 1
    assert_same(model, loaded)


def test_copies_of_a_starting_module_have_none_of_its_hooks(client):
    train_on(*wrapped(client), DATA[:1])
    model, optimizer = wrapped(client)
    twin = copy.deepcopy(model)
    train_on(model, optimizer, DATA[:1])
    for module in *twin.modules(), *model.modules():
        assert (module._forward_pre_hooks, module._load_state_dict_post_hooks) == ({}, {})


def test_a_compiled_module_resumes(client):
    train_on(*(plain := fresh()), DATA[:4])
    train_on(*wrapped(client), DATA[:6])
    model, optimizer = resumed(client, save(*plain), "weights-wrap-state")
    train_on(torch.compile(model, backend="eager", fullgraph=True), optimizer, DATA[4:])
    assert_same(model, uninterrupted())


def test_a_successor_waits_until_the_server_knows_that_a_worker_has_left(pair, monkeypatch):
    model, optimizer = counter(pair[0])
    optimizer.step()
    weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
    optimizer.step()
    # The end of the Join call reaches the server only once the successor has seen this member.
    (join,) = optimizer._trainee.membership._joins
    stream, join._stream, lists_leaver = join._stream, None, membership._Join._lists_leaver
    monkeypatch.setattr(membership, "_PATIENCE_WITH_LEAVER", 600)
    optimizer.close()

    def end_call(successor):
        if is_listed := lists_leaver(successor):
            stream.close()
        return is_listed

    monkeypatch.setattr(membership._Join, "_lists_leaver", end_call)
    model, optimizer = counter(pair[1])
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert (optimizer.members, optimizer.steps, model["w"].item()) == (["b"], 1, 1)
