"""Hatchling's hooks for the wheel with everything, which the top pyproject.toml describes.

They run in the installer's Python. The work is done by stage.py, in the toolchain of ./dev.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

# Installers look at requires-python only after the build, which takes minutes.
if sys.version_info >= (3, 11):
    import tomllib
else:
    sys.exit("Gradwire needs Python 3.11 or newer. Its client alone is in client/python.")

# With these, the installer's Python would leak into the toolchain's, and pip hides what the user
# has installed.
PYTHON_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONNOUSERSITE", "VIRTUAL_ENV")
FIND_PYTORCH = """
import importlib.util, os
spec = importlib.util.find_spec("torch")
print(os.path.dirname(spec.origin) if spec and spec.origin else "", end="")
"""


class Dependencies(MetadataHookInterface):
    """Gives the wheel the dependencies of the client that it holds."""

    def update(self, metadata: dict[str, Any]) -> None:
        client = tomllib.loads(Path(self.root, "client/python/pyproject.toml").read_text())
        metadata["dependencies"] = client["project"]["dependencies"]


class Binaries(BuildHookInterface):  # type: ignore[type-arg]
    """Adds the programs, the extension, their libraries and those libraries' licences."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("Gradwire has no editable install: work on it with `./dev run`.")
        self._stage = tempfile.TemporaryDirectory(prefix="gradwire-wheel-")
        stage = Path(self._stage.name)
        plain = {key: value for key, value in os.environ.items() if key not in PYTHON_VARIABLES}
        command = ["bash", os.path.join(self.root, "dev"), "wheel", "--stage", str(stage)]
        if not os.environ.get("GRADWIRE_EVERY_PYTORCH"):
            find = [sys.executable, "-c", FIND_PYTORCH]
            command.append(subprocess.check_output(find, env=plain, text=True))
        if subprocess.run(command, env=plain).returncode != 0:
            sys.exit("Gradwire could not be built: see the message above.")
        build_data["pure_python"] = False
        build_data["tag"] = (stage / "tag").read_text()
        build_data["force_include"] |= {
            str(stage / "gradwire"): "gradwire",
            str(stage / "licenses"): f"gradwire-{self.metadata.version}.dist-info/licenses",
        }

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._stage.cleanup()
