"""An optimizer that raises in its step, when the workers step for themselves."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.training import assert_same, each, network, train_on


class Failing(torch.optim.SGD):
    """With `fails` set, it raises once, after it has stepped that many of the parameters."""

    fails = None

    def step(self):
        count, self.fails = self.fails, None
        if count is None:
            return super().step()
        for parameter in self.param_groups[0]["params"][count:]:
            parameter.grad = None
        super().step()
        raise ArithmeticError


class Worker:
    def __init__(self, client, model, **options):
        self.model = copy.deepcopy(model)
        self.local = self.optimizer = Failing(self.model.parameters(), 0.1, momentum=0.9)
        if client:
            self.optimizer = client.optimizer("m", self.model, self.local, timeout=30, **options)

    def train(self, batches):
        train_on(self.model, self.optimizer, batches)

    def fail(self, batch, after):
        self.local.fails = after
        with pytest.raises(ArithmeticError):
            self.train([batch])


@pytest.mark.parametrize("then", ["go on", "restart"])
@pytest.mark.parametrize(("count", "after"), [(1, 0), (2, 0), (2, 1)])
def test_if_it_raises_on_all_workers_the_run_goes_on_as_one_process(connect, count, after, then):
    model, batches = network(), torch.randn(6, 4, 5)
    alone = Worker(None, model)
    workers = [Worker(connect(), model, workers=count) for _ in range(count)]
    each(lambda worker: worker.train(batches[:3]), [alone, *workers])
    each(lambda worker: worker.fail(batches[3], after), [alone, *workers])
    if then == "restart":
        each(lambda worker: worker.optimizer.close(), workers)
        workers = [Worker(connect(), network(), workers=count) for _ in range(count)]
    else:
        assert each(lambda worker: worker.optimizer.step().outcome, workers) == ["stale"] * count
    assert [worker.optimizer.steps for worker in workers] == [3] * count
    each(lambda worker: worker.train(batches[4:]), [alone, *workers])
    for worker in workers:
        assert_same(worker.model, alone.model)


def test_a_team_saves_its_steps_too(pair):
    model, batches = network(), torch.randn(4, 4, 5)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        team = Worker(pair[0], model, process_group=dist.group.WORLD)
        team.train(batches[:3])
        team.fail(batches[3], 0)
        team.optimizer.close()
    finally:
        dist.destroy_process_group()
    assert pair[1].pull("m", into=model).model.steps == 3
    assert_same(model, team.model, rtol=0, atol=0)


@pytest.mark.parametrize("unlucky", range(2))
def test_if_it_raises_on_one_worker_that_one_gets_the_others_step(pair, unlucky):
    model, batches = network(), torch.randn(6, 4, 5)
    alone, workers = Worker(None, model), [Worker(client, model, workers=2) for client in pair]
    each(lambda worker: worker.train(batches[:3]), [alone, *workers])
    failing = workers[unlucky]
    each(
        lambda w: w.fail(batches[3], 1) if w is failing else w.train(batches[3:4]),
        [alone, *workers],
    )
    assert (failing.optimizer.step().outcome, failing.optimizer.steps) == ("stale", 4)
    each(lambda worker: worker.train(batches[4:]), [alone, *workers])
    for worker in workers:
        assert_same(worker.model, alone.model)
