import copy
import json
import math
import random
import resource
import threading
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from support.relay import DOWN, Relay
from support.server import eventually, run
from support.stubs import Stubs, background, refused, sgd
from support.training import assert_same, each, loss_of, network
from torch import nn, optim

import gradwire


def train(model, optimizer, until):
    while optimizer.steps < until:
        batch = torch.randn(4, 5, generator=torch.manual_seed(optimizer.steps))
        optimizer.zero_grad()
        loss_of(model, batch.to(model[0].weight.dtype)).backward()
        result = optimizer.step(metrics={"loss": math.nan if optimizer.steps == 1 else 1})
    return result


def counter(client, size=1, **options):
    """A model whose every weight is its number of steps."""
    model = nn.ParameterList([torch.zeros(size)])
    model[0].grad = -torch.ones(size)
    return model[0], client.optimizer("m", model, optim.SGD(model.parameters(), 1), **options)


@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        (torch.float32, lambda p: optim.Adam(p, amsgrad=True)),
        (torch.bfloat16, lambda p: optim.AdamW(p)),
        (torch.float64, lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.5)),
        (torch.float32, lambda p: optim.RMSprop(p, momentum=0.5, centered=True)),
        (torch.float32, lambda p: optim.Adagrad(p, lr_decay=0.1, initial_accumulator_value=1)),
    ],
)
def test_a_clean_stop_goes_on_to_the_same_bits(deploy, dtype, make):
    site, model = deploy(), network().to(dtype)
    straight = copy.deepcopy(model)
    train(
        straight,
        site.client.optimizer("straight", straight, make(straight.parameters()), clip_norm=0.5),
        10,
    )
    optimizer = site.client.optimizer("m", model, make(model.parameters()), clip_norm=0.5)
    train(model, optimizer, 5)
    before = optimizer.version, repr(site.client.history("m"))
    site.restart()
    assert (site.status().model.version, repr(site.client.history("m"))) == before
    assert train(model, optimizer, 10).round.number == 10
    assert_same(model, straight, rtol=0, atol=0)


def test_a_stop_does_not_close_the_open_round_without_a_member(deploy):
    site = deploy()
    _, first = counter(site.client, min_workers=1, workers=2)
    _, second = counter(site.connect("b"), min_workers=1, workers=2)
    waiting = background(first.step)
    eventually(lambda: site.status().open_round)
    site.server.stop()
    site.client.close()
    assert isinstance(waiting.exception(), gradwire.ClosedError)
    site.start()
    assert second.step().round.number == 1


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_an_all_reduce_in_place_sends_its_own_values_again_after_a_crash(deploy, ones):
    deployment, tensors = deploy(), {"x": ones(1 << 22)}
    relay = Relay(deployment.server.address)
    with gradwire.connect(relay.address) as client:
        relay.stall_after(DOWN, 8 << 20)
        call = background(
            lambda: client.all_reduce("g", tensors, into=tensors, workers=1, weight=2, sum=True)
        )
        eventually(lambda: tensors["x"][0] == 2)
        deployment.crash()
        relay.cut()
        assert call.result().applied
    assert (tensors["x"] == 2).all()
    relay.close()


def test_a_pull_that_a_crash_cuts_short_fetches_even_the_version_that_it_had(deploy):
    deployment, model = deploy(), nn.ParameterList([torch.zeros(1 << 22)])
    model[0].grad, into = torch.ones(1 << 22), {"0": torch.zeros(1 << 22)}
    deployment.client.optimizer("m", model, optim.SGD(model.parameters(), 1), workers=1).step()
    relay = Relay(deployment.server.address)
    with gradwire.connect(relay.address) as client:
        relay.stall_after(DOWN, 8 << 20)
        pull = background(client.pull, "m", into, have=1)
        eventually(lambda: into["0"][0] == -1)
        deployment.crash()
        relay.cut()
        assert (pull.result().version.number, into["0"].unique().tolist()) == (1, [0])
    relay.close()


def test_a_restart_does_not_hand_the_learning_rate_to_a_late_worker(deploy):
    deployment, models = deploy(), [nn.ParameterList([torch.zeros(1)]) for _ in range(2)]
    models[0][0].grad, models[1][0].grad = torch.ones(1), torch.ones(1)
    sgds = [optim.SGD(model.parameters(), 1) for model in models]
    with deployment.connect("z") as last_by_name:
        early = last_by_name.optimizer("m", models[0], sgds[0])
        early.param_groups[0]["lr"] = 0.25
        early.step()
        late = deployment.client.optimizer("m", models[1], sgds[1])
        deployment.restart()
        eventually(lambda: deployment.status().members == ["a", "z"])
        each(lambda optimizer: optimizer.step(), [early, late])
    assert models[0][0].item() == -0.5


