"""Rollbacks of running workers, against torch.optim that never saw the bad steps."""

import copy
import shutil

import pytest
import torch
from support.server import ROOT, run
from support.stubs import Stubs, background, refused, sgd
from support.training import assert_same, counter, each, loss_of, network
from torch import optim

import gradwire
from gradwire.v1.admin_pb2 import RollbackRequest


def command(site, *words):
    done = run("gradwire", *words, "--server", site.server.address)
    return done.stdout + done.stderr


def steps_kept(site):
    return [(kept.model.steps, kept.undone) for kept in site.client.list_checkpoints("m")]


class Run:
    """AdamW with a schedule. The batch depends on the step, so that a repeated step is the same."""

    def __init__(self, model, wrap=lambda model, local: local):
        self.model, self.batches = model, torch.randn(20, 3, 5, generator=torch.manual_seed(1))
        self.optimizer = wrap(model, optim.AdamW(model.parameters(), 0.1))
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)

    def step(self, number, scale=1.0):
        self.optimizer.zero_grad()
        (scale * loss_of(self.model, self.batches[number])).backward()
        result = self.optimizer.step()
        self.scheduler.step()
        return result

    def train(self, until, scale=1.0):
        while self.optimizer.steps < until:
            self.step(self.optimizer.steps, scale)


@pytest.mark.parametrize("step_on", ["server", "workers"])
@pytest.mark.parametrize("then", ["nothing", "crash"])
def test_a_worker_goes_on_as_if_the_bad_steps_had_not_happened(deploy, step_on, then):
    site, plain = deploy(), Run(network())
    worker = Run(
        copy.deepcopy(plain.model),
        lambda *parts: site.client.optimizer("m", *parts, workers=1, step_on=step_on),
    )
    worker.train(3)
    saved = site.client.checkpoint("m")
    worker.train(7, scale=-1e6)
    done = site.client.rollback("m")
    assert (done.checkpoint.version, done.model.steps) == (saved.version, 3)
    assert done.version.number > worker.optimizer.version.number
    if then == "crash":
        site.crash()
    assert worker.step(7).outcome == "stale"
    worker.train(8)
    for number in range(8):
        plain.step(number)
    assert_same(worker.model, plain.model)
    assert [each.number for each in site.client.history("m")] == list(range(1, 13))
    worker.optimizer.close()


def test_workers_that_step_do_not_overrule_a_rollback_after_a_restart(deploy):
    site = deploy()
    weight, optimizer = counter(site.client, step_on="workers")
    for _ in range(5):
        optimizer.step()
    site.crash()
    site.client.rollback("m", steps=0)
    assert (optimizer.step().outcome, weight["w"].item()) == ("stale", 0)
    assert (optimizer.step().applied, weight["w"].item(), optimizer.steps) == (True, 1, 1)


def test_local_steps_and_readers_go_on_from_the_checkpoint(deploy):
    site, model = deploy(), torch.nn.ParameterDict({"w": torch.zeros(4096)})
    outer = site.client.local_steps("m", model, optim.SGD(model.parameters(), 1, 0.5), workers=1)
    seen, pulled = {"w": torch.zeros(4096)}, {"w": torch.zeros(4096)}

    def sync(change):
        model["w"].data += change
        return outer.sync().outcome

    with site.connect("reader") as reader, reader.subscribe("m", seen) as subscription:
        sync(1)
        site.client.checkpoint("m")
        sync(1e6)
        have = reader.pull("m", pulled).version
        assert subscription.update(wait=20)
        done = site.client.rollback("m")
        assert reader.pull("m", pulled, have=have).version == done.version
        while subscription.version != done.version:
            assert subscription.update(wait=20)
    assert pulled["w"].unique() == seen["w"].unique() == 1
    # This round has one seat, and so no limit on staleness.
    assert (sync(1e6), sync(1), model["w"].unique()) == ("stale", "applied", 2.5)


def test_saving_the_outer_state_does_not_carry_local_steps_over_a_rollback(deploy):
    site, model = deploy(), torch.nn.ParameterDict({"w": torch.zeros(1)})
    outer = site.client.local_steps("m", model, optim.SGD(model.parameters(), 1), workers=1)
    outer.sync()
    model["w"].data += 1e6
    site.client.rollback("m")
    outer.state_dict()
    assert (outer.sync().applied, model["w"].item()) == (True, 0)


