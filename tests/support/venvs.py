"""Virtual environments outside the checkout, into which the tests install the wheel."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from support.server import ROOT

# What ./dev and the other tests set, and a user does not have.
OURS = ("PYTHON", "CONDA", "CMAKE", "CCACHE", "GRADWIRE", "CC", "CXX")
PLAIN = {key: value for key, value in os.environ.items() if not key.startswith(OURS)}
HIDE = 'mount -t tmpfs hidden "$0" && exec "$@"'


def check(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Venv:
    """Runs commands as its user would. With `hidden`, they find the checkout empty."""

    def __init__(self, folder, python, *flags, hidden=True):
        self.folder, self.hidden = folder, hidden
        check(python, "-m", "venv", *flags, folder, env=PLAIN)
        (self.site,) = folder.glob("lib/python3.*/site-packages")
        self.variables = PLAIN | {"PATH": f"{folder}/bin:/usr/bin:/bin", "OMP_NUM_THREADS": "1"}

    def install(self, *arguments):
        # uv, because pip takes minutes to unpack PyTorch.
        check(
            "uv", "pip", "install", "--python", self.folder, *arguments, env=PLAIN, cwd=self.folder
        )

    def _prepare(self, command, variables):
        hide = ["unshare", "--map-root-user", "--mount", "sh", "-c", HIDE, ROOT]
        options = {"env": self.variables | variables, "cwd": self.folder}
        return [*(hide if self.hidden else []), *command], options

    def output(self, *command, **variables):
        command, options = self._prepare(command, variables)
        return check(*command, **options)

    def error(self, *command, **variables):
        command, options = self._prepare(command, variables)
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert done.returncode == 1, done.stdout + done.stderr
        return done.stderr

    def train(self, **variables):
        """Runs train.py, and returns PyTorch's version and the libraries of the server."""
        shutil.copy(ROOT / "tests/packaging/wheel/train.py", self.folder)
        report = json.loads(self.output("python", "train.py", **variables))
        loaded = [Path(name) for name in report["loaded"]]
        cpp_libraries = [path for path in loaded if "libstdc++" in path.name]
        assert cpp_libraries == [self.site / "gradwire/_bundle/lib/libstdc++.so.6"]
        return report["torch"], loaded
