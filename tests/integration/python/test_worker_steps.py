"""Optimizers that each worker steps for itself, against the same optimizer in one process."""

import copy
import gc
import random
import threading

import pytest
import torch
from support.metrics import scrape
from support.server import Server, eventually
from support.stubs import background
from support.training import assert_same, await_members, copies, each, loss_of, through_a_file
from torch import nn, optim

import gradwire


class Tracking(optim.Optimizer):
    """Like some libraries' optimizers, it has no rate, and keeps state of all kinds anywhere."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0, "scale": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["recent"] = [*state.get("recent", [])[-1:], parameter.grad.clone()]
                state.setdefault("kind", "tracking")
                state.setdefault("exact", torch.tensor(1 / 3, dtype=torch.float64))
                assert (state["kind"], state["exact"].item()) == ("tracking", 1 / 3)
                parameter -= group["scale"] / group["count"] * sum(state["recent"])


KINDS = {
    "Muon": lambda parameters: optim.Muon(parameters, 0.02),
    "Adafactor": lambda parameters: optim.Adafactor(parameters, 0.02),
    "NAdam": lambda parameters: optim.NAdam(parameters, 0.02),
    "Adagrad": lambda parameters: optim.Adagrad(parameters, 0.02),
    "subclass": lambda parameters: type("Mine", (optim.AdamW,), {})(parameters, 0.02),
    "Tracking": Tracking,
}
NADAM = KINDS["NAdam"]


def network():
    return nn.Sequential(nn.Linear(5, 7, bias=False), nn.Tanh(), nn.Linear(7, 2, bias=False))


class Worker:
    def __init__(self, client, model, make=NADAM, schedule=False, **options):
        self.model = copy.deepcopy(model)
        self.optimizer = make(self.model.parameters())
        if client:
            options = {"step_on": "workers", "timeout": 60, **options}
            self.optimizer = client.optimizer("m", self.model, self.optimizer, **options)
        self.scheduler = schedule and optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)

    def step(self, batch, **options):
        self.optimizer.zero_grad()
        loss_of(self.model, batch).backward()
        result = self.optimizer.step(**options)
        if self.scheduler:
            self.scheduler.step()
        return result


def train(workers, alone, steps):
    """Every worker gets the same batch, so that the mean has the same bits as one process's."""
    for batch in torch.randn(steps, 4, 5):
        results = each(lambda worker, batch=batch: worker.step(batch), workers)
        alone.step(batch)
    return results


