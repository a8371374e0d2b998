"""Finds and runs the programs `gradwire-server` and `gradwire`.

The wheel's server has no LibTorch of its own, so it is told where this Python's PyTorch is. This
file also runs outside its package, and imports little, so that the programs start quickly.
"""

import importlib.util
import os
import signal
import sys
from typing import NoReturn

_BUNDLED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_bundle", "bin")


def command(name: str) -> list[str]:
    """Returns the start of an argument list that runs the program `name` as one process."""
    program, variables = _find(name)
    if not variables:
        return [program]
    settings = [f"{key}={value}" for key, value in variables.items()]
    return [sys.executable, "-I", "-S", os.path.abspath(__file__), *settings, "--", program]


def execute(name: str, arguments: list[str]) -> NoReturn:
    """Replaces this process with the program `name`."""
    program, variables = _find(name)
    _replace_process([program, *arguments], variables)


def _find(name: str) -> tuple[str, dict[str, str]]:
    """Returns the program's path, and the environment variables that it needs."""
    if os.path.exists(bundled := os.path.join(_BUNDLED, name)):
        return bundled, _pytorch_variables()
    import shutil

    if found := shutil.which(name):
        return found, {}
    from gradwire.errors import Error

    raise Error(
        f"{name} is not installed: this is the portable client. For the package that has "
        "everything, run `pip install .` at the top of Gradwire's checkout"
    )


def _pytorch_variables() -> dict[str, str]:
    """Locates PyTorch without importing it. If there is none, the server says so."""
    spec = importlib.util.find_spec("torch")
    if os.environ.get("GRADWIRE_PYTORCH") or spec is None or spec.origin is None:
        return {}
    variables = {"GRADWIRE_PYTORCH": os.path.dirname(spec.origin)}
    # `import torch` finds NVIDIA's packages anywhere on sys.path, and prefers them to a toolkit on
    # the library path. So must the server.
    if folders := _nvidia_folders(variables["GRADWIRE_PYTORCH"]):
        paths = filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")])
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(paths)
    return variables


def _nvidia_folders(pytorch: str) -> list[str]:
    """Returns the folders of NVIDIA's libraries that suit the `torch` package in `pytorch`."""
    spec = importlib.util.find_spec("nvidia")
    if spec is None or not os.path.exists(os.path.join(pytorch, "lib", "libtorch_cuda.so")):
        return []
    import re

    with open(os.path.join(pytorch, "version.py"), encoding="utf-8") as file:
        cuda = re.search(r"^cuda\b.*= ['\"](\d+)", file.read(), re.MULTILINE)
    # From CUDA 13 on, most libraries share a folder such as cu13. Some have the same names as those
    # of CUDA 12, which another framework may have installed, so that folder goes first.
    shared = f"cu{cuda[1]}" if cuda else ""
    packages = [
        (name != shared, os.path.join(root, name, "lib"))
        for root in spec.submodule_search_locations or ()
        for name in sorted(os.listdir(root))
        if name == shared or not re.fullmatch(r"cu\d+", name)
    ]
    packages.sort(key=lambda package: package[0])
    return [folder for _, folder in packages if os.path.isdir(folder)]


def _replace_process(arguments: list[str], variables: dict[str, str]) -> NoReturn:
    # Python ignores these signals, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execve(arguments[0], arguments, os.environ | variables)


if __name__ == "__main__":
    # The arguments are those that `command` gave: VARIABLE=VALUE... -- PROGRAM ARGUMENT...
    _end = sys.argv.index("--")
    _replace_process(sys.argv[_end + 1 :], dict(each.split("=", 1) for each in sys.argv[1:_end]))
