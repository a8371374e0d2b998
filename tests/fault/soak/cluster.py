"""The server and the workers as processes. All of it runs on the main thread."""

import dataclasses
import multiprocessing
import os
import select
import signal
import socket
import time
from pathlib import Path

import ledger
from audit import Audit
from gate import Gate
from link import Link
from promises import KEEPALIVE, NO_ERROR, no_hang, require
from roles import ROLES
from support.server import Server
from workers.process import Assignment, main

import gradwire

# The workers' gRPC would log every dropped connection.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["workers.preload"])

_FLAGS = (
    f"--keepalive={KEEPALIVE}",
    "--checkpoint-seconds=2",
    "--keep-checkpoints=2",
    "--device=cpu",
    "--threads=2",
)
# Tight, so that memory held by a stalled transfer is missed by the others.
_TABLES_MIB, _MODELS_MIB = 40, 60
_SAMPLE_SECONDS = 0.1


class Worker:
    def __init__(self, assignment, link):
        self.assignment, self.name, self.link = assignment, assignment.name, link
        self.role = ROLES[assignment.role]
        self.process = None

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def maps_regions(self):
        """Whether it really has shared memory, which a client may go without for a time."""
        return b"memfd:gradwire" in Path(f"/proc/{self.process.pid}/maps").read_bytes()


class Cluster:
    def __init__(self, folder, seed, subjects, columns):
        self.audit = Audit()
        self.server = None
        # Of the present server: how many turns the workers had taken, and its resident bytes.
        self.memory_samples = []
        limit = _TABLES_MIB + _MODELS_MIB * columns // ledger.COLUMNS
        memory = f"--memory-limit={limit}MiB", f"--table-memory={_TABLES_MIB}MiB"
        self._flags = *_FLAGS, *memory, f"--state-dir={folder}"
        self._next_sample = 0
        self._inbox, self._outbox = _processes.Pipe(duplex=False)
        self._gates = {subject: Gate() for subject in subjects}
        # Every server listens on one port. This keeps other programs off it between two of them.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self._port = self._reservation.getsockname()[1]
        self.workers = []
        for name, role in ROLES.items():
            for index in range(role.count if role.subject in subjects else 0):
                assignment = Assignment(name, index, seed, columns, shares_memory=index % 2 == 1)
                self.workers.append(Worker(assignment, Link(len(self.workers), self._port)))

    def connect(self, worker="auditor", **options):
        return gradwire.connect(self.server.address, worker=worker, tls=False, token="", **options)

    def start_server(self):
        with no_hang("the server to start"):
            try:
                self.server = Server(*self._flags, listen=f"127.0.0.1:{self._port}")
            except gradwire.Error as log:
                require(False, NO_ERROR, f"the server did not start:\n{log}")
        self.memory_samples = []

    def signal_server_to_end(self, number):
        self.server.killed = True
        self.server.process.send_signal(number)

    def await_server_exit(self, expected):
        self.wait_until(lambda: self.server.process.poll() is not None, "the server to exit")
        self.audit.server_exits.append(time.monotonic())
        code = self.server.process.returncode
        require(code == expected, NO_ERROR, f"the server exited with {code}, not {expected}")

    def start_worker(self, worker):
        """A worker that shared memory is followed by one that does not, and the other way round."""
        self._take_reports()
        worker.assignment = dataclasses.replace(
            worker.assignment,
            first_serial=self.audit.begun[worker.name] + 1,
            shares_memory=not worker.assignment.shares_memory,
        )
        gate = self._gates[worker.role.subject]
        arguments = worker.assignment, worker.link.address, gate, self._outbox
        process = _processes.Process(target=main, args=arguments, daemon=True)
        with no_hang(f"{worker.name} to start"):
            process.start()
        worker.process = process

    def end_workers(self, workers, number):
        ending = {worker.name: worker.process for worker in workers}
        for worker in workers:
            worker.send_signal(number)
            worker.process = None
        for name, process in ending.items():
            self.wait_until(lambda process=process: not process.is_alive(), f"{name} to exit")
            code = process.exitcode
            require(code == -number, NO_ERROR, f"{name} exited with {code}, not {-number}")
            process.close()

    def await_progress(self, when, excused=()):
        """Until each worker has begun and ended a turn, so that no later fault hides a hang."""
        self._take_reports()
        audit = self.audit
        begun = {each: audit.begun[each.name] for each in self.workers if each not in excused}
        self.drive(begun, lambda each: audit.finished[each.name] > begun[each], f"a call {when}")

    def drive(self, workers, is_done, awaited):
        """Has each worker's subject take turns until `is_done(worker)`, while the others rest."""
        left = list(workers)

        def are_done():
            left[:] = [worker for worker in left if not is_done(worker)]
            self._open_gates({worker.role.subject for worker in left})
            return not left

        self.wait_until(are_done, lambda: f"{awaited}, of {', '.join(each.name for each in left)}")

    def stir(self, seconds):
        """Has every worker take turns for a time."""
        self._open_gates(self._gates)
        self.pause(seconds)
        self._open_gates(())

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() >= end, "a pause")

    def wait_until(self, condition, awaited):
        with no_hang(awaited):
            while not condition():
                time.sleep(0.02)
                self._check_alive()
                self._sample_memory()
        self._take_reports()

    def close(self):
        for worker in self.workers:
            if worker.process and worker.process.is_alive():
                worker.send_signal(signal.SIGKILL)
        if self.server:
            self.server.kill()

    def _open_gates(self, subjects):
        for subject, gate in self._gates.items():
            gate.set(subject in subjects)

    def _take_reports(self):
        while select.select([self._inbox], [], [], 0)[0]:
            self.audit.report(*self._inbox.recv())

    def _check_alive(self):
        code = None if self.server.killed else self.server.process.poll()
        require(code is None, NO_ERROR, f"the server exited by itself, with {code}")
        names = {each.process.sentinel: each.name for each in self.workers if each.process}
        dead = [names[sentinel] for sentinel in select.select(names, [], [], 0)[0]]
        # A worker that ends by itself has said why.
        self._take_reports()
        require(not dead, NO_ERROR, f"{dead} exited with no report")

    def _sample_memory(self):
        if self.server.killed or time.monotonic() < self._next_sample:
            return
        self._next_sample = time.monotonic() + _SAMPLE_SECONDS
        pages = int(Path(f"/proc/{self.server.process.pid}/statm").read_text().split()[1])
        self.memory_samples.append((self.audit.begun.total(), pages * os.sysconf("SC_PAGESIZE")))
