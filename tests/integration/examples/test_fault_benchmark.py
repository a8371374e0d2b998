"""What benchmarks/faults.py counts as useful, and that it runs."""

import importlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.server import ROOT


def test_a_repeated_step_counts_once_and_a_short_one_has_fewer_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    # One step a second. After the kill, one fails, two are repeated, and two have one worker.
    course = [(1, 2), (2, 2), (3, 2), (3, 0), (2, 2), (3, 2), (4, 1), (5, 1), (6, 2)]
    records = [{"time": at, "step": n, "batches": b} for at, (n, b) in enumerate(course)]
    (tmp_path / "steps").write_text("".join(f"{json.dumps(each)}\n" for each in records * 2))
    job = SimpleNamespace(folder=tmp_path, batch=10, kills=1, every=5.5)
    assert importlib.import_module("faults").summarize(job, 0, 2.5) == pytest.approx(
        {
            "calm_steps_per_s": 1,
            "calm_examples_per_s": 20,
            "steps_per_s": 3 / 6,
            "examples_per_s": 40 / 6,
            "longest_pause_s": 4,
        }
    )


@pytest.mark.long
@pytest.mark.parametrize("side", ["gradwire", "gradwire --step-on=workers", "ddp"])
def test_a_small_run_outlives_a_kill(side):
    flags = f"{side} --model=mlp --workers=2 --compute=0.05 --calm=3 --kills=1 --every=3"
    command = [sys.executable, ROOT / "benchmarks/faults.py", *flags.split()]
    report = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    assert min(report.values()) > 0
