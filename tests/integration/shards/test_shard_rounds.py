import signal
import threading

import pytest
import torch
from support.bundles import same_bits
from support.server import STALL, eventually, run
from support.stubs import Stubs, background
from support.training import assert_same, copies, each
from torch import nn

import gradwire
from gradwire.v1.reduce_pb2 import AllReduceRequest

EXACTLY = {"rtol": 0, "atol": 0}


def network():
    layers = nn.Sequential(
        nn.Linear(500, 500), nn.BatchNorm1d(500), nn.Linear(500, 500), nn.Linear(500, 500)
    )
    layers[3].weight = layers[2].weight
    return layers


def wrap(clients, models, name="m", kind=torch.optim.AdamW, **options):
    options.setdefault("workers", len(clients))
    return each(
        lambda c, m: c.optimizer(name, m, kind(m.parameters(), lr=0.01), **options), clients, models
    )


def step(optimizers, models, seed):
    def work(optimizer, model, rank):
        optimizer.zero_grad()
        batch = torch.randn(
            4 + rank, 500, generator=torch.Generator().manual_seed(10 * seed + rank)
        )
        model(batch).square().mean().backward()
        return optimizer.step(weight=len(batch), metrics={"rank": rank})

    return each(work, optimizers, models, range(len(models)))


def one_weight():
    model = nn.ParameterDict({"w": torch.zeros(3 * 1024)})
    model["w"].grad = torch.ones(3 * 1024)
    return model


def plain_sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr=1)


def part_for(shard, value):
    first = 1024 * ((shard + ord("w")) % 3)
    spec = {
        "name": "w",
        "dtype": 1,
        "shape": [1024],
        "part": {"shape": [3072], "first_element": first},
    }
    return [{"tensors": [spec], "data": torch.full([1024], value).numpy().tobytes(), "last": True}]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("compression", ["none", "fp16", "int8"])
def test_training_gives_the_bits_of_one_server(cluster, compression, overlap):
    models = copies(network(), 4)
    alone = [cluster.connect(cluster.addresses[0], worker=name) for name in "ab"]
    sharded = [cluster.connect(worker=name) for name in "ab"]
    ones = wrap(alone, models[:2], "one", compression=compression)
    parts = wrap(sharded, models[2:], compression=compression, overlap=overlap)
    for seed in range(3):
        expected, found = step(ones, models[:2], seed)[0], step(parts, models[2:], seed)[0]
        assert (found.applied, found.workers, found.version.number) == (True, ["a", "b"], seed + 2)
        assert found.round.metrics == expected.round.metrics
        assert found.round.gradient_norm == pytest.approx(expected.round.gradient_norm)
        for model in models[1:]:
            assert_same(model, models[0], **EXACTLY)
    torch.testing.assert_close(
        parts[0].state_dict()["state"], ones[0].state_dict()["state"], **EXACTLY
    )
    assert [record.workers for record in sharded[0].history("m")] == [["a", "b"]] * 3


def test_a_run_moves_from_one_server_to_shards_with_its_state(cluster):
    models = copies(network())
    one = wrap([cluster.connect(cluster.addresses[0])], models[:1], "one")
    step(one, models[:1], 0)
    models[1].load_state_dict(models[0].state_dict())
    parts = wrap([cluster.connect()], models[1:])
    parts[0].load_state_dict(one[0].state_dict())
    step(one, models[:1], 1)
    step(parts, models[1:], 1)
    assert_same(models[1], models[0], **EXACTLY)


def test_local_steps_and_a_model_pushed_as_a_dict(cluster):
    models, clients = copies(network()), [cluster.connect(), cluster.connect()]
    clients[0].push("m", models[0].state_dict())
    outer = each(
        lambda c, m: c.local_steps("m", m, torch.optim.SGD(m.parameters(), lr=1), workers=2),
        clients,
        models,
    )
    for model, value in zip(models, (1.0, 3.0), strict=True):
        nn.init.constant_(model[0].weight, value)
    each(lambda local: local.sync(), outer)
    assert_same(*models, **EXACTLY)
    torch.testing.assert_close(models[0][0].weight.detach(), torch.full([500, 500], 2.0))


@pytest.mark.parametrize("options", [{"clip_norm": 1}, {"max_staleness": 2}, {"reply": "latest"}])
def test_what_needs_one_decision_is_refused(cluster, options):
    with pytest.raises(gradwire.InvalidArgumentError, match="shard"):
        wrap([cluster.connect()], [one_weight()], **options)[0].step()


def test_asynchronous_rounds_are_refused_but_one_worker_alone_is_not(cluster):
    first = wrap([cluster.connect()], [one_weight()])[0]
    with pytest.raises(gradwire.InvalidArgumentError, match="asynchronous"):
        wrap([cluster.connect()], [one_weight()])
    assert first.step().applied


def die_between_shards(cluster):
    """The worker "victim" gets its gradient of 7 to shard 0 alone."""
    api = Stubs(cluster.addresses[0])
    pieces = part_for(0, 7.0)
    return api.start_step(None, "victim", "m@0of3", pieces=pieces)


