"""Starts the examples' processes on this machine. Gradwire itself never starts workers."""

import contextlib
import multiprocessing.connection
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess

import torch

import gradwire

# Like "spawn", "forkserver" is safe after gRPC has started, but it imports PyTorch only once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch._dynamo", "gradwire"])


@contextlib.contextmanager
def server() -> Iterator[gradwire.Client]:
    """Yields a client of the server at $GRADWIRE_SERVER.

    If that variable is not set, starts a server and sets the variable, so that workers find it.
    """
    with contextlib.ExitStack() as stack:
        if "GRADWIRE_SERVER" not in os.environ:
            os.environ["GRADWIRE_SERVER"] = stack.enter_context(gradwire.serve()).address
        yield stack.enter_context(gradwire.connect())


def start(work: Callable[..., None], rank: int, *arguments: object) -> BaseProcess:
    """Runs `work(rank, *arguments)` in a new process, with PyTorch seeded by `rank`."""
    process = PROCESSES.Process(target=_run, args=(work, rank, *arguments), daemon=True)
    process.start()
    return process


def finish(processes: Iterable[BaseProcess]) -> None:
    """Waits for all the processes, and exits the program as soon as one of them fails."""
    running = {process.sentinel: process for process in processes}
    while running:
        for sentinel in multiprocessing.connection.wait(running):
            assert isinstance(sentinel, int)
            process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                raise SystemExit("a worker failed: see its message above")


def _run(work: Callable[..., None], rank: int, *arguments: object) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    work(rank, *arguments)
