"""Two workers under Trainer, Accelerate or Lightning equal the same framework in one process.

The cases are subtests of a few tests, so that a parallel run imports the frameworks only once.
"""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
from integration.docs.manual import find
from integration.frameworks.forks import ENVIRONMENT, forks
from support.server import eventually

import gradwire

SCRIPTS = "trainer", "accelerator", "strategy"
WAYS = "server", "workers"


class Cases:
    def __init__(self, start, client, address):
        self.start, self.client, self.address = start, client, address
        self._names = (f"run-{number}" for number in itertools.count())
        self._alone = functools.cache(lambda key: start(**json.loads(key)))

    @contextlib.contextmanager
    def on_shards(self, second):
        one = self.client, self.address
        self.address += f",{second}"
        with gradwire.connect(self.address) as self.client:
            yield
        self.client, self.address = one

    def use(self, script, way):
        self.script, self.way, self.name = script, way, next(self._names)

    def alone(self, **settings):
        return self._alone(json.dumps({"script": self.script, **settings}))

    def worker(self, worker, rank, options=None, **settings):
        options = {"step_on": self.way, **(options or {})}
        place = {"name": self.name, "address": self.address, "worker": worker, "rank": rank}
        return self.start(self.script, options=options, **place, **settings)

    def pair(self, **settings):
        # The names sort against the ranks, to show that rank 0 is the first main worker.
        return [self.worker("z", 0, **settings), self.worker("y", 1, **settings)]

    def _members_by_shard(self, name):
        models = self.client.status().models
        return [each.members for each in models if each.model.name.split("@")[0] == name]

    def members(self):
        return min(self._members_by_shard(self.name), key=len, default=[])

    def await_leaving(self, name):
        """Workers that seem to be training still would keep new ones from restoring a run."""
        eventually(lambda: not any(self._members_by_shard(name)))

    def equal(self, tolerance=1e-3, **settings):
        alone, workers = self.alone(**settings), self.pair(**settings)
        expected = alone.result()
        for worker in workers:
            assert_same_end(worker.result(), expected, tolerance)
            assert worker.result()["rates"] == pytest.approx(expected["rates"])
        self.assert_history(expected, tolerance)
        assert max(expected["norms"]) > 1, "nothing was clipped"
        assert [saved(worker) for worker in workers] == [saved(alone), []]
        if self.script == "trainer":
            for logged in "losses", "norms":
                assert workers[1].result()[logged] == pytest.approx(expected[logged], rel=tolerance)

    def assert_history(self, expected, tolerance=1e-3):
        rounds = self.client.history(self.name)
        losses = [each.metrics["loss"] for each in rounds]
        assert losses == pytest.approx(expected["losses"], rel=tolerance)
        # The history of shards has no norms.
        if "," not in self.address:
            norms = [each.gradient_norm for each in rounds]
            assert norms == pytest.approx(expected["norms"], rel=tolerance)

    def overlap(self):
        expected = self.alone().result()
        for worker in self.pair(options={"overlap": True}):
            assert_same_end(worker.result(), expected)

    def fresh(self):
        self.equal()

    def lora_and_accumulation(self):
        # An epoch has six turns, so its second step has only two.
        self.equal(lora=True, accumulate=4)

    def accumulation_of_a_plain_loss(self):
        self.equal(accumulate=4, plain_loss=True)

    def bf16(self):
        self.equal(0.05, bf16=True, accumulate=4)

    def grad_scaler(self):
        self.equal(scaler=True)

    def stream(self):
        self.equal(stream=True, accumulate=2)

    def adafactor(self):
        self.equal(adafactor=True)

    def resumed(self, **settings):
        """The server still has the finished run, which goes back to the middle of an epoch."""
        expected, workers = self.alone(**settings).result(), self.pair(**settings)
        for worker in workers:
            worker.result()
        self.await_leaving(self.name)
        for worker in self.pair(resume=workers[0].folder / "saved/checkpoint-8", **settings):
            assert_same_end(worker.result(), expected)
            assert worker.result()["seen"][:3] == [8, 9, 10]

    def resumed_with_lora(self):
        self.resumed(lora=True)

    def resumed_from_one_process(self):
        expected = (alone := self.alone()).result()
        for worker in self.pair(resume=alone.folder / "saved/checkpoint-4"):
            assert_same_end(worker.result(), expected)

    def replace_first(self, dies_at, joins_at, resumes=False, **settings):
        """Rank 0, which is the main worker, dies. Its replacement's name sorts first."""
        dead = self.worker("z", 0, dies_at=dies_at, **settings)
        survivor = self.worker("y", 1, pauses_at=joins_at, **settings)
        wait_for_pause(survivor)
        resume = dead.folder / "saved/checkpoint-4" if resumes else None
        late = self.worker("a", 1, resume=resume, pauses_at=joins_at, **settings)
        wait_for_pause(late)
        for worker in survivor, late:
            (worker.folder / "go").touch()
        results = survivor.result(), late.result()
        assert results[1]["seen"] == list(range(joins_at, 12))
        assert [saved(worker) for worker in (dead, survivor, late)] == [[4], [8, 12], []]
        return results

    def killed_and_replaced(self, resumes=False):
        alone = self.alone(without_first=[7, 8])
        survivor, late = self.replace_first(7, 9, resumes)
        expected = alone.result()
        assert_same_end(survivor, expected)
        assert_same_end(late, expected)
        assert late["rates"][-3:] == pytest.approx(expected["rates"][9:])
        self.assert_history(expected)

    def restarted_from_an_old_checkpoint(self):
        self.killed_and_replaced(resumes=True)

    def replaced_with_evaluation_and_a_schedule_by_epochs(self):
        # Trainer's collator also counts the batch that it evaluates after the first epoch.
        without = [8, 9] if self.script == "trainer" else [7, 8]
        alone = self.alone(without_first=without, evaluates=True)
        survivor, late = self.replace_first(7, 9, evaluates=True)
        expected = alone.result()
        assert_same_end(late, expected)
        assert late["rates"][-3:] == pytest.approx(expected["rates"][9:])
        assert len(expected["evaluations"]) == 2
        assert survivor["evaluations"] == pytest.approx(expected["evaluations"], rel=1e-4)
        assert late["evaluations"][-1] == pytest.approx(expected["evaluations"][-1], rel=1e-4)

    def starts_short_handed_after_the_timeout(self):
        result = self.worker("a", 0, {"start_timeout": 0}).result()
        assert (result["steps"], result["seen"]) == (12, list(range(12)))

    def replaced_after_a_skipped_step(self):
        """Step 5 has no batch for the survivor, so the server does not count it."""
        survivor, late = self.replace_first(5, 7)
        assert survivor["steps"] == 12
        assert_same_end(late, survivor)
        assert self.client.pull(self.name).model.steps == 11

    def a_spare_takes_a_free_rank(self):
        dead = self.worker("z", 0, pauses_at=2, dies_at=3)
        survivor = self.worker("y", 1, pauses_at=4)
        wait_for_pause(dead)
        spare = self.worker("a", 0)
        log = spare.folder / "log"
        eventually(lambda: log.exists() and "ranks of" in log.read_text(), seconds=300)
        assert self.members() == ["y", "z"]
        (dead.folder / "go").touch()
        eventually(lambda: self.members() == ["a", "y"], seconds=300)
        (survivor.folder / "go").touch()
        assert_same_end(spare.result(), survivor.result())
        assert spare.result()["seen"][-7:] == list(range(5, 12))

    def a_worker_that_missed_rounds_catches_up(self):
        options = {"timeout": 0.2}
        ahead = self.worker("z", 1, options, pauses_at=8)
        behind = self.worker("y", 0, options, pauses_at=0)
        wait_for_pause(ahead)
        (behind.folder / "go").touch()
        result = behind.result()
        (ahead.folder / "go").touch()
        assert result["steps"] == 12
        assert result["seen"][:4] == [0, 8, 9, 10]
        assert ahead.result()["seen"][-1] == 8
        assert_same_end(ahead.result(), result)

    def a_finished_run_trains_no_more(self):
        first, second = (worker.result() for worker in self.pair())
        for result in second, (again := self.worker("a", 0).result()):
            assert_same_end(result, first)
        assert again["seen"] == []


