"""A real gradwire-server process."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GRADWIRE_TEST_BUILD", ROOT / "build"))
BIN = BUILD / "bin"
# A sanitizer holds on to freed memory, so the resident size says nothing.
SANITIZED = bool(os.environ.get("GRADWIRE_TEST_SANITIZER"))


def eventually(condition, seconds=20):
    """Waits for a state. The time is a bound on a hang, not a measurement."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def run(program, *arguments, **options):
    command = [BIN / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


class Server:
    def __init__(self, *flags, listen="127.0.0.1:0", env=None):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [BIN / "gradwire-server", f"--listen={listen}", *flags],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, **(env or {})},
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.log()
        self.address = line.split()[-1]
        self.killed = False

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def kill(self):
        self.killed = True
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Every test ends here, so each checks that the server survived it and exits cleanly."""
        if self.killed:
            return
        self.process.terminate()
        try:
            assert self.process.wait(timeout=10) == 0, self.log()
        finally:
            self.kill()
