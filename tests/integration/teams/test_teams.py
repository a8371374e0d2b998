"""The ranks of a DDP, FSDP2 or tensor-parallel model as one worker."""

import contextlib
import copy
import random
import subprocess
import sys

import pytest
from integration.docs.manual import find
from integration.teams import scripts
from integration.teams.ranks import Ranks
from support.relay import Relay
from support.server import eventually
from support.stubs import background
from torch import nn, optim
from torch.testing import assert_close

import gradwire


@pytest.fixture
def ranks(tmp_path):
    started = []

    def start_ranks(size, work, *arguments):
        started.append(Ranks(tmp_path, size, work, *arguments))
        return started[-1]

    yield start_ranks
    for each in started:
        each.kill()


def assert_bits(results):
    for other in results[1:]:
        assert_close(other["weights"], results[0]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layout", "shares", "kind", "shards", "options"),
    [
        ("fsdp", [0, 1, 2], "AdamW", 1, {"overlap": True}),
        ("fsdp", [0, 1, 2], "NAdam", 2, {}),
        ("fsdp", [0], "AdamW", 1, {}),
        ("ddp", [0], "NAdam", 1, {}),
        ("ddp", [0, 1], "AdamW", 2, {}),
        ("ddp", [0, 1], "NAdam", 1, {}),
        ("hsdp", [0, 1, 2, 3], "SGD", 1, {}),
        ("tp", [0, 0], "SGD", 1, {"step_on": "workers"}),
        ("fsdp-tp", [0, 0, 1, 1], "AdamW", 2, {}),
    ],
)
def test_a_team_and_a_plain_worker_equal_one_process(
    ranks, addresses, layout, shares, kind, shards, options
):
    address, own, options = addresses(shards), max(shares) + 1, {"workers": 2, **options}
    team = ranks(len(shares), scripts.train, address, layout, kind, shares, 4, options, True)
    plain = scripts.train(0, address, None, kind, [own], 4, options, True)
    model, optimizer, losses = scripts.alone(kind, range(own + 1), 4, clamps=True)
    for result in [plain, *team.results()]:
        assert_close(result["weights"], model.state_dict())
        assert_close(result["state"], optimizer.state_dict()["state"])
        assert result["workers"] == [f"None{own}-0", f"{layout}0-0"]
        # Otherwise one of the two would seem to have drifted, at every step.
        assert result["checksum"] == plain["checksum"]
    with gradwire.connect(address) as client:
        assert_close(client.pull("m").tensors, model.state_dict())
        assert [each.metrics["loss"] for each in client.history("m")] == pytest.approx(losses, 1e-5)


def test_one_ranks_nan_counts_on_no_shard(ranks, addresses):
    for result in ranks(2, scripts.step_with_a_nan, addresses(2), "SGD").results():
        assert result["outcome"] == "not_finite"
        assert_close(result["weights"], scripts.network().state_dict(), rtol=0, atol=0)


def test_teams_of_different_sizes_train_together_with_compression(ranks, api):
    options = {"workers": 2, "compression": "int8", "reply_encoding": "fp16"}
    teams = [
        ranks(len(shares), scripts.train, api.address, layout, "SGD", shares, 4, options)
        for layout, shares in (("fsdp", [0, 1, 2]), ("ddp", [3, 4]))
    ]
    model, *_ = scripts.alone("SGD", range(5), 4)
    for team in teams:
        assert_bits(results := team.results())
        assert_close(results[0]["weights"], model.state_dict(), rtol=0, atol=2e-3)
        assert not results[0]["weights"]["0.weight"].allclose(model[0].weight)


@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "Muon"])
@pytest.mark.parametrize("first", ["fsdp", None])
def test_a_late_worker_gets_the_state_from_or_for_a_team(ranks, api, kind, first):
    def begin(layout):
        work, arguments = scripts.train_before_and_after_a_join, (api.address, layout, kind)
        if layout:
            team = ranks(2, work, *arguments)
            return lambda: team.results()[1]
        return background(work, 0, *arguments).result

    early = begin(first)
    eventually(lambda: any(each.model.closed_rounds == 3 for each in api.status()), seconds=300)
    late, early = begin(None if first else "fsdp")(), early()
    # Muon works in bfloat16, which a sharded product rounds differently.
    tolerance = {"rtol": 0, "atol": 1e-3} if kind == "Muon" else {}
    assert_close(late, early, **tolerance)
    if kind != "Muon":
        assert_close(late, scripts.alone(kind, [0], 6)[0].state_dict())


@pytest.mark.parametrize(("layout", "size", "shards"), [("fsdp", 3, 2), ("hsdp", 4, 1)])
def test_each_rank_pushes_and_pulls_only_its_share(ranks, addresses, layout, size, shards):
    results = ranks(size, scripts.push_and_pull, address := addresses(shards), layout).results()
    with gradwire.connect(address) as client:
        pulled, narrow = client.pull("m"), client.pull("narrow").tensors
    assert narrow["0.weight"].equal(pulled.tensors["0.weight"].bfloat16())
    assert_close(pulled.tensors, results[0]["weights"], rtol=0, atol=0)
    assert pulled.tensors["4.weight"] is pulled.tensors["5.weight"]
    assert max(each["moved"] for each in results) < 1.1 * pulled.model.size_bytes / size


