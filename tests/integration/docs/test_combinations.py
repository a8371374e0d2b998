"""Each cell of the manual's table of what combines with what is a test."""

import re
import threading

import pytest
import torch
import torch.distributed as dist
from integration.docs.manual import PAGES
from support.devices import best_device
from support.server import Server
from support.training import each
from torch import nn, optim

import gradwire

WORKERS, STEPS = 3, 2
# The keywords that turn each feature on. The bounds are too wide to change the result.
FEATURES = {
    "shards": {},
    "a team": {},
    "sparse gradients": {},
    'step_on="workers"': {"step_on": "workers"},
    'reply="latest"': {"reply": "latest"},
    "overlap": {"overlap": True},
    "sum": {"sum": True},
    "clip_norm": {"clip_norm": 1e3},
    "fp16, bf16, int8": {"compression": "int8"},
    "topk": {"compression": "topk"},
    "median, trimmed_mean": {"combine": "trimmed_mean"},
    "max_norm": {"max_norm": 1e3},
    "fragments": {"fragments": 2},
    "delay": {"delay": 1},
}


def cells():
    """Yields each pair of features, with the words of its refusal or None."""
    rows = [
        [re.sub(r"[`\[]|\]\(.*", "", cell.strip()) for cell in line.strip("|").split("|")]
        for line in PAGES["docs/combinations.md"].splitlines()
        if re.match(r"\| \w+ \| ", line)
    ]
    names = [row[1] for row in rows if row[0].isupper()]
    assert names == list(FEATURES)
    refusals = {row[0]: row[1] for row in rows if row[0].isdigit()}
    for number, (_, name, *marks) in enumerate(rows[: len(names)]):
        for other, mark in zip(names[:number], marks[:number], strict=True):
            if mark != "·":
                yield pytest.param(
                    {name, other}, None if mark == "✓" else refusals[mark], id=f"{other} + {name}"
                )


@pytest.fixture(scope="module")
def addresses():
    servers = [Server(), Server()]
    yield [server.address for server in servers]
    for server in servers:
        server.stop()


@pytest.fixture
def world(features):
    if "a team" in features:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    if "a team" in features:
        dist.destroy_process_group()


class Model(nn.Module):
    """Its gradient is -1 in two rows and a few elements, which every compression can carry."""

    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(512, 4), freeze=False, sparse=sparse)
        self.vector = nn.Parameter(torch.zeros(2048))
        self.to(best_device())

    def forward(self):
        rows = torch.tensor([3, 400], device=self.vector.device)
        return -self.table(rows).sum() - self.vector[::100].sum()


def train(model, wrapper, weight, in_step):
    inner = optim.SGD(model.parameters(), 1)
    for _ in range(STEPS):
        model.zero_grad()
        model().backward()
        if hasattr(wrapper, "sync"):
            inner.step()
            inner.zero_grad()
            for _ in range(2):
                wrapper.sync(weight=weight)
                inner.step()
        else:
            wrapper.step(weight=weight)
        in_step.wait()
    wrapper.pull()
    return model.state_dict()


@pytest.mark.parametrize(("features", "refusal"), list(cells()))
def test_a_pair_trains_as_one_process_does_or_is_refused_at_once(
    addresses, world, features, refusal, request
):
    options = {key: value for name in features for key, value in FEATURES[name].items()}
    method = "local_steps" if features & {"fragments", "delay"} else "optimizer"
    name, in_step = f"m{abs(hash(request.node.name))}", threading.Barrier(WORKERS, timeout=60)

    def work(rank):
        model = Model(sparse="sparse gradients" in features)
        own = {"process_group": world if rank == 0 else None, "workers": WORKERS, "timeout": 30}
        with gradwire.connect(addresses[: 1 + ("shards" in features)], worker=f"w{rank}") as client:
            if "topk" in features and client.transport != "native":
                pytest.skip("topk needs the native transport")
            local = optim.SGD(model.parameters(), 1)
            wrapper = getattr(client, method)(name, model, local, **own, **options)
            assert not refusal
            in_step.wait()
            return train(model, wrapper, 1 / WORKERS, in_step)

    if refusal:
        with pytest.raises(gradwire.Error, match=re.escape(refusal)):
            work(0)
        return
    alone = Model(sparse=False)
    alone().backward()
    expected = {key: -STEPS * value.grad for key, value in alone.named_parameters()}
    for found in each(work, range(WORKERS)):
        torch.testing.assert_close(found, expected)
