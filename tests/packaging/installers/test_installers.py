"""./dev sets up the locked environment with whichever one installer a machine has."""

import faulthandler
import os
import shlex
import shutil

import pytest
import yaml
from support.server import ROOT
from support.venvs import check

INSTALLERS = ["conda", "mamba", "micromamba"]
SYSTEM = "/usr/bin:/bin"


@pytest.mark.long
@pytest.mark.parametrize("name", INSTALLERS)
def test_dev_installs_exactly_the_locked_packages(name, tmp_path):
    if not (installer := shutil.which(name)):
        pytest.skip(f"{name} is not on PATH")
    if any(shutil.which(other, path=SYSTEM) for other in INSTALLERS if other != name):
        pytest.skip("./dev could find another installer among the system's programs")
    # The downloads may take longer than pytest allows a test that hangs.
    faulthandler.cancel_dump_traceback_later()
    for file in "dev", "environment.lock.yml":
        shutil.copy(ROOT / file, tmp_path)
    (wrapper := tmp_path / name).write_text(f'#!/bin/sh\nexec {shlex.quote(installer)} "$@"\n')
    wrapper.chmod(0o755)
    variables = {**os.environ, "PATH": f"{tmp_path}:{SYSTEM}", "CONDA_REGISTER_ENVS": "false"}
    variables.pop("CONDA_PREFIX", None)
    prefix = tmp_path / ".conda/cpu"
    try:
        script = "import grpc, torch; print(torch.__file__)"
        found = check(tmp_path / "dev", "run", "python", "-c", script, env=variables)
        assert found.startswith(str(prefix))
        locked = yaml.safe_load((ROOT / "environment.lock.yml").read_text())["dependencies"]
        installed = {path.stem for path in prefix.glob("conda-meta/*.json")}
        assert installed == {package.replace("=", "-") for package in locked}
        # A second run must not install again.
        wrapper.write_text("#!/bin/sh\nexit 1\n")
        check(tmp_path / "dev", "run", "true", env=variables)
    finally:
        shutil.rmtree(prefix, ignore_errors=True)
