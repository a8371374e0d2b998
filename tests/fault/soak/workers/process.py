"""A worker's process: it connects, takes turn after turn, and reports to the audit."""

import importlib
import itertools
import logging
import random
import signal
import time
import traceback
from dataclasses import dataclass

from promises import KEEPALIVE, NO_ERROR, BrokenPromiseError
from roles import ROLES

import gradwire

# Late joins and rollbacks are the point here.
logging.getLogger("gradwire").setLevel(logging.ERROR)

# A worker takes a turn this often while nothing waits for its subject.
_IDLE_SECONDS = 4
# A fault may keep a worker from the server for any time. It is the cluster that notices a hang.
_PATIENCE = 86400


@dataclass(frozen=True)
class Assignment:
    role: str
    index: int
    seed: int
    # How many columns a ledger has.
    columns: int
    first_serial: int = 1
    shares_memory: bool = False

    @property
    def name(self):
        return f"{self.role}-{self.index}"


def _take_interruptibly(take_turn, serial, report, wanted):
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler if wanted else signal.SIG_IGN)
        take_turn(serial)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        report("counted", "interrupted calls")


def main(assignment, address, gate, reports):
    def report(*event):
        # Each is one short write to a pipe, which no signal can tear: a lock could die held.
        reports.send(event)

    name, role = assignment.name, ROLES[assignment.role]
    generator = random.Random(f"{assignment.seed} {name} {assignment.first_serial}")
    module, _, function = role.job.partition(".")
    try:
        client = gradwire.connect(
            address,
            worker=name,
            keepalive=KEEPALIVE,
            connect_timeout=_PATIENCE,
            retry_timeout=_PATIENCE,
            shared_memory=assignment.shares_memory,
        )
        start = getattr(importlib.import_module(f"workers.{module}"), function)
        take_turn = start(client, assignment, report, generator)
        for serial in itertools.count(assignment.first_serial):
            report("began", name, serial)
            _take_interruptibly(take_turn, serial, report, role.is_interrupted)
            report("ended", name, serial)
            time.sleep(role.pause * generator.uniform(1, 1.5))
            gate.wait(_IDLE_SECONDS)
    except BrokenPromiseError as error:
        report("broken", error.args[0], f"{name} found that {error.args[1]}"[:1000])
    except Exception as error:
        traceback.print_exc()
        reason = getattr(error, "reason", None)
        report("broken", NO_ERROR, f"{name} got {type(error).__name__}, {reason}: {error}"[:1000])
