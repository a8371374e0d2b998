"""Runs each worker in a fork of one process that has imported the frameworks, which is slow.

Threads would not do, because the frameworks keep their state in globals.
"""

import contextlib
import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import torch
from support.server import ROOT, eventually

ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT / 'tests'}{os.pathsep}{ROOT / 'client/python'}",
    "OMP_NUM_THREADS": "1",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # The frameworks look for a GPU as they are imported, which would spoil CUDA for the forks.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class Worker:
    def __init__(self, folder):
        self.folder = folder

    def result(self):
        """Waits for the script to end, and returns what it returned."""
        eventually((self.folder / "ended").exists, seconds=300)
        assert (self.folder / "result").exists(), (self.folder / "log").read_text()
        return torch.load(self.folder / "result")

    def failure(self):
        """Waits for the script to raise, and returns its output."""
        eventually((self.folder / "ended").exists, seconds=300)
        assert not (self.folder / "result").exists()
        return (self.folder / "log").read_text()


@contextlib.contextmanager
def forks(folder):
    """Yields a function that starts a script of scripts.py in a new folder."""
    numbers = itertools.count()

    def start(script, **settings):
        (own := folder / str(next(numbers))).mkdir()
        print(json.dumps([str(own), script, settings], default=str), file=server.stdin, flush=True)
        return Worker(own)

    command, environment = [sys.executable, "-m", __name__], os.environ | ENVIRONMENT
    options = {"stdin": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment, **options) as server:
        try:
            yield start
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def work(folder, script, settings):
    from integration.frameworks import scripts

    os.chdir(folder)
    with open("log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        torch.save(getattr(scripts, script)(scripts.Job(**settings)), "result")
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        Path("ended").touch()
        os._exit(0)


def serve():
    gc.disable()
    from integration.frameworks import scripts  # noqa: F401

    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, lambda *_: reap())
    for line in sys.stdin:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            work(*json.loads(line))


def reap():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    serve()
