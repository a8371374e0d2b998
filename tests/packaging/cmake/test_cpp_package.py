import shutil
import subprocess
from pathlib import Path

import pytest
from support.server import BUILD


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


# The test of docs/cpp.md also installs the package, and trains with a program on Gradwire::torch.
@pytest.mark.parametrize(
    "program", ["with_spans", pytest.param("with_torch", marks=pytest.mark.long)]
)
def test_a_project_outside_the_checkout_builds_and_trains(api, tmp_path, program):
    prefix, source, build = tmp_path / "installed here", tmp_path / "source", tmp_path / "build"
    output("cmake", "--install", BUILD, "--prefix", prefix)
    shutil.copytree(Path(__file__).parent, source)
    output("cmake", "-GNinja", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", build, "--target", program)
    assert float(output(build / program, api.address)) == pytest.approx(3, abs=1e-3)
    assert ("libtorch" in output("ldd", build / program)) == (program == "with_torch")
    status = output(prefix / "bin/gradwire", "status", "--server", api.address)
    assert {"with_spans": "parabola", "with_torch": "line"}[program] in status
    assert "--listen" in output(prefix / "bin/gradwire-server", "--help")
