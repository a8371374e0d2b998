"""A worker's default name under the usual launchers."""

import os
import re
import subprocess
import sys

import pytest

import gradwire

# A name is claimed on the whole host, where other processes may be running these tests.
JOB = str(os.getpid())
TORCHRUN = {"RANK": "3", "MASTER_ADDR": f"host-{JOB}", "MASTER_PORT": "29500"}
SLURM = {"SLURM_JOB_ID": JOB, "SLURM_STEP_ID": "0", "SLURM_PROCID": "3"}
# A launch, what differs when its worker is restarted, and what differs in another launch.
LAUNCHES = {
    "torchrun": (
        TORCHRUN | {"TORCHELASTIC_RUN_ID": f"{JOB} b/é"},
        {"MASTER_PORT": "4", "TORCHELASTIC_RESTART_COUNT": "1"},
        {"TORCHELASTIC_RUN_ID": f"{JOB} b/è"},
    ),
    "torchrun with no id": (TORCHRUN | {"TORCHELASTIC_RUN_ID": "none"}, {}, {"MASTER_PORT": "4"}),
    "slurm": (SLURM, {"SLURM_RESTART_COUNT": "1"}, {"SLURM_STEP_ID": "1"}),
    "torchrun in slurm": (
        SLURM | TORCHRUN | {"SLURM_PROCID": "0", "TORCHELASTIC_RUN_ID": "x"},
        {},
        {"SLURM_JOB_ID": f"{JOB}00000000"},
    ),
    "kubernetes": (
        {"JOB_COMPLETION_INDEX": "3", "HOSTNAME": f"one-{JOB}-3"},
        {},
        {"HOSTNAME": f"two-{JOB}-3"},
    ),
}


@pytest.fixture
def name_under(api, monkeypatch):
    def name(variables):
        with monkeypatch.context() as patched:
            for variable, value in variables.items():
                patched.setenv(variable, value)
            with gradwire.connect(api.address) as client:
                return client.worker

    return name


@pytest.mark.parametrize(("launch", "restart", "another"), LAUNCHES.values(), ids=LAUNCHES)
def test_a_name_is_of_the_rank_and_the_job(name_under, launch, restart, another):
    name = name_under(launch)
    assert re.fullmatch(r"rank-00003-\w{8}", name)
    assert name == name_under(launch | restart) != name_under(launch | another)


@pytest.mark.parametrize("variables", [{}, {"RANK": "3"}, TORCHRUN | {"RANK": "first"}])
def test_with_no_launcher_every_name_is_new(name_under, variables):
    assert name_under(variables) != name_under(variables)


def test_a_ranks_other_clients_and_children_do_not_take_its_name(api, monkeypatch):
    for name, value in SLURM.items():
        monkeypatch.setenv(name, value)
    with gradwire.connect(api.address) as first, gradwire.connect(api.address) as second:
        program = f"import gradwire; print(gradwire.connect('{api.address}').worker, end='')"
        child = subprocess.check_output([sys.executable, "-c", program], text=True)
        assert [second.worker, child] == [f"{first.worker}.2", f"{first.worker}.3"]
