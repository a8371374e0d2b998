"""With overlap, a worker process is killed at every boundary between slices."""

import subprocess
import sys

import pytest
import torch
from support.metrics import scrape
from support.server import eventually
from support.stubs import background
from support.training import each

import gradwire

SLICE, SLICES = 65536, 6
VICTIM = """
import struct, sys, threading, grpc
from gradwire.v1 import reduce_pb2 as pb, reduce_pb2_grpc

def upload(slice_elements, slices, delivered):
    specs = [{"name": "w", "dtype": "DATA_TYPE_FLOAT32", "shape": [slices * slice_elements]}]
    header = {"model": "m", "contributor": {"worker": "victim"}}
    yield pb.StepRequest(header=header, chunk={"tensors": specs})
    for _ in range(delivered):
        yield pb.StepRequest(chunk={"data": struct.pack("<f", 9) * slice_elements})
    threading.Event().wait()

channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
stub = reduce_pb2_grpc.ReduceStub(channel)
membership = stub.Join(pb.JoinRequest(model="m", worker="victim"))
next(membership)
list(stub.Step(upload(*map(int, sys.argv[2:]))))
"""


@pytest.mark.parametrize("delivered", range(SLICES + 1))
def test_the_survivors_finish_and_hold_the_same_bits(start, delivered):
    api = start("--device=cpu", "--http-listen=127.0.0.1:0")
    models = [torch.nn.ParameterDict({"w": torch.zeros(SLICES * SLICE)}) for _ in range(2)]
    optimizers = []
    for worker, model, value in zip("ab", models, (1.0, 2.0), strict=True):
        model["w"].grad = torch.full_like(model["w"], value)
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        client = gradwire.connect(api.address, worker=worker)
        optimizers.append(client.optimizer("m", model, sgd, workers=3, min_workers=2, overlap=True))
    expected = scrape(api.server)["received_bytes_total"] + 4 * SLICE * (2 * SLICES + delivered)
    numbers = map(str, (SLICE, SLICES, delivered))
    with subprocess.Popen([sys.executable, "-c", VICTIM, api.address, *numbers]) as victim:
        try:
            eventually(lambda: "victim" in api.model_status().members)
            if delivered:
                eventually(lambda: api.model_status().open_round.arrived == ["victim"])
            steps = [background(optimizer.step) for optimizer in optimizers]
            eventually(lambda: scrape(api.server)["received_bytes_total"] == expected)
            eventually(
                lambda: steps[0].done() or api.model_status().open_round.arrived == ["a", "b"]
            )
        finally:
            victim.kill()
    results = [step.result() for step in steps]
    assert all(result.applied for result in results)
    assert results[0].round.partial_workers == (["victim"] if 0 < delivered < SLICES else [])
    means = torch.tensor([4.0] * delivered + [1.5] * (SLICES - delivered)).repeat_interleave(SLICE)
    assert all(torch.equal(model["w"], -means) for model in models)
    assert all(result.applied for result in each(lambda optimizer: optimizer.step(), optimizers))
    assert all(torch.equal(model["w"], -means - 1.5) for model in models)