def assert_all_equal(workers, alone):
    for worker in workers:
        assert_same(worker.model, workers[0].model, rtol=0, atol=0)
    assert_same(workers[0].model, alone.model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_late_worker_and_a_restarted_job_go_on_as_one_process(kind, connect):
    model, make, schedule = network(), KINDS[kind], kind != "Tracking"
    alone, first = (Worker(client, model, make, schedule) for client in (None, connect()))
    train([first], alone, 3)
    late = Worker(connect(), network(), make, schedule)
    assert late.optimizer.steps == 3
    results = train([first, late], alone, 3)
    assert [(result.applied, result.workers) for result in results] == [(True, ["a", "b"])] * 2
    assert_all_equal([first, late], alone)
    each(lambda worker: worker.optimizer.close(), [first, late])
    pulled = connect().pull("m", into=model)
    assert (pulled.version, pulled.model.steps) == (first.optimizer.version, 6)
    assert_same(model, alone.model)
    again = Worker(connect(), network(), make, schedule)
    train([again], alone, 2)
    assert_all_equal([again], alone)


def test_the_server_steps_what_it_can(client):
    for name, kind, way in ("a", optim.AdamW, "server"), ("b", optim.NAdam, "workers"):
        optimizer = client.optimizer(name, model := network(), kind(model.parameters()))
        assert (optimizer.step_on, isinstance(optimizer, kind)) == (way, True)
    local = optim.NAdam(model.parameters())
    with pytest.raises(gradwire.UnsupportedError, match=r"not NAdam.*step_on='workers'"):
        client.optimizer("c", model, local, step_on="server")
    with pytest.raises(gradwire.InvalidArgumentError, match="'server', 'workers'"):
        client.optimizer("c", model, local, step_on="worker")
    with pytest.raises(gradwire.UnsupportedError, match="leave out `reply`"):
        client.optimizer("c", model, local, reply="latest")


def test_another_optimizer_needs_replace(connect):
    model = network()
    first = Worker(connect(), model)
    train([first], Worker(None, model), 2)
    first.optimizer.close()
    with pytest.raises(gradwire.ConflictError, match="NAdam on the workers, not by SGD on the ser"):
        Worker(connect(), model, optim.SGD, step_on=None)
    for make, way in (optim.Adamax, "workers"), (optim.Adam, "server"), (optim.NAdam, "workers"):
        await_members(connect())
        alone = Worker(None, first.model, make)
        first = Worker(connect(), model, make, step_on=way, replace=True)
        train([first], alone, 2)
        assert_all_equal([first], alone)
        first.optimizer.close()
    assert [record.number for record in connect().history("m")] == list(range(1, 9))


@pytest.mark.parametrize("overlap", [False, True])
def test_weights_clipping_metrics_and_the_history(pair, overlap):
    model = network()
    alone = Worker(None, model)
    options = {"workers": 2, "clip_norm": 0.1, "max_steps": 3, "overlap": overlap}
    workers, norms = [Worker(client, model, **options) for client in pair], []
    for _ in range(3):
        batches = [torch.randn(3, 5), torch.randn(5, 5)]
        each(lambda w, b: w.step(b, weight=len(b), metrics={"n": len(b)}), workers, batches)
        alone.optimizer.zero_grad()
        loss_of(alone.model, torch.cat(batches)).backward()
        norms.append(nn.utils.clip_grad_norm_(alone.model.parameters(), 0.1).item())
        alone.optimizer.step()
    assert workers[0].step(batches[0]).outcome == "finished"
    assert_all_equal(workers, alone)
    history = pair[0].history("m")
    assert [(each.total_weight, each.metrics) for each in history] == [(8, {"n": 34 / 8})] * 3
    assert [each.gradient_norm for each in history] == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("compression", ["fp16", "int8"])
def test_compression_leaves_the_workers_equal(pair, compression, caplog):
    model = network()
    make = type("Mine", (optim.SGD,), {})
    alone, workers = Worker(None, model, make), []
    workers += [Worker(client, model, make, workers=2, compression=compression) for client in pair]
    train(workers, alone, 5)
    assert_same(workers[0].model, workers[1].model, rtol=0, atol=0)
    assert_same(workers[0].model, alone.model, rtol=0, atol=1e-4)
    assert not torch.equal(workers[0].model[0].weight, alone.model[0].weight)
    assert "differ" not in caplog.text


def test_buffers_unused_parameters_and_a_gradient_that_is_not_finite(pair):
    model = nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2))
    model.unused = nn.Parameter(torch.ones(2))
    workers = [Worker(client, model, workers=2) for client in pair]
    good, bad = torch.randn(4, 5), torch.full((4, 5), torch.nan)
    outcomes = [
        [result.outcome for result in each(Worker.step, workers, batches)]
        for batches in ([good, good + 1], [good, bad], [bad, bad], [good, good])
    ]
    assert outcomes[1:3] == [["applied", "not_finite"], ["not_finite"] * 2]
    assert [worker.optimizer.steps for worker in workers] == [3, 3]
    assert workers[0].model.unused not in workers[0].optimizer.state
    assert_same(workers[0].model, workers[1].model, rtol=0, atol=0)
    assert all(each.isfinite().all() for each in workers[0].model.state_dict().values())


def test_lbfgs_evaluates_its_closure_on_all_workers(pair):
    def run(client, model, batch):
        optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        if client:
            optimizer = client.optimizer("m", model, optimizer, workers=2)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)

    models, batch = copies(network().double(), 3), torch.randn(8, 5).double()
    each(run, [*pair, None], models, [*batch.chunk(2), batch])
    assert_same(models[0], models[1], rtol=0, atol=0)
    assert_same(models[0], models[2])


@pytest.mark.parametrize("missed", [1, 4])
def test_a_worker_that_misses_rounds_catches_up(pair, missed):
    model = network()
    alone = Worker(None, model, schedule=True)
    fast, slow = (Worker(c, model, schedule=True, workers=1) for c in pair)
    train([fast], alone, missed)
    result = slow.step(torch.randn(4, 5))
    assert (result.outcome, slow.optimizer.steps) == ("late" if missed == 1 else "stale", missed)
    train([slow], alone, 1)
    assert_all_equal([slow], alone)


