"""The wheel with everything, built for the toolchain's own PyTorch, so that nothing is downloaded.

test_platforms.py tries it on every PyTorch and Python.
"""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import torch
from support.server import ROOT
from support.venvs import Venv, check

import gradwire

MINOR = ".".join(torch.__version__.split(".")[:2])


def test_the_wheel(api, tmp_path):
    """One test, so that parallel runs build the wheel only once."""
    check("hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=ROOT)
    (wheel,) = tmp_path.glob("gradwire-*-cp311-abi3-manylinux_2_35_x86_64.whl")
    check_contents(wheel)
    flags = "--system-site-packages", "--without-pip"
    venv = Venv(tmp_path / "a b=é", sys.executable, *flags, hidden=False)
    venv.install("--no-deps", "--no-cache", wheel)
    check_training(venv)
    check_commands(venv, api.address)
    check_other_pytorches(venv)
    check_nvidias_folders(venv)
    check_the_extension_shares_nothing(venv, api.address)
    shutil.rmtree(tmp_path)


def check_contents(wheel):
    assert wheel.stat().st_size < 50e6
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        toolchain = os.fsencode(sys.prefix)
        assert [name for name in names if toolchain in archive.read(name)] == []
    assert len(names) == len(set(names))
    licensed = {Path(name).parent.name for name in names if ".dist-info/licenses/" in name}
    assert licensed >= {"libgrpc", "openssl", "rocksdb", "libstdcxx", "cli11", "xxhash", "pytorch"}


def check_training(venv):
    loaded = venv.train()[1]
    assert f"aggregator-{torch.__version__}.so" in [path.name for path in loaded]


def check_commands(venv, address):
    for program in ["gradwire-server"], ["gradwire"], ["python", "-m", "gradwire"]:
        assert venv.output(*program, "--version").strip() == gradwire.__version__
    bench = "gradwire", "bench", "--model=mlp", "--workers=2", "--steps=2", "--json"
    assert json.loads(venv.output(*bench))["ms"] > 0
    # Python lists its imports on stderr.
    status = f"gradwire status --server {address} 2>&1"
    imports = venv.output("sh", "-c", status, PYTHONPROFILEIMPORTTIME="1")
    assert "_gradwire_commands" in imports
    assert not re.search("numpy|torch|protobuf", imports)


def check_other_pytorches(venv):
    (other := venv.folder / "other/torch").mkdir(parents=True)
    (other / "__init__.py").write_text("raise SystemExit('PyTorch was imported')")
    serve = "gradwire-server", "--listen=127.0.0.1:0"
    for version, words in {
        "2.9.1+cpu": f"PyTorch 2.9.1+cpu is installed, and this server supports {MINOR}:",
        f"{MINOR}.7": "check that `import torch` works",
    }.items():
        (other / "version.py").write_text(f"__version__ = '{version}'\n")
        assert words in venv.error(*serve, PYTHONPATH=str(other.parent))
        assert words in venv.error(*serve, GRADWIRE_PYTORCH=str(other))
    # Without its site folders, this Python has no PyTorch.
    none = "python", "-S", "-c", "import _gradwire_commands as c; c.server()", serve[1]
    assert f"install one of the versions {MINOR}" in venv.error(*none, PYTHONPATH=str(venv.site))


def check_nvidias_folders(venv):
    one, two = venv.folder / "one", venv.folder / "two"
    folders = [two / "nvidia/cu13/lib", one / "nvidia/cudnn/lib", two / "nvidia/curand/lib"]
    for folder in *folders, one / "nvidia/cu14/lib", one / "torch/lib":
        folder.mkdir(parents=True)
    (one / "torch/__init__.py").touch()
    (one / "torch/lib/libtorch_cuda.so").touch()
    (one / "torch/version.py").write_text("cuda: Optional[str] = '13.0'\n")
    show = """if True:
        import os, gradwire._programs as programs
        command = programs.command("gradwire-server")[:-1]
        os.execv(command[0], [*command, "/usr/bin/printenv", "LD_LIBRARY_PATH"])"""
    path = venv.output("python", "-c", show, PYTHONPATH=f"{one}:{two}", LD_LIBRARY_PATH="/toolkit")
    assert path.strip().split(":") == [*map(str, folders), "/toolkit"]


def check_the_extension_shares_nothing(venv, address):
    """The loader lists every symbol that it binds, beside another copy of every library."""
    program = f"""if True:
        import ctypes, sys, gradwire
        ctypes.CDLL("{sys.prefix}/lib/libgrpc++.so", ctypes.RTLD_GLOBAL)
        with gradwire.connect("{address}") as client:
            print(client.transport, client.push("m", {{"w": [1.0]}}).accepted)"""
    debug = {"LD_BIND_NOW": "1", "LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": "bindings"}
    assert venv.output("python", "-c", program, **debug).split() == ["native", "True"]
    log = "".join(path.read_text() for path in venv.folder.glob("bindings.*"))
    pairs = set(re.findall(r"binding file (.+) \[0\] to (.+) \[0\]", log))
    used = {target for source, target in pairs if "/_native." in source}
    assert any("gradwire-libstdc++" in target for target in used)
    foreign = {Path(target).name for target in used if "/_native." not in target}
    system = r"python.*|ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s)\.so\.\d"
    assert [name for name in foreign if not re.fullmatch(system, name)] == []
