"""`gradwire-demo`, run as a user runs it."""

import re

import pytest
from support.server import run


def test_the_demo_learns_and_equals_one_process():
    result = run("gradwire-demo", "--epochs=8")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"held-out accuracy: +([\d.]+)%", result.stdout)[1]) > 93
    assert float(re.search(r"any weight: +(\S+)", result.stdout)[1]) < 1e-5


@pytest.mark.long
@pytest.mark.parametrize("compression", ["fp16", "int8"])
def test_the_demo_ends_within_a_point_of_float32(compression):
    result = run("gradwire-demo", f"--compression={compression}")
    assert result.returncode == 0, result.stderr
    compressed, exact = map(float, re.findall(r"([\d.]+)% \(", result.stdout))
    assert exact > 95
    assert compressed >= exact - 1
