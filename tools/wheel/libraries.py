"""Gives binaries private copies of the toolchain's libraries, so that they run without it.

auditwheel would rename only the files. The loader looks symbols up by name in every global library
first, so ours would still call another Protobuf or gRPC that PyTorch or TensorFlow has loaded, and
the reverse. The symbols are therefore renamed too. Nor would auditwheel copy libstdc++, and the
toolchain's libraries need a newer one than the platform has.
"""

import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from toolchain import PREFIX, run

PLATFORM = "manylinux_2_35_x86_64"
# What the platform provides, and the newest version of its symbols. libgcc_s unwinds the stack,
# and a process can have only one unwinder.
GLIBC = "ld-linux-x86-64.so.2 libc.so.6 libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1"
SYSTEM = dict.fromkeys(GLIBC.split(), (2, 35)) | {"libgcc_s.so.1": (12, 0, 0)}


def bundle(binaries: list[Path], folder: Path, public: set[str]) -> set[Path]:
    """Copies what `binaries` load into `folder`, and makes them use the copies.

    The libraries named in `public` keep their names and symbols, so that the whole process uses
    them. Returns the files that were copied.
    """
    found = re.findall(r"^\t(\S+) => (.+) \(0x", run("ldd", *binaries), re.MULTILINE)
    sources = {name: Path(path).resolve() for name, path in found if name not in SYSTEM}
    names = {name: name if name in public else f"gradwire-{name}" for name in sources}
    private = _symbols([sources[name] for name in sources.keys() - public])
    private -= _symbols([sources[name] for name in public])

    def patch(path: Path, *options: str) -> None:
        run("strip", "--strip-unneeded", path)
        _forget_prefix(path)
        for name in run("patchelf", "--print-needed", path).split():
            if name in names.keys() - public:
                options += ("--replace-needed", name, names[name])
        # Unlike a RUNPATH, an RPATH wins over the user's LD_LIBRARY_PATH.
        rpath = "$ORIGIN/" + os.path.relpath(folder, path.parent)
        options += ("--force-rpath", "--set-rpath", rpath)
        symbols = run("nm", "--dynamic", "--just-symbols", "--without-symbol-versions", path)
        with tempfile.NamedTemporaryFile("w") as renames:
            # Debuggers still demangle a name that has a suffix.
            renames.writelines(f"{name} {name}.gw\n" for name in private & set(symbols.split()))
            renames.flush()
            run("patchelf", *options, "--rename-dynamic-symbols", renames.name, path)

    def copy(name: str) -> None:
        patch(Path(shutil.copy(sources[name], folder / names[name])), "--set-soname", names[name])

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(copy, sources))
        list(pool.map(patch, binaries))
    return set(sources.values())


def detach(module: Path) -> None:
    """Prepares a module that needs only libraries that its program has loaded."""
    run("strip", "--strip-unneeded", module)
    run("patchelf", "--remove-rpath", module)
    _forget_prefix(module)


def check_portable(stage: Path) -> None:
    """Ends the build if a binary needs newer symbols of the system than the platform has."""
    for path in stage.rglob("*"):
        if path.is_file():
            needs = re.findall(r"required from (\S+):\n((?: +0x.*\n)+)", run("objdump", "-p", path))
            for library, versions in needs:
                for version in re.findall(r"_([\d.]+)$", versions, re.MULTILINE):
                    if library in SYSTEM and tuple(map(int, version.split("."))) > SYSTEM[library]:
                        sys.exit(f"wheel: {path.name} needs {library} {version}, beyond {PLATFORM}")


def _symbols(libraries: list[Path]) -> set[str]:
    """Returns the symbols that the libraries define, without the names of symbol versions."""
    listing = run("nm", "--dynamic", *libraries) if libraries else ""
    defined = re.findall(r"^[0-9a-f]{16} [^A] ([^@\n]+)", listing, re.MULTILINE)
    # These are the optional initializers of their thread-local variables.
    return {*defined, *re.findall(r" w (_ZTH\w+)", listing)}


def _forget_prefix(path: Path) -> None:
    """Overwrites the toolchain's path, which conda wrote into the library, with one as long.

    OpenSSL would otherwise read its settings from there, and they can make it load code. After a
    build in a temporary folder, anyone could create that path.
    """
    prefix = os.fsencode(PREFIX)
    path.write_bytes(path.read_bytes().replace(prefix, b"/nonexistent".ljust(len(prefix), b"/")))
