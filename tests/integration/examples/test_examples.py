"""Each example, at a small size, must learn."""

import os
import re
import subprocess
import sys

import pytest
from integration.docs.manual import find
from support.server import BIN, ROOT

# What a worker logs when it starts late and when training has ended, and what the server logs of a
# killed sampler's last group.
NOTICES = re.compile(
    r"^(gradwire: (this worker joins|.* not counted \((stale|finished)\))|.* has expired with).*\n",
    re.M,
)


def run(example, *flags, timeout=240):
    result = subprocess.run(
        [sys.executable, ROOT / f"examples/python/{example}.py", *map(str, flags)],
        env={**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (result.returncode, NOTICES.sub("", result.stderr)) == (0, ""), result.stderr
    return result.stdout


def numbers(pattern, output):
    return [float(found) for found in re.findall(pattern + r" ([\d.]+)", output)]


def test_data_parallel_outlives_a_killed_worker_and_takes_a_new_one():
    output = run("data_parallel", "--steps", 600)
    assert "killing worker-3" in output
    assert ": worker-0, worker-1, worker-2, worker-4" in output
    assert numbers("accuracy:", output)[0] > 0.95


def test_a3c_learns_and_stops_after_its_updates():
    command = find("examples/README.md", "a3c.py").text
    (example,) = re.findall(r"^./dev build && ./dev run python examples/python/(\w+).py$", command)
    output = run(example, "--updates", 500)
    assert output.splitlines()[-1].startswith("update 500:")
    # Random play earns 22, and the order of the updates differs from run to run.
    assert max(numbers("reward", output)) > 80


def test_policy_gradient_learns_and_plots(tmp_path):
    output = run("policy_gradient", "--updates", 50, "--plot", tmp_path / "reward.png")
    assert numbers("reward", output)[0] < 50 < 100 < numbers("and", output)[0]
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", [[], ["--slow-link"]])
def test_diloco_learns_more_than_the_letters_frequencies(flags):
    # Those alone give about 3.2 nats a byte.
    assert numbers("held-out loss:", run("diloco", "--rounds", 8, *flags))[0] < 2.6


def test_a_learner_learns_from_its_actors_replay():
    # This seed's random weights favour one action so much that actors would never try the other.
    assert max(numbers("reward", run("replay_dqn", "--updates", 750, "--seed", 37))) > 80


def test_self_play_finds_the_winning_moves():
    output = run("self_play", "--generations", 30)
    assert numbers("from:", output) == [30 * 96]
    assert numbers("move:", output)[0] > 0.7


def test_a_pipelines_stages_fuse_into_a_trained_model():
    assert numbers("accuracy:", run("pipeline", "--steps", 150))[0] > 0.92


@pytest.mark.long
def test_grpos_reward_rises_while_a_sampler_is_killed_and_restarted():
    print(output := run("grpo", timeout=550))
    rewards = numbers("reward", output)
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.15
    # By then, what the killed process had put is too old to be used.
    assert "sampler-0" in output.partition("killing sampler-0")[2].partition("step 8")[2]
    assert numbers("rollouts:", output) == [12 * 16]


@pytest.mark.long
def test_lora_under_trainer_outlives_a_killed_worker_and_ends_like_one_process():
    print(output := run("lora", timeout=1500))
    assert "from worker-1 worker-2" in output
    before, workers, alone = numbers("held-out loss [a-z ]+:", output)
    assert workers == pytest.approx(alone, rel=0.02)
    # Training must gain well over those 2%, or the comparison would show nothing.
    assert alone < 0.95 * before
