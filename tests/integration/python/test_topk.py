"""compression="topk". The layout is in test_topk_messages.py, and the codec in topk_test.cc."""

import contextlib
import copy

import pytest
import torch
from support.deltas import Moved
from support.relay import DOWN, UP, Relay
from support.server import Server
from support.training import assert_same, copies, each, through_a_file, train_on
from torch import nn

import gradwire

SIZE = 20_000
ALONE = {"workers": 1, "compression": "topk"}


@pytest.fixture(autouse=True)
def _needs_the_extension(client, request):
    if client.transport != "native" and "grpcio" not in request.node.name:
        pytest.skip("the grpcio transport has no topk")


def vector(client, name="m", dtype=torch.float32, names="w", momentum=0.0, **options):
    model = nn.ParameterDict({each: torch.ones(SIZE, dtype=dtype) for each in names})
    sgd = torch.optim.SGD(model.parameters(), lr=1, momentum=momentum)
    return model, client.optimizer(name, model, sgd, **ALONE | options)


def step(model, optimizer, gradients, name="w"):
    for gradient in gradients:
        model.zero_grad()
        model[name].grad = gradient.to(model[name].dtype)
        optimizer.step()
    return model[name].detach().clone()


def zeros(steps):
    return [torch.zeros(SIZE)] * steps


