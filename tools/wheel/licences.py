"""Collects the licences of the libraries and headers that go into the wheel."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from toolchain import BUILD, PREFIX, ROOT, run

HEADING = """\
This wheel holds code from the packages below. Each has a folder here with its licence. Those with a
version are conda-forge's builds, whose recipes name their sources. In the libraries, only the names
of files and symbols, and the paths of the build machine, have been changed.

"""


def collect(libraries: set[Path], targets: list[str], pytorch: Path, folder: Path) -> None:
    """Fills `folder`, for the bundled `libraries` and the headers that CMake's `targets` use."""
    used = {os.path.relpath(path, PREFIX.resolve()) for path in libraries | _headers(targets)}
    index = []
    for record in sorted(PREFIX.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if not used.isdisjoint(package["files"]):
            _copy(_texts(package), folder / package["name"])
            index.append(f"{record.stem}: {package['license']}\n")
        # libstdc++'s package has only its exception to the GPL, and this one has the GPL's text.
        if package["name"].startswith("binutils_impl"):
            gpl = [text for text in _texts(package) if text.name == "COPYING3"]
            _copy(gpl, folder / "libstdcxx")

    # The aggregator's modules hold inline code from PyTorch's headers.
    _copy(list(pytorch.parent.glob("torch-*-info/licenses/[LN]*")), folder / "pytorch")
    index.append("pytorch (headers only): BSD-3-Clause\n")
    # The checkout keeps a licence beside each file of others that a program embeds.
    for text in sorted((ROOT / "client").rglob("*LICENSE*")):
        _copy([text], folder / text.parent.name)
        index.append(f"{text.parent.name}: see its folder\n")
    (folder / "README").write_text(HEADING + "".join(index))


def _texts(package: dict[str, Any]) -> list[Path]:
    texts = [PREFIX / name for name in package["files"] if name.startswith("share/licenses/")]
    texts += Path(package["link"]["source"], "info/licenses").rglob("*")
    if not texts:
        sys.exit(
            f"wheel: the licence of {package['name']} is gone from the installer's cache: "
            "delete .conda/cpu, and run this again"
        )
    return texts


def _headers(targets: list[str]) -> set[Path]:
    """Returns the libraries' headers that were compiled into the targets."""
    inputs = run("ninja", "-C", BUILD, "-t", "inputs", *targets).splitlines()
    objects = [name for name in inputs if name.endswith(".o") and "/aggregator/" not in name]
    names = set(re.findall(r"^    (.+)", run("ninja", "-C", BUILD, "-t", "deps", *objects), re.M))
    paths = {(BUILD / name).resolve() for name in names}
    return {path for path in paths if path.is_relative_to(PREFIX.resolve() / "include")}


def _copy(texts: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for text in texts:
        if text.is_file():
            shutil.copy(text, folder)
