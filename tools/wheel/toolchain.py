"""Where ./dev keeps the toolchain and the build, and how the wheel's build runs their tools."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PREFIX = Path(os.environ["CONDA_PREFIX"])


def run(*command: str | Path) -> str:
    """Returns a tool's output, or ends the build if the tool fails."""
    # The user's library path would make ldd name other libraries than those that were linked.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("LD_")}
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=variables)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nwheel: this failed: {shlex.join(map(str, command))}")
    return done.stdout