def test_after_a_death_between_shards_elastic_survivors_agree_and_are_told(cluster):
    models = [one_weight(), one_weight()]
    optimizers = wrap([cluster.connect(), cluster.connect()], models, kind=plain_sgd, workers=None)
    die_between_shards(cluster)
    for result in each(lambda optimizer: optimizer.step(), optimizers):
        assert (result.applied, result.round.partial_workers) == (True, ["victim"])
    assert_same(*models, **EXACTLY)
    assert sorted(models[0]["w"].unique().tolist()) == [-3, -1]


def test_a_worker_that_died_between_shards_restarts_and_frees_a_fixed_round(cluster):
    models = [one_weight(), one_weight()]
    survivor = wrap([cluster.connect()], models[:1], kind=plain_sgd, workers=2)[0]
    die_between_shards(cluster)
    waiting = background(survivor.step)
    eventually(lambda: Stubs(cluster.addresses[0]).version("m@0of3") == 2)
    restarted = wrap([cluster.connect(worker="victim")], models[1:], kind=plain_sgd, workers=2)[0]
    assert waiting.result().version == restarted.version
    assert_same(*models, **EXACTLY)
    assert all(result.applied for result in each(lambda each: each.step(), [survivor, restarted]))
    assert_same(*models, **EXACTLY)


def test_if_it_stays_dead_the_round_times_out_and_a_pull_says_that_the_shards_differ(cluster):
    client = cluster.connect(retry_timeout=0.2)
    survivor = wrap([client], [one_weight()], kind=plain_sgd, workers=2, timeout=STALL)[0]
    die_between_shards(cluster)
    with pytest.raises(gradwire.TimedOutError, match=r"shard [12]"):
        survivor.step()
    with pytest.raises(gradwire.ConflictError, match="versions 2, 1, 1"):
        client.pull("m")


def test_a_nan_in_one_part_is_told_and_leaves_the_shards_level(cluster):
    model, client = one_weight(), cluster.connect()
    optimizer = wrap([client], [model], kind=plain_sgd)[0]
    model["w"].grad[0] = torch.nan
    result = optimizer.step()
    assert (result.outcome, result.version.number) == ("not_finite", 1)
    # The DDP hook tells an overflow by this.
    assert result.round.total_weight == 0
    assert model["w"].tolist() == [0] * 3072
    assert same_bits(client.pull("m").tensors["w"], model["w"])


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True, "compression": "int8"}, {"step_on": "workers"}, {"fragments": 1}, None],
)
def test_a_nan_in_one_part_counts_on_no_shard(cluster, options):
    def work(client, gradient):
        model = nn.ParameterDict({"a": torch.zeros(3072), "w": torch.zeros(3072)})
        sgd, local = plain_sgd(model.parameters(), 1), options is None or "fragments" in options
        wrapper = (client.local_steps if local else client.optimizer)(
            "m", model, sgd, workers=2, **options or {}
        )
        model["a"].grad, model["w"].grad = gradient.nan_to_num(), gradient
        for parameter in model.values() if local else ():
            parameter.data -= parameter.grad
        result = wrapper.sync() if local else wrapper.step()
        return result, torch.cat([*model.values()]).detach()

    bad = torch.full([3072], 1000.0)
    bad[0] = torch.nan
    (ours, weights), (theirs, _) = each(
        work, [cluster.connect(), cluster.connect()], [bad, torch.ones(3072)]
    )
    assert (ours.outcome, theirs.outcome) == ("not_finite", "applied")
    assert ours.reason == 'tensor "w" holds a NaN or an infinity'
    torch.testing.assert_close(weights, torch.full([6144], -1.0))


@pytest.mark.parametrize("form", [torch.Tensor.clone, torch.Tensor.numpy, torch.Tensor.to_sparse])
def test_a_nan_in_one_part_of_an_all_reduce_counts_on_no_shard(cluster, group, form):
    bad = torch.full([3072], 1000.0)
    bad[0] = torch.inf
    ours, theirs = each(
        lambda client, values: client.all_reduce(group, {"w": form(values)}, workers=2),
        [cluster.connect(), cluster.connect()],
        [bad, torch.full([3072], 2.0**126)],
    )
    assert (ours.outcome, theirs.outcome) == ("not_finite", "applied")
    assert torch.as_tensor(ours["w"]).to_dense().unique().tolist() == [2.0**126]


@pytest.mark.parametrize("options", [{}, {"overlap": True, "compression": "int8"}])
@pytest.mark.one_transport
def test_clean_restarts_of_shards_go_on_to_the_same_bits(durable, options):
    models, clients = copies(network(), 4), [durable.connect(), durable.connect()]
    calm = wrap(clients, models[:2], "calm", **options)
    for seed in range(3):
        step(calm, models[:2], seed)
    shaken = wrap(clients, models[2:], **options)
    for seed in range(3):
        restarting = background(durable.restart, seed)
        assert all(result.applied for result in step(shaken, models[2:], seed))
        restarting.result()
    assert_same(models[2], models[0], **EXACTLY)


