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
from pathlib import Path

import pytest
import torch
from integration.docs.manual import find
from integration.frameworks.forks import ENVIRONMENT, forks
from support.server import eventually

import gradwire

SCRIPTS = "trainer", "accelerator", "strategy"
WAYS = "server", "workers"
OWN_VALUES = "has only this worker's values"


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

    @contextlib.contextmanager
    def on_server(self, start, folder):
        """Yields a function that kills a new server with a state folder, and starts it again."""
        one = self.client, self.address
        flags = f"--state-dir={folder}", "--checkpoint-seconds=0"
        servers = [start(*flags).server]

        def crash():
            servers[-1].kill()
            servers.append(start(*flags, listen=self.address).server)

        self.address = servers[0].address
        with gradwire.connect(self.address) as self.client:
            yield crash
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
        eventually(lambda: not any(self._members_by_shard(name)), seconds=300)
        groups, prefix = lambda: self.client.status().groups, f"{name}."
        eventually(lambda: not any(g.members for g in groups() if g.name.startswith(prefix)))

    def equal(self, tolerance=1e-3, **settings):
        alone, workers = self.alone(**settings), self.pair(**settings)
        expected = alone.result()
        for worker in workers:
            assert_same_end(worker.result(), expected, tolerance)
            assert worker.result()["rates"] == pytest.approx(expected["rates"])
        self.assert_history(expected, tolerance)
        assert max(expected["norms"]) > 1, "nothing was clipped"
        assert [saved(worker) for worker in workers] == [saved(alone), []]
        assert OWN_VALUES not in (workers[0].folder / "log").read_text()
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
        late = self.worker("a", 1, resume=resume, **settings)
        eventually(lambda: self.members() == ["a", "y"], seconds=300)
        (survivor.folder / "go").touch()
        results = survivor.result(), late.result()
        # The survivor still has both ranks' batches in the step in which the other joins.
        first = joins_at + (self.script == "trainer")
        assert results[1]["seen"] == list(range(first, 12))
        # The survivor does not share the folder, so to Trainer checkpoint 4 seems to be missing.
        written = {8, 12, dies_at + 1} if self.script == "trainer" else {8, 12}
        assert [saved(worker) for worker in (dead, survivor, late)] == [[4], sorted(written), []]
        log = (survivor.folder / "log").read_text()
        assert "now the main one" in log
        assert ("'train_loss'" in log) == (self.script == "trainer")
        assert OWN_VALUES not in log
        return results

    def killed_and_replaced(self, resumes=False):
        alone = self.alone(without_first=[7])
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
        without = [8] if self.script == "trainer" else [7]
        alone = self.alone(without_first=without, evaluates=True)
        survivor, late = self.replace_first(7, 9, evaluates=True)
        expected = alone.result()
        assert_same_end(late, expected)
        assert late["rates"][-3:] == pytest.approx(expected["rates"][9:])
        assert len(expected["evaluations"]) == 2
        assert survivor["evaluations"] == pytest.approx(expected["evaluations"], rel=1e-4)
        assert late["evaluations"][-1] == pytest.approx(expected["evaluations"][-1], rel=1e-4)

    def starts_short_handed_after_the_timeout(self, **settings):
        worker = self.worker("a", 1, {"start_timeout": 0}, reduces=True, **settings)
        assert_same_end(worker.result(), self.alone(without_first=[0], **settings).result())
        warnings = (worker.folder / "log").read_text().count(OWN_VALUES)
        assert warnings == (self.script != "trainer")

    def short_handed_with_accumulation(self, **settings):
        self.starts_short_handed_after_the_timeout(accumulate=4, **settings)

    def short_handed_with_a_plain_loss(self):
        self.short_handed_with_accumulation(plain_loss=True)

    def short_handed_on_a_stream(self):
        self.starts_short_handed_after_the_timeout(stream=True)

    def repeats_lost_steps(self, fault, kept=2, fault_at=7, **settings):
        """`fault` takes the run back to step `kept`. An epoch has six steps."""
        # After a crash, a round must not close without a worker that is slow to connect again.
        settings["options"] = {"min_workers": 2} if self.way == "server" else {}
        workers = [
            self.worker("z", 0, pauses_at=fault_at, **settings),
            self.worker("y", 1, pauses_at=kept, **settings),
        ]
        wait_for_pause(workers[1])
        self.client.checkpoint(self.name)
        (workers[1].folder / "go").touch()
        wait_for_pause(workers[0])
        fault()
        (workers[0].folder / "go").touch()
        if self.script == "accelerator" and kept // 6 < fault_at // 6:
            for worker in workers:
                assert f"back to step {kept}, and this script's loop" in worker.failure()
            self.await_leaving(self.name)
            workers = self.pair(**settings)
        del settings["options"]
        expected = self.alone(**settings).result()
        for worker in workers:
            assert_same_end(worker.result(), expected)
            assert worker.result()["rates"][-4:] == pytest.approx(expected["rates"][-4:])
            if self.script == "trainer":
                assert worker.result()["losses"][-1] == pytest.approx(
                    expected["losses"][-1], rel=1e-3
                )
                assert worker.result()["mean_loss"] == pytest.approx(
                    expected["mean_loss"], rel=1e-3
                )
        assert "skipped_steps" not in self.client.history(self.name)[-1].metrics

    def roll_back(self, steps=2):
        self.client.rollback(self.name, steps=steps)

    def keeps_the_best_checkpoint(self, folder):
        """Both workers die, so the main worker at the end is one that started late."""
        alone = self.alone(loads_best=True)
        dead = self.pair(loads_best=True, folder=folder, pauses_at=6, dies_at=7)
        for worker in dead:
            wait_for_pause(worker)
            (worker.folder / "go").touch()
        self.await_leaving(self.name)
        main, other = self.pair(loads_best=True, folder=folder)
        other.result()
        assert_same_end(main.result(), alone.result())
        assert Path(main.result()["best"]).name == Path(alone.result()["best"]).name
        assert [path.stem for path in folder.glob("check*")] == ["checkpoint-4"]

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
        assert [each for each in result["seen"] if each != 8] == [0, 9, 10, 11]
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
    (Cases.starts_short_handed_after_the_timeout, "server"),
]
RARER = [
    Cases.accumulation_of_a_plain_loss,
    Cases.grad_scaler,
    Cases.stream,
    Cases.resumed_with_lora,
    Cases.replaced_with_evaluation_and_a_schedule_by_epochs,
    Cases.short_handed_with_accumulation,
    Cases.short_handed_with_a_plain_loss,
    Cases.short_handed_on_a_stream,
    Cases.replaced_after_a_skipped_step,
    Cases.a_spare_takes_a_free_rank,
    Cases.a_worker_that_missed_rounds_catches_up,
    Cases.a_finished_run_trains_no_more,
]


