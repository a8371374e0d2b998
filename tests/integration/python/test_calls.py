import math
import pickle
import socket

import numpy as np
import pytest
import torch
from support.relay import DOWN, UP, Relay
from support.server import eventually
from support.stubs import background
from support.training import each

import gradwire


def test_versions_compare_and_swap_and_waiting_pulls(pair):
    a, b = pair
    waiting = background(b.pull, "m", wait=math.inf)
    first = a.push("m", {"w": [1.0]}, expected=0, metadata={"k": "v"}, keep_versions=2)
    assert (first.accepted, first.version.number) == (True, 1)
    assert (waiting.result().version, waiting.result().metadata) == (first.version, {"k": "v"})
    assert b.pull("m", have=first.version, wait=0.05) is None

    second = a.push("m", {"x": [2.0]}, expected=first.version, partial=True)
    mine = {"w": np.zeros(1), "x": np.zeros(1)}
    lost = b.push_or_load("m", mine, expected=first.version)
    assert (lost.accepted, lost.version, mine) == (False, second.version, {"w": 1, "x": 2})
    assert list(b.pull("m", version=1).tensors) == ["w"]
    assert list(b.pull("m", names="x").tensors) == ["x"]


def test_watch_list_status_and_delete(client, group):
    client.push("m", {"w": [1.0]})
    versions = client.watch("m")
    assert next(versions).version.number == 1
    pushed = client.push("m", {"w": [2.0]})
    assert [next(versions)] == client.list_models() == [pushed.model]
    with client.join(group):
        status = client.status()
    assert [model.model for model in status.models] == [pushed.model]
    assert [found.members for found in status.groups if found.name == group] == [["a"]]
    assert (status.release, status.host_memory.resident_bytes > 0) == (gradwire.__version__, True)
    client.delete_model("m")
    for call in lambda: next(versions), lambda: client.delete_model("m"):
        with pytest.raises(gradwire.NotFoundError, match="no model"):
            call()


def test_all_reduce_returns_each_caller_its_own_kind(pair, group):
    sent = [{"x": torch.tensor([1.0]), "n": torch.tensor(4)}, {"x": np.float32([5]), "n": 9}]
    first, second = each(
        lambda client, tensors, weight: client.all_reduce(
            group, tensors, workers=2, weight=weight, metrics={"loss": torch.tensor(weight)}
        ),
        *(pair, sent, [3, 1]),
    )
    assert first == second == {"x": 2, "n": 9}
    assert (type(first["x"]), type(second["x"])) == (torch.Tensor, np.ndarray)
    assert (first.applied, first.workers, first.round.metrics) == (True, ["a", "b"], {"loss": 2.5})


def test_all_reduce_sums_in_place_and_takes_a_worker_with_nothing(pair, group):
    mine = {"x": torch.tensor([1.0, 2.0])}
    other = background(pair[1].all_reduce, group, {}, workers=2, weight=0, sum=True)
    pair[0].all_reduce(group, mine, into=mine, workers=2, weight=2, sum=True, compression="fp16")
    assert mine["x"].tolist() == other.result()["x"].tolist() == [2, 4]


def test_an_elastic_all_reduce_follows_its_members(pair, group):
    a, b = pair
    with b.join(group):
        waiting = background(a.all_reduce, group, {"x": 1.0})
        eventually(lambda: [g for g in a.status().groups if g.name == group and g.open_rounds])
    assert waiting.result().workers == ["a"]
    assert a.join(group).active


def test_a_round_that_times_out_names_who_is_missing(pair, group):
    pair[1].join(group)
    with pytest.raises(gradwire.TimedOutError, match="Missing: b"):
        pair[0].all_reduce(group, {"x": 1.0}, workers=2, timeout=0.05)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_cut_connection_counts_everything_once(api, connect, group, direction):
    relay = Relay(api.address)
    client, model = connect(relay.address), torch.nn.Linear(2000, 1000, bias=False)
    torch.nn.init.zeros_(model.weight)
    relay.cut_after(UP, 3 << 20)
    optimizer = client.optimizer("m", model, torch.optim.SGD(model.parameters(), lr=1), workers=1)
    model.weight.grad = torch.ones_like(model.weight)
    relay.cut_after(direction, 3 << 20)
    assert optimizer.step().applied
    assert (optimizer.version.number, model.weight.unique().tolist()) == (2, [-1])
    relay.cut_after(direction, 3 << 20)
    assert client.all_reduce(group, model, workers=1).round.number == 1
    relay.cut_after(DOWN, 3 << 20)
    assert client.pull("m").tensors["weight"].unique().tolist() == [-1]
    assert relay.cuts == 4
    eventually(lambda: api.model_status().members == ["a"])
    relay.close()


