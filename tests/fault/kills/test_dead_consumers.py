"""A consumer that holds items is killed or frozen."""

import os
import signal
import subprocess
import sys

import pytest
from support.server import STALL, eventually
from support.tables import queue

CONSUMER = """
import sys, threading, gradwire
items = gradwire.connect(sys.argv[1]).queue("q").drain(min_items=8, wait=0.2)
items.ack(items[: int(sys.argv[2])])
print(len(items), flush=True)
threading.Event().wait()
"""
SCORER = """
import sys, threading, gradwire
items = gradwire.connect(sys.argv[1]).queue("q").drain(lacking="reward")
for item in items:
    items.add_fields(item, {"reward": 1.0})
items.ack(items[:3])
print(len(items), flush=True)
threading.Event().wait()
"""


def keepalive_for(fault):
    """A kill must be noticed with no help from the keepalive."""
    return f"--keepalive={STALL if fault == signal.SIGSTOP else 3600}"


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_scorers_unfinished_group_comes_again_whole_and_unscored(start, fault):
    api = start(keepalive_for(fault))
    table = queue(api)
    for value in range(4):
        table.put({"x": value}, group=str(value // 2), group_size=2)
    command = [sys.executable, "-c", SCORER, api.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as scorer:
        try:
            assert scorer.stdout.readline() == "4\n"
            assert table.drain(having=["reward"], wait=60).end().values == [0, 1]
            scorer.send_signal(fault)
            loan = table.drain(wait=60).end()
        finally:
            scorer.kill()
    assert (loan.values, [list(each) for each in loan.tensors]) == ([2, 3], [["x"], ["x"]])
    eventually(lambda: api.memory().table_bytes == 0)


@pytest.mark.parametrize("acknowledged", [0, 1])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_its_items_come_again_in_order(start, fault, acknowledged):
    api = start(keepalive_for(fault))
    table = queue(api)
    for value in 1, 2, 3:
        table.put({"x": value})
    command = [sys.executable, "-c", CONSUMER, api.address, str(acknowledged)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as consumer:
        try:
            assert consumer.stdout.readline() == "3\n"
            eventually(lambda: table.info().lent == 3 - acknowledged)
            table.put({"x": 4})
            consumer.send_signal(fault)
            struck = os.waitid(os.P_PID, consumer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            assert struck.si_status == fault
            loan = table.drain(min_items=2, wait=60).end()
        finally:
            consumer.kill()
    assert loan.values == [1, 2, 3, 4][acknowledged:]
    assert [item.info.deliveries for item in loan.items] == [2, 2, 2, 1][acknowledged:]
    assert (table.info().size, table.info().removed) == (0, 4)