def network():
    model = nn.Sequential(
        nn.Linear(40, 96), nn.BatchNorm1d(96), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96)
    )
    model[4].weight = model[2].weight
    return model


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-4), (torch.bfloat16, 1e-2)]
)
def test_all_of_a_gradient_arrives_in_the_end(client, dtype, tolerance):
    model, optimizer = vector(client, dtype=dtype)
    gradient = (torch.randn(SIZE) / 8).to(dtype)
    assert 0 < (step(model, optimizer, [gradient]) != 1).sum() <= 20 * 32
    torch.testing.assert_close(
        step(model, optimizer, zeros(200)), 1 - gradient, rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("step_on", ["server", "workers"])
def test_workers_learn_with_the_same_bits_on_one_server_and_on_shards(api, connect, step_on):
    start, inputs = network(), torch.randn(2, 30, 16, 40)

    def work(client, model, batches, name):
        adam = torch.optim.AdamW(model.parameters(), lr=0.01)
        options = {"workers": 2, "compression": "topk", "step_on": step_on}
        with client.optimizer(name, model, adam, **options) as optimizer:
            train_on(model, optimizer, batches)

    with contextlib.ExitStack() as stack:
        stack.callback((second := Server()).stop)
        trained = []
        for name, address in ("whole", api.address), ("cut", [api.address, second.address]):
            clients = [stack.enter_context(connect(address, worker=w)) for w in "ab"]
            each(work, clients, models := copies(start), inputs, [name, name])
            clients[0].pull(name, into=(late := network()))
            trained += [*models, late]
    for model in trained:
        assert_same(model, trained[0], rtol=0, atol=0)
    before, after = ((each(inputs[0, 0]) - 1).square().mean() for each in (start, trained[0]))
    assert after < before / 3


def test_few_bytes_travel_and_no_pull_makes_up_for_them(api, connect):
    relay, size = Relay(api.address), 1 << 20
    model = nn.ParameterDict({"w": torch.randn(size) / 50})
    sgd = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    optimizer = connect(relay.address).optimizer("m", model, sgd, **ALONE | {"reply": "latest"})
    relay.cut_after(UP, 10 * 4 * size / 100)
    relay.cut_after(DOWN, 10 * 4 * size * 3 / 100)
    step(model, optimizer, torch.randn(10, size))
    assert (relay.cuts, optimizer.steps) == (0, 10)
    relay.close()


def test_a_retry_counts_once_and_applies_no_delta_twice(api, connect):
    relay, gradients = Relay(api.address), torch.randn(6, SIZE)

    def cutting():
        for number, gradient in enumerate(gradients):
            relay.cut_after((UP, DOWN)[number % 2], 500)
            yield gradient

    retried = step(*vector(connect(relay.address), "cut"), cutting())
    assert relay.cuts == 6
    assert torch.equal(retried, step(*vector(connect(), "whole"), gradients))
    relay.close()


def test_a_tensor_with_no_gradient_waits_and_keeps_what_is_left(client):
    gradients = torch.randn(4, SIZE)
    model, optimizer = vector(client, names="vw")
    before = step(model, optimizer, gradients[:2])
    step(model, optimizer, gradients, "v")
    assert torch.equal(model["w"], before)
    expected = step(*vector(client, "alone"), gradients)
    assert torch.equal(step(model, optimizer, gradients[2:]), expected)


def test_a_write_takes_effect_and_loses_no_unpublished_change(client):
    model, optimizer = vector(client, compression="none", reply_encoding="topk")
    step(model, optimizer, [gradient := torch.randn(SIZE)])
    model["w"].data[0] = 7
    expected = torch.cat([torch.tensor([7.0]), 1 - gradient[1:]])
    torch.testing.assert_close(step(model, optimizer, zeros(1)), expected)


def test_weights_that_no_delta_fits_are_replaced(client, connect):
    model, optimizer = vector(client)
    step(model, optimizer, torch.randn(1, SIZE))
    model["w"].data[:100] = 7
    # A contribution with no weight sends no writes, so the server does not know of this one.
    step(*vector(connect()), torch.randn(1, SIZE))
    optimizer.step(weight=0)
    assert torch.equal(model["w"], client.pull("m").tensors["w"])


def test_a_push_replaces_what_is_unpublished(client):
    model, optimizer = vector(client, compression="none", reply_encoding="topk")
    step(model, optimizer, torch.randn(1, SIZE))
    client.push("m", {"w": torch.full([SIZE], 5.0)})
    assert step(model, optimizer, zeros(3)).eq(5).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unpublished_changes_survive_a_restart_and_a_state_dict(start, connect, tmp_path, dtype):
    options = {"dtype": dtype, "compression": "none", "reply_encoding": "topk"}
    server = start(f"--state-dir={tmp_path}").server
    model, optimizer = vector(connect(server.address), **options)
    step(model, optimizer, [gradient := (torch.randn(SIZE) / 8).to(dtype)])
    saved = through_a_file({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    server.stop()
    start(f"--state-dir={tmp_path}", listen=server.address)
    torch.testing.assert_close(step(model, optimizer, zeros(150)), 1 - gradient, rtol=0, atol=1e-2)
    optimizer.close()

    model, optimizer = vector(connect(), **options)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(step(model, optimizer, zeros(150)), 1 - gradient, rtol=0, atol=1e-2)


def test_a_nan_is_not_counted_and_spoils_nothing_later(client):
    model, optimizer = vector(client)
    (gradient := torch.randn(SIZE) * 1e30)[-1] = torch.nan
    step(model, optimizer, [gradient])
    assert optimizer.last_result.outcome == "not_finite"
    assert step(model, optimizer, zeros(2)).eq(1).all()


def test_sparse_gradients_travel_as_rows_beside_it(client):
    model = nn.Sequential(nn.Embedding(500, 8, sparse=True), nn.Linear(8, 30))
    before = copy.deepcopy(model)
    optimizer = client.optimizer("m", model, torch.optim.SGD(model.parameters(), 1), **ALONE)
    train_on(model, optimizer, torch.tensor([[3, 400]] * 3))
    assert (model[0].weight != before[0].weight).any(1).nonzero().flatten().tolist() == [3, 400]
    assert_same(model, client.pull("m", into=before) and before, rtol=0, atol=0)


@pytest.mark.parametrize("step_on", ["server", "workers"])
def test_local_steps_end_each_sync_with_the_same_bits_and_no_pull(pair, monkeypatch, step_on):
    def work(client, model, batches):
        inner, outer = (torch.optim.SGD(model.parameters(), lr) for lr in (0.5, 1))
        options = {"workers": 2, "compression": "topk", "step_on": step_on}
        with client.local_steps("m", model, outer, **options) as steps:
            monkeypatch.setattr(steps._trainee.replica, "load", None)
            for some in batches:
                train_on(model, inner, some)
                assert steps.sync().outcome == "applied"

    start, inputs = network(), torch.randn(2, 8, 4, 16, 40)
    each(work, pair, models := copies(start), inputs)
    assert_same(*models, rtol=0, atol=0)
    before, after = ((each(inputs[0, 0, 0]) - 1).square().mean() for each in (start, models[0]))
    assert after < before / 2


@pytest.mark.parametrize("servers", [1, 2])
def test_with_a_delay_the_unsent_drift_stays_in_the_module(start, servers):
    model = torch.nn.ParameterList([torch.zeros(64, 1024), torch.zeros(3)])
    drift = torch.full((64, 1024), 10.0)
    drift[:, :32] = 16
    inner, mean = (torch.optim.SGD(model.parameters(), 1) for _ in range(2))

    def move_by(*changes):
        for parameter, change in zip(model, changes, strict=True):
            parameter.grad = -change * torch.ones_like(parameter)
        inner.step()

    with (
        gradwire.connect([start().address for _ in range(servers)]) as client,
        client.local_steps("m", model, mean, compression="topk", delay=1) as outer,
    ):
        move_by(drift, 5)
        outer.sync()
        move_by(1, 1)
        assert torch.equal(model[0], torch.where(drift == 16, 16, 9.0) + 1)
        assert model[1].tolist() == [6] * 3
        assert torch.equal(client.pull("m").tensors["0"], drift * (drift == 16))
        # The next 32 elements leave once, and not again from a residual.
        outer.sync()
        outer.pull()
        assert (model[0][:, 32:64] == 8).all()
        assert not model[0][:, 64:].any()


@pytest.mark.parametrize(
    ("weights", "sums", "error"),
    [((1, 1, 1), False, 1e-3), ((2, 2, 2), True, 1e-3), ((1, 2, 7), False, 0.05)],
)
def test_an_all_reduce_delivers_everything_in_the_end(connect, group, weights, sums, error):
    values, clients = torch.randn(3, SIZE), [connect() for _ in weights]

    def work(client, own, weight):
        options = {"workers": 3, "weight": weight, "sum": sums, "compression": "topk"}
        first = client.all_reduce(group, {"w": own, "n": torch.tensor(weight)[None] / 2}, **options)
        rest = (client.all_reduce(group, {"w": 0 * own}, **options)["w"] for _ in range(150))
        return first["w"], first["w"] + sum(rest)

    (first, total), *others = each(work, clients, values, weights)
    assert all(torch.equal(total, other) for _, other in others)
    assert 0 < first.count_nonzero() <= 3 * 20 * 32
    expected = torch.tensor(weights).float() @ values / (1 if sums else sum(weights))
    assert (total - expected).norm() < error * expected.norm()


def test_an_all_reduce_is_small_both_ways_and_takes_dense_senders_too(pair, group):
    values, moved = torch.randn(SIZE).half(), Moved()
    into = {"w": values.clone()}
    pair[0].all_reduce(group, into, into=into, progress=moved, **ALONE)
    assert moved.take() < 2 * SIZE * 4 / 100
    assert 0 < into["w"].count_nonzero() <= 20 * 32

    def work(client, compression):
        return client.all_reduce(f"{group}-2", {"w": values}, workers=2, compression=compression)

    for result in each(work, pair, ["topk", None]):
        torch.testing.assert_close(result["w"], (values + into["w"]) / 2)


def test_a_short_memory_changes_only_the_bytes(start, connect):
    size, results = 1 << 20, []
    gradients = torch.randn(3, size)
    for flags in ["--memory-limit=21MiB"], []:
        model = nn.ParameterDict({"w": torch.ones(size)})
        client = connect(start(*flags).address)
        with client.optimizer("m", model, torch.optim.SGD(model.parameters(), 1), **ALONE) as sgd:
            results.append(step(model, sgd, gradients))
    assert torch.equal(*results)


def test_what_cannot_work_is_refused_with_the_reason(client, connect, group):
    tensors = {"w": torch.ones(SIZE)}
    for call in client.push, lambda name, _, **options: client.pull(name, **options):
        with pytest.raises(gradwire.InvalidArgumentError, match="only a step or an all-reduce"):
            call("m", tensors, compression="topk")
    with pytest.raises(gradwire.InvalidArgumentError, match="overlap has nothing to hide"):
        vector(client, overlap=True)
    with pytest.raises(gradwire.InvalidArgumentError, match="overlap has nothing to hide"):
        client.all_reduce(group, tensors, overlap=True, **ALONE)
    with vector(client)[1], pytest.raises(gradwire.ConflictError, match="its steps are sparse"):
        vector(connect(), compression="none")


def test_grpcio_refuses_it(connect, monkeypatch):
    monkeypatch.setenv("GRADWIRE_TRANSPORT", "grpcio")
    with pytest.raises(gradwire.UnsupportedError, match="needs the native transport"):
        vector(connect())