@pytest.mark.parametrize("odd", range(3))
def test_a_worker_that_drifts_is_brought_back(connect, odd, caplog):
    model = network()
    workers = [Worker(connect(), model, workers=3) for _ in range(3)]
    train(workers, Worker(None, model), 2)
    workers[odd].model[0].weight.data[0, 0] += 100
    train(workers, Worker(None, model), 2)
    for worker in workers:
        assert_same(worker.model, workers[0].model, rtol=0, atol=0)
    assert workers[odd].model[0].weight.abs().max() < 2
    assert caplog.text.count("differ from the others'") == 1


def test_unlike_processors_are_brought_together_ever_more_seldom(pair):
    model, loads = network(), []
    workers = [Worker(client, model, workers=2) for client in pair]
    workers[1].model.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    workers[1].optimizer.register_step_post_hook(
        lambda *_: workers[1].model[0].weight.data.mul_(1 + 1e-6)
    )
    train(workers, Worker(None, model), 40)
    assert 3 <= len(loads) <= 6
    assert_same(workers[0].model, workers[1].model, rtol=0, atol=1e-4)


def test_the_copy_follows_the_checkpoint_schedule_and_outlasts_a_crash(connect, tmp_path):
    flags = f"--state-dir={tmp_path}", "--checkpoint-rounds=3"
    server, model = Server(*flags), network()
    alone, worker = Worker(None, model), Worker(client := connect(server.address), model)
    train([worker], alone, 3)
    eventually(lambda: client.status().models[0].saved_version == 4)
    train([worker], alone, 2)
    # A live worker has everything, so the server's crash loses no step.
    server.kill()
    server = Server(*flags, listen=server.address)
    assert train([worker], alone, 2)[0].applied
    await_members(client, "a")
    assert client.checkpoint("m").model.steps == 7
    saved = copy.deepcopy(alone)
    train([worker], alone, 1)
    server.kill()
    client.close()
    server = Server(*flags)
    again = Worker(connect(server.address), network())
    assert again.optimizer.steps == 7
    train([again], saved, 2)
    assert_all_equal([again], saved)
    again.optimizer.close()
    server.stop()


def test_a_worker_that_starts_after_a_crash_gets_the_survivors_state(connect, tmp_path):
    server, model = Server(f"--state-dir={tmp_path}"), network()
    alone = Worker(None, model)
    workers = [Worker(connect(server.address), model, workers=2) for _ in range(2)]
    train(workers, alone, 3)
    server.kill()
    workers[1].optimizer.close()
    server = Server(f"--state-dir={tmp_path}", listen=server.address)
    observer, batch = connect(server.address), torch.randn(4, 5)
    waiting = background(lambda: workers[0].step(batch))
    eventually(lambda: observer.status().models[0].open_round)
    await_members(observer, "a")
    workers[1] = Worker(connect(server.address), network(), workers=2)
    assert (workers[1].step(batch).applied, waiting.result().applied) == (True, True)
    alone.step(batch)
    assert_all_equal(workers, alone)
    each(lambda worker: worker.optimizer.close(), workers)
    server.stop()


def test_a_worker_that_is_stuck_in_an_earlier_step_is_passed_over(pair, connect):
    model = network()
    alone, workers = Worker(None, model), [Worker(c, model, workers=2) for c in pair]

    def interrupt(done, total):
        if interrupt.calls == 1:
            raise KeyboardInterrupt
        interrupt.calls += 1

    interrupt.calls, batch = 0, torch.randn(4, 5)
    other = background(lambda: workers[1].step(batch))
    with pytest.raises(KeyboardInterrupt):
        workers[0].step(batch, progress=interrupt)
    assert other.result().workers == ["a", "b"]
    workers[1].optimizer.close()
    alone.step(batch)
    assert connect().pull("m", into=model).model.steps == 1
    assert_same(model, alone.model)


def test_a_joiner_gets_the_buffers_of_the_last_round(pair):
    first = Worker(pair[0], model := nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2)))
    first.step(torch.randn(4, 5))
    expected = copy.deepcopy(first.model)
    first.model(torch.randn(4, 5))
    assert_same(Worker(pair[1], model).model, expected, rtol=0, atol=0)