def test_after_a_crash_a_worker_learns_of_the_roll_back_and_carries_on(deploy):
    site = deploy()
    weight, optimizer = counter(site.client, workers=1)
    for step in range(5):
        optimizer.step(request_id=str(step))
        if step == 2:
            assert site.client.checkpoint("m").version == optimizer.version
    old = optimizer.version
    site.crash()
    result = optimizer.step(request_id="4")
    assert (result.outcome, weight.item(), optimizer.steps) == ("stale", 3, 3)
    assert "rolled back" in result.reason
    assert "rolled back to version 4" in site.server.log()
    assert (optimizer.step(request_id="2").round.number, weight.item()) == (3, 3)
    assert (optimizer.step().applied, optimizer.step().version.number, weight.item()) == (
        True,
        old.number,
        5,
    )
    assert not site.client.push("m", {}, expected=old).accepted


@pytest.mark.parametrize("flags", [[], ["--memory-limit=18MiB", "--table-memory=1MiB"]])
def test_kill_9_at_random_moments_leaves_whole_checkpoints(deploy, flags):
    site, draw = deploy("--checkpoint-rounds=1", "--keep-checkpoints=2", *flags), random.Random(0)
    model = nn.ParameterList([torch.zeros(2**20)])
    model[0].grad = -torch.ones(2**20)
    # Its sums count its steps too. With the limit, there is no room to copy them.
    optimizer = site.client.optimizer("m", model, optim.Adagrad(model.parameters()), workers=1)
    stop = threading.Event()

    def work():
        while not stop.is_set():
            optimizer.step()

    worker = background(work)
    for _ in range(6):
        saved = site.status().saved_version
        eventually(lambda saved=saved: worker.done() or site.status().saved_version > saved)
        time.sleep(draw.uniform(0, 0.1))
        site.server.kill()
        for folder in site.checkpoints():
            steps = json.loads((folder / "state.json").read_text())["model"]["steps"]
            state = safetensors.torch.load_file(folder / "optimizer.safetensors")
            weights = safetensors.torch.load_file(folder / "weights.safetensors")["0"]
            assert state["step/0"] == state["sum/0"].unique() == steps
            assert weights.unique() == pytest.approx(
                0.01 * sum(n**-0.5 for n in range(1, steps + 1)), rel=1e-4
            )
        site.start()
        assert site.status().saved_version > saved
    stop.set()
    worker.result()
    assert not (site.folder / "damaged").exists()


def test_a_push_and_a_deletion_are_on_the_disk_when_acknowledged(deploy):
    site, tied = deploy(), torch.randn(3)
    tensors = {
        "z": torch.tensor([True]),
        "a": tied,
        "tie": tied,
        "__metadata__": torch.empty(0, 2),
        "d": torch.tensor(1.0).double(),
    }
    first = site.client.push("m", tensors, metadata={"é": "\n"}, keep_versions=2, request_id="once")
    site.client.push("gone", {})
    site.client.delete_model("gone")
    site.crash()
    snapshot = site.client.pull("m")
    assert [model.name for model in site.client.list_models()] == ["m"]
    assert (list(snapshot.tensors), snapshot.metadata, snapshot.model.id) == (
        list(tensors),
        {"é": "\n"},
        first.model.id,
    )
    assert snapshot.tensors["tie"] is snapshot.tensors["a"]
    torch.testing.assert_close(snapshot.tensors, tensors)
    assert site.client.push("m", {}, request_id="once") == first
    assert site.client.push("m", {}).model.kept_versions == [1, 2]
    assert torch.equal(
        safetensors.torch.load_file(site.checkpoints()[0] / "weights.safetensors")["a"], tied
    )


def test_checkpoints_follow_their_schedule_and_the_last_few_are_kept(deploy):
    site = deploy("--checkpoint-seconds=0.05", "--lazy-pushes", "--keep-checkpoints=2")
    for number in range(1, 5):
        site.client.push("m", {"w": number})
        eventually(lambda number=number: site.status().saved_version == number)
    assert [int(folder.name) for folder in site.checkpoints()] == [3, 4]
    shown = run("gradwire", "checkpoint", "--server", site.server.address).stdout
    assert shown == f"saved version 4 of m in {site.checkpoints()[-1]}\n"
    assert run("gradwire", "delete", "m", "--server", site.server.address).stdout == "deleted m\n"
    assert list((site.folder / "models").iterdir()) == []


def test_settings_that_wait_for_the_round_and_names_that_a_push_removed_survive(deploy):
    site = deploy()
    api = Stubs(site.server.address)
    api.train({"w": [0.0], "x": [0.0]}, sgd(names=["w", "x"]), round={"size": 2})
    api.push({"w": [0.0]})
    api.step({"w": [1.0]}, reply="REPLY_NONE")
    api.configure(sgd(3, names=["w"]), replace=True)
    site.crash()
    assert Stubs(site.server.address).step({"w": [1.0]}).tensors["w"] == -3


