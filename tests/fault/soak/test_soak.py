"""A minute of soak.py, which waits for its least work however slow the machine is."""

import subprocess
import sys
from pathlib import Path


def test_every_promise_holds_for_a_minute_of_faults():
    # It bounds each of its own waits, and ends its processes.
    soak = Path(__file__).with_name("soak.py")
    assert subprocess.run([sys.executable, soak, "--seconds=60", "--seed=1"]).returncode == 0
