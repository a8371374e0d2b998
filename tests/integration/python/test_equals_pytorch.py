"""Random models, optimizers, schedules and mishaps end where one unbroken PyTorch process does."""

import copy
import itertools
import os
import random

import pytest
import torch
from support.server import eventually
from support.training import each, through_a_file
from torch import nn, optim
from torch.optim import lr_scheduler as lr

pytestmark = pytest.mark.one_transport

STEPS = 14
SEEDS = range(int(os.environ.get("GRADWIRE_TEST_SEEDS", 40)))
FEATURES = ["tied", "frozen", "unused", "sometimes", "buffers", "teacher", "clamp", "rows"]
OPTIMIZERS = [
    lambda groups: optim.SGD(groups, 0.1),
    lambda groups: optim.SGD(groups, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    lambda groups: optim.Adam(groups, 0.03, amsgrad=True, weight_decay=0.01),
    lambda groups: optim.AdamW(groups, 0.03),
    lambda groups: optim.RMSprop(groups, 0.01, momentum=0.5, centered=True),
    lambda groups: optim.Adagrad(groups, 0.1, lr_decay=0.1, initial_accumulator_value=0.1),
]
# Each with the number of steps between two of its own.
SCHEDULES = [
    (lambda o: lr.LambdaLR(o, lambda _: 1), 1),
    (lambda o: lr.CosineAnnealingLR(o, STEPS), 1),
    (lambda o: lr.OneCycleLR(o, 0.05, total_steps=STEPS + 1, cycle_momentum=False), 1),
    (lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.8)], [5]), 1),
    (lambda o: lr.StepLR(o, 2, 0.5), 2),
]


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.first, self.second, self.side = (nn.Linear(4, 4) for _ in range(3))
        self.table = nn.Embedding(9, 4, max_norm=0.7 if "rows" in features else None)
        if "tied" in features:
            self.second.weight = self.first.weight
        if "frozen" in features:
            self.first.bias.requires_grad_(False)
        if "unused" in features:
            self.unused = nn.Linear(2, 2)
        if "teacher" in features:
            self.teacher = copy.deepcopy(self.side).requires_grad_(False)
        if "buffers" in features:
            self.register_buffer("mean", torch.zeros(4))
            self.register_buffer("calls", torch.tensor(0))
        self.double()

    def forward(self, batch, step):
        hidden = self.first(batch) + self.table(batch[:, 0].mul(7).long() % 9)
        if "buffers" in self.features:
            hidden = hidden - self.mean + self.calls / STEPS
            self.mean = self.mean.lerp(batch.mean(0), 0.3)
            self.calls += 1
        output = self.second(hidden.tanh())
        if step % 3 or "sometimes" not in self.features:
            output = output + self.side(batch)
        return output - (self.teacher(batch.flip(1)) if "teacher" in self.features else 1)

    def after_step(self):
        if "teacher" in self.features:
            for slow, fast in zip(self.teacher.parameters(), self.side.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.3)
        if "clamp" in self.features:
            self.second.bias.data.clamp_(-0.01, 0.01)


class Script:
    """What a user's program builds, with weights from `seed`."""

    def __init__(self, plan, seed, client=None, saved=None, order=("wrap",)):
        torch.manual_seed(seed)
        self.client, self.model, self.period = client, Model(plan["features"]), plan["period"]
        parameters = list(self.model.parameters())
        groups = [{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.02}]
        self.optimizer = plan["optimizer"](groups)
        self.scheduler = plan["schedule"](self.optimizer)
        for action in order if client else ():
            if action == "wrap":
                self.optimizer = client.optimizer("m", self.model, self.optimizer, timeout=60)
            else:
                getattr(self, action).load_state_dict(copy.deepcopy(saved[action]))
        if saved:
            self.scheduler.load_state_dict(copy.deepcopy(saved["scheduler"]))

    def step(self, batch, step):
        self.optimizer.zero_grad()
        self.model(batch, step).square().mean().backward()
        result = self.optimizer.step(**({"weight": len(batch)} if self.client else {}))
        if (step + 1) % self.period == 0:
            self.scheduler.step()
        self.model.after_step()
        return result

    def save(self):
        parts = "model", "optimizer", "scheduler"
        return through_a_file({part: getattr(self, part).state_dict() for part in parts})


