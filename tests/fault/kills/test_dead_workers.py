"""Three members, and one is killed or frozen before, during or after its upload."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.server import STALL, eventually
from support.stubs import background, seconds

SIZE = 3 * 2**19
MOMENTS = ["before", "during", "after"]


@pytest.fixture
def victim():
    started = []

    def start_victim(api, moment):
        command = [sys.executable, Path(__file__).with_name("victim.py"), api.address, moment]
        started.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        assert process.stdout.readline() == "ready\n"
        if moment == "after":
            eventually(lambda: api.model_status().open_round.arrived == ["victim"])
        return process

    yield start_victim
    for process in started:
        process.kill()
        process.wait()


def strike(process, fault):
    process.send_signal(fault)
    if fault == signal.SIGKILL:
        assert process.wait() == -signal.SIGKILL
    else:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


def gradient(value):
    return {"w": torch.full([SIZE], value)}


def survive(api, process, moment, fault):
    """Runs a round across the fault, and checks it."""
    first = api.start_step(gradient(1.0), "a")
    if moment == "after":
        strike(process, fault)
        second = background(api.step, gradient(3.0), "b")
    else:
        second = api.start_step(gradient(3.0), "b")
        assert api.model_status().open_round.awaited == ["victim"]
        strike(process, fault)
    workers, mean = (["a", "b", "victim"], 4) if moment == "after" else (["a", "b"], 2)
    for reply in (first.result(), second.result()):
        assert (reply.outcome, reply.round.workers) == ("APPLIED", workers)
        assert reply.tensors["w"].unique().tolist() == [-mean]
    return mean


# Once the server has noticed a frozen worker, either kind of round treats it as a killed one.
@pytest.mark.parametrize(
    ("fault", "size"),
    [(signal.SIGKILL, 3), (signal.SIGKILL, 0), (signal.SIGSTOP, 3)],
    ids=["killed-fixed", "killed-elastic", "stopped-fixed"],
)
@pytest.mark.parametrize("moment", MOMENTS)
def test_the_round_closes_long_before_its_timeout(start, victim, moment, fault, size):
    # A kill must be noticed with no help from the keepalive, and neither from the timeout.
    api = start(f"--keepalive={STALL}" if fault == signal.SIGSTOP else "--keepalive=3600")
    api.train(gradient(0.0), round={"size": size, "min_size": 2, "timeout": seconds(3600)})
    members = [api.join("a"), api.join("b")]
    mean = survive(api, victim(api, moment), moment, fault)

    eventually(lambda: api.model_status().members == ["a", "b"])
    members.append(api.join("victim"))
    futures = [background(api.step, gradient(1.0), name) for name in ("a", "b", "victim")]
    for future in futures:
        assert future.result().round.workers == ["a", "b", "victim"]
        assert future.result().tensors["w"].unique().tolist() == [-mean - 1]


@pytest.mark.parametrize("moment", ["before", "during"])
def test_the_timeout_closes_a_round_that_a_frozen_member_holds_up(start, victim, moment):
    api = start("--keepalive=3600")
    api.train(gradient(0.0), round={"size": 3, "min_size": 2, "timeout": seconds(STALL)})
    _members = [api.join("a"), api.join("b")]
    survive(api, victim(api, moment), moment, signal.SIGSTOP)
    assert "victim" in api.model_status().members


def test_a_frozen_upload_cannot_keep_the_rounds_memory(start, victim):
    api = start("--keepalive=3600", f"--idle-timeout={STALL}", "--memory-limit=26MiB")
    api.train(gradient(0.0), round={"size": 2})
    strike(victim(api, "during"), signal.SIGSTOP)
    assert api.round(gradient(1.0), gradient(3.0))[0].tensors["w"].unique().tolist() == [-2]
    eventually(lambda: "--idle-timeout" in api.server.log())