def test_the_usual_cases(cases, subtests, start, tmp_path):
    run_all(cases, subtests, USUAL)
    for script in "trainer", "strategy":
        with subtests.test(script=script, case="keeps_the_best_checkpoint"):
            cases.use(script, "server")
            cases.keeps_the_best_checkpoint(tmp_path / script)
    with cases.on_server(start, tmp_path / "state") as crash:
        for script in SCRIPTS:
            with subtests.test(script=script, case="repeats_lost_steps"):
                cases.use(script, "server")
                # Trainer then logs one mean of all the steps.
                cases.repeats_lost_steps(
                    crash, **({"logging_steps": 12} if script == "trainer" else {})
                )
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
def test_other_ways_to_lose_steps(cases, subtests, start, tmp_path):
    with cases.on_server(start, tmp_path / "state") as crash:
        faults = {
            "a rollback": ("server", cases.roll_back, {}),
            "a rollback of workers that step": ("workers", cases.roll_back, {}),
            "in the last step of an epoch": ("server", crash, {"kept": 7, "fault_at": 11}),
            "to the start": ("server", lambda: cases.roll_back(0), {"kept": 0, "fault_at": 3}),
            "of a stream": ("server", crash, {"fault_at": 5, "stream": True, "accumulate": 2}),
            "with a schedule by epochs": ("server", cases.roll_back, {"evaluates": True}),
        }
        for script, (name, (way, fault, settings)) in itertools.product(SCRIPTS, faults.items()):
            with subtests.test(name, script=script):
                cases.use(script, way)
                cases.repeats_lost_steps(fault, **settings)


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
