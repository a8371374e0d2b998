"""The package as pip installs it, beside the oldest and the newest of what it depends on."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.server import ROOT

# `./dev lock` moves these pins to the newest releases.
NEWEST = Path(__file__).with_name("newest.txt")
PLAIN = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
PLAIN["GRADWIRE_TEST_SEEDS"] = "5"
TRAIN = """
import importlib.resources, sys, torch, gradwire
assert gradwire.__file__.startswith(sys.prefix), gradwire.__file__
assert (importlib.resources.files(gradwire) / "py.typed").is_file()
model, points = torch.nn.Linear(2000, 1), torch.eye(2000)
adamw = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0)
with gradwire.connect(sys.argv[1]).optimizer("m", model, adamw, compression="fp16") as optimizer:
    while optimizer.steps < 200:
        optimizer.zero_grad()
        (model(points) - 3).square().mean().backward()
        optimizer.step()
"""

# Between them they use every part of PyTorch, protobuf and grpcio that the package does.
SUITE = [
    *(
        f"tests/integration/python/test_{name}.py"
        for name in ("calls", "equals_pytorch", "into_module", "wrapper")
    ),
    "tests/integration/python/test_processes.py::test_the_ddp_hook_equals_ddps_own_all_reduce",
]


def run(*command, cwd=None):
    result = subprocess.run(command, capture_output=True, text=True, env=PLAIN, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """A repository of the package as it stands now, and a virtual environment."""
    folder = tmp_path_factory.mktemp("pip")
    # Other tests' imports create and rename files there meanwhile.
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "client/python", folder / "repository/client/python", ignore=caches)
    git = ["git", "-C", folder / "repository", "-c", "user.name=test", "-c", "user.email="]
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=package"]:
        run(*git, *command)
    run(sys.executable, "-m", "venv", folder / "venv")
    # uv, because pip takes minutes to unpack PyTorch.
    run("uv", "pip", "install", "--python", folder / "venv", "--requirement", NEWEST)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_it_installs_outside_the_checkout_and_trains(api, scratch, source):
    pip = scratch / "venv/bin/pip"
    run(pip, "uninstall", "--yes", "gradwire")
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "-w", scratch, scratch / "repository/client/python")
        run(pip, "install", *scratch.glob("gradwire-*-py3-none-any.whl"))
    else:
        run(pip, "install", f"git+file://{scratch}/repository#subdirectory=client/python")
    run(scratch / "venv/bin/python", "-c", TRAIN, api.address, cwd=scratch)
    trained = api.pull().tensors
    np.testing.assert_allclose(trained["weight"] + trained["bias"], 3, atol=0.01)


def run_suite(python):
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SUITE, cwd=ROOT)


@pytest.mark.long
def test_it_works_with_the_newest_of_everything(scratch):
    run("uv", "pip", "install", "--python", scratch / "venv", scratch / "repository/client/python")
    run_suite(scratch / "venv/bin/python")


@pytest.mark.long
def test_it_works_with_the_oldest_of_everything(tmp_path):
    project = ROOT / "client/python/pyproject.toml"
    python, torch = re.findall(r'(?:requires-python = "|"torch)>=([\d.]+)', project.read_text())
    installers = filter(None, map(shutil.which, ["micromamba", "mamba", "conda"]))
    # PyPI has no PyTorch without CUDA's libraries, which take minutes to install.
    packages = "--channel=conda-forge", f"python={python}", f"pytorch={torch}.*=cpu*"
    prefix = tmp_path / "oldest"
    run(
        next(installers, ROOT / ".conda/micromamba"),
        "create",
        "--yes",
        f"--prefix={prefix}",
        *packages,
    )
    install = "uv", "pip", "install", "--python", prefix / "bin/python"
    run(*install, "pytest==9.1.1")
    floors = re.findall(
        r'"(\w+)>=([\d.]+)"', re.search("^dependencies.*", project.read_text(), re.M)[0]
    )
    run(*install, project.parent, *(f"{name}=={version}" for name, version in floors))
    run_suite(prefix / "bin/python")
    shutil.rmtree(prefix)
