"""The manual's blocks that run Gradwire's commands."""

import json
import re
from pathlib import Path

import torch
from integration.docs.blocks.running import commands, replaced, runs, shell, started
from safetensors.torch import load_file, save_file
from support.ports import reserve_address
from support.server import ROOT

import gradwire


@runs("docs/from-one-process.md", "import gradwire", "python train.py")
def test_the_guides_script_trains_with_four_workers(blocks, monkeypatch):
    address = reserve_address()
    for name in "GRADWIRE_LISTEN", "GRADWIRE_SERVER":
        monkeypatch.setenv(name, address)
    Path("train.py").write_text(blocks[0])
    output = shell(blocks[1] + "gradwire history line --json >history; kill %1; wait")
    assert [float(loss) < 1e-3 for loss in re.findall(r"200: loss ([\d.]+)", output)] == [True] * 4
    assert re.search(r"^line +201 ", output, re.M)
    assert [len(r["workers"]) for r in json.loads(Path("history").read_text())] == [4] * 200


@runs("README.md", "data_parallel.py")
def test_the_readmes_start(blocks, monkeypatch):
    address = reserve_address()
    for name in "GRADWIRE_LISTEN", "GRADWIRE_SERVER":
        monkeypatch.setenv(name, address)
    # The installing page's test runs pip.
    changes = {
        'pip install ".[torch]"': "",
        "gradwire dashboard": "gradwire dashboard --port=0",
        "127.0.0.1:50051": address,
        "examples/python/data_parallel.py": f"{ROOT}/examples/python/data_parallel.py --steps=100",
    }
    output = shell(replaced(blocks[0], changes) + "gradwire history digits --csv; kill %1 %2")
    assert ("dashboard at http://127.0.0.1:" in output, "accuracy" in output) == (True, True)
    assert re.search("^100,", output, re.M)


@runs("docs/benchmarks.md", "gradwire bench")
def test_the_benchmarks_synopsis(api, blocks):
    changes = {"resnet50": "mlp", "HOST:PORT": api.address, "[": "", "]": ""}
    assert json.loads(shell(replaced(blocks[0], changes)))["ms"] > 0


@runs("docs/benchmarks.md", "benchmarks/compare.py")
def test_a_comparison_with_a_peer(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    changes = {"./dev build && ": "", "[--runs 3] [ROW...]": "--runs 1 tcp-pull-vs-half-wire"}
    assert re.match(
        r"tcp-pull-vs-half-wire: [\d.]+ .* ms against", shell(replaced(blocks[0], changes))
    )


@runs("docs/operations.md", "gradwire push")
def test_a_file_is_pushed_pulled_and_deleted(api, blocks):
    save_file({"w": torch.tensor(3.0)}, "model.safetensors")
    shell(blocks[0])
    assert load_file("out.safetensors") == {"w": 3}
    assert not any(part.HasField("model") for part in api.status())


@runs("docs/recovery.md", "gradwire evict")
def test_recovery(start, blocks, monkeypatch):
    api = start("--state-dir=state")
    monkeypatch.setenv("GRADWIRE_SERVER", api.address)
    api.train({"w": [0.0]}, model="digits")
    api.step({"w": [1e6]}, "mallory", model="digits")
    assert "the default" in shell(blocks[0])
    assert api.pull("digits").tensors["w"] == 0


@runs("docs/rounds.md", "gradwire history")
def test_history(api, blocks):
    api.train({"w": [0.0]}, model="digits")
    api.step({"w": [1.0]}, model="digits", metrics={"loss": 0.25})
    for command in commands(blocks[0]):
        with started(command) as process:
            assert any("0.25" in line for line in process.stdout), command


@runs("docs/dashboard.md", "gradwire dashboard", "model_activity")
def test_the_dashboard_page(api, blocks, capsys):
    with started(
        replaced(blocks[0], {"gradwire dashboard": "gradwire dashboard --port=0"})
    ) as board:
        assert board.stdout.readline().startswith("dashboard at http://127.0.0.1:")
    api.train({"w": [0.0]}, model="resnet")
    api.step({"w": [1.0]}, model="resnet")
    with gradwire.connect() as client:
        exec(blocks[1], {"client": client})
    assert capsys.readouterr().out == "1 a applied None\n"


@runs("docs/protocol.md", "grpcurl")
def test_grpcurl(api, blocks):
    api.push({"w": [0.0]})
    listed = json.loads(shell(replaced(blocks[0], {"127.0.0.1:50051": api.address})))
    assert [model["name"] for model in listed["models"]] == ["m"]
