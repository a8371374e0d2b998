"""Faults that parameter servers are known for, where several features meet."""

import math
import os

import torch
from support.bundles import chunks, same_bits, spec, unpack
from support.server import eventually
from support.stubs import TIMEOUT, Stream, refused, sgd
from support.tables import queue
from support.training import each

import gradwire
from gradwire.v1 import data_pb2, reduce_pb2, tensor_pb2

THREE_CHUNKS = 3 * 2**19
ADAM = reduce_pb2.ParameterGroup(all_remaining=True, learning_rate=0.1, adam={"beta1": 0.5})


def filled(value):
    return {"w": torch.full([THREE_CHUNKS], float(value))}


def test_a_nan_leaves_everyone_the_exact_mean_and_adam_a_finite_state(api):
    spoiled = filled(1)
    spoiled["w"][-1] = math.nan
    for name, group in {"sgd": sgd(), "adam": ADAM}.items():
        api.train(filled(0), group, model=name, round={"size": 3})
    for reply in api.round(filled(1), filled(3), spoiled, model="sgd"):
        assert same_bits(reply.tensors["w"], filled(-2)["w"])
    api.round(filled(1), filled(3), spoiled, model="adam")
    request = reduce_pb2.GetOptimizerStateRequest(model="adam")
    state = unpack([part.chunk for part in api.reduce.GetOptimizerState(request, TIMEOUT)])
    assert state["exp_avg/w"].unique().tolist() == [1]
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_a_size_that_cannot_fit_allocates_nothing(start):
    api = start("--memory-limit=1GiB")
    api.train({"w": [0.0]})
    before = api.memory()
    for elements in 2**29, 2**38:
        first = tensor_pb2.TensorChunk(tensors=[spec("w", elements)], data=bytes(4))
        with refused("RESOURCE_EXHAUSTED", "TOO_LARGE"):
            api.push_chunks([first])
        with refused("INVALID_ARGUMENT", "TENSOR_MISMATCH"):
            api.step(None, pieces=[first])
    eventually(lambda: api.memory().reserved_bytes <= before.reserved_bytes)
    assert api.memory().peak_resident_bytes - before.peak_resident_bytes < 2**26


def test_a_worker_restarted_at_step_500_with_a_new_scheduler_leaves_the_rate_alone(api):
    def worker(client):
        model = torch.nn.ParameterList([torch.zeros(1)])
        model[0].grad = torch.ones(1)
        optimizer = client.optimizer("m", model, torch.optim.SGD(model.parameters(), 1))
        return model[0], optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 250, gamma=0.5)

    def step(worker):
        _, optimizer, scheduler = worker
        result = optimizer.step()
        scheduler.step()
        return result.workers

    with (
        gradwire.connect(api.address, worker="a") as a,
        gradwire.connect(api.address, worker="b") as b,
    ):
        earlier, steady = worker(a), worker(b)
        each(lambda one: [step(one) for _ in range(500)], [earlier, steady])
        earlier[1].close()
        restarted = worker(a)
        assert (restarted[0].item(), restarted[1].param_groups[0]["lr"]) == (-375, 1)
        assert each(step, [restarted, steady]) == [["a", "b"]] * 2
        assert restarted[0].item() == steady[0].item() == -375.25


def test_half_an_upload_at_a_stop_leaves_no_trace_in_adam(start, tmp_path):
    def train(api, model, steps):
        return [api.step(filled(step % 3 - 1), model=model) for step in steps][-1].tensors["w"]

    api = start(f"--state-dir={tmp_path}")
    for name in "m", "straight":
        api.train(filled(0), ADAM, model=name)
    expected = train(api, "straight", range(10))
    train(api, "m", range(5))
    waiting = data_pb2.DrainRequest(header={"table": "q", "wait": {"seconds": 60}})
    drain = Stream(queue(api).stub.Drain).send(waiting)
    half = Stream(api.reduce.Step).send(*api.step_requests(None, pieces=chunks(filled(9))[:2]))
    api.await_calls(2)
    api.server.stop()
    for stream in drain, half:
        with refused("UNAVAILABLE", "SHUTTING_DOWN"):
            list(stream.call)
        stream.close()
    assert same_bits(train(start(f"--state-dir={tmp_path}"), "m", range(5, 10)), expected)


def test_threads_follow_the_processors_allowed_and_not_the_hosts(start):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        # What the libraries under LibTorch would choose on a large host.
        api = start(env={"OMP_NUM_THREADS": "256", "MKL_NUM_THREADS": "256"})
    finally:
        os.sched_setaffinity(0, allowed)
    tasks = f"/proc/{api.server.process.pid}/task"
    before = len(os.listdir(tasks))
    api.train(filled(0), ADAM, clip_norm=1)
    assert api.step(filled(1)).outcome == "APPLIED"
    assert api.status()[0].server.threads == 1
    assert len(os.listdir(tasks)) - before < 64
