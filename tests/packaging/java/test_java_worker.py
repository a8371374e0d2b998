"""The example worker on Java's stubs. The toolchain has no Java, so this needs Maven on PATH."""

import re
import shutil
import sys

import pytest
import torch
from support.server import BIN, ROOT
from support.stubs import background
from support.venvs import check


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("mvn"), reason="mvn is not on PATH")
def test_java_meets_cpp_and_python_in_one_round_and_gets_the_same_bits(api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "protos", "examples/workers/java":
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("target"))
    (command,) = re.findall("`(mvn .*)`", (ROOT / "examples/workers/README.md").read_text())
    command = command.replace("127.0.0.1:50051", api.address).replace("/tmp/", f"{tmp_path}/")
    others = [
        background(check, *program, api.address, name, target, f"{name}.bin")
        for name, target, program in [
            ("cpp-1", "1", [BIN / "gradwire-worker"]),
            ("cpp-2", "2", [BIN / "gradwire-worker"]),
            ("python", "3", [sys.executable, ROOT / "examples/workers/worker.py"]),
        ]
    ]
    check("bash", "-c", command, cwd="examples/workers/java")
    for worker in others:
        worker.result()
    names, final = ["cpp-1", "cpp-2", "java", "python"], api.pull("vector").tensors["w"]
    assert {(tmp_path / f"{name}.bin").read_bytes() for name in names} == {final.numpy().tobytes()}
    torch.testing.assert_close(final, 3.0 * (torch.arange(600_000) % 7), rtol=1e-5, atol=0)
    assert [record.workers for record in api.history("vector")] == [names] * 20