def test_no_rounding_error_of_a_bad_gradient_outlives_the_rollback(deploy):
    site = deploy()
    weight, optimizer = counter(site.client, 1024, compression="int8", reply_encoding="none")
    weight["w"].grad = 1e9 * torch.randn(1024)
    optimizer.step()
    site.client.rollback("m")
    assert optimizer.pull()
    weight["w"].grad = -torch.ones(1024)
    optimizer.step()
    torch.testing.assert_close(weight["w"].data, torch.ones(1024))


def test_the_open_round_ends_and_the_settings_stay(deploy):
    site = deploy()
    api = Stubs(site.server.address)
    api.train({"w": [0.0]})
    api.step({"w": [1.0]})
    api.configure(sgd(3), round={"size": 2}, replace=True)
    waiting = api.start_step({"w": [1.0]}, "a")
    site.client.rollback("m", steps=0)
    assert (waiting.result().outcome, waiting.result().tensors["w"]) == ("STALE", 0)
    assert api.round({"w": [1.0]}, {"w": [1.0]})[0].tensors["w"] == -3


def test_the_command_lists_rolls_back_and_undoes(deploy):
    site = deploy()
    weight, optimizer = counter(site.client)
    for step in range(1, 6):
        optimizer.step(metrics={"loss": step / 8})
        if step in (2, 4):
            site.client.checkpoint("m")
    rows = [line.split() for line in command(site, "rollback", "m", "--list").splitlines()]
    assert [[*row[:3], *row[5:]] for row in rows[1:]] == [
        ["1", "0", "0", "-", "-"],
        ["3", "2", "2", "loss", "0.25", "-"],
        ["5", "4", "4", "loss", "0.5", "the", "default"],
    ]
    assert command(site, "rollback", "m", "--steps=3") == (
        "rolled m back to step 2: version 7 is a copy of version 3\n"
        "to undo this and return to step 5: gradwire rollback m --version 6\n"
    )
    site.crash()
    assert steps_kept(site) == [(0, False), (2, False), (4, True), (5, True), (2, False)]
    assert site.client.rollback("m", steps=4).model.steps == 2
    assert "back to step 0" in command(site, "rollback", "m")
    assert "no checkpoint from before" in command(site, "rollback", "m")
    assert "no checkpoint of version 2" in command(site, "rollback", "m", "--version=2")
    assert "back to step 5" in command(site, "rollback", "m", "--version=6")
    assert steps_kept(site)[:4] == [(0, False), (2, False), (4, False), (5, False)]
    assert [undone for _, undone in steps_kept(site)[4:]] == [True, True, True, False]
    assert (optimizer.pull(), weight["w"].item(), optimizer.steps) == (True, 5, 5)


def test_a_retry_rolls_back_once_even_after_a_crash(deploy):
    site = deploy()
    _, optimizer = counter(site.client)
    optimizer.step()
    request = RollbackRequest(model="m", version=1, request_id="once")
    first = Stubs(site.server.address).admin.Rollback(request).model
    optimizer.step(), optimizer.step()
    site.client.checkpoint("m")
    site.crash()
    assert Stubs(site.server.address).admin.Rollback(request).model == first
    assert site.client.pull("m").tensors["w"] == 1


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_checkpoint_changes_nothing(deploy, name):
    site = deploy()
    weight, optimizer = counter(site.client)
    optimizer.step()
    path = site.checkpoints()[-1] / name
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    before = site.checkpoints()
    with pytest.raises(gradwire.NotFoundError, match="is damaged"):
        site.client.rollback("m")
    assert site.checkpoints() == before
    assert (optimizer.step().applied, weight["w"].item()) == (True, 2)


def test_a_model_that_is_only_pushed_goes_back_to_other_tensors_and_metadata(deploy):
    site = deploy()
    first = site.client.push("m", {"a": 1.0}, metadata={"run": "good"})
    site.client.push("m", {"b": [2]}, metadata={"run": "bad"})
    assert site.client.rollback("m").checkpoint.version == first.version
    pulled = site.client.pull("m")
    assert (pulled.tensors, pulled.metadata) == ({"a": 1}, {"run": "good"})
    assert pulled.version.number == 3


def test_state_of_another_optimizer_is_left_out(deploy):
    site = deploy()
    api = Stubs(site.server.address)
    api.train({"w": [0.0]}, {"all_remaining": True, "learning_rate": 1, "adam": {}})
    api.step({"w": [1.0]})
    site.client.checkpoint("m")
    api.step({"w": [1.0]})
    api.configure(sgd(momentum=0.5), replace=True)
    api.step({"w": [100.0]})
    site.client.rollback("m", steps=1)
    assert api.step({"w": [1.0]}).tensors["w"] == pytest.approx(-2)


