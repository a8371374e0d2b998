"""The manual's Python blocks."""

import types
from pathlib import Path

import pytest
import torch
from integration.docs.blocks.running import replaced, runs, shell
from support.training import assert_same, each, loss_of, network

import gradwire


class Worker:
    """The names that the Python examples take for granted."""

    def __init__(self):
        self.gradwire, self.torch = gradwire, torch
        self.model, self.criterion = network(), torch.nn.MSELoss()
        self.adamw = torch.optim.AdamW(self.model.parameters())
        self.batch, self.targets = torch.randn(3, 5), torch.randn(3, 2)

    def run(self, block):
        exec(block, vars(self))


@pytest.fixture
def workers():
    four = [Worker() for _ in range(4)]
    yield four
    for worker in four:
        for name in vars(worker).keys() & {"optimizer", "client"}:
            getattr(worker, name).close()


def run_on_all(workers, block):
    each(lambda worker: worker.run(block), workers)


def assert_stepped_together(workers):
    for worker in workers:
        assert worker.optimizer.steps == 1
        assert_same(worker.model, workers[0].model, rtol=0, atol=0)


@runs("README.md", "gradwire.connect")
def test_the_readmes_worker(api, workers, blocks):
    run_on_all(workers, replaced(blocks[0], {"127.0.0.1:50051": api.address}))
    assert_stepped_together(workers)


@runs("docs/python.md", "gradwire.serve")
def test_a_server_from_a_script(blocks):
    (worker := Worker()).run(blocks[0] + "    limit = client.status().host_memory.limit_bytes")
    worker.client.close()
    assert (worker.limit, Path("state/gradwire.json").exists()) == (2 << 30, True)


@runs("docs/python.md", "worker=", "optimizer.step", "outer.sync", "all_reduce", "client.pull")
def test_the_python_page(api, workers, blocks):
    connecting, training, local_steps, all_reduce, weights = blocks
    for rank, worker in enumerate(workers):
        worker.run(replaced(connecting, {"host:50051": api.address, "worker-0": f"worker-{rank}"}))
        worker.examples, worker.tensor = 10, torch.tensor(float(rank))
        worker.gradients = {"w": torch.tensor(2.0 * rank)}
    first = workers[0]
    run_on_all(workers, training)
    assert_stepped_together(workers)
    assert (first.result.applied, list(first.result.round.metrics)) == (True, ["loss"])
    run_on_all(workers, local_steps)
    assert api.history("lm")[0].total_weight == 40
    run_on_all(workers, all_reduce)
    assert (first.mean, first.gradients) == ({"a": 1.5}, {"w": 3})
    first.run(replaced(weights, {"wait=5": "wait=0.05"}))
    assert (first.pushed.accepted, first.snapshot) == (True, None)


@runs("docs/slow-links.md", "fragments=4")
def test_the_slow_links_page(blocks):
    with gradwire.connect() as client:
        if client.transport != "native":
            pytest.skip("topk needs the native transport")
        worker = Worker()
        worker.client, worker.model, worker.loss_of = client, network(), loss_of
        worker.inner = torch.optim.SGD(worker.model.parameters(), 0.1)
        worker.batches = [torch.ones(1, 5)] * 40
        before = loss_of(worker.model, worker.batches[0])
        worker.run(blocks[0])
        assert (worker.outer.steps, worker.outer.last_result.applied) == (8, True)
        assert loss_of(worker.model, worker.batches[0]) < before / 10
        torch.testing.assert_close(client.pull("lm").tensors, dict(worker.model.state_dict()))


@runs("docs/samplers.md", "delta=True", "client.subscribe", "client.watch", "load_weights")
def test_the_samplers_page(blocks):
    pushing, subscribing, watching, streaming = blocks
    with gradwire.connect() as client:
        worker, versions, loaded = Worker(), [], {}
        worker.client, worker.sampler, worker.batches = client, network().bfloat16(), range(2)
        worker.generate = lambda *given: versions.append(given[-1].number)
        worker.engine = types.SimpleNamespace(load_weights=loaded.update)
        worker.run(pushing + subscribing + watching + "        break\n" + streaming)
    assert (versions, worker.held.number) == ([1, 1], 1)
    assert_same(worker.sampler, worker.model.bfloat16(), rtol=0, atol=0)
    torch.testing.assert_close(loaded, dict(worker.model.state_dict()), rtol=0, atol=0)


@runs("docs/optimizers.md", "Adafactor")
def test_any_optimizer(workers, blocks):
    run_on_all(workers, "client = gradwire.connect()\n" + blocks[0])
    run_on_all(workers, "criterion(model(batch), targets).backward(); optimizer.step()")
    assert_stepped_together(workers)


@runs("docs/shards.md", "gradwire.connect")
def test_the_shards_page(api, start, workers, blocks):
    second = start()
    addresses = {"ps-0:50051": api.address, "ps-1:50051": second.address}
    run_on_all(workers, replaced(blocks[0], addresses))
    run_on_all(workers, "criterion(model(batch), targets).backward(); optimizer.step()")
    assert_stepped_together(workers)
    assert api.version("resnet@0of2") == second.version("resnet@1of2") == 2


@runs("docs/data.md", "queue.drain", "replay.sample", "replay.writer")
def test_the_data_page(blocks):
    with gradwire.connect() as client:
        names = {
            "client": client,
            "obs": torch.ones(4),
            "obs_rows": torch.ones(1000, 4),
            "reward": 1.0,
            "reward_rows": [1.0] * 1000,
            "version": gradwire.Version(1),
            "train": lambda *_: torch.ones(256),
        }
        exec("".join(blocks), names)
        assert [(t.added, t.removed) for t in client.list_tables()] == [(1, 1), (1001, 0)]


@runs("docs/data.md", "group_size=", "add_fields", "gradwire.collate")
def test_the_data_pages_groups(blocks):
    trained = []
    with gradwire.connect() as client:
        names = {
            "gradwire": gradwire,
            "client": client,
            "completions": [[5, 6], [7]],
            "version": gradwire.Version(1),
            "score": sum,
            "pad_id": 9,
            "train": lambda *batch: trained.extend(each.tolist() for each in batch),
        }
        exec("".join(blocks), names)
        assert len(names["rollouts"]) == 0
    assert trained == [[[5, 6], [7, 9]], [[True, True], [True, False]], [11, 7]]


@runs("docs/bad-workers.md", "trimmed_mean", "gradwire history")
def test_the_bad_workers_page(workers, blocks):
    workers[2].targets *= 1e6
    run_on_all(workers, "client = gradwire.connect()\n" + blocks[0])
    run_on_all(workers, "criterion(model(batch), targets).backward(); optimizer.step()")
    assert_stepped_together(workers)
    assert max(each.abs().max() for each in workers[0].model.parameters()) < 1
    assert f"{workers[2].client.worker} (norm" in shell(blocks[1])
