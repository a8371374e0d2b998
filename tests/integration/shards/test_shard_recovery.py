"""Evictions and rollbacks on shards, which must all go back to the same step."""

import threading

import pytest
from support.server import Server, eventually, run
from support.stubs import background
from support.training import counter, each

import gradwire

SIZE = 8192


@pytest.mark.parametrize("step_on", ["server", "workers"])
def test_a_bad_worker_is_evicted_and_its_steps_are_undone(durable, step_on):
    clients = [durable.connect() for _ in range(3)]
    weights, optimizers = zip(
        *(counter(client, SIZE, workers=3, step_on=step_on) for client in clients), strict=True
    )
    each(lambda optimizer: optimizer.step(), optimizers)
    clients[0].checkpoint("m")
    weights[2]["w"].grad.fill_(1e6)
    each(lambda optimizer: optimizer.step(), optimizers)
    servers = "--server", ",".join(durable.addresses)
    assert run("gradwire", "evict", "m", "c", *servers).stdout == "evicted c from m\n"
    with pytest.raises(gradwire.AccessError, match="evicted"):
        optimizers[2].step()
    assert "back to step 1:" in run("gradwire", "rollback", "m", *servers).stdout
    for outcome in "stale", "applied":
        assert each(lambda optimizer: optimizer.step().outcome, optimizers[:2]) == [outcome] * 2
    assert weights[0]["w"].unique() == weights[1]["w"].unique() == 2


def test_one_damaged_part_changes_no_shard(durable, tmp_path):
    client = durable.connect()
    weight, optimizer = counter(client, SIZE)
    optimizer.step()
    max(tmp_path.glob("2/models/*/0*/weights.safetensors")).write_bytes(b"")
    with pytest.raises(gradwire.NotFoundError, match=r"shard 2: .* is damaged"):
        client.rollback("m")
    failed = run("gradwire", "rollback", "m", "--server", ",".join(durable.addresses))
    assert "is damaged" in failed.stderr
    assert (optimizer.step().applied, weight["w"].unique()) == (True, 2)


def test_timed_checkpoints_fall_on_the_same_steps_and_serve_a_run_in_full_flow(tmp_path):
    flags = [f"--checkpoint-seconds={each}" for each in (0.2, 0.3)]
    servers = [Server(f"--state-dir={tmp_path}/{i}", flag) for i, flag in enumerate(flags)]
    stop, moves = threading.Event(), []

    def work():
        while not stop.is_set():
            before = optimizer.steps
            optimizer.step()
            # Parts of different steps would differ.
            assert weight["w"].unique().tolist() == [optimizer.steps]
            if optimizer.steps <= before:
                moves.append(optimizer.steps)

    try:
        with gradwire.connect([server.address for server in servers]) as client:
            weight, optimizer = counter(client, SIZE)
            worker = background(work)
            try:
                eventually(lambda: worker.done() or len(client.list_checkpoints("m")) >= 3)
                done = client.rollback("m", steps=0)
                eventually(lambda: worker.done() or (moves and optimizer.steps > 2))
            finally:
                stop.set()
                worker.result()
        assert moves[0] == done.model.steps == 0
    finally:
        for server in servers:
            server.stop()


@pytest.mark.parametrize("lost", [0, 3])
@pytest.mark.parametrize("shard", [0, 1])
def test_after_a_shards_crash_all_go_back_to_their_newest_common_checkpoint(durable, shard, lost):
    clients = [durable.connect() for _ in range(3)]
    weights, optimizers = zip(*(counter(c, SIZE, workers=3) for c in clients), strict=True)

    def step():
        return {result.outcome for result in each(lambda one: one.step(), optimizers)}

    for _ in range(2):
        step()
    clients[0].checkpoint("m")
    for _ in range(lost):
        step()
    durable.restart(shard, crash=True)
    with pytest.warns(UserWarning, match=f"shard {shard} .* their checkpoint of step 2"):
        assert step() == {"stale"}
    assert [optimizer.steps for optimizer in optimizers] == [2] * 3
    assert step() == {"applied"}
    for tensors in *weights, clients[0].pull("m").tensors:
        assert tensors["w"].unique().tolist() == [3]


def test_a_worker_that_starts_after_a_shards_crash_gets_no_mix(durable):
    _, optimizer = counter(durable.connect(), SIZE)
    for _ in range(3):
        optimizer.step()
    durable.disconnect()
    durable.restart(2, crash=True)
    with pytest.warns(UserWarning, match="their checkpoint of step 0"):
        weight, optimizer = counter(durable.connect(worker="a"), SIZE)
    assert (optimizer.steps, weight["w"].unique().tolist()) == (0, [0])