def test_a_partial_push_keeps_the_workers_other_tensors(pair):
    alone, worker = Worker(None, model := network()), Worker(pair[0], model)
    train([worker], alone, 3)
    pair[1].push("m", {"2.weight": alone.model[2].weight.data.zero_()}, partial=True)
    assert worker.optimizer.pull()
    train([worker], alone, 2)
    assert_all_equal([worker], alone)


def test_the_run_goes_back_to_the_copy_when_all_its_workers_die(pair, api):
    model = network()
    alone, worker = Worker(None, model), Worker(pair[0], model)
    train([worker], alone, 2)
    second = Worker(pair[1], network())
    second.optimizer.close()
    train([worker], Worker(None, model), 3)
    dead = worker.optimizer.version.number
    pair[0]._shards.close()
    eventually(lambda: not api.model_status().members)
    again = Worker(pair[1], network())
    assert (again.optimizer.steps, again.optimizer.version.number > dead) == (2, True)
    train([again], alone, 2)
    assert_all_equal([again], alone)


def test_a_push_replaces_the_weights_and_keeps_the_state(pair, connect):
    model, pushed = network(), network()
    alone, workers = Worker(None, model), [Worker(c, model, workers=2) for c in pair]
    train(workers, alone, 3)
    assert connect().push("m", pushed).version.number > workers[0].optimizer.version.number
    results = each(Worker.step, workers, torch.randn(2, 4, 5))
    assert [(each.outcome, each.model.steps) for each in results] == [("stale", 3)] * 2
    alone.model.load_state_dict(pushed.state_dict())
    train(workers, alone, 2)
    assert_all_equal(workers, alone)


@pytest.mark.parametrize("order", ["wrap model state", "model state wrap", "wrap state model"])
@pytest.mark.parametrize("run", ["none", "ended", "live"])
def test_a_checkpoint_starts_a_run_unless_others_are_training(connect, order, run):
    model = network()
    alone, first = Worker(None, model), Worker(connect(), model)
    train([first], alone, 2)
    file = through_a_file([first.model.state_dict(), first.optimizer.state_dict()])
    saved = copy.deepcopy(alone)
    train([first], alone, 2)
    if run != "live":
        first.optimizer.close()
        await_members(connect())
    if run == "none":
        connect().delete_model("m")
    worker = Worker(None, network())
    for action in order.split():
        if action == "wrap":
            worker.optimizer = connect().optimizer("m", worker.model, worker.optimizer, timeout=60)
        elif action == "model":
            worker.model.load_state_dict(file[0])
        else:
            worker.optimizer.load_state_dict(file[1])
    workers, expected = ([first, worker], alone) if run == "live" else ([worker], saved)
    assert worker.optimizer.steps == (4 if run == "live" else 2)
    assert train(workers, expected, 2)[-1].applied
    assert_all_equal(workers, expected)


def test_all_workers_roll_back_in_mid_run(pair):
    model = network()
    alone, workers = Worker(None, model), [Worker(c, model, workers=2) for c in pair]
    train(workers, alone, 2)
    file = workers[0].model.state_dict(), workers[0].optimizer.state_dict()
    files = [through_a_file(file) for _ in workers]
    train(workers, Worker(None, model), 2)
    for worker, (weights, state) in zip(workers, files, strict=True):
        worker.model.load_state_dict(weights)
        worker.optimizer.load_state_dict(state)
    assert train(workers, alone, 2)[0].model.steps == 4
    assert_all_equal(workers, alone)


@pytest.mark.parametrize("end", ["best checkpoint", "exception", "dropped", "cycle"])
def test_the_server_gets_the_last_step_however_the_script_ends(pair, end):
    model = network()
    alone, worker = Worker(None, model), Worker(pair[0], model)
    train([worker], alone, 2)
    if end == "best checkpoint":
        worker.model.load_state_dict(model.state_dict())
        worker.optimizer.close()
    elif end == "exception":
        with pytest.raises(ZeroDivisionError), worker.optimizer:
            raise ZeroDivisionError
    worker.itself = worker if end == "cycle" else None
    del worker
    eventually(lambda: gc.collect() >= 0 and pair[1].list_models()[0].steps == 2)
    pair[1].pull("m", into=model)
    assert_same(model, alone.model)


