"""The server and the workers as processes. All of it runs on the main thread."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import ledger
import workers
from audit import Audit
from link import Link
from promises import NO_ERROR, no_hang, require
from support.server import Server

import gradwire

# The workers' gRPC would log every dropped connection.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# A worker is forked from a process that has done the slow imports, so it restarts at once.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["torch", "torch._dynamo", "gradwire", "gradwire._torch.optimizer"]
)

_FLAGS = (
    f"--keepalive={workers.KEEPALIVE}",
    "--checkpoint-seconds=2",
    "--keep-checkpoints=2",
    "--device=cpu",
    "--threads=2",
    # Tight, so that memory held by a stalled transfer is missed by the others.
    "--memory-limit=80MiB",
)
_SAMPLE_SECONDS = 0.1


class Worker:
    def __init__(self, assignment, link):
        self.assignment, self.name, self.link = assignment, assignment.name, link
        self.process = None

    def send_signal(self, number):
        os.kill(self.process.pid, number)


class Cluster:
    def __init__(self, folder, seed, seconds):
        self.audit = Audit()
        self.server = None
        # Of the present server: how many turns the workers had taken, and its resident bytes.
        self.memory_samples = []
        self._folder = folder
        self._server_address = None
        self._next_sample = 0
        self._inbox, self._outbox = _processes.Pipe(duplex=False)
        # A long run goes slowly enough that a ledger's columns last, with room to spare.
        least_pause = 1.5 * seconds * workers.TRAINERS / ledger.COLUMNS
        self.workers = []
        for name, role in workers.ROLES.items():
            pause = max(role.pause, least_pause) if name in ledger.MODELS else role.pause
            for index in range(role.count):
                assignment = workers.Assignment(name, index, seed, pause)
                self.workers.append(Worker(assignment, Link(lambda: self._server_address)))

    def connect(self, **options):
        return gradwire.connect(
            self.server.address, worker="auditor", tls=False, token="", **options
        )

    def start_server(self):
        with no_hang("the server to start"):
            try:
                self.server = Server(f"--state-dir={self._folder}", *_FLAGS)
            except gradwire.Error as log:
                require(False, NO_ERROR, f"the server did not start:\n{log}")
        host, port = self.server.address.rsplit(":", 1)
        self._server_address = host, int(port)
        self.memory_samples = []

    def signal_server_to_end(self, number):
        # Its port may soon be another program's.
        self._server_address = None
        self.server.killed = True
        self.server.process.send_signal(number)

    def await_server_exit(self, expected):
        self.wait_until(lambda: self.server.process.poll() is not None, "the server to exit")
        code = self.server.process.returncode
        require(code == expected, NO_ERROR, f"the server exited with {code}, not {expected}")

    def start_worker(self, worker):
        self._take_reports()
        first_serial = self.audit.serials[worker.name] + 1
        arguments = worker.assignment, worker.link.address, first_serial, self._outbox
        process = _processes.Process(target=workers.main, args=arguments, daemon=True)
        with no_hang(f"{worker.name} to start"):
            process.start()
        worker.process = process

    def end_worker(self, worker, number):
        worker.send_signal(number)
        process, worker.process = worker.process, None
        self.wait_until(lambda: process.exitcode is not None, f"{worker.name} to exit")
        code = process.exitcode
        require(code == -number, NO_ERROR, f"{worker.name} exited with {code}, not {-number}")
        process.close()

    def await_progress(self, when, excused=()):
        """Until each worker has begun and ended a turn, so that no later fault hides a hang."""
        self._take_reports()
        serials = self.audit.serials
        goals = {each.name: serials[each.name] + 2 for each in self.workers if each not in excused}

        def stuck():
            return [name for name, goal in goals.items() if serials[name] < goal]

        self.wait_until(lambda: not stuck(), lambda: f"a call of {', '.join(stuck())} {when}")

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() >= end, "a pause")

    def wait_until(self, condition, awaited):
        with no_hang(awaited):
            while not condition():
                time.sleep(0.01)
                self._check_alive()
                self._sample_memory()
        self._take_reports()

    def close(self):
        for worker in self.workers:
            if worker.process and worker.process.is_alive():
                worker.send_signal(signal.SIGKILL)
        if self.server:
            self.server.kill()

    def _take_reports(self):
        while self._inbox.poll():
            method, *arguments = self._inbox.recv()
            getattr(self.audit, method)(*arguments)

    def _check_alive(self):
        code = None if self.server.killed else self.server.process.poll()
        require(code is None, NO_ERROR, f"the server exited by itself, with {code}")
        dead = [each.name for each in self.workers if each.process and not each.process.is_alive()]
        # A worker that ends by itself has said why.
        self._take_reports()
        require(not dead, NO_ERROR, f"{dead} exited with no report")

    def _sample_memory(self):
        if self.server.killed or time.monotonic() < self._next_sample:
            return
        self._next_sample = time.monotonic() + _SAMPLE_SECONDS
        pages = int(Path(f"/proc/{self.server.process.pid}/statm").read_text().split()[1])
        self.memory_samples.append((self.audit.serials.total(), pages * os.sysconf("SC_PAGESIZE")))
