"""The part of `check` that trains: ADDRESS CONTAINER ENGINE..."""

import copy
import subprocess
import sys
import time

import torch

import gradwire

address, container, *engine = sys.argv[1:]


def start() -> None:
    began = time.monotonic()
    subprocess.run([*engine, "start", container], check=True, capture_output=True)
    while subprocess.run(
        [*engine, "exec", container, "healthcheck"], capture_output=True
    ).returncode:
        assert time.monotonic() - began < 60, "the container never became healthy"
    print(f"healthy after {time.monotonic() - began:.2f} s")


def end(verb: str) -> int:
    subprocess.run([*engine, verb, container], check=True, capture_output=True)
    return int(subprocess.check_output([*engine, "wait", container]))


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, number: int) -> None:
    inputs = torch.randn(32, 8, generator=torch.manual_seed(number))
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()


start()
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
alone = copy.deepcopy(model)
remote = gradwire.connect(address).optimizer("check", model, torch.optim.Adam(model.parameters()))
for verb, exit_code, until in ("stop", 0, 25), ("kill", 137, 53), (None, None, 80):
    while remote.steps < until:
        step(model, remote, remote.steps)
    if verb:
        assert end(verb) == exit_code
        start()
        remote.pull()
        print(f"after `{verb}` at step {until}, the server is at step {remote.steps}")
        assert verb == "kill" or remote.steps == until

local = torch.optim.Adam(alone.parameters())
for number in range(80):
    step(alone, local, number)
torch.testing.assert_close(model.state_dict(), alone.state_dict())
print("the weights equal those of one process that was never interrupted")
