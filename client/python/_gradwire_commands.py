"""The entry points of the wheel's commands `gradwire-server` and `gradwire`.

They are outside the package, because importing it loads NumPy and Protobuf, which takes several
times as long as most commands do.
"""

import os
import runpy
import sys


def _execute(name: str) -> None:
    programs = runpy.run_path(os.path.join(os.path.dirname(__file__), "gradwire", "_programs.py"))
    programs["execute"](name, sys.argv[1:])


def server() -> None:
    _execute("gradwire-server")


def client() -> None:
    _execute("gradwire")
