"""The learning rate after a restart, a late start or a rollback is that of an unbroken run."""

import pytest
import torch
from support.server import Server
from support.training import counter, each
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import gradwire

pytestmark = pytest.mark.one_transport

STEPS = 20
PLATEAU = [5, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2]


def every(period, scheduler):
    return lambda step: step % period or scheduler.step()


def on_plateau(optimizer):
    scheduler = lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    return lambda step: scheduler.step(PLATEAU[step - 1])


def by_hand(optimizer):
    def halve(step):
        if step in (3, 12):
            optimizer.param_groups[0]["lr"] *= 0.5

    return halve


def warm_then_cosine(optimizer):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=4), lr.CosineAnnealingLR(optimizer, 16)]
    return lr.SequentialLR(optimizer, parts, [4])


def two_at_once(optimizer):
    fast, slow = every(1, lr.ExponentialLR(optimizer, 0.9)), every(3, lr.StepLR(optimizer, 1, 0.5))
    return lambda step: (fast(step), slow(step))


# Each gives what the script calls after a step, with the number of steps so far.
SCHEDULES = {
    "cosine": lambda o: every(1, lr.CosineAnnealingLR(o, STEPS)),
    "lambda": lambda o: every(1, lr.LambdaLR(o, lambda step: 1 / (1 + step))),
    "one cycle": lambda o: every(1, lr.OneCycleLR(o, 1, total_steps=STEPS)),
    "restarts": lambda o: every(1, lr.CosineAnnealingWarmRestarts(o, 3, 2)),
    "sequential": lambda o: every(1, warm_then_cosine(o)),
    "chained": lambda o: every(1, lr.ChainedScheduler([lr.StepLR(o, 4), lr.ExponentialLR(o, 0.9)])),
    "by epoch": lambda o: every(3, lr.StepLR(o, 2, 0.5)),
    "two at once": two_at_once,
    "plateau": on_plateau,
    "by hand": by_hand,
}


class Script:
    """With a gradient of -1 at every step, the one weight tells every rate and momentum so far."""

    def __init__(self, schedule, client=None, on_local=False, **options):
        self.model = nn.ParameterList([torch.zeros(1, dtype=torch.float64)])
        self.optimizer = local = optim.SGD(self.model.parameters(), 1.0, momentum=0.5)
        self.after = on_local and schedule(local)
        if client:
            self.optimizer = client.optimizer("m", self.model, local, **{"workers": 1, **options})
        self.after = self.after or schedule(self.optimizer)
        self.count = 0

    def run(self, stop):
        while getattr(self.optimizer, "steps", self.count) < stop:
            self.model[0].grad = -torch.ones(1, dtype=torch.float64)
            self.optimizer.step()
            self.count += 1
            self.after(getattr(self.optimizer, "steps", self.count))
        return self.model[0].item()

    def die(self):
        self.optimizer._trainee.membership.close()


def unbroken(schedule):
    return pytest.approx(Script(schedule).run(STEPS), rel=1e-9)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("on_local", [False, True])
def test_a_script_that_is_run_again_and_again(client, schedule, on_local):
    for stop in 3, 4, 9, 10, 14:
        script = Script(schedule, client, on_local)
        script.run(stop)
        script.optimizer.close()
    assert Script(schedule, client, on_local).run(STEPS) == unbroken(schedule)


@pytest.mark.parametrize("name", sorted(SCHEDULES.keys() - {"plateau"}))
def test_a_script_that_is_killed(client, name):
    for stop in 5, 6, 10, 15:
        script = Script(SCHEDULES[name], client)
        script.run(stop)
        script.die()
    assert Script(SCHEDULES[name], client).run(STEPS) == unbroken(SCHEDULES[name])


@pytest.mark.parametrize("name", sorted(SCHEDULES.keys() - {"plateau", "by hand"}))
@pytest.mark.parametrize("joins_at", [1, 3, 7])
@pytest.mark.parametrize("together", [1, 6])
def test_a_late_worker_takes_over(pair, name, joins_at, together, caplog):
    early = Script(SCHEDULES[name], pair[1], workers=None)
    early.run(joins_at)
    late = Script(SCHEDULES[name], pair[0], workers=None)
    each(lambda script: script.run(joins_at + together), [early, late])
    early.die()
    assert late.run(STEPS) == unbroken(SCHEDULES[name])
    assert "not this worker's" not in caplog.text


@pytest.mark.parametrize("name", ["cosine", "one cycle", "sequential", "by epoch", "by hand"])
@pytest.mark.parametrize("saved_at", [0, 1, 3, 12])
def test_the_rate_goes_back_with_a_server_that_crashed(tmp_path, name, saved_at):
    server = Server(f"--state-dir={tmp_path}")
    with gradwire.connect(server.address) as client:
        script = Script(SCHEDULES[name], client)
        script.run(saved_at)
        client.checkpoint("m")
        script.run(15)
        server.kill()
        server = Server(f"--state-dir={tmp_path}", listen=server.address)
        assert script.run(STEPS) == unbroken(SCHEDULES[name])
    server.stop()


@pytest.mark.parametrize("pushed_at", [0, 1, 5])
def test_a_step_that_was_not_counted_does_not_move_the_schedule(client, pushed_at):
    script = Script(SCHEDULES["cosine"], client, workers=None)
    script.run(pushed_at)
    client.push("m", script.model)
    assert (script.run(STEPS), script.count) == (unbroken(SCHEDULES["cosine"]), STEPS + 1)


def test_a_worker_whose_rate_is_overruled_is_told(pair, caplog):
    _, optimizers = zip(*(counter(client, workers=2) for client in pair), strict=True)
    optimizers[1].param_groups[0]["lr"] = 0.5
    for _ in range(2):
        reasons = each(lambda optimizer: optimizer.step().reason, optimizers)
    assert reasons[0] == ""
    assert "the learning rate is 1, not this worker's 0.5, because other workers" in caplog.text


def test_a_script_that_was_edited_follows_its_new_schedule(client):
    Script(lambda o: every(1, lr.CosineAnnealingLR(o, 10)), client).run(10)
    longer = Script(SCHEDULES["cosine"], client)
    longer.run(11)
    assert longer.optimizer.param_groups[0]["lr"] == pytest.approx(0.4218, abs=1e-4)


def test_a_rate_that_the_script_sets_at_every_step_stands(client):
    for stop, rate in (3, 0.25), (4, 1.0):
        script = Script(lambda _: lambda _: None, client)
        script.optimizer.param_groups[0]["lr"] = rate
        script.run(stop)
        assert script.optimizer.param_groups[0]["lr"] == rate
        script.optimizer.close()


@pytest.mark.parametrize("period", [1, 5])
def test_a_scheduler_that_the_script_restores_is_not_moved_again(client, period):
    def schedule(optimizer):
        schedule.made = lr.StepLR(optimizer, 1, 0.8)
        return every(period, schedule.made)

    (first := Script(schedule, client)).run(10)
    saved = first.model.state_dict(), first.optimizer.state_dict(), schedule.made.state_dict()
    first.die()
    second = Script(schedule, client)
    for part, state in zip([second.model, second.optimizer, schedule.made], saved, strict=True):
        part.load_state_dict(state)
    assert second.run(STEPS) == unbroken(schedule)
