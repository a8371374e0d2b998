"""The server's copy of workers that step for themselves: refreshes, pushes and checkpoints."""

import copy
import gc
import threading

import pytest
import torch
from integration.python.stepping import NADAM, Worker, assert_all_equal, network, train
from support.metrics import scrape
from support.server import Server, eventually
from support.stubs import background
from support.training import assert_same, await_members, each, through_a_file
from torch import nn, optim

import gradwire
from gradwire._torch import server_state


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


def test_a_push_ends_the_round_in_which_a_worker_is_waiting(pair, api):
    worker = Worker(pair[0], network(), workers=2)
    waiting = background(worker.step, torch.randn(4, 5))
    eventually(lambda: api.model_status().HasField("open_round"))
    pair[1].push("m", network())
    assert waiting.result().outcome == "stale"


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


@pytest.mark.parametrize("put_back_by", ["copy", "load"])
def test_weights_that_are_swapped_in_for_a_while_stay_out_of_the_copy(pair, caplog, put_back_by):
    alone, worker = Worker(None, model := network()), Worker(pair[0], model)
    train([worker], alone, 2)
    weight, real = worker.model[0].weight.data, copy.deepcopy(worker.model.state_dict())
    weight.fill_(42)
    joining = background(lambda: Worker(pair[1], network()))
    eventually(lambda: joining.done() or "the copy waits" in caplog.text)
    if put_back_by == "copy":
        weight.copy_(real["0.weight"])
    else:
        worker.model.load_state_dict(real)
    assert_all_equal([worker, joining.result()], alone)


def test_a_swap_during_a_refresh_stays_out_of_the_copy(pair, monkeypatch):
    alone, worker = Worker(None, model := network()), Worker(pair[0], model)
    train([worker], alone, 2)
    restore = server_state.restore

    def swap_first(shards, name, order, retry=True):
        if order.refreshes:
            worker.model[0].weight.data.fill_(42)
        return restore(shards, name, order, retry)

    monkeypatch.setattr(server_state, "restore", swap_first)
    assert_all_equal([Worker(pair[1], network())], alone)


def test_a_script_that_writes_after_every_step_still_refreshes_between_steps(pair):
    worker = Worker(pair[0], network())
    for batch in torch.randn(2, 4, 5):
        worker.step(batch)
        worker.model[0].weight.data.mul_(0.5)
    assert_same(Worker(pair[1], network()).model, worker.model, rtol=0, atol=0)


def test_the_scripts_own_calls_do_not_wait_for_weights_that_it_has_changed(client):
    worker = Worker(client, network())
    worker.step(torch.randn(4, 5))
    worker.model[0].weight.data.fill_(42)
    with pytest.raises(gradwire.ConflictError, match="before you change them"):
        client.checkpoint("m")
    assert client.push("m", worker.model).model.steps == 1
