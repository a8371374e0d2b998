"""Lays out the wheel's binaries and licences in a folder. hooks.py runs it, through ./dev.

usage: stage.py FOLDER [THE INSTALLED TORCH PACKAGE]
"""

import shutil
import sys
from pathlib import Path

import libraries
import licences
import modules
from toolchain import BUILD, ROOT

PROGRAMS = ["gradwire-server", "gradwire"]


def copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
    return target


def main(stage: Path, installed: Path | None) -> None:
    bundle, transport = stage / "gradwire/_bundle", stage / "gradwire/_transport"
    packages = modules.choose_pytorch(installed)
    for package in packages:
        name = f"aggregator-{modules.version_of(package)}.so"
        libraries.detach(copy(modules.build(package), bundle / "lib/gradwire" / name))

    # The server shares its C++ library with LibTorch, because exceptions pass between them.
    programs = [copy(BUILD / "bin" / name, bundle / "bin" / name) for name in PROGRAMS]
    bundled = libraries.bundle(programs, bundle / "lib", public={"libstdc++.so.6"})
    # The extension shares nothing, because Python may have loaded any other C++ library first.
    name = "_native.abi3.so"
    extension = copy(ROOT / "client/python/gradwire/_transport" / name, transport / name)
    bundled |= libraries.bundle([extension], transport / "_native.libs", public=set())

    libraries.check_portable(stage)
    licences.collect(bundled, [*PROGRAMS, "gradwire_native"], packages[-1], stage / "licenses")
    (stage / "tag").write_text(f"cp311-abi3-{libraries.PLATFORM}")


if __name__ == "__main__":
    folder, pytorch = [*sys.argv[1:], ""][:2]
    main(Path(folder), Path(pytorch) if pytorch else None)