def test_a_refresh_leaves_out_the_frozen_base(start, connect):
    api = start("--http-listen=127.0.0.1:0")
    model = nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 100_000).requires_grad_(False))
    worker = Worker(connect(api.address), model, lambda p: NADAM(list(p)[:2]))
    before = scrape(api.server)["received_bytes_total"]
    worker.step(torch.randn(4, 5))
    worker.optimizer.close()
    assert scrape(api.server)["received_bytes_total"] - before < 10_000
    connect(api.address).pull("m", into=model)
    assert_same(model, worker.model, rtol=0, atol=0)


def test_state_that_would_need_a_pickle_is_named(client):
    class Projecting(optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["projector"] = threading.Event()

    worker = Worker(client, network(), Projecting)
    with pytest.raises(gradwire.UnsupportedError, match="Event at 'state/0/projector'"):
        worker.step(torch.randn(4, 5))


def test_local_steps_with_any_outer_optimizer(connect):
    def join(model):
        return model, connect().local_steps("m", model, NADAM(model.parameters()))

    def move(model, by):
        for parameter in model.parameters():
            parameter.data -= by

    alone = Worker(None, network())
    workers = [join(copy.deepcopy(alone.model))]
    for number in range(4):
        moves = [0.1 * (number + 1), -0.5][: 1 + (number >= 2)]
        move(workers[0][0], moves[0])
        if number == 2:
            # It gets the weights of the last sync, although the first worker has moved on.
            workers.append(join(network()))
        for (model, _), by in zip(workers[1:], moves[1:], strict=True):
            move(model, by)
        each(lambda worker: worker[1].sync(), workers)
        for parameter in alone.model.parameters():
            parameter.grad = torch.full_like(parameter, sum(moves) / len(moves))
        alone.optimizer.step()
    assert (workers[1][1].step_on, workers[1][1].steps) == ("workers", 4)
    assert_same(workers[0][0], workers[1][0], rtol=0, atol=0)
    assert_same(workers[0][0], alone.model)


@pytest.mark.parametrize("waiting_in", [0, 1])
@pytest.mark.parametrize("kind", [optim.Muon, optim.SGD])
def test_two_optimizers_take_in_a_worker_whichever_round_waits(pair, api, kind, waiting_in):
    def join(client):
        model = nn.Linear(5, 2)
        parts = {"a": kind([model.weight]), "b": optim.AdamW([model.bias])}
        return model, [client.optimizer(k, model, v, timeout=60) for k, v in parts.items()]

    def run(model, optimizers, until, first=0):
        while optimizers[1].steps < until:
            loss_of(model, torch.randn(4, 5)).backward()
            for optimizer in optimizers[first:]:
                optimizer.step()
            first = 0

    run(*(early := join(pair[0])), 3)
    for optimizer in early[1][:waiting_in]:
        optimizer.step()
    late = join(pair[1])
    running = background(lambda: run(*early, 8, waiting_in))
    eventually(lambda: any(part.model.HasField("open_round") for part in api.status()))
    run(*late, 8)
    running.result()
    assert [optimizer.steps for optimizer in early[1] + late[1]] == [8] * 4
    assert_same(early[0], late[0], rtol=0, atol=0)
    assert pair[0].history("b")[-1].total_weight == 2


@pytest.mark.parametrize("seed", range(3))
def test_workers_that_come_and_go_at_random_equal_one_process(connect, seed):
    draw, model, batches = random.Random(seed), network(), torch.randn(40, 4, 5)
    alone = Worker(None, model, schedule=True)
    for batch in batches:
        alone.step(batch)

    def live(name, lives):
        for steps in lives:
            worker = Worker(client := connect(worker=name), model, schedule=True)
            end = min(worker.optimizer.steps + steps, len(batches))
            while worker.optimizer.steps < end:
                worker.step(batches[worker.optimizer.steps])
            client.close()
        return worker

    lives = [[*(draw.randrange(1, 6) for _ in range(4)), 40] for _ in range(3)]
    for worker in each(live, "xyz", lives):
        assert_same(worker.model, alone.model)
