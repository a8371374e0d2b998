"""Implements `gradwire.serve`, which runs gradwire-server as a child of this process."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from gradwire import _programs
from gradwire._transport.tls import FilePath
from gradwire.errors import Error, InvalidArgumentError

Flag = str | int | float | bool | os.PathLike[str] | None

# The server writes both lines at once.
_ANNOUNCEMENT = re.compile(r"^listening on (\S+)\n(?:\w+ on http://([^/]+)/\w+\n)?", re.M)


def serve(*, log_file: FilePath | None = None, **flags: Flag) -> Server:
    """Starts a server as a child process, and returns once it is listening.

    The server stops at the end of the `with` block, and at the latest when this process ends, even
    if it is killed. It saves its state as it does after SIGTERM.

    flags: The flags of gradwire-server, with underscores for dashes, as in `memory_limit="8GiB"`
        or `insecure=True`. None leaves a flag out. By default the server listens on a free loopback
        port, and logs only warnings and errors.
    log_file: The server appends its log to this file, instead of writing it to `sys.stderr`.
    """
    flags = {"listen": "127.0.0.1:0", "log_level": "warn", **flags, "parent_pid": os.getpid()}
    arguments = [_argument(name, value) for name, value in flags.items() if value is not None]
    command = _programs.command("gradwire-server") + arguments
    return Server(command, None if log_file is None else Path(log_file).expanduser())


class Server:
    """A server that `serve` has started.

    address: The HOST:PORT that it listens on, for `connect`.
    http_address: The HOST:PORT of its health and metrics pages, or None without `http_listen`.
    process: The child process.
    """

    def __init__(self, command: list[str], log_file: Path | None) -> None:
        self._log_file = log_file
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(log_file.open("ab")) if log_file else None
            self._log_start = log.tell() if log else 0
            # In a session of its own, the server outlasts Ctrl-C and a notebook's interrupt, so
            # that the script can still use it.
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log or subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,
            )
        assert self.process.stdout
        self._output, self._parent = self.process.stdout, os.getpid()
        try:
            self.address, self.http_address = self._await_listening()
        except BaseException:
            self.process.kill()
            self.process.communicate()
            raise
        self._relay = threading.Thread(target=self._relay_log, name="gradwire-log", daemon=True)
        self._relay.start()
        atexit.register(self.stop)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<gradwire.Server at {self.address}>"

    def stop(self) -> None:
        """Stops the server, and waits until it has saved its state. Raises if it could not save."""
        # A forked child inherits this object, but the server belongs to the parent.
        if os.getpid() != self._parent:
            return
        atexit.unregister(self.stop)
        was_running = self.process.poll() is None
        self.process.terminate()
        status = self.process.wait()
        self._relay.join()
        if was_running and status > 0:
            raise Error("the server could not save its latest changes: its log gives the cause")

    def _await_listening(self) -> tuple[str, str | None]:
        output = b""
        while not (found := _ANNOUNCEMENT.search(output.decode(errors="replace"))):
            if not (more := self._output.read(1 << 16)):
                raise self._failure(output)
            output += more
        _show([_ANNOUNCEMENT.sub("", found.string).encode()])
        return found[1], found[2]

    def _failure(self, output: bytes) -> Error:
        status = self.process.wait()
        if self._log_file:
            output = self._log_file.read_bytes()[self._log_start :]
        cause = output.decode(errors="replace").strip() or f"it ended with status {status}"
        # The server's parser of flags exits with statuses from 100.
        kind = InvalidArgumentError if status >= 100 else Error
        return kind(f"gradwire-server did not start: {cause}")

    def _relay_log(self) -> None:
        with self._output:
            _show(self._output)


def _show(lines: Iterable[bytes]) -> None:
    for line in lines:
        # The server would block on a full pipe if a closed stderr ended the reading.
        with contextlib.suppress(OSError, ValueError):
            print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def _argument(name: str, value: Flag) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise InvalidArgumentError(f"{name} is {value!r}: give text, a number, a path or a bool")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return f"--{name.replace('_', '-')}={text}"
