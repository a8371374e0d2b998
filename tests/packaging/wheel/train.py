"""Trains with two workers on the installed package's server, and compares with torch.optim.

It prints what the server has loaded, as JSON. The tests run it in other environments.
"""

import copy
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import gradwire

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True},
    "Adam": {"lr": 0.01, "amsgrad": True},
    "AdamW": {"lr": 0.01},
    "RMSprop": {"lr": 0.01, "centered": True},
    "Adagrad": {"lr": 0.1},
}


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
    return model.state_dict(), optimizer.state_dict()["state"]


def compare(address, name):
    start = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))
    batches = torch.randn(10, 2, 4, 5)

    def fresh():
        model = copy.deepcopy(start)
        return model, getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name])

    def work(rank):
        model, local = fresh()
        with gradwire.connect(address, worker=f"worker-{rank}") as client:
            assert client.transport == "native"
            with client.optimizer(name, model, local, workers=2) as optimizer:
                return train(model, optimizer, batches[:, rank])

    expected = train(*fresh(), batches)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(work, range(2)):
            torch.testing.assert_close(result, expected)


if __name__ == "__main__":
    assert gradwire.__file__.startswith(sys.prefix), gradwire.__file__
    torch.manual_seed(0)
    with gradwire.serve(log_level="info", log_file="server.log") as server:
        for name in OPTIMIZERS:
            compare(server.address, name)
        maps = Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
    loaded = {line.split(maxsplit=5)[-1] for line in maps if ".so" in line}
    print(json.dumps({"torch": torch.__version__, "loaded": sorted(loaded)}))
