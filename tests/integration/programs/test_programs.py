"""The command line, the benchmark and the demo, run as a user runs them."""

import csv
import io
import json
import os
import re
import socket
import subprocess

import pytest
from support.server import BIN, ROOT, eventually, run

ZERO = {"w": [0.0]}

LINKS = ROOT / "benchmarks/links"


def gradwire(api, *arguments):
    result = run("gradwire", *arguments, "--server", api.address)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_status_shows_whom_the_round_waits_for(api):
    api.train(ZERO, round={"size": 2})
    _members = [api.join("a"), api.join("slow")]
    api.start_step(ZERO, "a")
    assert re.search(
        r"^m +1 +- +0 +1 +4 B +a, slow +1 of 2 in .* waits for slow$", gradwire(api, "status"), re.M
    )
    status = json.loads(gradwire(api, "status", "--json"))
    (model,) = status["models"]
    assert (model["model"]["version"]["number"], model["open_round"]["awaited"]) == (1, ["slow"])
    assert 0 < status["host_memory"]["reserved_bytes"] < status["host_memory"]["limit_bytes"]


def test_history_in_every_format_keeps_a_metrics_name_as_text(api):
    name = '=cmd(),"x"\n\x1b[31m'
    api.train(ZERO)
    api.step({"w": [3.0]}, metrics={"loss": 0.25})
    api.step({"w": [4.0]}, metrics={name: 2})
    rounds = json.loads(gradwire(api, "history", "m", "--json"))
    assert [(r["gradient_norm"], r["metrics"]) for r in rounds] == [
        (3, {"loss": 0.25}),
        (4, {name: 2}),
    ]
    rows = list(csv.DictReader(io.StringIO(gradwire(api, "history", "m", "--csv"))))
    assert [(r["metrics.loss"], r[f"metrics.{name}"]) for r in rows] == [("0.25", ""), ("", "2")]
    table = gradwire(api, "history", "m", "--after-round=1")
    assert len(table.splitlines()) == 2
    assert "\x1b" not in table


def test_history_can_be_followed(api):
    api.train(ZERO)
    api.step(ZERO)
    command = [BIN / "gradwire", "history", "m", "--follow", "--json"]
    env = {**os.environ, "GRADWIRE_SERVER": api.address}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as follower:
        for number in (1, 2, 3):
            assert json.loads(follower.stdout.readline())["number"] == number
            api.step(ZERO)
        api.delete()
        assert follower.wait(timeout=60) == 1


def test_a_wrong_or_missing_command_is_explained():
    assert "stauts" in run("gradwire", "stauts").stderr
    assert "status" in run("gradwire").stderr


def test_errors_say_what_to_do(api):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{unused.getsockname()[1]}"
        for arguments, words in [
            (["status", "--server", nobody], "start gradwire-server"),
            (["status", "--server", f"http://{api.address}"], "HOST:PORT"),
            (["history", "absent", "--server", api.address], "no model"),
            (["bench", "--model=bert"], "resnet50"),
            (["bench", "--model=resnet50", "--memory-limit=1MiB"], "--memory-limit"),
        ]:
            result = run("gradwire", *arguments)
            assert result.returncode > 0
            assert words in result.stderr


@pytest.mark.parametrize("compression", ["none", "fp16", "bf16", "int8"])
@pytest.mark.parametrize("scenario", ["train", "failover", "pull"])
def test_the_benchmark_gets_the_right_weights_and_tidies_up(api, scenario, compression):
    flags = [f"--scenario={scenario}", f"--compression={compression}", "--workers=3", "--steps=6"]
    report = json.loads(gradwire(api, "bench", "--model=mlp", "--json", *flags))
    assert report["model_bytes"] == 270_344
    assert 0 < report["ms"] <= report["p99_ms"]
    assert ("failover_ms" in report) == (scenario == "failover")
    assert not any(part.HasField("model") for part in api.status())


@pytest.mark.parametrize(
    "flags",
    ["--shards=3 --overlap --compression=int8", "--shards=2 --overlap --scenario=failover"],
)
def test_the_benchmark_starts_its_own_servers(flags):
    result = run(
        "gradwire", "bench", "--model=resnet50", "--workers=2", "--steps=1", *flags.split()
    )
    assert result.returncode == 0, result.stderr
    assert "97.5 MiB" in result.stdout


@pytest.mark.parametrize("flags", ["queue --item-bytes 5000000", "replay --rows 1000"])
def test_the_table_benchmarks_check_their_bytes_and_tidy_up(api, flags):
    result = run("gradwire", "bench", "--server", api.address, "--scenario", *flags.split())
    assert (result.returncode, "median" in result.stdout) == (0, True), result.stderr
    eventually(lambda: api.memory().table_bytes == 0)


def test_the_benchmark_names_a_network_namespace_that_is_missing():
    assert (
        "no network namespace" in run("gradwire", "bench", "--netns-prefix=gradwire-absent-").stderr
    )


@pytest.mark.skipif(
    subprocess.run([LINKS, "1gbit", "1", "true"], capture_output=True).returncode != 0,
    reason="needs root, iproute2 and network namespaces",
)
def test_the_benchmark_runs_on_separate_hosts():
    bench = [
        BIN / "gradwire",
        "bench",
        "--model=mlp",
        "--shards=2",
        "--workers=2",
        "--netns-prefix=host",
    ]
    assert "2 shards" in subprocess.check_output([LINKS, "1gbit", "4", *bench], text=True)


@pytest.mark.long
@pytest.mark.parametrize("compression", ["fp16", "int8"])
def test_the_demo_ends_within_a_point_of_float32(compression):
    result = run("gradwire-demo", f"--compression={compression}")
    assert result.returncode == 0, result.stderr
    compressed, exact = map(float, re.findall(r"([\d.]+)% \(", result.stdout))
    assert exact > 95
    assert compressed >= exact - 1


def test_the_demo_learns_and_equals_one_process():
    result = run("gradwire-demo", "--epochs=8")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"held-out accuracy: +([\d.]+)%", result.stdout)[1]) > 93
    assert float(re.search(r"any weight: +(\S+)", result.stdout)[1]) < 1e-5
