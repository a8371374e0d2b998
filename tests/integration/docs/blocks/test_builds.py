"""The manual's blocks that build or install something."""

import faulthandler
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from integration.docs.blocks.running import commands, replaced, runs, shell, started
from support.server import BUILD, ROOT, eventually
from support.stubs import background
from support.venvs import PLAIN, Venv

import gradwire

HOME = os.environ.get("HOME", "")


@runs("README.md", "./dev demo  ")
def test_the_readmes_first_commands(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    # This is one of the tests that the second would run, so it only lists them.
    changes = {"./dev demo": "./dev demo --epochs=2", "./dev test": "./dev test --show-only"}
    output = shell(replaced(blocks[0], changes))
    assert ("held-out accuracy" in output, "docs/test_pages.py" in output) == (True, True)


def copy_of_the_checkout():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, name)


@runs("docs/building.md", "cmake --preset")
def test_plain_cmake_builds_with_the_presets(blocks):
    copy_of_the_checkout()
    changes = {
        "/path/to/libraries": sys.prefix,
        "--build --preset release": "--build --preset release --target gradwire_api",
        "ctest --preset release": "ctest --preset release -R layout/test_imports",
    }
    assert "100% tests passed" in shell(replaced(blocks[0], changes))


@runs("docs/install.md", "./client/python")
def test_the_portable_client_installs(blocks):
    copy_of_the_checkout()
    shell(replaced(blocks[0], {"pip install": "pip install --no-deps --target=site"}))
    assert Path("site/gradwire/_transport/interface.py").exists()


@runs("examples/workers/README.md", "npm ci")
def test_four_languages_meet_in_one_round_and_get_the_same_bits(api, blocks, monkeypatch):
    copy_of_the_checkout()
    # The package managers' caches and settings are there.
    monkeypatch.setenv("HOME", HOME)
    changes = {
        "./dev build && ./dev run bash": "",
        "gradwire-server &": "",
        "/tmp/": f"{Path.cwd()}/",
    }
    shell(replaced(blocks[0], {**changes, "127.0.0.1:50051": api.address}) + "wait")
    shell("cd examples/workers/go && go vet .")
    names, final = ["cpp", "go", "node", "python"], api.pull("vector").tensors["w"]
    assert {Path(f"{name}.bin").read_bytes() for name in names} == {final.numpy().tobytes()}
    torch.testing.assert_close(final, 3.0 * (torch.arange(600_000) % 7), rtol=1e-5, atol=0)
    assert [record.workers for record in api.history("vector")] == [names] * 20


@pytest.mark.long
@runs("docs/install.md", "gradwire-server --version")
def test_pip_installs_everything_from_the_checkout(blocks, tmp_path):
    # The downloads may take longer than pytest allows a test that hangs.
    faulthandler.cancel_dump_traceback_later()
    venv = Venv(tmp_path / "venv", sys.executable, hidden=False)
    venv.install("--requirement", ROOT / "tests/packaging/python/newest.txt")
    script = f"cd {shlex.quote(str(ROOT))}\n{blocks[0]}"
    path = f"{venv.folder}/bin:{PLAIN['PATH']}"
    assert gradwire.__version__ in venv.output("bash", "-ec", script, PATH=path).splitlines()
    venv.train()
    shutil.rmtree(venv.folder)


@pytest.mark.long
@runs("docs/building.md", "./dev build --cuda")
def test_the_cuda_build(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    build, serve = commands(blocks[0])
    shell(build)
    with started(f"{serve} 2>&1") as server:
        assert any(re.search("listening on|no GPU was found", line) for line in server.stdout)


@pytest.mark.long
@runs("docs/building.md", "tools/aggregator-check")
def test_the_aggregator_builds_alone(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "PASSED" in shell(re.sub(r"\[.*\]", "", blocks[0]))


PROJECT = """cmake_minimum_required(VERSION 3.25)
project(Trainer LANGUAGES CXX)
add_executable(trainer trainer.cc)
"""
PROGRAM = """#include <gradwire/torch.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <iostream>

void Train(const std::vector<gradwire::Tensor>& tensors) { std::cout << tensors[0].spec.name; }

int main() {
  torch::nn::Linear model(5, 2);
  torch::optim::AdamW adamw(model->parameters());
  const auto criterion = [](auto outputs, auto targets) { return mse_loss(outputs, targets); };
  const torch::Tensor batch = torch::randn({3, 5}), targets = torch::randn({3, 2});
  const double batch_size = 3;
  EXAMPLES
  return result.ok() && put.ok() && !newer ? 0 : 1;
}
"""


@runs("docs/cpp.md", "cmake --install", "find_package", "optimizer.Step", "PullInto", "OpenQueue")
def test_the_cpp_page(api, blocks):
    install, cmake, *examples = blocks
    changes = {"host:50051": api.address, "Seconds(5)": "Seconds(0.05)"}
    Path("trainer.cc").write_text(PROGRAM.replace("EXAMPLES", replaced("".join(examples), changes)))
    Path("CMakeLists.txt").write_text(PROJECT + cmake)
    shell(replaced(install, {"--install build": f"--install '{BUILD}'"}))
    shell("cmake -GNinja -B out -DCMAKE_PREFIX_PATH=~/gradwire; cmake --build out")
    trainer = background(shell, "out/trainer")
    eventually(lambda: trainer.done() or any(p.model.open_round.arrived for p in api.status()))
    reply, *_ = api.round({}, {}, {}, model="resnet", weight=0)
    assert (reply.outcome, reply.round.total_weight, trainer.result()) == ("APPLIED", 3, "obs")
    assert api.pull("policy").tensors["w"].shape == (2, 3)
    assert [(p.table.added, p.table.removed) for p in api.status() if p.table.name] == [(1, 1)]