class Job:
    def __init__(self, plan, connect, draw):
        self.plan, self.connect, self.draw = plan, connect, draw
        self.happened = []
        self.names = map("w{}".format, itertools.count())
        self.observer = connect()
        self.workers = self.start(draw.randint(1, 3), seeds=[0] * 3)
        self.step, self.file = 0, None
        # By then the server has seen the script's writes, and how often it steps its scheduler.
        self.known_from = 3

    def start(self, count, saved=None, seeds=None):
        order = self.draw.sample(["wrap", "model", "optimizer"], 3) if saved else ["wrap"]
        if saved and not saved["optimizer"]["state"]:
            # Loaded before the wrap, an empty state cannot be told from none.
            order.sort(key="optimizer".__eq__)
        self.happened.append((count, order))
        return [
            Script(
                self.plan,
                seed,
                self.connect(worker=next(self.names)),
                saved,
                order,
            )
            for seed in (seeds or self.draw.sample(range(1, 99), 3))[:count]
        ]

    def end(self, leaving, killed=False):
        for script in leaving:
            (script.optimizer._trainee.membership if killed else script.optimizer).close()
            script.client.close()
        self.workers = [script for script in self.workers if script not in leaving]
        eventually(lambda: len(self.observer.status().models[0].members) == len(self.workers))

    def take_step(self, batch):
        shares = batch.tensor_split(len(self.workers))
        results = each(lambda script, share: script.step(share, self.step), self.workers, shares)
        assert [result.outcome for result in results] == ["applied"] * len(results), str(
            self.happened
        )
        self.step += 1

    def save(self):
        self.file = self.step, self.draw.choice(self.workers).save()

    def run_again(self):
        self.end(self.workers)
        self.workers = self.start(self.draw.randint(1, 3))

    def restart_from_the_file(self):
        self.end(self.workers, killed=True)
        if self.draw.random() < 0.3:
            self.observer.delete_model("m")
            self.known_from = self.file[0] + 2
        self.step = self.file[0]
        self.workers = self.start(self.draw.randint(1, 3), self.file[1])

    def join_late(self):
        self.workers += self.start(1, self.draw.choice([None, self.file and self.file[1]]))

    def restart_one(self):
        if len(self.workers) > 1:
            self.end([self.draw.choice(self.workers)], killed=True)
            self.join_late()

    def lose_one(self):
        if len(self.workers) > 1:
            self.end(self.workers[:1], killed=self.draw.random() < 0.5)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_with_mishaps_equals_an_unbroken_one(connect, seed):
    draw = random.Random(seed)
    schedule, period = draw.choice(SCHEDULES)
    features = {each for each in FEATURES if draw.random() < 0.5}
    plan = {
        "features": features,
        "optimizer": draw.choice(OPTIMIZERS),
        "schedule": schedule,
        "period": period,
    }
    data = torch.randn(STEPS, 12, 4, dtype=torch.float64)
    alone = Script(plan, seed=0)
    for step, batch in enumerate(data):
        alone.step(batch, step)

    job = Job(plan, connect, draw)
    while job.step < STEPS:
        job.take_step(data[job.step])
        if job.known_from <= job.step < STEPS and len(job.happened) < 16 and draw.random() < 0.6:
            events = [job.save, job.run_again, job.join_late, job.restart_one, job.lose_one]
            event = draw.choice(events + [job.restart_from_the_file] * 2 * bool(job.file))
            job.happened.append((job.step, event.__name__))
            event()
    for script in job.workers:
        torch.testing.assert_close(
            script.model.state_dict(),
            alone.model.state_dict(),
            rtol=1e-6,
            atol=1e-8,
            msg=lambda text: f"{features}, {job.happened}: {text}",
        )