def wait_for_pause(worker):
    marks = worker.folder / "paused", worker.folder / "ended"
    eventually(lambda: any(mark.exists() for mark in marks), seconds=300)
    assert marks[0].exists(), (worker.folder / "log").read_text()


def saved(worker):
    return sorted(int(path.stem.partition("-")[2]) for path in worker.folder.glob("saved/check*"))


def assert_same_end(found, expected, tolerance=1e-3):
    """The tolerance is a share of the distance that training has moved the weights."""
    assert found["steps"] == expected["steps"]
    moved = (expected["weights"] - expected["start"]).norm()
    assert (found["weights"] - expected["weights"]).norm() < tolerance * moved


@pytest.fixture
def cases(api, tmp_path):
    with forks(tmp_path) as start, gradwire.connect(api.address) as client:
        yield Cases(start, client, api.address)


def run_all(cases, subtests, plan):
    for script, (case, way) in itertools.product(SCRIPTS, plan):
        with subtests.test(script=script, case=case.__name__, step_on=way):
            cases.use(script, way)
            case(cases)


USUAL = [
    (Cases.fresh, "server"),
    (Cases.lora_and_accumulation, "workers"),
    (Cases.bf16, "server"),
    (Cases.resumed, "server"),
    (Cases.killed_and_replaced, "server"),
    (Cases.restarted_from_an_old_checkpoint, "workers"),
]
RARER = [
    Cases.accumulation_of_a_plain_loss,
    Cases.grad_scaler,
    Cases.stream,
    Cases.resumed_with_lora,
    Cases.replaced_with_evaluation_and_a_schedule_by_epochs,
    Cases.starts_short_handed_after_the_timeout,
    Cases.replaced_after_a_skipped_step,
    Cases.a_spare_takes_a_free_rank,
    Cases.a_worker_that_missed_rounds_catches_up,
    Cases.a_finished_run_trains_no_more,
]


