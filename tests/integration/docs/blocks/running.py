"""Marks the test that runs a block, and runs the shell's blocks."""

import contextlib
import os
import re
import signal
import subprocess

import pytest


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


@contextlib.contextmanager
def started(script):
    """A shell, which ends along with whatever it started. The build and the tools are there."""
    script = re.sub(r"\./dev build\n|\./dev run ", "", script)
    command = ["bash", "-e", "-c", script]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def shell(script):
    with started(script) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def commands(block):
    return block.replace("\\\n", "").splitlines()


def runs(page, *phrases):
    """Gives a test `blocks`: the text of the one block of the page that has each phrase."""
    return pytest.mark.parametrize("blocks", [(page, phrases)], indirect=True, ids=[page])
