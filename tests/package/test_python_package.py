"""The package as pip installs it, beside the newest grpcio, protobuf and PyTorch."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.server import ROOT

PLAIN = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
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


def run(*command, cwd=None):
    result = subprocess.run(command, capture_output=True, text=True, env=PLAIN, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """A repository of the package as it stands now, and a virtual environment."""
    folder = tmp_path_factory.mktemp("pip")
    shutil.copytree(ROOT / "client/python", folder / "repository/client/python")
    git = ["git", "-C", folder / "repository", "-c", "user.name=test", "-c", "user.email="]
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=package"]:
        run(*git, *command)
    run(sys.executable, "-m", "venv", folder / "venv")
    # uv, because pip takes minutes to unpack PyTorch.
    run("uv", "pip", "install", "--python", folder / "venv", "torch", "grpcio", "protobuf")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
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