def test_the_usual_cases(cases, subtests, start):
    run_all(cases, subtests, USUAL)
    with cases.on_shards(start().address):
        run_all(cases, subtests, [(Cases.killed_and_replaced, None)])
    with subtests.test("refusals"):
        cases.use("refusals", None)
        errors = cases.worker("a", 0).result()
        assert {words: error for words, error in errors.items() if words not in error} == {}
    for kind in "GradwireTrainer(", "GradwireAccelerator(", "GradwireStrategy(":
        with subtests.test(manual=kind):
            options = {"block": find("docs/frameworks.md", kind).text}
            workers = [cases.start("manual", address=cases.address, options=options) for _ in "ab"]
            assert_same_end(workers[0].result(), workers[1].result())
            assert {len(each.workers) for each in cases.client.history("lm")} == {2}
            cases.await_leaving("lm")
            cases.client.delete_model("lm")


@pytest.mark.long
def test_every_case_on_shards(cases, subtests, start):
    with cases.on_shards(start().address):
        run_all(cases, subtests, [(case, None) for case in [c for c, _ in USUAL] + RARER])


@pytest.mark.long
def test_the_other_cases_and_ways(cases, subtests):
    every = itertools.product([case for case, _ in USUAL] + RARER, WAYS)
    plan = [each for each in every if each not in USUAL]
    run_all(cases, subtests, [*plan, (Cases.adafactor, None), (Cases.overlap, None)])
    for script in "trainer", "strategy":
        # Under Accelerate, a scheduler counts differently in one process.
        with subtests.test(script=script, case="resumed_from_one_process"):
            cases.use(script, "server")
            cases.resumed_from_one_process()
    with subtests.test("the best checkpoint does not replace the run's weights"):
        cases.use("trainer", "workers")
        best, (main, other) = cases.alone(loads_best=True), cases.pair(loads_best=True)
        assert_same_end(main.result(), best.result())
        assert_same_end(other.result(), cases.alone().result())
        assert [saved(each) for each in (best, main, other)] == [[4], [4], []]
        assert_same_end(cases.worker("a", 0).result(), other.result())


@pytest.mark.long
def test_steps_that_a_server_crash_loses_are_not_repeated(cases, subtests, start, tmp_path):
    for script in SCRIPTS:
        with subtests.test(script=script):
            flag = f"--state-dir={tmp_path / script}"
            server = start(flag).server
            cases.address = server.address
            cases.use(script, "server")
            workers = [cases.worker("z", 0, pauses_at=7), cases.worker("y", 1, pauses_at=2)]
            with gradwire.connect(server.address) as cases.client:
                wait_for_pause(workers[1])
                cases.client.checkpoint(cases.name)
                (workers[1].folder / "go").touch()
                wait_for_pause(workers[0])
                server.kill()
                start(flag, listen=server.address)
                eventually(lambda: cases.members() == ["y", "z"], seconds=300)
                (workers[0].folder / "go").touch()
                assert_same_end(workers[0].result(), workers[1].result())
                assert workers[0].result()["seen"] == list(range(12))
                assert cases.client.history(cases.name)[-1].metrics["skipped_steps"] == 6
                assert sorted(saved(workers[0]) + saved(workers[1]))[-1:] == [12]


@pytest.mark.long
@pytest.mark.parametrize("script", SCRIPTS)
def test_under_torchrun_gradients_are_reduced_once_and_no_group_is_left(cases, script, tmp_path):
    cases.use(script, None)
    (folder := tmp_path / "ranks").mkdir()
    settings = json.dumps({"name": cases.name, "address": cases.address})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "-m", "integration.frameworks.scripts", script, settings],
        cwd=folder,
        env=os.environ | ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected = cases.alone().result()
    for rank in "01":
        assert_same_end(torch.load(folder / rank / "result"), expected)
    cases.assert_history(expected)
    assert {path.parent.parent.name for path in folder.glob("*/saved/check*")} == {"0"}


def test_importing_gradwire_loads_no_framework():
    names = {"torch", "transformers", "accelerate", "lightning"}
    code = f"import gradwire, sys; assert not {names} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | ENVIRONMENT, check=True)