DAMAGE = {
    "flipped": ("weights.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "cut": ("optimizer.safetensors", lambda data: data[:-1]),
    "edited": ("state.json", lambda data: data.replace(b'"steps":0', b'"steps":7')),
    "empty": ("manifest.json", lambda data: b""),
}


@pytest.mark.parametrize(("name", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_falls_back_loudly_and_is_kept(deploy, name, damage):
    site = deploy("--keep-checkpoints=2")
    versions = [site.client.push("m", {"w": value}).version for value in (1, 2)]
    site.server.stop()
    path = site.checkpoints()[-1] / name
    path.write_bytes(damaged := damage(path.read_bytes()))
    site.start()
    snapshot = site.client.pull("m")
    assert (snapshot.tensors["w"], snapshot.version.epoch != versions[0].epoch) == (1, True)
    assert "error model m: a checkpoint is damaged" in site.server.log()
    for _ in range(3):
        site.client.push("m", {})
    site.client.delete_model("m")
    assert [kept.read_bytes() for kept in site.folder.glob(f"damaged/m@*/{name}")] == [damaged]


def test_only_the_last_few_damaged_checkpoints_are_kept(deploy):
    site = deploy("--keep-checkpoints=2")
    (site.folder / "damaged/deleted@0000000001-0").mkdir(parents=True)
    for _ in range(4):
        for value in 1, 2:
            site.client.push("m", {"w": value})
        site.server.stop()
        (site.checkpoints()[-1] / "manifest.json").write_text("")
        site.start()
    assert len(list(site.folder.glob("damaged/*"))) == 2


def test_the_server_does_not_start_on_a_folder_that_it_cannot_use(deploy):
    site = deploy()
    site.client.push("m", {"w": torch.zeros(2**20)})

    def refusal(*flags):
        result = run(
            "gradwire-server", "--listen=127.0.0.1:0", f"--state-dir={site.folder}", *flags
        )
        assert result.returncode == 1
        return result.stderr

    assert "another server is using" in refusal()
    site.server.stop()
    assert "--memory-limit" in refusal("--memory-limit=2MiB")
    (manifest := site.checkpoints()[0] / "manifest.json").write_text('{"format": 3}')
    assert "newer format" in refusal()
    manifest.write_text("{")
    assert "every checkpoint in" in refusal()
    (site.folder / "gradwire.json").write_text('{"format": 3}')
    assert "upgrade the server" in refusal()
    assert manifest.exists()


def test_a_restore_that_fails_half_way_leaves_the_folder_as_it_was(deploy):
    site = deploy()
    site.client.push("earlier", {})
    counter(site.client, 2**20)[1].step()
    site.server.stop()

    def files():
        return {path: path.read_bytes() for path in site.folder.rglob("*") if path.is_file()}

    before = files()
    # Room for the weights, and not for training.
    flags = "--listen=127.0.0.1:0", f"--state-dir={site.folder}", "--memory-limit=6MiB"
    assert 'cannot restore model "m": training' in run("gradwire-server", *flags).stderr
    assert files() == before


def test_a_full_disk_is_reported_and_training_goes_on(deploy):
    site = deploy("--checkpoint-rounds=1")
    weight, optimizer = counter(site.client, 2**18)
    resource.prlimit(
        site.server.process.pid, resource.RLIMIT_FSIZE, (2**19, resource.RLIM_INFINITY)
    )
    assert optimizer.step().applied
    assert "File too large" in eventually(lambda: site.status().save_error)
    assert "NOT SAVED" in run("gradwire", "status", "--server", site.server.address).stdout
    with pytest.raises(gradwire.LimitError, match="Free space") as caught:
        site.client.push("other", {"w": weight})
    assert (caught.value.reason, optimizer.step().applied, site.status().saved_version) == (
        "NOT_SAVED",
        True,
        1,
    )
    resource.prlimit(site.server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    site.client.checkpoint("m")
    assert (site.status().save_error, site.status().saved_version) == ("", 3)
    assert list(site.folder.glob("models/m/.*")) == []


def test_names_stay_inside_the_folder_and_a_folder_is_needed(deploy, api):
    site = deploy()
    for name in "..", "../x", "a/b", ".unfinished-1", "/tmp/x":
        for call in (
            site.client.checkpoint,
            site.client.delete_model,
            lambda n: site.client.push(n, {}),
        ):
            with pytest.raises(gradwire.InvalidArgumentError):
                call(name)
    assert sorted(path.name for path in site.folder.parent.rglob("*")) == [
        "gradwire.json",
        "lock",
        "state dir",
    ]
    with refused("FAILED_PRECONDITION", "NO_STATE_FOLDER", "--state-dir"):
        api.admin.Checkpoint(gradwire.v1.admin_pb2.CheckpointRequest(model="m"))
    with pytest.raises(gradwire.ConflictError, match="--state-dir"):
        gradwire.connect(api.address).queue("q", 1, durable=True)


def test_workers_say_when_they_resume_a_run_and_when_it_is_rolled_back(deploy, caplog):
    site = deploy("--checkpoint-seconds=0")
    _, optimizer = counter(site.client, workers=1)
    optimizer.step()
    site.restart()
    for _ in range(2):
        optimizer.step()
    assert caplog.messages == []
    site.crash()
    optimizer.step()
    assert "went back from step 3 to 1" in caplog.text
    optimizer.close()
    eventually(lambda: not site.status().members)
    counter(site.connect("b"), workers=1)
    assert "has taken 1 steps" in caplog.text