@pytest.mark.one_transport
def test_after_a_crash_with_no_common_checkpoint_workers_are_told_and_agree(durable, tmp_path):
    models, clients = [one_weight(), one_weight()], [durable.connect(), durable.connect()]
    optimizers = wrap(clients, models, kind=plain_sgd)
    for _ in range(5):
        each(lambda optimizer: optimizer.step(), optimizers)
    for weights in tmp_path.glob("2/models/*/0*/weights.safetensors"):
        weights.write_bytes(b"")
    durable.restart(1, crash=True)
    reader = durable.connect(retry_timeout=0.2)
    with pytest.raises(gradwire.ConflictError, match="versions 6, 1, 6"):
        reader.pull("m")
    with pytest.warns(UserWarning, match="shard 1 .* fallen back"):
        results = each(lambda optimizer: optimizer.step(), optimizers)
    assert all(
        r.outcome == "partial" and "shard 1: the model was rolled back" in r.reason for r in results
    )
    assert_same(*models, **EXACTLY)
    assert all(result.applied for result in each(lambda optimizer: optimizer.step(), optimizers))
    assert sorted(models[0]["w"].unique().tolist()) == [-7, -1]
    assert same_bits(reader.pull("m").tensors["w"], models[1]["w"])
    assert optimizers[0].steps == 7


def test_one_shards_error_or_ctrl_c_ends_the_wait_on_the_others(cluster):
    optimizer = wrap([cluster.connect()], [one_weight()], workers=2)[0]
    watcher, earlier = cluster.connect(), set(threading.enumerate())

    def press():
        eventually(lambda: all(part.open_round for part in watcher.status().models))
        signal.raise_signal(signal.SIGINT)

    background(press)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    Stubs(cluster.addresses[2]).delete("m@2of3")
    with pytest.raises(gradwire.NotFoundError, match="a shard no longer has"):
        optimizer.step()
    assert "gradwire-shard" not in {thread.name for thread in set(threading.enumerate()) - earlier}


@pytest.mark.one_transport
def test_the_benchmark_uses_running_shards(cluster):
    done = run(
        "gradwire", "bench", "--model=mlp", "--overlap", "--server", ",".join(cluster.addresses)
    )
    assert "3 shards, overlap" in done.stdout, done.stderr


@pytest.mark.parametrize("overlap", [False, True])
def test_an_all_reduce_gives_the_bits_of_one_server(cluster, group, overlap):
    sent = [
        {"w": torch.randn(700, 900).T, "n": torch.tensor(i), f"own{i}": torch.randn(2000)}
        for i in range(2)
    ]

    def reduce(addresses, name):
        clients = [cluster.connect(addresses, worker=worker) for worker in "ab"]
        options = {"workers": 2, "overlap": overlap}
        return each(
            lambda c, t, w: c.all_reduce(name, t, weight=w, **options), clients, sent, [1, 3]
        )

    expected = reduce(cluster.addresses[:1], group + "one")[0]
    for found in reduce(cluster.addresses, group):
        assert found.keys() == expected.keys()
        assert all(same_bits(found[name], expected[name]) for name in expected)


def test_a_worker_in_different_rounds_on_different_shards_ends_up_in_the_later(cluster, group):
    survivor, restarted = cluster.connect(), cluster.connect(worker="victim")

    def reduce(client, value):
        return client.all_reduce(group, {"w": torch.full([3072], value)}, workers=2)

    def survive():
        return [reduce(survivor, value) for value in (1.0, 5.0)]

    api = Stubs(cluster.addresses[0])
    header = {"group": f"{group}@0of3", "contributor": {"worker": "victim"}, "round": {"size": 2}}
    request = AllReduceRequest(header=header, chunk=part_for(0, 7.0)[0])
    surviving = background(survive)
    list(api.reduce.AllReduce(iter([request])))
    late = reduce(restarted, 3.0)
    assert late.round.number == 2
    assert same_bits(late["w"], surviving.result()[1]["w"])
    for found in each(reduce, [survivor, restarted], [0.0, 2.0]):
        assert found["w"].eq(1).all()


@pytest.mark.parametrize("new_clients", [False, True])
def test_an_all_reduce_goes_on_after_a_shard_restarts(durable, group, new_clients):
    def reduce(client, value):
        return client.all_reduce(group, {"w": torch.full([3072], value)}, workers=2)

    clients = [durable.connect(), durable.connect()]
    for _ in range(3):
        each(reduce, clients, [0.0, 0.0])
    durable.restart(2, crash=True)
    if new_clients:
        clients = [durable.connect(), durable.connect()]
    for value in 2.0, 4.0:
        for found in each(reduce, clients, [0.0, value]):
            assert found.applied
            assert found["w"].eq(value / 2).all()