@pytest.mark.parametrize(("layout", "delay"), [("fsdp", 1), ("tp", 0)])
def test_a_team_streams_fragments_as_a_plain_worker_does(ranks, addresses, layout, delay):
    options, (mixed, plain) = {"fragments": 2, "delay": delay}, addresses(2)
    team = ranks(2, scripts.local_steps, mixed, layout, 0, options)
    scripts.local_steps(0, mixed, None, 1, options)
    results = team.results()
    other = ranks(1, scripts.local_steps, plain, None, 1, options)
    expected = scripts.local_steps(1, plain, None, 0, options)
    other.results()
    for result in results:
        assert_close(result, expected)


@pytest.mark.parametrize(("layout", "step_on"), [("fsdp", "server"), ("tp", "workers")])
def test_local_steps_equal_a_simulation(ranks, api, layout, step_on):
    team = ranks(2, scripts.local_steps, api.address, layout, 0, {"step_on": step_on})
    plain = scripts.local_steps(0, api.address, None, 1, {"step_on": step_on})
    model = scripts.network()
    outer = scripts.OPTIMIZERS["SGD"](model.parameters())
    for first in 0, 2, 4:
        workers = [copy.deepcopy(model) for _ in range(2)]
        for share, worker in enumerate(workers):
            for step in first, first + 1:
                scripts.backward(worker, scripts.batch(step, share))
                optim.SGD(worker.parameters(), 0.05).step()
        for synced, a, b in zip(*map(nn.Module.parameters, [model, *workers]), strict=True):
            synced.grad = (synced - (a + b) / 2).detach()
        outer.step()
    for result in [plain, *team.results()]:
        assert_close(result, model.state_dict())


@pytest.mark.parametrize("kind", ["AdamW", "NAdam"])
def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(ranks, start, tmp_path, kind):
    for size, steps in (2, range(3)), (3, range(3, 5)):
        arguments = start().address, kind, tmp_path / "saved", steps
        results = ranks(size, scripts.checkpointed, *arguments).results()
    assert_close(results[0], scripts.alone(kind, [0], 5)[0].state_dict())


def test_a_team_that_loses_a_rank_leaves_as_one(ranks, api, tmp_path):
    with gradwire.connect(api.address, worker="plain") as client:
        model, optimizer = scripts.wrapped(client, None, "SGD")
        team = ranks(2, scripts.lose_a_rank, api.address, tmp_path)
        eventually(lambda: optimizer.members == ["plain", "team-0"], seconds=300)
        scripts.backward(model, scripts.batch(0, 0))
        assert optimizer.step().workers == ["plain", "team-0"]
        assert optimizer.step().workers == ["plain"]
        assert team.processes[0].is_alive()
    (tmp_path / "left").touch()
    assert team.outcome(0) == {"result": None}


def test_what_goes_wrong_on_one_rank_is_raised_on_all(ranks, api):
    assert ranks(2, scripts.disagree, api.address).results() == [None, None]


@pytest.mark.parametrize("kind", ["AdamW", "NAdam"])
def test_no_step_is_lost_or_repeated_when_connections_are_cut(ranks, api, kind):
    with contextlib.closing(Relay(api.address)) as relay:
        draw = random.Random(0)
        first, *later = [(number % 2, draw.randrange(1, 60_000)) for number in range(12)]
        relay.cut_after(*first, then=later)
        team = ranks(2, scripts.train, relay.address, "fsdp", kind, [0, 1], 30, {"workers": 1})
        results = team.results()
    assert (relay.cuts, len(api.history())) == (12, 30)
    assert_close(results[0]["weights"], scripts.alone(kind, [0, 1], 30)[0].state_dict())


def test_the_manual(ranks, api):
    block = find("docs/optimizers.md", "fully_shard").text.replace("workers=2", "workers=1")
    weights, _ = ranks(2, scripts.follow_the_manual, api.address, block).results()
    assert api.model_status("lm").model.steps == 1
    assert_close(api.pull("lm").tensors, weights, rtol=0, atol=0)


@pytest.mark.parametrize(("layout", "size"), [("tp", 2), ("hsdp", 4)])
def test_clipped_steps_are_saved_after_the_script_has_destroyed_its_groups(
    ranks, api, layout, size
):
    weights, *_ = ranks(size, scripts.end_without_groups, api.address, layout).results()
    assert_close(api.pull().tensors, weights, rtol=0, atol=0)
    model = scripts.network().append(nn.LayerNorm(2))
    optimizer = scripts.OPTIMIZERS["NAdam"](model.parameters())
    for step in range(2):
        scripts.backward(model, scripts.batch(step, 0))
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        optimizer.step()
    assert_close(weights, model.state_dict(), rtol=0, atol=1e-4)


def test_every_rank_leaves_when_another_worker_takes_the_teams_name(ranks, api):
    assert ranks(2, scripts.be_taken_over, api.address).results() == [None, None]


ENDING = """
import sys, torch, gradwire
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(4, 4))
client = gradwire.connect(sys.argv[1])
optimizer = client.optimizer("m", model, torch.optim.NAdam(model.parameters()))
for step in range(3):
    if sys.argv[2] == "fails" and step == 2 and torch.distributed.get_rank() == 1:
        sys.exit(3)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
torch.distributed.destroy_process_group()
"""


@pytest.mark.long
@pytest.mark.parametrize("ending", ["finishes", "fails"])
def test_under_torchrun_a_script_need_not_close_and_a_failed_rank_ends_it(api, tmp_path, ending):
    (script := tmp_path / "train.py").write_text(ENDING)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", script, api.address, ending]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode == 0) == (ending == "finishes"), done.stderr
    assert api.model_status().model.steps == (3 if ending == "finishes" else 0), done.stderr
    eventually(lambda: not api.model_status().members)
