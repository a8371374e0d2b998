"""The wheel in dist, on every PyTorch and Python that it supports. `./dev wheel --test` runs this.

Each test makes a fresh environment, and runs in a mount namespace in which the checkout is empty.
"""

import faulthandler
import re
import shutil
import subprocess

import pytest
import tomllib
from support.server import ROOT
from support.venvs import PLAIN, Venv, check

pytestmark = pytest.mark.long

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BOUNDS = re.findall(r"2\.(\d+)", PROJECT["optional-dependencies"]["torch"][0])
PYTORCHES = [f"2.{minor}" for minor in range(*map(int, BOUNDS))]
PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]
# The newest Python goes with the newest PyTorch, and so on down.
PAIRS = list(zip(PYTORCHES, [PYTHONS[0]] * (len(PYTORCHES) - len(PYTHONS)) + PYTHONS, strict=True))
# The default tests fill uv's cache with these.
NEWEST = ROOT / "tests/packaging/python/newest.txt"
# Between them they use every part of the aggregator.
SUITE = [
    "tests/integration/protocol/test_arithmetic.py",
    "tests/integration/python/test_equals_pytorch.py",
    "tests/integration/python/test_non_finite.py",
]


@pytest.fixture(scope="module")
def wheel():
    found = list(ROOT.glob("dist/*.whl"))
    assert len(found) == 1, "run ./dev wheel first"
    return found[0]


@pytest.fixture
def venv_of(tmp_path):
    # Downloads and builds may take longer than pytest allows a test that hangs.
    faulthandler.cancel_dump_traceback_later()

    def make(python):
        installers = filter(None, map(shutil.which, ["micromamba", "mamba", "conda"]))
        create = next(installers, ROOT / ".conda/micromamba"), "create", "--yes"
        check(*create, f"--prefix={tmp_path}/python", "--channel=conda-forge", f"python={python}")
        return Venv(tmp_path / "venv", tmp_path / "python/bin/python")

    yield make
    # Each PyTorch takes about 6 GB.
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(("pytorch", "python"), PAIRS)
def test_it_trains_as_torch_optim_does(wheel, venv_of, pytorch, python):
    venv = venv_of(python)
    venv.install("--no-cache", f"{wheel}[torch]", f"torch=={pytorch}.*", "pytest")
    assert venv.output("ls", "-A", ROOT) == ""
    version, loaded = venv.train()
    assert version.startswith(f"{pytorch}.")
    assert venv.site / "torch/lib/libtorch_cuda.so" in loaded
    # The server found PyTorch's CUDA support, and either runs on a GPU or finds none.
    assert re.search("on cuda:0|no GPU was found", (venv.folder / "server.log").read_text())

    shutil.copytree(ROOT / "tests", venv.folder / "tests")
    shutil.copy(ROOT / "pyproject.toml", venv.folder)
    variables = {"GRADWIRE_TEST_BUILD": str(venv.folder), "GRADWIRE_TEST_SEEDS": "5"}
    venv.output("pytest", "-q", *SUITE, GRADWIRE_TRANSPORT="native", **variables)


BESIDE = """
import importlib, sys, numpy

USE = {
    "torch": lambda torch: torch.ones(2).sum().item() == 2,
    "grpc": lambda grpc: grpc.insecure_channel(server.address).unary_unary(
        "/grpc.health.v1.Health/Check")(b"", timeout=60, wait_for_ready=True),
    "tensorflow": lambda tf: tf.function(lambda x: x + 1)(tf.constant(1)).numpy() == 2,
    "pyarrow.flight": lambda flight: not flight.FlightServerBase("grpc://127.0.0.1:0").shutdown(),
}

def use(name):
    if name == "gradwire":
        with gradwire.connect(server.address, shared_memory=False) as client:
            assert client.transport == "native"
            client.push("m", {"w": numpy.arange(1e6)})
            assert (client.pull("m").tensors["w"] == numpy.arange(1e6)).all()
    else:
        assert USE[name](importlib.import_module(name))

import gradwire
with gradwire.serve() as server:
    assert not USE.keys() & sys.modules.keys()
    for name in 2 * sys.argv[1:]:
        use(name)
"""


def test_it_loads_beside_other_frameworks_in_either_order(wheel, venv_of):
    venv = venv_of("3.12")
    pytorch = re.search("^torch==.*", NEWEST.read_text(), re.M)[0]
    venv.install(wheel, pytorch, "tensorflow", "pyarrow")
    others = ["torch", "grpc", "tensorflow", "pyarrow.flight"]
    for names in *([name] for name in others), others:
        venv.output("python", "-c", BESIDE, *names, "gradwire")
        venv.output("python", "-c", BESIDE, "gradwire", *names)


TLS = """
import os, subprocess, gradwire
with gradwire.serve(tls_cert="server.crt", tls_key="server.key") as server:
    os.environ["GRADWIRE_SERVER"] = server.address

    def is_trusted():
        # gRPC reads the system's roots once in a process.
        connect = "import gradwire; gradwire.connect(tls=gradwire.Tls(), connect_timeout=10)"
        commands = ["python", "-c", connect], "gradwire status --tls --connect-timeout=10".split()
        return [subprocess.run(command).returncode == 0 for command in commands]

    assert is_trusted() == [False, False]
    subprocess.run("mount -t tmpfs roots /etc/ssl/certs".split(), check=True)
    subprocess.run("cp server.crt /etc/ssl/certs/ca-certificates.crt".split(), check=True)
    assert is_trusted() == [True, True]
"""


def test_it_names_every_supported_pytorch_and_trusts_the_systems_roots(wheel, venv_of):
    venv = venv_of("3.12")
    venv.install(wheel)
    assert ", ".join(PYTORCHES) in venv.error("gradwire-server", "--listen=127.0.0.1:0")
    assert ", ".join(PYTORCHES) in venv.error("gradwire", "bench", "--model=mlp")

    venv.install("--requirement", NEWEST)
    issue = "openssl req -x509 -newkey rsa -nodes -subj /CN=test -keyout server.key -out server.crt"
    check(*issue.split(), "-addext", "subjectAltName=IP:127.0.0.1", cwd=venv.folder)
    venv.variables.pop("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", None)
    venv.output("python", "-c", TLS, GRADWIRE_TRANSPORT="native")


def test_pip_builds_a_clone_for_the_installed_pytorch(venv_of):
    """It builds what is committed, with a toolchain of its own, which pip then deletes."""
    venv = venv_of("3.12")
    venv.install("--requirement", NEWEST)
    pip = venv.folder / "bin/pip", "install", "--no-cache-dir"
    subprocess.run([*pip, "--verbose", f"git+{ROOT.as_uri()}"], env=PLAIN, check=True)
    version = venv.train()[0]
    modules = venv.site.glob("gradwire/_bundle/lib/gradwire/*")
    assert [path.name for path in modules] == [f"aggregator-{version}.so"]