def test_an_unreachable_server_is_named(start, connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(gradwire.UnavailableError, match=f"{address}.*start gradwire-server"):
            connect(address, connect_timeout=0.2)
    server = start().server
    client = connect(server.address, retry_timeout=0.2)
    server.kill()
    with pytest.raises(gradwire.UnavailableError, match="lost the server at"):
        client.push("m", {})


def test_close_ends_a_blocked_call(api, client):
    before = api.status()[0].server.open_streams
    blocked = background(client.pull, "m", wait=60)
    eventually(lambda: api.status()[0].server.open_streams > before)
    client.close()
    for call in blocked.result, client.list_models:
        with pytest.raises(gradwire.ClosedError):
            call()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: gradwire.connect("localhost"), "not HOST:PORT"),
        (lambda c: gradwire.connect("http://localhost:1"), "not HOST:PORT"),
        (lambda c: gradwire.connect("localhost:65536"), "not HOST:PORT"),
        (lambda c: gradwire.connect("localhost:1", worker="a b"), "not a valid worker name"),
        (lambda c: c.push("a/b", {}), "not a valid model name"),
        (lambda c: c.push(7, {}), "model cannot be 7"),
        (lambda c: c.push("m", {}, metadata={"epoch": 3}), "must be strings"),
        (lambda c: c.push("m", {}, compression="zip"), "'fp16'"),
        (lambda c: c.push("m", {}, expected="1"), "a result's `.version`"),
        (lambda c: c.push("m", {}, keep_versions=-1), "keep_versions cannot be -1"),
        (lambda c: c.pull("m", wait=math.nan), "give seconds"),
        (lambda c: c.pull("m", framework="jax"), "'numpy'"),
        (lambda c: c.all_reduce("g", {}, workers=0), "count from 1"),
        (lambda c: c.all_reduce("g", {}, workers=1, weight=-1), "weight is -1"),
        (lambda c: c.all_reduce("g", {}, workers=1, metrics={"m": torch.ones(2)}), "one number"),
        (pickle.dumps, "connect in each process"),
    ],
)
def test_bad_arguments_name_the_mend(client, call, words):
    with pytest.raises(gradwire.InvalidArgumentError, match=words):
        call(client)


def test_errors_cross_process_boundaries():
    error = pickle.loads(pickle.dumps(gradwire.TimedOutError("late", "ROUND_TIMED_OUT")))
    assert (type(error), str(error), error.reason) == (
        gradwire.TimedOutError,
        "late",
        "ROUND_TIMED_OUT",
    )


def test_progress_counts_every_byte(client, capsys):
    up, down = [], []
    client.push("m", {"w": np.zeros(5 << 20, np.uint8)}, progress=lambda *seen: up.append(seen))
    client.pull("m", progress=lambda *seen: down.append(seen))
    assert up == down == [(2 << 20, 5 << 20), (4 << 20, 5 << 20), (5 << 20, 5 << 20)]
    client.pull("m", progress=True)
    assert "pull m: 100%" in capsys.readouterr().err


def test_a_round_that_waits_long_says_for_whom(api, caplog, monkeypatch):
    monkeypatch.setattr("gradwire._services.notices.PATIENCE", 1)
    with (
        gradwire.connect(api.address, worker="a") as a,
        gradwire.connect(api.address, worker="b") as b,
    ):
        b.join("slow")
        mean = background(a.all_reduce, "slow", {"x": 1.0}, workers=2)
        eventually(lambda: "has 1 of 2 workers, and waits for b" in caplog.text)
        assert b.all_reduce("slow", {"x": 3.0}, workers=2)["x"] == mean.result()["x"] == 2
