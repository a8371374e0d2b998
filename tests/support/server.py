"""A real gradwire-server process."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import gradwire
from support.ports import reserve_address

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GRADWIRE_TEST_BUILD", ROOT / "build"))
BIN = BUILD / "bin"
os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
# A sanitizer holds on to freed memory, so the resident size says nothing.
SANITIZED = bool(os.environ.get("GRADWIRE_TEST_SANITIZER"))
# A loaded machine may pause any thread for several seconds. A timeout, lease or keepalive that
# must spare some calls is therefore this long. One that only has to expire may be short.
STALL = 6


def eventually(condition, seconds=60):
    """Waits for a state. The time is a bound on a hang, not a measurement."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def rewrite(path, text):
    """Replaces a file at once, so that a server that is watching it never reads half."""
    Path(f"{path}.new").write_text(text)
    os.replace(f"{path}.new", path)


def run(program, *arguments, **options):
    command = [BIN / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


class Server:
    """`gradwire.serve` with flags as they are typed, a log to read, and a check of how it ends.

    Its port stays reserved after it has ended, so another server may listen on its `address`.
    """

    def __init__(self, *flags, listen=None, env=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        keywords = {"listen": listen or reserve_address(), "log_level": None}
        for flag in flags:
            name, _, value = flag.removeprefix("--").partition("=")
            keywords[name.replace("-", "_")] = value or True
        with mock.patch.dict(os.environ, env) if env else contextlib.nullcontext():
            self._served = served = gradwire.serve(log_file=self._log.name, **keywords)
        self.process, self.address = served.process, served.address
        self.http_address = served.http_address
        self.killed = False

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def kill(self):
        self.killed = True
        self.process.kill()
        self._served.stop()

    def stop(self):
        """Every test ends here, so each checks that the server survived it and exits cleanly."""
        if self.killed:
            return
        self.process.terminate()
        try:
            assert self.process.wait(timeout=60) == 0, self.log()
        finally:
            self.kill()
