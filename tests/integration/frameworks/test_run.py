"""The rules of `Run`, under a loop that does what a framework does. No framework is imported."""

import contextlib
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.relay import Relay
from support.server import eventually
from torch.utils.data import DataLoader

import gradwire
from gradwire.integrations import Run
from gradwire.integrations._shares import Shares

DATA = torch.arange(24)


class Loop:
    def __init__(self, client, workers=1, name="lm", loader=None, accumulation=1, seed=0):
        self.run = run = Run(name, workers=workers, client=client, start_timeout=0)
        self.module = torch.nn.ParameterList([torch.zeros(())])
        self.optimizer = run.wrap(self.module, torch.optim.Adam(self.module.parameters(), 0.5))
        run.shares = Shares(loader or DataLoader(DATA, 2, True), run, accumulation, None, seed)
        self.batches = iter(run.shares)

    def train(self, batches=None):
        """Returns the weight after that many more batches, or at the end of the epoch."""
        self.run.begin()
        for first in itertools.islice(self.batches, batches):
            batch = torch.cat([first, *self.run.shares.extra])
            if self.run.shares.is_real:
                self.run.accumulation.add(len(batch), 1)
                (self.module[0] - batch).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.module[0].item()


@pytest.fixture
def client(api):
    with gradwire.connect(api.address) as client:
        yield client


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"workers": 2}),
        ({}, {"seed": 1}),
        ({}, {"accumulation": 2}),
        ({}, {"loader": DataLoader(DATA, 3, True)}),
        ({"loader": DATA.split(2)}, {"loader": DATA.flip(0).split(2)}),
    ],
)
def test_a_worker_that_divides_the_data_differently_is_refused(client, first, second):
    (loop := Loop(client, **first)).train(4)
    loop.run.close()
    with pytest.raises(gradwire.ConflictError, match="among 1 workers, and not as this worker"):
        Loop(client, **second).train()
    assert Loop(client, **first).train() == Loop(client, name="calm", **first).train()


def test_a_checkpoint_may_change_how_the_data_is_divided(client):
    (loop := Loop(client)).train(4)
    loop.run.close()
    (loop := Loop(client, seed=1)).run.resume(4)
    loop.train()
    assert client.pull("lm").model.steps == 12


def test_workers_that_start_with_different_seeds_stop_at_the_first_step(api):
    with (
        gradwire.connect(api.address, worker="a") as a,
        gradwire.connect(api.address, worker="b") as b,
        ThreadPoolExecutor() as pool,
    ):
        loops = Loop(a, 2), Loop(b, 2, seed=1)
        for future in [pool.submit(loop.train) for loop in loops]:
            with pytest.raises(gradwire.ConflictError, match="the same `workers`, data, seed"):
                future.result()
        assert [loop.run.steps for loop in loops] == [1, 1]


def test_a_rollback_that_saving_a_checkpoint_reveals(start, tmp_path):
    with gradwire.connect(start(f"--state-dir={tmp_path}").address) as client:
        expected, loop = Loop(client, name="calm").train(), Loop(client)
        loop.train(5)
        client.rollback("lm", steps=0)
        loop.optimizer.state_dict()
        assert loop.train() == expected
        # After the last step, it is too late to repeat any.
        client.rollback("lm", steps=0)
        loop.optimizer.state_dict()
        with pytest.raises(gradwire.ConflictError, match="back to step 0"):
            loop.run.close()
        assert Loop(client).train() == expected


class Link(Relay):
    """A relay that drops all its connections for as long as it is down."""

    def __init__(self, address):
        self._ends, self.is_down = [], False
        super().__init__(address)

    def _pass(self, direction, ends):
        self._ends.append(ends[direction])
        if self.is_down:
            self.go_down()
        super()._pass(direction, ends)

    def go_down(self):
        self.is_down = True
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_a_worker_that_comes_back_leaves_its_rank_to_the_spare(api, client):
    expected = Loop(client, name="calm").train()
    with contextlib.closing(Link(api.address)) as link:
        away = Loop(gradwire.connect(link.address, worker="away", shared_memory=False))
        away.train(2)
        link.go_down()
        (spare := Loop(client)).train(3)
        link.is_down = False
        eventually(lambda: client.worker in away.run._roles._rank.members)
        with pytest.raises(gradwire.ConflictError, match="has rank 0 of run 'lm' too"):
            away.train()
        assert spare.train() == expected