def test_checkpoints_of_the_first_release_can_be_rolled_back_to(deploy, tmp_path):
    site = deploy(folder=shutil.copytree(ROOT / "tests/state/format-1", tmp_path / "old"))
    before = site.client.pull("adam")
    site.client.push("adam", {name: value * 0 for name, value in before.tensors.items()})
    done = site.client.rollback("adam")
    assert (done.checkpoint.saved_at, done.model.steps) == (None, before.model.steps)
    torch.testing.assert_close(site.client.pull("adam").tensors, before.tensors)


def test_the_kept_checkpoints_reach_back_to_the_start_and_their_number_is_bounded(deploy):
    site = deploy()
    for value in range(40):
        site.client.push("m", {"w": value})
    numbers = [kept.version.number for kept in site.client.list_checkpoints("m")]
    assert (len(site.checkpoints()), numbers) == (8, [1, 16, 24, 32, 36, 38, 39, 40])


def test_a_rollback_does_not_wait_for_a_round_or_lose_to_one(deploy):
    site = deploy()
    weight, optimizer = counter(site.client)

    def work():
        while optimizer.step().applied:
            pass

    optimizer.step()
    worker = background(work)
    site.client.rollback("m", steps=0)
    worker.result()
    assert (weight["w"].item(), optimizer.steps) == (0, 0)


def test_wrong_requests_say_what_is_wrong(api, deploy):
    api.push({"w": [0.0]})
    with refused("FAILED_PRECONDITION", "NO_STATE_FOLDER", "--state-dir"):
        api.admin.Rollback(RollbackRequest(model="m", version=1))
    assert "no state folder" in run("gradwire", "rollback", "m", "--server", api.address).stderr
    site = deploy()
    assert "there is no model" in command(site, "rollback", "m")
    site.client.push("m", {})
    with pytest.raises(gradwire.InvalidArgumentError, match="one target"):
        site.client.rollback("m", steps=0, version=1)
    with refused("NOT_FOUND", "VERSION_NOT_KEPT", "--list"):
        Stubs(site.server.address).admin.Rollback(RollbackRequest(model="m"))


@pytest.mark.parametrize("way", ["plain", "overlap", "slow link"])
def test_the_default_rollback_goes_to_before_the_outlier(deploy, way):
    site, honest = deploy(), []
    options = {"overlap": {"overlap": True}, "plain": {}}.get(way)
    if options is None and site.client.transport != "native":
        pytest.skip("topk needs the native transport")

    def join(name):
        model = torch.nn.ParameterList([torch.zeros(200_000) for _ in range(2)])
        client, inner = site.connect(name), optim.SGD(model.parameters(), 1)
        if options is not None:
            outer = client.optimizer("m", model, inner, workers=3, **options)
        else:
            mean = optim.SGD(model.parameters(), 1)
            outer = client.local_steps(
                "m", model, mean, workers=3, fragments=2, delay=1, compression="topk"
            )
        return model, inner, outer

    def step(worker, is_bad=False):
        model, inner, outer = worker
        for parameter in model:
            parameter.grad = torch.full([200_000], 1e6 if is_bad else 1.0)
        if options is not None:
            # With overlap, the slices before an infinity count.
            model[1].grad[-1] = torch.inf if is_bad and options else 1
            return outer.step()
        inner.step()
        outer.sync()
        inner.zero_grad()
        inner.step()
        return outer.last_result

    workers = {name: join(name) for name in ("x", "y", "mallory")}
    for number in range(6):
        result, *_ = each(step, workers.values(), [False, False, number == 4])
        assert result.round.outliers == ["mallory"] or number != 4
        honest.append(site.client.pull("m").tensors)
        site.client.checkpoint("m")
    site.client.evict("m", "mallory")
    del workers["mallory"]
    assert site.client.rollback("m").model.steps == 4
    torch.testing.assert_close(site.client.pull("m").tensors, honest[3])
    assert [each(step, workers.values())[0].outcome for _ in range(2)] == ["stale", "applied"]
    for model, _, outer in workers.values():
        outer.pull()
        assert 0 < max(parameter.abs().max() for parameter in model) < 100
        torch.testing.assert_close(dict(model.state_dict()), site.client.pull("m").tensors)
